"""Lets a client end its request early with a second one, which has the same id and the input `stop`."""

import asyncio
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from tokenloom.text.generation import Generation

Sender = tuple[Hashable, ...]  # where a request came from, widest part first: the transport, a peer, perhaps a stream


class Stop:
    """Ends one request's generations, even if it is triggered before they have been made."""

    def __init__(self, request_id: str, sender: Sender) -> None:
        self.request_id, self.sender = request_id, sender
        self._generations: list[Generation] = []
        self._is_triggered = False

    async def attach(self, generations: list[Generation]) -> None:
        self._generations = generations
        if self._is_triggered:
            await self.trigger()

    async def trigger(self) -> None:
        self._is_triggered = True
        for generation in self._generations:
            await generation.stop()


class Stops:
    """Holds the stops of the open requests, by id."""

    def __init__(self) -> None:
        self._by_id: dict[str, set[Stop]] = {}
        self._triggering = set[asyncio.Task[None]]()

    @contextmanager
    def listening(self, stop: Stop) -> Iterator[None]:
        (stops := self._by_id.setdefault(stop.request_id, set())).add(stop)
        try:
            yield
        finally:
            stops.remove(stop)
            if not stops:
                del self._by_id[stop.request_id]

    def trigger_soon(self, request_id: str, sender: Sender) -> None:
        """Ends the sender's own requests of this id. Clients choose their ids, so many may have chosen the same.

        It does not wait for that, since upstream's clients expect the reply to a stop before those that it causes.
        """
        for stop in self._by_id.get(request_id, ()):
            if stop.sender[: len(sender)] == sender:
                self._triggering.add(task := asyncio.create_task(stop.trigger()))
                task.add_done_callback(self._triggering.discard)
