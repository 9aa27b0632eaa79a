"""Leader mode: a launcher has started the ranks, and each runs its worker on a thread of the program's own process."""

import asyncio
import atexit
import gc
import logging
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

from tokenloom.api.errors import TokenloomError
from tokenloom.workers import rank
from tokenloom.workers.distributed.failed_exit import end_this_host
from tokenloom.workers.distributed.links import watching_links
from tokenloom.workers.distributed.process_group import ProcessGroup

logger = logging.getLogger("tokenloom")

POLL_S = 0.02
ABORT_DELAY_S = 3.0  # between a failure and the end of the job, for the open requests' errors to reach their clients


class LaunchedRank:
    """Runs this process's rank on a thread. The supervisor drives it by the same calls as `SpawnedRanks`."""

    can_restart = False
    shares_process = True
    num_connections = 1

    def __init__(self, world: ProcessGroup) -> None:
        self._world, self.is_leader = world, world.rank == 0

    def start(self, socket_path: Path) -> None:
        self._connection = rank.connect(str(socket_path), self._world.rank)
        self._is_serving = self._is_exiting = self._is_job_ending = False
        self._lost_link: str | None = None  # says which, in the words that follow "Rank N" in the error
        self._thread = threading.Thread(target=self._run, name="tokenloom-rank", daemon=True)
        self._thread.start()
        atexit.register(self._at_exit)

    def register(self, rank: int, pid: int) -> None:
        """Does nothing: the launcher owns the processes. So no rank is ever known to be frozen or stopped, either."""

    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    async def cause_of_death(self) -> str:
        if self._is_exiting:  # the program is ending, which is no failure: wait to be cancelled by the shutdown
            await asyncio.Future()
        return self._lost_link or "has ended"

    def frozen_rank(self) -> int | None:
        return None

    def has_stopped_rank(self) -> bool:
        return False

    async def stop(self, *, is_healthy: bool) -> None:
        """Waits for the rank's thread, which on a follower runs until the leader stops. A failure ends the job."""
        if not is_healthy and self._is_serving:
            self._end_job_soon()
        while not (self.has_ended() or self._is_job_ending):
            await asyncio.sleep(POLL_S)
        if not self._is_job_ending:
            atexit.unregister(self._at_exit)

    def _run(self) -> None:
        with self._connection:
            try:
                with watching_links(self._world, self._on_lost_link):
                    self._serve()
            except Exception as error:
                rank.report_failure(self._connection, error)
                if self._is_serving or not isinstance(error, TokenloomError):  # the others would wait for ever
                    self._end_job_soon()
            self._is_serving = False
        _give_back_memory()

    def _serve(self) -> None:
        serve = rank.prepare(self._connection, self._world, rank.load_model, is_spawned=False)
        self._is_serving = True
        serve()

    def _on_lost_link(self, cause: str) -> None:
        """Ends the job, and disconnects so that the supervisor notices. The rank's own thread is stuck in MPI."""
        self._lost_link = cause
        self._end_job_soon()
        self._disconnect()
        if not self.is_leader:  # the leader's supervisor reports it
            logger.error("Rank %d %s", self._world.rank, cause)

    def _end_job_soon(self) -> None:
        """Has the job ended in a moment, or when the program exits if that comes first."""
        self._is_job_ending = True
        timer = threading.Timer(ABORT_DELAY_S, self._end_job)
        timer.daemon = True
        timer.start()

    def _end_job(self) -> None:
        if self._lost_link:
            end_this_host()
        self._world.abort()

    def _disconnect(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _at_exit(self) -> None:
        """Ends the rank when a script exits without a shutdown. It must run before MPI is finalised."""
        self._is_exiting = True
        self._disconnect()
        if not self._is_job_ending:
            self._thread.join()
        if self._is_job_ending:
            self._end_job()


def _give_back_memory() -> None:
    """Returns the model's GPU memory to the driver, because a later executor sizes its pool from what is free."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
