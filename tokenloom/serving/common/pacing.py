"""Keeps large work from holding the event loop: it is cut into slices, or goes to a thread."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
S = TypeVar("S", bound=Sequence[Any])

SLICE_S = 0.005
MAX_INLINE_SIZE = 4000  # characters or tokens, which take about a millisecond
LANE_SIZES = 2**15, 2**18  # the largest work of each thread but the last


class Pacer:
    """Shares one event loop's time among the calls.

    Work in Python calls `pause` between its parts. Work that cannot be cut goes through `offload`, and must not hold
    the GIL for long in one call, since that stops the loop just as well.
    """

    def __init__(self) -> None:
        self._started_s: float | None = None  # when paced work began in this turn of the loop
        self._queue = asyncio.Lock()
        self._lanes = [ThreadPoolExecutor(1, "tokenloom-text") for _ in range(len(LANE_SIZES) + 1)]

    @property
    def is_spent(self) -> bool:
        """Whether this turn of the loop has had its slice of work."""
        return self._started_s is not None and time.monotonic() - self._started_s > SLICE_S

    async def pause(self) -> None:
        """Returns at once while the slice lasts. After that, callers go on one by one, in later turns of the loop."""
        if self.is_spent:
            async with self._queue:
                await asyncio.sleep(0)
        if self._started_s is None:
            self._started_s = time.monotonic()
            asyncio.get_running_loop().call_soon(self._end_turn)

    async def slices(self, items: S, size: int) -> AsyncIterator[S]:
        """Yields the items `size` at a time, with a pause before each slice."""
        for start in range(0, len(items), size):
            await self.pause()
            yield items[start : start + size]  # type: ignore[misc]

    async def offload(self, size: int, work: Callable[[], T]) -> T:
        """Runs `work`, on a thread if it is large. `size` estimates it, in characters or tokens to handle.

        Each order of size has a thread of its own, so that short work never waits behind long work.
        """
        if size > MAX_INLINE_SIZE:
            return await asyncio.wrap_future(self._lanes[bisect_left(LANE_SIZES, size)].submit(work))
        await self.pause()
        return work()

    def _end_turn(self) -> None:
        self._started_s = None
