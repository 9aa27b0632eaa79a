"""Starts ranks as other processes. None of the caller's program runs in them, and the caller never joins their MPI."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.errors import WorkerError
from tokenloom.executor.launch.fork_servers import through_fork_server
from tokenloom.workers.distributed.launcher import NO_MPI
from tokenloom.workers.forking.proxy import UNKNOWN_EXIT_CODE

FORKED_MODULE = "tokenloom.workers.spawned_rank"
# Tests and benchmarks name a module of their own here. It gets a fresh interpreter, so that it controls its imports.
RANK_MODULE = FORKED_MODULE
STOPPED = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP
POLL_S = 0.005
PATIENCE_S = 2.0  # how long mpiexec gets to end by itself, which lets it remove its shared memory

# With these a new mpiexec would take itself for part of the caller's job, or start its ranks on other hosts.
JOB_VARIABLES = ("PMI_", "PMIX_", "HYDRA_", "HYDI_", "MPI_LOCAL", "OMPI_", "PRTE_", "SLURM_", "PBS_", "LSB_")
# Unasked, Open MPI refuses root and more ranks than cores, and binds each rank to one core.
OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


class SpawnedRanks:
    """Starts, inspects and kills the processes of one executor's ranks. Several ranks run under `mpiexec`."""

    is_leader = True
    can_restart = True
    shares_process = False

    def __init__(self, num_ranks: int, config: ExecutorConfig) -> None:
        self.num_connections, self._config = num_ranks, config
        self._launcher = [_find_mpiexec(), "-n", str(num_ranks)] if num_ranks > 1 else []
        # Open MPI gives its ranks an LD_LIBRARY_PATH of its own, which only a new process would heed.
        self._can_fork = sys.platform == "linux" and not (self._launcher and _is_open_mpi(self._launcher[0]))

    def start(self, socket_path: Path) -> None:
        """Starts the ranks, which will each connect to `socket_path`. It does not wait for them."""
        self._ranks: dict[int, psutil.Process] = {}
        command = [sys.executable, "-P", "-m", RANK_MODULE, str(socket_path), str(os.getpid())]
        environment = _environment()
        if RANK_MODULE == FORKED_MODULE and self._can_fork:
            command = through_fork_server(command, environment, needs_cpu_kernels=_expects_cpu_kernels(self._config))
        # A session of their own keeps the terminal's Ctrl-C for the caller.
        self._process = subprocess.Popen(
            [*self._launcher, *command],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )

    def register(self, rank: int, pid: int) -> None:
        """Notes the process of a rank that has connected."""
        with suppress(psutil.NoSuchProcess):
            self._ranks[rank] = psutil.Process(pid)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    async def cause_of_death(self) -> str:
        """Waits briefly for the exit status, and returns the words that follow "Rank N" in the error."""
        await self._wait(PATIENCE_S)
        code = self._process.returncode
        if self._launcher:
            return "was killed or crashed" + (f" (mpiexec exited with status {code})" if code else "")
        if code is None or code == UNKNOWN_EXIT_CODE:
            return "was killed or crashed"
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    def frozen_rank(self) -> int | None:
        """Returns the rank to blame for a stall, if it can tell: one that the system has stopped or blocked.

        Silence alone does not say which it is, because the other ranks are waiting for it.
        """
        rank = self._first_with_status(*STOPPED, psutil.STATUS_DISK_SLEEP)
        return 0 if rank is None and not self._launcher else rank

    def has_stopped_rank(self) -> bool:
        return self._first_with_status(*STOPPED) is not None

    def _first_with_status(self, *statuses: str) -> int | None:
        for rank, process in sorted(self._ranks.items()):
            with suppress(psutil.NoSuchProcess):
                if process.status() in statuses:
                    return rank
        return None

    async def stop(self, *, is_healthy: bool) -> None:
        """Kills the ranks, which hold nothing worth saving, and waits for their end. Close their channels first."""
        if self._launcher and is_healthy:
            await self._wait(PATIENCE_S)
        family = list(self._ranks.values())
        if not self.has_ended():
            with suppress(psutil.NoSuchProcess):
                family += psutil.Process(self._process.pid).children(recursive=True)
        if len(self._ranks) == self.num_connections:  # with its ranks gone, the child can clean up and end by itself
            _kill(self._ranks.values())
            await self._wait(PATIENCE_S)
        _kill(family)
        self._process.kill()
        while not self.has_ended() or any(map(_is_alive, family)):
            await asyncio.sleep(POLL_S)

    async def _wait(self, timeout_s: float) -> None:
        """Waits for the child to end. It polls, because asyncio's child watchers belong to the caller's loop policy."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not self.has_ended():
                    await asyncio.sleep(POLL_S)


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # psutil also raises this if another process now has the pid
            process.kill()


def _is_alive(process: psutil.Process) -> bool:
    """Says whether a process may still hold memory. It shows as a zombie while its other threads are still exiting."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def _expects_cpu_kernels(config: ExecutorConfig) -> bool:
    """Guesses, without touching CUDA, whether the ranks will use the CPU kernels. A wrong guess only costs time."""
    if config.kernels or config.device:
        return (config.kernels or config.device) == "cpu"
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not Path("/dev/nvidiactl").exists()


def _find_mpiexec() -> str:
    """Finds `mpiexec`, first beside the interpreter: the MPICH wheel puts it there, which may not be on PATH."""
    found = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if found is None or find_spec("mpi4py") is None:
        raise WorkerError(NO_MPI)
    return found


def _is_open_mpi(mpiexec: str) -> bool:
    """Tells Open MPI's launcher by the tool beside it. A system may keep MPICH's, Hydra, in the same folder."""
    program = Path(mpiexec).resolve()
    return "hydra" not in program.name and program.with_name("ompi_info").exists()


def _environment() -> dict[str, str]:
    """Returns the ranks' environment: the caller's, without the variables of any MPI or batch job that it is in.

    Ranks import from where the caller does, except from its script's folder and its working directory, whose files
    could shadow a library.
    """
    script = getattr(sys.modules["__main__"], "__file__", None)
    own = {Path.cwd(), Path(script).resolve().parent if script else None} - {Path(__file__).resolve().parents[3]}
    paths = [str(path) for entry in sys.path if (path := Path(entry).resolve()) not in own]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(JOB_VARIABLES)}
    # NumPy's BLAS is never used, and would start a spinning thread for each core.
    return inherited | OPEN_MPI_SETTINGS | {"PYTHONPATH": os.pathsep.join(paths), "OPENBLAS_NUM_THREADS": "1"}
