"""Loads in the fork server what every rank would otherwise load. None of it starts a thread, CUDA or MPI."""

import importlib
from contextlib import suppress


class _NotCached(BaseException):
    """Stops Numba from compiling. It is not an `Exception`, because Numba would catch and reword one."""


def import_worker() -> None:
    """Imports torch and the modules that every rank needs."""
    importlib.import_module("tokenloom.workers.holder")


def load_cpu_kernels() -> None:
    """Imports Numba, and loads those CPU kernels that are in the disk cache and not loaded yet.

    It compiles none. That takes long, so it is left to a rank, which compiles only those that its model needs and
    shows its progress. The next call finds them in the cache.
    """
    from numba.core import event

    importlib.import_module("tokenloom.kernels.cpu.backend")  # which defines every operator
    from tokenloom.kernels.cpu.jit import OPERATORS
    from tokenloom.kernels.cpu.thread_pool import ThreadPool

    class StopCompiling(event.Listener):  # type: ignore[misc]
        def on_start(self, _: object) -> None:
            raise _NotCached

        def on_end(self, _: object) -> None:
            pass

    with event.install_listener("numba:run_pass", StopCompiling()):
        with suppress(_NotCached):
            ThreadPool(1)  # which loads the pool's own loop, and starts no thread
        for operator in OPERATORS:
            with suppress(_NotCached):
                _ = operator.compiled
