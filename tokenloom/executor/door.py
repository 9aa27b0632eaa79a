"""Decides whether a new request goes to the ranks, waits while their weights change, or is turned away."""

import asyncio

from tokenloom.executor.open_request import OpenRequest

ASLEEP = "The executor is asleep: call wake_up() first"


class Door:
    """Holds new requests back while it is shut, and tells when all earlier ones have ended."""

    def __init__(self) -> None:
        self.held: dict[int, OpenRequest] = {}  # by id
        self.is_sleeping = False  # if so, an open door turns every new request away. It changes only in `open`
        self._drained: asyncio.Event | None = None

    @property
    def is_shut(self) -> bool:
        return self._drained is not None

    def shut(self, num_open: int) -> asyncio.Event:
        """Begins to hold requests back. The returned event is set once the `num_open` earlier ones have ended."""
        self._drained = asyncio.Event()
        self._set_if_drained(num_open)
        return self._drained

    def open(self, is_sleeping: bool) -> list[OpenRequest]:
        """Stops holding requests back, and returns those that have been held."""
        held, self.held = list(self.held.values()), {}
        self._drained, self.is_sleeping = None, is_sleeping
        return held

    def note_end(self, request_id: int, num_open: int) -> None:
        """Notes that a request has ended. `num_open` counts those that remain, held ones included."""
        self.held.pop(request_id, None)
        self._set_if_drained(num_open)

    def _set_if_drained(self, num_open: int) -> None:
        if self._drained and num_open == len(self.held):
            self._drained.set()
