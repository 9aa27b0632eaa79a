"""Chooses a rank's kernels and their types. CUDA kernels are used only once they have passed the self-check."""

import logging
import os
from collections.abc import Iterable
from typing import NamedTuple

import torch

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.errors import WorkerError
from tokenloom.kernels.formats import FLOAT_FORMATS, WeightFormat
from tokenloom.kernels.interface import Kernels
from tokenloom.kernels.quantizations import QUANTIZATIONS
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.messages.reports import ReportProgress
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.startup import sizing
from tokenloom.workers.startup.rank_device import RankDevice
from tokenloom.workers.startup.self_check.harness import Harness, Trial
from tokenloom.workers.startup.self_check.kernel_check import check_kernels
from tokenloom.workers.startup.self_check.toolchain import find_obstacle

logger = logging.getLogger("tokenloom")


class Precision(NamedTuple):
    """The type that a rank computes in, and the format that it holds matrices in."""

    activations: torch.dtype
    matrices: WeightFormat | None  # None lets each matrix keep the type that it is stored in


def check_precision(config: ExecutorConfig, rank_device: RankDevice) -> None:
    """Refuses types that this device cannot obey, whatever the model."""
    for name in "quantization", "kv_cache_dtype":
        if getattr(config, name) == "fp8" and not rank_device.has_fp8_units:
            why = f"it needs a GPU with FP8 units (compute capability 8.9 or later), and {rank_device.device} has none"
            raise config.invalid(name, why)
    if not rank_device.is_like_gpu:
        if config.activation_dtype == "bfloat16":
            _check_bfloat16_on_cpu(config, rank_device)
    elif config.activation_dtype and config.dtype not in (None, config.activation_dtype):
        why = f"on a GPU, float weights have the type of the activations, and dtype is {config.dtype!r}"
        raise config.invalid("activation_dtype", why)


def _check_bfloat16_on_cpu(config: ExecutorConfig, rank_device: RankDevice) -> None:
    if rank_device.kernels == "reference":
        raise config.invalid("activation_dtype", "on a CPU, the reference kernels compute only in float32")
    if config.dtype not in (None, "bfloat16"):
        raise config.invalid(
            "activation_dtype", f"it multiplies weights of the same type, and dtype is {config.dtype!r}"
        )
    from tokenloom.kernels.cpu import simd

    if not simd.HAS_BFLOAT16:
        raise config.invalid("activation_dtype", f"it needs AVX-512 BF16, which this CPU ({simd.CPU_NAME}) lacks")


def choose_precision(config: ExecutorConfig, rank_device: RankDevice, stored: torch.dtype) -> Precision:
    """Chooses from the config, and from the type in which the checkpoint has its matrices."""
    asked: torch.dtype | None = getattr(torch, config.dtype) if config.dtype else None
    quantized = QUANTIZATIONS[config.quantization] if config.quantization else None
    if rank_device.is_like_gpu:
        asked = getattr(torch, config.activation_dtype) if config.activation_dtype else asked
        dtype = asked or stored
        if dtype == torch.bfloat16 and _is_interpreted(rank_device):
            if asked:
                raise config.invalid(
                    "dtype" if config.dtype else "activation_dtype", "Triton's interpreter cannot multiply it"
                )
            dtype = torch.float32
        return Precision(dtype, quantized or FLOAT_FORMATS[dtype])
    # The CPU kernels widen weights in registers, so storing a 16-bit checkpoint as float32 would gain nothing.
    narrowed = FLOAT_FORMATS[asked] if asked and asked != torch.float32 else None
    return Precision(torch.float32, quantized or narrowed)


def confirm_kernels(
    config: ExecutorConfig,
    rank_device: RankDevice,
    world: ProcessGroup,
    dtype: torch.dtype,
    trials: Iterable[Trial],
    report: ReportProgress,
) -> str:
    """Runs the self-check if one is due, and returns the name of the kernels to use. All ranks call it, and agree."""
    if rank_device.kernels != "cuda" or rank_device.device.type == "meta" or _is_interpreted(rank_device):
        return rank_device.kernels

    @sizing.needing_memory("the self-check", "free some memory, or raise tensor_parallel_size", rank_device)
    def check() -> str | None:
        if obstacle := find_obstacle():
            return obstacle
        kernels = _cuda_kernels(config, rank_device, dtype, use_graphs=False)
        harness = Harness(
            kernels, is_invariant=config.batch_invariant, rounds_to_fp8=_rounds_to_fp8(config, rank_device)
        )
        return check_kernels(harness, list(trials), rank_device, report)

    failure = world.first_failure(world.together(check))
    torch.cuda.empty_cache()
    if failure is None:
        return "cuda"
    if config.kernels == "cuda" or config.batch_invariant:
        setting = 'kernels="cuda"' if config.kernels == "cuda" else "batch_invariant=True"
        raise WorkerError(f"{setting} needs the CUDA kernels, but {failure}. Without it, slower torch kernels are used")
    if not world.rank:
        logger.warning("Using the slower plain-torch kernels on %s, because %s", rank_device.device, failure)
    return "reference"


def make_kernels(
    name: str, config: ExecutorConfig, rank_device: RankDevice, world: ProcessGroup, dtype: torch.dtype, is_eager: bool
) -> Kernels:
    """Creates the back end with this name, and sets torch's thread count to suit it.

    With `is_eager`, a forward pass will call its kernels one by one, and not replay a capture of all.
    """
    # Beside our own kernels torch only moves data, and its idle threads would spin on their cores.
    torch.set_num_threads(rank_device.num_threads if name == "reference" and not rank_device.is_gpu else 1)
    if name == "cuda":
        use_graphs = (rank_device.has_own_device or world.size == 1) and os.environ.get("TOKENLOOM_CUDA_GRAPHS") != "0"
        return _cuda_kernels(config, rank_device, dtype, use_graphs=use_graphs and not is_eager)
    if name == "reference":
        return ReferenceKernels(rank_device.device, dtype, _kv_dtype(config))
    from tokenloom.kernels.cpu.backend import CpuKernels

    return CpuKernels(rank_device.num_threads, lingers=is_eager, activation_dtype=config.activation_dtype)


def _cuda_kernels(config: ExecutorConfig, rank_device: RankDevice, dtype: torch.dtype, *, use_graphs: bool) -> Kernels:
    from tokenloom.kernels.cuda.backend import CudaKernels

    return CudaKernels(
        rank_device.device,
        dtype,
        kv_dtype=_kv_dtype(config),
        rounds_to_fp8=_rounds_to_fp8(config, rank_device),
        batch_invariant=config.batch_invariant,
        use_graphs=use_graphs,
    )


def _kv_dtype(config: ExecutorConfig) -> torch.dtype | None:
    return torch.float8_e4m3fn if config.kv_cache_dtype == "fp8" else None


def _rounds_to_fp8(config: ExecutorConfig, rank_device: RankDevice) -> bool:
    """Whether FP8 weights meet FP8 activations. They do not if the config names another type for those."""
    return not config.activation_dtype and config.dtype != "float32" and rank_device.has_fp8_units


def _is_interpreted(rank_device: RankDevice) -> bool:
    if rank_device.kernels != "cuda" or rank_device.device.type == "meta":  # where nothing is launched
        return False
    try:
        import triton
    except ImportError:
        return False
    return bool(triton.knobs.runtime.interpret)
