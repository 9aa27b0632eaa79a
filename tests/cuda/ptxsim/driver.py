"""Stands in for Triton's CUDA driver, so that Triton compiles and launches as ever and the simulator gets the PTX."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ptxsim.cohorts import WARP_SIZE
from ptxsim.launch import Kernel, Launch

OLDEST_TRITON = Path(sys.prefix) / "oldest-triton"
OLDEST_VERSION = "3.6."
FLOATS = {"fp32": np.float32, "fp64": np.float64}
MAX_THREADS = 1024


class Gpu(NamedTuple):
    capability: int
    multiprocessor_count: int
    max_shared_mem: int


# An H100, the smallest Ampere and an L4. Each is its own device, since Triton keeps compiled kernels by device.
GPUS = [Gpu(90, 132, 232_448), Gpu(80, 16, 101_376), Gpu(89, 58, 101_376)]

_recordings = []


class WrongTriton(Exception):
    """The Triton that this process has is not the oldest that we support."""


def install(capability=90):
    """Makes every Triton kernel of this process run in the simulator."""
    if "triton" not in sys.modules:
        os.environ.pop("TRITON_INTERPRET", None)
        sys.path.insert(0, str(OLDEST_TRITON))
    import triton

    # Spawned ranks get this process's path, and must be free to choose their own Triton.
    sys.path[:] = [each for each in sys.path if each != str(OLDEST_TRITON)]
    if not triton.__version__.startswith(OLDEST_VERSION):
        raise WrongTriton(
            f"The simulator needs Triton {OLDEST_VERSION}x, not {triton.__version__}. "
            f"`make test` puts it in {OLDEST_TRITON}, and `ptxsim.install()` must come before any import of Triton."
        )
    triton.runtime.driver.set_active(Driver(capability))
    _stop_at_ptx(triton)


@contextmanager
def switched_to(capability):
    """Simulates another GPU for a while."""
    import triton

    from tokenloom.kernels.cuda import target

    def forget_the_target():
        target.target.cache_clear()
        target.launch_options.cache_clear()

    before = triton.runtime.driver.active
    install(capability)
    forget_the_target()
    try:
        yield
    finally:
        triton.runtime.driver.set_active(before)
        forget_the_target()


@contextmanager
def record():
    """Yields a list that gets each `Launch`."""
    _recordings.append(launches := [])
    try:
        yield launches
    finally:
        _recordings.pop()


def _stop_at_ptx(triton):
    """Hands on the PTX in place of machine code, which would be slow to make and never run."""
    from triton.runtime.cache import FileCacheManager

    def skip_assembler(_, stages, *__):
        stages["cubin"] = lambda ptx, _: ptx.encode()

    class SeparateCache(FileCacheManager):
        """Keeps these kernels from a process that wants real ones."""

        def __init__(self, key, *args, **kwargs):
            super().__init__(f"ptx-only/{key}", *args, **kwargs)

    triton.knobs.runtime.add_stages_inspection_hook = skip_assembler
    triton.knobs.cache.manager_class = SeparateCache


class Launcher:
    def __init__(self, source, metadata):
        self._signature, self._metadata = source.signature, metadata

    def __call__(self, x, y, z, stream, kernel, packed_metadata, launch_metadata, enter_hook, exit_hook, *values):
        arguments = {}
        for (name, type_name), value in zip(self._signature.items(), values, strict=True):
            arguments.update(_flattened(name, type_name, value))
        launch, metadata = Launch(kernel, (x, y, z), arguments), self._metadata
        launch.run(metadata.num_warps, metadata.shared, metadata.launch_pdl)
        for launches in _recordings:
            launches.append(launch)


def _flattened(name, type_name, value):
    """Yields an argument as the kernel gets it: a tuple as its members, and a constant not at all."""
    if isinstance(type_name, tuple):
        for i, member in enumerate(zip(type_name, value, strict=True)):
            yield from _flattened(f"{name}[{i}]", *member)
    elif type_name != "constexpr":
        yield name, FLOATS[type_name](value) if type_name in FLOATS else value


class Driver:
    """As much of Triton's driver, and of its `utils`, as a launch uses."""

    launcher_cls = Launcher

    def __init__(self, capability):
        self.utils, self._device = self, [gpu.capability for gpu in GPUS].index(capability)

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", GPUS[self._device].capability, WARP_SIZE)

    def get_current_device(self):
        return self._device

    def get_current_stream(self, device=None):
        return 0

    def get_active_torch_device(self):
        return torch.device("cpu")

    def get_device_properties(self, device):
        return GPUS[device]._asdict()

    def load_binary(self, name, ptx, shared_bytes, device):
        """Returns the module, the function, its registers and spills, and the most threads that it can have."""
        kernel = Kernel(name, ptx.decode())
        return kernel, kernel, 0, 0, MAX_THREADS
