"""A rank with a planted fault: `PLANTED` names one of `PLANTS`, and `PLANTED_ON` the rank that has it."""

import os
from dataclasses import replace

import torch

import ptxsim

if __name__ == "__main__" and not torch.cuda.is_available():
    ptxsim.install()

from tokenloom.executor import spawned_rank
from tokenloom.kernels.cuda.backend import CudaKernels
from tokenloom.kernels.cuda.graphs import CaptureError
from tokenloom.workers import loading
from tokenloom.workers.launcher import current_launch


def simulate_by_default(patch):
    """Has the simulator chosen as a GPU would be: without `kernels="cuda"`, which forbids a fallback."""

    def take_seat(config, world, real=loading.take_seat):
        seat = real(config, world)
        return seat if seat.is_gpu or config.kernels else replace(seat, kernels="cuda")

    patch(loading, "take_seat", take_seat)


def wrong_norm(patch):
    def add_norm(kernels, updates, residual, norm, *rest, real=CudaKernels.add_norm):
        real(kernels, updates, residual, norm and replace(norm, centered=not norm.centered), *rest)

    patch(CudaKernels, "add_norm", add_norm)


def stale_graph(patch):
    """Its replay does nothing."""

    def capture(kernels, launch):
        if kernels.device.type == "cuda":
            launch()
        return lambda: None

    patch(CudaKernels, "capture", capture)


def failed_capture(patch):
    """On a GPU a pass waits for the device, which spoils a real capture."""

    def add_norm(kernels, updates, residual, *rest, real=CudaKernels.add_norm):
        real(kernels, updates, residual, *rest)
        residual[0, 0].item()

    def capture(kernels, launch):
        raise CaptureError("a capture raised RuntimeError: planted")

    patch(CudaKernels, *("add_norm", add_norm) if torch.cuda.is_available() else ("capture", capture))


def failed_late_capture(patch):
    """Only passes with adapters fail, and those are captured while the rank serves."""

    def capture_buckets(stage, is_adapted=False, real=loading.Stage.capture_buckets):
        if is_adapted:
            failed_capture(patch)
        real(stage, is_adapted)

    patch(loading.Stage, "capture_buckets", capture_buckets)


def cuda_fault(patch):
    def log_softmax(kernels, logits):
        logits.view(-1)[torch.tensor([2**40], device=logits.device)] = 0

    patch(CudaKernels, "log_softmax", log_softmax)


PLANTS = {each.__name__: each for each in (wrong_norm, stale_graph, failed_capture, failed_late_capture, cuda_fault)}

if __name__ == "__main__":
    simulate_by_default(setattr)
    launch = current_launch()
    if (launch.rank if launch else 0) == int(os.environ["PLANTED_ON"]):
        PLANTS[os.environ["PLANTED"]](setattr)
    spawned_rank.main()
