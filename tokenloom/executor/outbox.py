"""Keeps responses and KV cache events until a caller takes them."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from datetime import timedelta
from itertools import chain
from numbers import Real
from typing import TypeVar

from tokenloom.api.errors import InvalidArgumentError, ShutdownError, TokenloomError
from tokenloom.api.kv_events import KVCacheEvent
from tokenloom.api.response import Response

T = TypeVar("T")
ANY = None


class _Waiters:
    """Lets tasks wait for a condition. They are woken by key, so that a response wakes only those who want it."""

    def __init__(self) -> None:
        self._futures: dict[Hashable, list[asyncio.Future[None]]] = {}
        self.is_closed = False

    async def wait(self, key: Hashable, is_met: Callable[[], object], deadline: float | None) -> None:
        """Waits until `is_met()`, the deadline or `close`, whichever comes first."""
        if is_met():
            return
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while not (is_met() or self.is_closed):
                    futures = self._futures.setdefault(key, [])
                    futures.append(future := asyncio.get_running_loop().create_future())
                    try:
                        await future
                    finally:
                        futures.remove(future)
                        if not futures:
                            del self._futures[key]

    def wake(self, key: Hashable) -> None:
        for future in self._futures.get(key, ()):
            if not future.done():
                future.set_result(None)

    def close(self) -> None:
        self.is_closed = True
        for key in self._futures:
            self.wake(key)


def deadline_after(timeout_s: float | None) -> float | None:
    """Returns the event loop's time at which a timeout ends, or None for no timeout."""
    if timeout_s is not None and not (isinstance(timeout_s, Real) and timeout_s == timeout_s):
        raise InvalidArgumentError(f"timeout={timeout_s!r}: expected a timedelta, a number or None")
    return None if timeout_s is None else asyncio.get_running_loop().time() + min(timeout_s, 1e8)


class Outbox:
    """Keeps the responses that `await_responses` has yet to take, by request id."""

    def __init__(self) -> None:
        self.last_id = 0
        self.failure: str | None = None  # why no more requests can be answered
        self._open: set[int] = set()
        self._ready: dict[int, list[Response]] = {}
        self._num_ready = 0
        self._waiters = _Waiters()

    def expect(self, request_id: int) -> None:
        """Notes that a request's responses will come here, so that `wait_for` waits for them."""
        self._open.add(request_id)

    def put(self, response: Response) -> None:
        request_id = response.request_id
        if ready := self._ready.get(request_id):
            ready.append(response)
        else:
            self._ready[request_id] = [response]
            self._waiters.wake(request_id)
        if not self._num_ready:
            self._waiters.wake(ANY)
        self._num_ready += 1
        if response.is_last:
            self._open.discard(request_id)

    def num_ready(self, request_id: int | None) -> int:
        return self._num_ready if request_id is None else len(self._ready.get(request_id, ()))

    async def take_all(self, deadline: float | None) -> list[Response]:
        """Waits for any response, or for the deadline, and takes all that are ready."""
        await self._waiters.wait(ANY, lambda: self._num_ready, deadline)
        ready, self._ready, self._num_ready = self._ready, {}, 0
        return list(chain.from_iterable(ready.values()))

    async def wait_for(self, request_id: int, deadline: float | None) -> None:
        """Waits until a request has a response or can get no more, or until the deadline."""
        await self._waiters.wait(
            request_id, lambda: request_id in self._ready or request_id not in self._open, deadline
        )

    def take(self, request_id: int) -> list[Response]:
        """Takes a request's ready responses. An id that is finished or unknown gets an error response."""
        responses = self._ready.pop(request_id, [])
        self._num_ready -= len(responses)
        if responses or request_id in self._open:
            return responses
        if 0 < request_id <= self.last_id:
            return [Response(request_id, f"ReqId {request_id} has already been processed and was terminated.")]
        return [Response(request_id, f"ReqId {request_id} was never issued by this executor.")]

    def discard(self, request_id: int) -> None:
        """Forgets a request, and the responses that it has had."""
        self._open.discard(request_id)
        self._num_ready -= len(self._ready.pop(request_id, ()))

    def close(self) -> None:
        self._waiters.close()


class EventBuffer:
    """Keeps the newest KV cache events, and drops the oldest when it is full."""

    def __init__(self, max_size: int) -> None:
        self._events = deque[KVCacheEvent](maxlen=max_size)
        self._waiters = _Waiters()

    def put(self, event: KVCacheEvent) -> None:
        self._events.append(event)
        self._waiters.wake(ANY)

    def require_events(self) -> None:
        if not self._events.maxlen:
            raise TokenloomError("KV cache events are off: set KvCacheConfig.event_buffer_max_size")

    async def get_latest_events(self, timeout_ms: float | timedelta | None = None) -> list[KVCacheEvent]:
        """Waits for at least one event, or for the timeout, and empties the buffer."""
        self.require_events()
        if self._waiters.is_closed and not self._events:
            raise ShutdownError("The executor has stopped, so no more KV cache events will come")
        timeout_s = (
            timeout_ms.total_seconds() if isinstance(timeout_ms, timedelta) else timeout_ms and timeout_ms / 1000
        )
        await self._waiters.wait(ANY, lambda: self._events, deadline_after(timeout_s))
        return drain(self._events)

    def close(self) -> None:
        self._waiters.close()


def drain(buffer: deque[T]) -> list[T]:
    """Empties a buffer, and returns what it held."""
    return [buffer.popleft() for _ in range(len(buffer))]
