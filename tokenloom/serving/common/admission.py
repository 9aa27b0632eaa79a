"""Counts the open calls of one port and the memory of their bodies, and can end any of them with an error."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tokenloom.api.errors import QueueFullError, ShutdownError, TokenloomError

SMALL_BYTES = 2**16  # a call that holds no more is never turned away for its memory


class Admission:
    """Admits calls up to a number, and their bodies up to a size in all.

    Where there is no room, calls that wait for their clients give way, the longest silent first. So stalled uploads
    shut nobody out, and a call that is being answered is never ended for another.
    """

    def __init__(self, max_calls: int, max_bytes: int) -> None:
        self._max_calls, self._max_bytes, self._num_bytes = max_calls, max_bytes, 0
        self._open: set[Ticket] = set()
        self._waiting: dict[Ticket, None] = {}  # the longest silent first

    @asynccontextmanager
    async def admit(self) -> AsyncIterator["Ticket"]:
        """Holds a place for a call. If the call is ended, whatever the block awaits raises the reason."""
        if len(self._open) >= self._max_calls:
            full = QueueFullError(f"{self._max_calls} calls are open, which is the limit that --max-connections sets")
            if not self._waiting:
                raise full
            self._end(next(iter(self._waiting)), full)
        self._open.add(ticket := Ticket())
        try:
            async with ticket.deadline:
                yield ticket
        except TimeoutError:
            if ticket.reason is None:
                raise
            raise ticket.reason from None
        finally:
            self._forget(ticket)
            ticket.has_ended.set()

    def set_waiting(self, ticket: "Ticket", is_waiting: bool) -> None:
        """Notes that from now on the call waits for its client, or that it does not."""
        self._waiting.pop(ticket, None)
        if is_waiting and ticket in self._open:
            self._waiting[ticket] = None

    def hold(self, ticket: "Ticket", num_bytes: int) -> None:
        """Counts more of a call's body, or raises QueueFullError if no room can be made for it."""
        while self._num_bytes + num_bytes > self._max_bytes and ticket.num_bytes + num_bytes > SMALL_BYTES:
            full = QueueFullError(f"The bodies of the open calls have reached --max-upload-bytes={self._max_bytes}")
            stalled = (each for each in self._waiting if each.num_bytes > SMALL_BYTES and each is not ticket)
            if (oldest := next(stalled, None)) is None:
                raise full
            self._end(oldest, full)
        self._count(ticket, num_bytes)

    def release(self, ticket: "Ticket", num_bytes: int) -> None:
        """Stops counting a part of what a call holds. The end of the call releases the rest."""
        self._count(ticket, -num_bytes)

    @property
    def open_calls(self) -> list["Ticket"]:
        return list(self._open)

    def end_all(self) -> None:
        for ticket in self.open_calls:
            self._end(ticket, ShutdownError("The server has shut down before the call ended"))

    def _end(self, ticket: "Ticket", reason: TokenloomError) -> None:
        ticket.reason = reason
        ticket.deadline.reschedule(0)
        self._forget(ticket)

    def _forget(self, ticket: "Ticket") -> None:
        self.release(ticket, ticket.num_bytes)
        self._open.discard(ticket)
        self._waiting.pop(ticket, None)

    def _count(self, ticket: "Ticket", num_bytes: int) -> None:
        if ticket in self._open:
            ticket.num_bytes += num_bytes
            self._num_bytes += num_bytes


class Ticket:
    """Stands for one admitted call."""

    def __init__(self) -> None:
        self.num_bytes = 0
        self.deadline = asyncio.timeout(None)  # moved into the past to end the call
        self.reason: TokenloomError | None = None
        self.has_ended = asyncio.Event()
