"""Lets tasks wait for a condition until a deadline, and reads the timeouts that callers give."""

import asyncio
from collections.abc import Callable, Hashable
from contextlib import suppress
from datetime import timedelta
from numbers import Real

from tokenloom.api.errors import InvalidArgumentError

Timeout = timedelta | float | None

ANY = None  # the key of those who wait for whatever comes
LONGEST_WAIT_S = 1e8  # about three years, which any event loop's timers can hold


class Waiters:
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
        """Has those who wait under this key check their condition again."""
        for future in self._futures.get(key, ()):
            if not future.done():
                future.set_result(None)

    def close(self) -> None:
        self.is_closed = True
        for key in self._futures:
            self.wake(key)


def deadline_after(timeout: Timeout, *, per_second: int = 1) -> float | None:
    """Checks a caller's timeout, and returns the event loop's time at which it ends, or None for no timeout.

    A plain number is in units of which there are `per_second`.
    """
    if not isinstance(timeout, timedelta | Real | None) or timeout != timeout:  # only NaN differs from itself
        raise InvalidArgumentError(f"timeout={timeout!r}: expected a timedelta, a number or None")
    if timeout is None:
        return None
    if isinstance(timeout, timedelta):
        timeout, per_second = timeout.total_seconds(), 1
    return asyncio.get_running_loop().time() + min(timeout, LONGEST_WAIT_S * per_second) / per_second
