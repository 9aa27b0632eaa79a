"""The GPU that Triton compiles for, and how kernels are launched on it."""

from functools import cache
from typing import NamedTuple

import triton

from tokenloom.kernels.cuda import compiled_cache

compiled_cache.install()  # here, since this is imported before anything is compiled, even the link to the driver

HOPPER = 90


class Target(NamedTuple):
    capability: int  # 80 for 8.0
    num_multiprocessors: int
    shared_bytes: int  # the most that one program may have


INTERPRETER = Target(0, 4, 101_376)


@cache
def target() -> Target:
    if triton.knobs.runtime.interpret:
        return INTERPRETER
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Target(driver.get_current_target().arch, properties["multiprocessor_count"], properties["max_shared_mem"])


def runs_on_host() -> bool:
    """Whether kernels take host tensors: in Triton's interpreter, or under a driver that simulates a GPU."""
    try:
        return triton.knobs.runtime.interpret or triton.runtime.driver.active.get_active_torch_device().type == "cpu"
    except RuntimeError:  # there is no driver
        return False


@cache
def launch_options() -> dict[str, bool]:
    """Returns the options with which every kernel is launched.

    Without fused multiply-adds, the same source rounds the same way in every kernel that it is compiled into. With
    programmatic dependent launch, a kernel starts while the one before it runs, so it must call `await_inputs` before
    it touches memory.
    """
    return {"enable_fp_fusion": False, "launch_pdl": target().capability >= HOPPER}
