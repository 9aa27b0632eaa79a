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
    """Returns this process's place in an MPI job, or None if no launcher started it. It does not start MPI.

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
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise WorkerError(f"{NO_MPI} ({error})") from None
    if MPI.COMM_WORLD.size != launch.size:
        raise WorkerError(
            f"The launcher started {launch.size} ranks, but {MPI.get_vendor()[0]} sees {MPI.COMM_WORLD.size}: "
            "set MPI4PY_LIBMPI to the library of the launcher's own MPI"
        )
    return MPI


def _is_socket(descriptor: str) -> bool:
    try:
        return stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    except (OSError, ValueError):
        return False
