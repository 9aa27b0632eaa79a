"""The generations of one client's call, merged into one stream."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress

from tokenloom.api.errors import QueueFullError, ShutdownError, TokenloomError
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.serving.common.metrics import Metrics, Stopwatch
from tokenloom.text.generation import Generation, Update

MAX_UNREAD = 2**18  # tokens and log probs

_running: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly


class ClientCall:
    """It lasts as long as the task that made it, so a client that goes away cancels it whatever that task was doing.

    Its own task follows the executor, so stop strings act and memory stays bounded however slowly the client reads.
    """

    def __init__(self, executor: AsyncExecutor, metrics: Metrics, protocol: str, generations: list[Generation]) -> None:
        self._executor, self._metrics, self._protocol, self._generations = executor, metrics, protocol, generations
        self._unread, self._weight = deque[tuple[int, Update]](), 0
        self._has_news, self._is_abandoned = asyncio.Event(), asyncio.Event()
        self._error: Exception | None = None
        self._started_s, self._num_finished = time.monotonic(), 0
        self._task, owner = asyncio.create_task(self._run()), asyncio.current_task()
        assert owner is not None
        owner.add_done_callback(lambda _: self._is_abandoned.set())
        _running.add(self._task)
        self._task.add_done_callback(_running.discard)

    async def wait_for_first(self) -> None:
        await self._has_news.wait()
        if self._error:
            raise self._error

    async def __aiter__(self) -> AsyncIterator[tuple[int, Update]]:
        """Each update with the index of its generation. An error comes after what was made before it."""
        num_open = len(self._generations)
        while num_open:
            while not self._unread:
                if self._error:
                    raise self._error
                self._has_news.clear()
                await self._has_news.wait()
            index, update = self._unread.popleft()
            self._weight, num_open = self._weight - _weigh(update), num_open - update.is_final
            yield index, update

    async def _run(self) -> None:
        try:
            ids = await self._executor.enqueue_requests(generation.request for generation in self._generations)
        except TokenloomError as error:
            self._fail(error)
        else:
            canceller = asyncio.create_task(self._cancel_when_abandoned(ids))
            await asyncio.gather(*(self._follow(index, request_id) for index, request_id in enumerate(ids)))
            canceller.cancel()
        outcome = "finished" if self._num_finished == len(self._generations) else "cancelled"
        self._metrics.calls.labels(self._protocol, "error" if self._error else outcome).inc()

    async def _follow(self, index: int, request_id: int) -> None:
        generation = self._generations[index]
        stopwatch = Stopwatch(self._metrics, self._started_s, len(generation.prompt))
        try:
            async for update in generation.updates(self._executor, request_id):
                if self._is_abandoned.is_set():
                    continue
                if any(delta.finish_reason == "cancelled" for delta in update.deltas):
                    self._fail(ShutdownError("The server has shut down"))
                elif self._weight > MAX_UNREAD and len(self._unread) > 2 * len(self._generations):  # not just one step
                    self._fail(QueueFullError(f"The client has left over {MAX_UNREAD} tokens unread"))
                else:
                    self._unread.append((index, update))
                    self._weight += _weigh(update)
                    self._has_news.set()
                    self._num_finished += update.is_final
                if update.deltas:
                    stopwatch.note_token(update.deltas[0].index)
        except Exception as error:
            self._fail(error)

    async def _cancel_when_abandoned(self, ids: list[int]) -> None:
        await self._is_abandoned.wait()
        with suppress(ShutdownError):
            await asyncio.gather(*map(self._executor.cancel_request, ids))

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._has_news.set()
        self._is_abandoned.set()


def _weigh(update: Update) -> int:
    return sum(len(delta.token_ids) + sum(map(len, delta.logprobs)) for delta in update.deltas)
