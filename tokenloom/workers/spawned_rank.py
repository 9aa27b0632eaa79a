"""The main program of a spawned rank: `python -m tokenloom.workers.spawned_rank SOCKET OWNER_PID`.

A rank that comes from the fork server (`forking/`) runs the same `main`.
"""

import fcntl
import gc
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tokenloom.workers.distributed.launcher import current_launch
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.rank import Load, connect, load_model, prepare, report_failure

OWNER_POLL_S = 0.5
GC_THRESHOLD_WHILE_LOADING = 100_000  # collecting at the usual rate takes a fifth of the time of the imports


def _die_with(owner_pid: int) -> None:
    """Ends this process when its owner has ended.

    Watching the socket would not be enough: nobody reads it during a load, and the owner's forks keep it open.
    """
    with suppress(psutil.NoSuchProcess):
        owner = psutil.Process(owner_pid)
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(OWNER_POLL_S)
    os._exit(1)


def _unlink_shared_memory(world: ProcessGroup) -> None:
    """Unlinks MPICH's shared memory now. MPICH does so only at a clean exit, so a killed job would leak it."""
    world.exchange(None, None)  # by now all have mapped it
    for mapping in psutil.Process().memory_maps():
        if mapping.path.startswith("/dev/shm/mpich_shm_"):
            Path(mapping.path).unlink(missing_ok=True)


def _move_to_highest_descriptor(connection: socket.socket) -> socket.socket:
    """Returns the connection under a number above all others, so that it breaks first if this rank dies.

    Linux releases a dead process's descriptors from the highest down. If MPI's broke first, mpiexec could kill another
    rank in time for the supervisor to blame that one.
    """
    highest = max(int(entry.name) for entry in Path("/dev/fd").iterdir())
    moved = socket.socket(fileno=fcntl.fcntl(connection, fcntl.F_DUPFD_CLOEXEC, highest))
    connection.close()
    return moved


def main(load: Load = load_model) -> None:
    """Connects to the owner, loads the model and serves. It never returns, but ends the process."""
    path, owner_pid = sys.argv[1:]
    threading.Thread(target=_die_with, args=(int(owner_pid),), daemon=True).start()
    launch = current_launch()
    connection = connect(path, launch.rank if launch else 0)
    thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD_WHILE_LOADING)
    try:
        world = ProcessGroup(launch)
        if launch:
            connection = _move_to_highest_descriptor(connection)
            _unlink_shared_memory(world)
        serve = prepare(connection, world, load, is_spawned=True)
        gc.freeze()  # a full collection would walk all of torch and transformers in the middle of a stream
        gc.set_threshold(*thresholds)
        serve()
    except Exception as error:
        report_failure(connection, error)
        time.sleep(10)  # on an exit mpiexec would kill the other ranks, before the supervisor has read the cause
        os._exit(1)
    if launch:
        sys.modules["mpi4py.MPI"].Finalize()
    os._exit(0)


if __name__ == "__main__":
    main()
