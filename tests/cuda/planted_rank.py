"""A rank with a planted fault: `PLANTED` names one of `PLANTS`, and `PLANTED_ON` the rank that has it."""

import os
from dataclasses import replace

import torch

import ptxsim

if __name__ == "__main__" and not torch.cuda.is_available():
    ptxsim.install()

from tokenloom.kernels.cuda.backend import CudaKernels
from tokenloom.kernels.cuda.graphs import CaptureError
from tokenloom.workers import spawned_rank
from tokenloom.workers.distributed.launcher import current_launch
from tokenloom.workers.startup import loading


def simulate_by_default(patch):
    """Makes the simulator the default, as a GPU would be, since `kernels="cuda"` would forbid a fallback."""

    def open_rank_device(config, world, real=loading.open_rank_device):
        rank_device = real(config, world)
        return rank_device if rank_device.is_gpu or config.kernels else replace(rank_device, kernels="cuda")

    patch(loading, "open_rank_device", open_rank_device)


def wrong_norm(patch):
    def add_norm(kernels, updates, residual, norm, *rest, real=CudaKernels.add_norm):
        real(kernels, updates, residual, norm and replace(norm, centered=not norm.centered), *rest)

    patch(CudaKernels, "add_norm", add_norm)


def stale_graph(patch):
    """Plants a graph whose replay does nothing."""

    def capture(kernels, launch):
        if kernels.device.type == "cuda":
            launch()
        return lambda: None

    patch(CudaKernels, "capture", capture)


def failed_capture(patch):
    """Makes captures fail. On a GPU it does so by waiting for the device during a real one."""

    def add_norm(kernels, updates, residual, *rest, real=CudaKernels.add_norm):
        real(kernels, updates, residual, *rest)
        residual[0, 0].item()

    def capture(kernels, launch):
        raise CaptureError("a capture raised RuntimeError: planted")

    patch(CudaKernels, *("add_norm", add_norm) if torch.cuda.is_available() else ("capture", capture))


def failed_late_capture(patch):
    """Makes only the captures with adapters fail, which happen while the rank serves."""

    def capture_buckets(worker, is_adapted=False, real=loading.ModelWorker.capture_buckets):
        if is_adapted:
            failed_capture(patch)
        real(worker, is_adapted)

    patch(loading.ModelWorker, "capture_buckets", capture_buckets)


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
