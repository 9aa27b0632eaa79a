"""Decides whether a new request goes to the ranks, waits while their weights change, or is turned away."""

import asyncio

from tokenloom.executor.mail import OpenRequest

ASLEEP = "The executor is asleep: call wake_up() first"


class Door:
    """Holds new requests back while it is shut, and tells when all earlier ones have ended."""

    def __init__(self) -> None:
        self.held: dict[int, OpenRequest] = {}  # by id
        self.is_sleeping = False  # as of its last opening. While it is open, every new request then gets ASLEEP
        self._drained: asyncio.Event | None = None

    @property
    def is_shut(self) -> bool:
        return self._drained is not None

    def shut(self, num_open: int) -> asyncio.Event:
        """Returns the event that is set once the `num_open` requests that there are now have ended."""
        self._drained = asyncio.Event()
        self._note(num_open)
        return self._drained

    def open(self, is_sleeping: bool) -> list[OpenRequest]:
        """Returns the requests that have been held."""
        held, self.held, self._drained, self.is_sleeping = self.held, {}, None, is_sleeping
        return list(held.values())

    def note_end(self, request_id: int, num_open: int) -> None:
        """Notes that a request has ended, and left `num_open`, held ones included."""
        self.held.pop(request_id, None)
        self._note(num_open)

    def _note(self, num_open: int) -> None:
        if self._drained and num_open == len(self.held):
            self._drained.set()
