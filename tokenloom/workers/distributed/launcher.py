"""Reads what an MPI launcher tells a process through its environment, and starts the matching MPI library."""

import os
import stat
from dataclasses import dataclass
from typing import Any

from tokenloom.api.errors import WorkerError

OPEN_MPI_LIBRARY = "libmpi.so.40"
NO_MPI = 'Several ranks need MPI: pip install "tokenloom[mpich]", or "tokenloom[mpi]" to use this site\'s own'


@dataclass(frozen=True)
class Launch:
    """Describes this process's place in a launched job."""

    rank: int
    size: int
    library: str | None = None  # the one that this launcher needs, where mpi4py would find another first


def current_launch() -> Launch | None:
    """Returns this process's place in an MPI job, or None if no launcher started it.

    It starts MPI only under `mpiexec -pmi-port`, which tells nobody else how many ranks there are.
    """
    if (launch := _described_launch()) or not _has_pmi_port():
        return launch
    everyone = _import_mpi().COMM_WORLD
    # Another MPI's library sees a job of one. This host's count of ranks lets `start_mpi` notice that.
    return Launch(everyone.rank, max(everyone.size, int(os.environ.get("MPI_LOCALNRANKS", 1))))


def may_have_peers() -> bool:
    """Whether a launcher has started this process in a job that may have other ranks. It does not start MPI."""
    launch = _described_launch()
    return launch.size > 1 if launch else _has_pmi_port()


def _described_launch() -> Launch | None:
    """Returns this process's place in an MPI job, if the environment gives all of it.

    Slurm's or PMIx's variables alone do not count, because a batch script or a child process inherits them too.
    """
    env = os.environ
    if "OMPI_COMM_WORLD_SIZE" in env and "OMPI_COMM_WORLD_RANK" in env:
        return Launch(int(env["OMPI_COMM_WORLD_RANK"]), int(env["OMPI_COMM_WORLD_SIZE"]), OPEN_MPI_LIBRARY)
    if "PMI_SIZE" in env and "PMI_RANK" in env and ("PMI_PORT" in env or _is_socket(env.get("PMI_FD", ""))):
        return Launch(int(env["PMI_RANK"]), int(env["PMI_SIZE"]))  # MPICH's mpiexec, or srun --mpi=pmi2
    if all(name in env for name in ("PMIX_RANK", "PMIX_NAMESPACE", "SLURM_STEP_NUM_TASKS")):
        return Launch(int(env["PMIX_RANK"]), int(env["SLURM_STEP_NUM_TASKS"]))  # srun --mpi=pmix
    return None


def start_mpi(launch: Launch) -> Any:
    """Starts MPI with the library that belongs to the launcher, and returns `mpi4py.MPI`."""
    if launch.library:
        os.environ.setdefault("MPI4PY_LIBMPI", launch.library)
    mpi = _import_mpi()
    if mpi.COMM_WORLD.size != launch.size:
        raise WorkerError(
            f"The launcher started {launch.size} ranks, but {mpi.get_vendor()[0]} sees {mpi.COMM_WORLD.size}: "
            "set MPI4PY_LIBMPI to the library of the launcher's own MPI"
        )
    return mpi


def _import_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise WorkerError(f"{NO_MPI} ({error})") from None
    return MPI


def _has_pmi_port() -> bool:
    return "PMI_PORT" in os.environ and "PMI_ID" in os.environ


def _is_socket(descriptor: str) -> bool:
    try:
        return stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    except (OSError, ValueError):
        return False
