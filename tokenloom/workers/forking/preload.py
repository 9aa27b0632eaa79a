"""What the fork server loads once, so that no rank has to. None of it starts a thread, CUDA or MPI."""

import gc
import importlib
from contextlib import suppress
from functools import cache


class _NotCached(BaseException):
    """Stops Numba from compiling. It is no `Exception`, because Numba would catch and reword one."""


def import_worker() -> None:
    """Imports torch and the modules that every rank needs."""
    importlib.import_module("tokenloom.workers.startup.loading")


@cache
def load_cpu_kernels() -> None:
    """Imports Numba, and loads the CPU kernels that an earlier run has left in the disk cache.

    It compiles none. That takes long, and a rank compiles only those that its model needs, and tells the caller so.
    """
    from numba.core import event

    from tokenloom.kernels.cpu import backend, jit

    class StopCompiling(event.Listener):  # type: ignore[misc]
        def on_start(self, _: object) -> None:
            raise _NotCached

        def on_end(self, _: object) -> None:
            pass

    operators = [each for each in gc.get_objects() if type(each) is jit.Operator]
    with event.install_listener("numba:run_pass", StopCompiling()):
        with suppress(_NotCached):
            backend.CpuKernels(num_threads=1)  # which loads the thread pool's own loop
        for operator in operators:
            with suppress(_NotCached):
                _ = operator.compiled
