"""Ends a launched job when the program fails on one of its ranks.

Left alone, that rank would wait in MPI's finalisation for the others, and they for it in their next executor.
"""

import atexit
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn

import psutil

GRACE_S = 5.0  # for the program's own clean-up, which may be waiting for the other ranks
OUTPUT_S = 0.5  # for the launcher to read a rank's last words
# What starts a host's ranks: MPICH's proxy, and Open MPI's daemon or, on its own host, its launcher.
DAEMONS = "hydra_pmi_proxy", "orted", "prted", "orterun", "prterun", "mpirun", "mpiexec"

_has_failed, _must_die = threading.Event(), threading.Event()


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
    atexit.register(_finish_if_failed)  # now, so that it comes after the program's own exit functions


def abort_job(mpi: Any, status: int = 1) -> None:
    """Ends every rank of the job, once the launcher has had time to show why."""
    _let_output_through()
    mpi.COMM_WORLD.Abort(status)


def end_this_host() -> NoReturn:
    """Ends this host's part of a job whose other hosts are out of reach.

    An abort would wait for their answer, and so would the launcher's daemon after this rank's exit, for the quarter of
    an hour in which TCP gives up. So that daemon is killed, with all that it has started. Slurm's is left to Slurm.
    """
    _let_output_through()
    this = psutil.Process()
    with suppress(psutil.Error):
        if daemon := next((each for each in this.parents() if each.name().partition(".")[0] in DAEMONS), None):
            for process in daemon, *daemon.children(recursive=True):
                with suppress(psutil.Error):
                    if process != this:
                        process.kill()
    os._exit(1)


def _end_job_soon(status: int) -> None:
    """Ends the job when this interpreter has cleaned up, or when it has had time to."""
    _has_failed.set()
    if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized():
        if mpi.Is_finalized():
            return
        from mpi4py.run import set_abort_status

        set_abort_status(status)
        timer = threading.Timer(GRACE_S, abort_job, (mpi, status))
        timer.daemon = True
        timer.start()
    elif "PMI_RANK" in os.environ or "PMI_ID" in os.environ:
        _must_die.set()


def _finish_if_failed() -> None:
    if _has_failed.is_set():
        _let_output_through()
    if _must_die.is_set():  # before MPI has started, MPICH's launcher takes nothing but a signal for a failure
        os.kill(os.getpid(), signal.SIGKILL)


def _let_output_through() -> None:
    """Flushes the output and waits a moment, because MPICH's launcher drops what it has not read by an abort."""
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):
            stream.flush()
    time.sleep(OUTPUT_S)
