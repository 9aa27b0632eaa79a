"""Runs the generations of one client's call, and merges their updates into one stream."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress

from tokenloom.api.errors import ShutdownError
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.serving.common.pacing import Pacer
from tokenloom.serving.common.usage import Usage
from tokenloom.text.generation import Generation, Update

MAX_UNREAD = 2**16  # tokens and log probs that are made ready before the client has read them

_running: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly


class ClientCall:
    """Enqueues a call's generations, and is the stream of their updates.

    It is cancelled when the task that made it ends, so a client that hangs up frees its requests whatever that task was
    doing. A task of its own follows the executor, so stop strings act while the client is a little behind.
    """

    def __init__(self, executor: AsyncExecutor, usage: Usage, pacer: Pacer, generations: list[Generation]) -> None:
        self._executor, self.usage, self._pacer = executor, usage, pacer
        self._num_generations = len(generations)
        self._unread, self._unread_size = deque[tuple[int, Update]](), 0
        self._has_room, self._turn = asyncio.Event(), asyncio.Lock()
        self._wakeup, self._is_abandoned = asyncio.Event(), asyncio.Event()
        self._error: Exception | None = None
        self._num_finished = 0
        self._task, owner = asyncio.create_task(self._run(generations)), asyncio.current_task()
        assert owner is not None
        owner.add_done_callback(lambda _: self._abandon())
        _running.add(self._task)
        self._task.add_done_callback(_running.discard)

    async def wait_for_first(self) -> None:
        """Waits for the first update, or raises the error that has come in its place."""
        await self._wakeup.wait()
        if self._error:
            raise self._error

    async def __aiter__(self) -> AsyncIterator[tuple[int, Update]]:
        """Yields each update with the index of its generation. An error is raised after the updates before it."""
        num_open = self._num_generations
        while num_open:
            while not self._unread:
                if self._error:
                    raise self._error
                self._wakeup.clear()
                await self._wakeup.wait()
            await self._pacer.pause()
            index, update = self._unread.popleft()
            self._unread_size, num_open = self._unread_size - _size_of(update), num_open - update.is_final
            if self._unread_size <= MAX_UNREAD // 2:
                self._has_room.set()
            yield index, update

    async def _run(self, generations: list[Generation]) -> None:
        """Enqueues the requests, follows each to its end, and counts the call's outcome."""
        try:
            ids = await self._executor.enqueue_requests([each.request for each in generations], as_one_call=True)
        except Exception as error:  # whatever it is, the client must not be left waiting
            self._fail(error)
        else:
            canceller = asyncio.create_task(self._cancel_when_abandoned(ids))
            following = asyncio.gather(*map(self._follow, range(len(ids)), generations, ids))
            del generations  # so that each goes when it ends, with the log probs of its prompt
            with self.usage.following(ids):
                await following
            canceller.cancel()
        outcome = "finished" if self._num_finished == self._num_generations else "cancelled"
        self.usage.end("error" if self._error else outcome)

    async def _follow(self, index: int, generation: Generation, request_id: int) -> None:
        """Queues one generation's updates for the client. Those of an abandoned call are read and dropped."""
        try:
            async for update in generation.updates(self._executor, request_id):
                if not self._is_abandoned.is_set():
                    self._queue(index, update)
                    self.usage.note_update(index, generation, update)
                if not update.is_final:
                    await self._wait_for_room()
                await self._wait_for_turn()  # also after the last, since freeing a long history is work too
        except Exception as error:
            self._fail(error)

    def _queue(self, index: int, update: Update) -> None:
        if any(delta.finish_reason == "cancelled" for delta in update.deltas):
            self._fail(ShutdownError("The server has shut down"))
            return
        self._unread.append((index, update))
        self._unread_size += _size_of(update)
        self._wakeup.set()
        self._num_finished += update.is_final

    async def _wait_for_room(self) -> None:
        while self._unread_size > MAX_UNREAD and not self._is_abandoned.is_set():
            self._has_room.clear()
            await self._has_room.wait()

    async def _wait_for_turn(self) -> None:
        if self._pacer.is_spent:
            async with self._turn:  # so that a wide call takes one place in the pacer's queue
                await self._pacer.pause()
        else:
            await self._pacer.pause()

    async def _cancel_when_abandoned(self, ids: list[int]) -> None:
        await self._is_abandoned.wait()
        with suppress(ShutdownError):
            await asyncio.gather(*map(self._executor.cancel_request, ids))

    def _fail(self, error: Exception) -> None:
        """Keeps the first error for the client, and has the call's other requests cancelled."""
        self._error = self._error or error
        self._wakeup.set()
        self._abandon()

    def _abandon(self) -> None:
        self._is_abandoned.set()
        self._has_room.set()


def _size_of(update: Update) -> int:
    """Returns how many tokens and log probs an update holds."""
    return sum(len(delta.token_ids) + sum(map(len, delta.logprobs)) for delta in update.deltas)
