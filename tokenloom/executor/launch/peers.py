"""Lets a launched program reach its copies on the other ranks, apart from any executor."""

import atexit
import os
import reprlib
from functools import cache
from typing import Any

import msgspec

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.workers.distributed.launcher import current_launch
from tokenloom.workers.distributed.process_group import ProcessGroup

ANOTHER, NO_MORE = b"another", b"no more"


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
    sent = _group().exchange(data, bytes)[root]
    return value if rank() == root else msgspec.msgpack.decode(sent)


class Summons:
    """Tells the other ranks each time that rank 0 builds an executor, and when it exits.

    With that they can go on joining it after they have stopped running the program. All ranks make this together.
    """

    def __init__(self) -> None:
        self._group, self._is_over = _group(), False
        if self._group.rank == 0:
            atexit.register(self._dismiss, os.getpid())

    def send(self) -> None:
        self._group.announce(ANOTHER)()

    def wait(self) -> bool:
        """Waits for rank 0, and returns True if it builds another executor, or False if it has exited."""
        self._is_over = self._is_over or self._group.listen() == NO_MORE
        return not self._is_over

    def _dismiss(self, owner_pid: int) -> None:
        if os.getpid() == owner_pid and not self._group.is_finalized():
            self._group.announce(NO_MORE)()


@cache
def _group() -> ProcessGroup:
    return ProcessGroup(current_launch())
