"""Lets a launched program reach its copies on the other ranks, apart from any executor."""

import atexit
import logging
import os
import reprlib
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.workers.distributed.launcher import current_launch
from tokenloom.workers.distributed.process_group import ProcessGroup

EXECUTOR, BROADCAST, EXIT = b"executor", b"broadcast", b"exit"  # what rank 0 summons the others for


def rank() -> int:
    return launch.rank if (launch := current_launch()) else 0


def world_size() -> int:
    return launch.size if (launch := current_launch()) else 1


def broadcast(value: Any, root: int) -> Any:
    """Returns rank `root`'s value, which must be plain data, once every rank has made this call."""
    if not 0 <= root < world_size():
        raise InvalidArgumentError(f"root={root}: this job has {world_size()} rank(s)")
    if world_size() == 1:
        return value
    try:
        data = msgspec.msgpack.encode(value if rank() == root else None)
    except TypeError as error:
        raise InvalidArgumentError(f"{reprlib.repr(value)} cannot be broadcast, only plain data: {error}") from None
    summons.meet(BROADCAST)
    if not (sent := _group().exchange(data, bytes)[root]):
        raise InvalidArgumentError(f"root={root}: that rank has left the program, and only serves")
    return value if rank() == root else msgspec.msgpack.decode(sent)


class Summons:
    """Lets the other ranks leave a launched program to rank 0, and still take part in its executors and broadcasts.

    Rank 0 sends them a summons before each thing that all ranks do together, and a last one when it exits.
    """

    def __init__(self) -> None:
        self._is_in_use = False
        self._has_left = False  # this rank has left the program, and only answers summonses
        self._is_over = False  # rank 0 has exited

    def begin(self) -> None:
        """Puts summonses in use, if the job has several ranks. All of those call this at the same point."""
        if world_size() > 1 and not self._is_in_use:
            self._is_in_use = True
            if _group().rank == 0:
                atexit.register(self._dismiss, os.getpid())

    def meet(self, purpose: bytes) -> None:
        """Sends a summons, or on another rank waits for it. A rank that is dismissed instead exits."""
        if self._is_in_use and rank() == 0:
            _group().announce(purpose)()
        elif self._is_in_use and not self._has_left and self._next() == EXIT:
            raise SystemExit

    def leave_unless_leader(self, join_executor: Callable[[], object]) -> None:
        """Returns on rank 0. Another rank answers its summonses from here on, and exits when it does."""
        if not self._is_in_use or rank() == 0:
            return
        self._has_left, executors = True, []
        while (purpose := self._next()) != EXIT:
            if purpose == EXECUTOR:
                executors.append(join_executor())  # kept, since dropping one would wait for its end
            else:
                _group().exchange(b"", bytes)
        logging.getLogger("asyncio").disabled = True  # it would report an exit from within a task as a failure
        raise SystemExit

    def _next(self) -> bytes:
        """Waits for the next summons, and returns its purpose."""
        purpose = EXIT if self._is_over else bytes(_group().listen())
        self._is_over = purpose == EXIT
        return purpose

    def _dismiss(self, owner_pid: int) -> None:
        if os.getpid() == owner_pid and not _group().is_finalized():
            _group().announce(EXIT)()


summons = Summons()


@cache
def _group() -> ProcessGroup:
    return ProcessGroup(current_launch())
