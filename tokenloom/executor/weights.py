"""Changes what the ranks hold: it updates their weights, puts them to sleep and wakes them, one call at a time.

An update is a check, a sleep and a waking with the new weights. So the ranks never hold two versions, and after a
crash at any point they restart in a state that this class knows.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from tokenloom.api.errors import ModelError, TokenloomError
from tokenloom.executor.delivery import Delivery
from tokenloom.executor.launch.model_keeper import ModelKeeper
from tokenloom.executor.updates import WeightSource, WeightUpdate
from tokenloom.messages.control import CheckWeights, Sleep, WakeUp


class WeightChanger:
    """Carries out `update_weights`, `sleep` and `wake_up`, and notes their outcome in the keeper for a restart."""

    def __init__(self, delivery: Delivery, keeper: ModelKeeper) -> None:
        self._delivery, self._keeper = delivery, keeper
        self._lock = asyncio.Lock()
        self._change: asyncio.Task[None] | None = None

    async def update(self, source: WeightSource) -> None:
        async with self._door_shut() as drained:
            update = source if isinstance(source, WeightUpdate) else await asyncio.to_thread(WeightUpdate, source)
            try:
                await asyncio.to_thread(self._keeper.complete, update)
                await drained.wait()
                await self._check(update, is_strict=not update.has_own_config)
            except TokenloomError:
                update.close()
                raise
            if self._keeper.is_asleep:
                self._keeper.set_update(update)
            else:
                await self._run_uncancelled(self._swap(update))

    async def sleep(self) -> None:
        async with self._door_shut() as drained:
            if not self._keeper.is_asleep:
                await drained.wait()
                await self._check(self._keeper.update)  # or the ranks would drop what they cannot get back
                await self._run_uncancelled(self._sleep())

    async def wake_up(self) -> None:
        async with self._door_shut():
            if self._keeper.is_asleep:
                await self._run_uncancelled(self._wake_up(self._keeper.update))

    @asynccontextmanager
    async def _door_shut(self) -> AsyncIterator[asyncio.Event]:
        """Waits for earlier calls, and then holds new requests back until the block, and any change in it, has ended.

        It yields the event that is set once the requests that are already open have ended.
        """
        await self._lock.acquire()
        try:
            yield self._delivery.shut_door()
        finally:
            if self._change and not self._change.done():  # the call has been cancelled
                self._change.add_done_callback(lambda _: self._reopen_door())
            else:
                self._reopen_door()

    def _reopen_door(self) -> None:
        self._change = None
        self._delivery.open_door(is_sleeping=self._keeper.is_asleep)
        self._lock.release()

    async def _run_uncancelled(self, change: Coroutine[Any, Any, None]) -> None:
        """Runs a change so that it goes on to its end even if the call is cancelled."""
        self._change = asyncio.create_task(change, name="tokenloom-weights")
        await asyncio.shield(self._change)

    async def _swap(self, update: WeightUpdate) -> None:
        """Has the ranks drop their weights and load the update. If that fails, they load the old ones again."""
        await self._sleep()
        try:
            await self._wake_up(update)
        except TokenloomError as error:
            update.close()
            try:
                await self._wake_up(self._keeper.update)
            except ModelError as second:
                raise ModelError(f"{error}. The executor is asleep, as its old weights are lost: {second}") from None
            raise

    async def _check(self, update: WeightUpdate | None, is_strict: bool = False) -> None:
        """Raises unless the ranks could wake up with this update. None stands for the model's own weights."""
        await self._tell_ranks(lambda model: CheckWeights(model, is_strict), update)

    async def _sleep(self) -> None:
        await self._delivery.control(Sleep())
        self._keeper.is_asleep = True

    async def _wake_up(self, update: WeightUpdate | None) -> None:
        await self._tell_ranks(WakeUp, update)
        self._keeper.is_asleep = False
        self._keeper.set_update(update)

    async def _tell_ranks(self, request: Callable[[Any], CheckWeights | WakeUp], update: WeightUpdate | None) -> None:
        """Sends a request about the model with this update. An error names the user's source, and not our folder."""
        try:
            model = await asyncio.to_thread(self._keeper.identity_with, update)
            await self._delivery.control(request(model))
        except TokenloomError as error:
            message = str(error).replace(str(update.folder), update.label) if update else str(error)
            raise type(error)(message) from None
