"""Ends a launched job when the program fails on one of its ranks.

Left alone, that rank would wait in MPI's finalisation for the others, and they for it in their next executor.
"""

import atexit
import os
import signal
import sys
import threading
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn

GRACE_S = 5.0  # for the program's own clean-up, which may be waiting for the other ranks

_must_die = threading.Event()


def end_job_on_failure() -> None:
    """Has an uncaught exception, or `sys.exit` with a status other than 0, end the whole job."""
    owner_pid, print_exception = os.getpid(), sys.excepthook

    def fail(status: int) -> None:
        if os.getpid() == owner_pid:  # a fork of a rank is no rank
            _end_job_soon(status)

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        print_exception(kind, error, traceback)
        if not hasattr(sys, "ps1"):  # an interactive session goes on
            fail(1)

    class Exit(SystemExit):
        """Learns the exit status, which Python tells no hook: it reads `code` once no frame is left to catch this."""

        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            if name == "code" and value not in (None, 0) and sys._getframe().f_back is None:
                fail(value if isinstance(value, int) else 1)
            return value

    def exit(status: object = None, /) -> NoReturn:
        raise Exit(status)

    sys.excepthook, sys.exit = excepthook, exit
    atexit.register(_die_if_failed)  # now, so that it comes after the program's own exit functions


def _end_job_soon(status: int) -> None:
    """Ends the job when this interpreter has cleaned up, or when it has had time to."""
    if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized():
        if mpi.Is_finalized():
            return
        from mpi4py.run import set_abort_status

        set_abort_status(status)
        timer = threading.Timer(GRACE_S, _abort, (mpi, status))
        timer.daemon = True
        timer.start()
    elif "PMI_RANK" in os.environ or "PMI_ID" in os.environ:
        _must_die.set()


def _abort(mpi: Any, status: int) -> None:
    _flush()
    mpi.COMM_WORLD.Abort(status)


def _die_if_failed() -> None:
    """Ends this process by a signal. Before MPI has started, MPICH's launcher takes nothing else for a failure."""
    if _must_die.is_set():
        _flush()
        os.kill(os.getpid(), signal.SIGKILL)


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):
            stream.flush()
