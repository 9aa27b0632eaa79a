"""Lets launched ranks know that one has exited, so that they do not wait for it to join their next executor."""

import atexit
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tokenloom.workers.distributed.failed_exit import abort_job

logger = logging.getLogger("tokenloom")

FAREWELL_TAG = 3  # beside the tags of `ProcessGroup`, whose communicators carry it
POLL_S = 0.25


class Departures:
    """Sends a farewell at exit to each rank with which this one has been in a group, and listens for theirs."""

    def __init__(self) -> None:
        self._peers: dict[int, tuple[Any, int]] = {}  # by rank in the job: a shared communicator, and the rank in it
        self._gone: set[int] = set()

    def note_group(self, mpi: Any, communicator: Any, members: Sequence[int]) -> None:
        """Notes that this rank is in a group. `members` are ranks of the job, in the group's order."""
        if not self._peers:
            atexit.register(self._say_farewell, mpi, os.getpid())
        for place, member in enumerate(members):
            if place != communicator.rank:
                self._peers.setdefault(member, (communicator, place))

    @contextmanager
    def awaiting(self, mpi: Any, members: Sequence[int]) -> Iterator[None]:
        """Aborts the job if a member exits while the code within waits for it, in a call that nothing else can end."""
        is_done = threading.Event()

        def watch() -> None:
            gone: set[int] = set()
            while not is_done.wait(POLL_S):
                if gone:  # as of the last poll, since a member that has joined may exit before the call returns here
                    logger.error("Rank %d has exited, so it cannot take part in another executor", min(gone))
                    abort_job(mpi)
                gone = self._listen().intersection(members)

        (watcher := threading.Thread(target=watch, name="tokenloom-departures", daemon=True)).start()
        try:
            yield
        finally:
            is_done.set()
            watcher.join()

    def _listen(self) -> set[int]:
        """Receives the farewells that have come, and returns all ranks that are known to have exited."""
        for member, (communicator, place) in self._peers.items():
            if member not in self._gone and (farewell := communicator.Improbe(place, FAREWELL_TAG)):
                farewell.Recv(bytearray())
                self._gone.add(member)
        return self._gone

    def _say_farewell(self, mpi: Any, owner_pid: int) -> None:
        if os.getpid() == owner_pid and not mpi.Is_finalized():
            for member in self._peers.keys() - self._listen():
                communicator, place = self._peers[member]
                communicator.Send(b"", place, FAREWELL_TAG)


departures = Departures()
