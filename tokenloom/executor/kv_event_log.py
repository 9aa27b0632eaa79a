"""Keeps KV cache events for any number of subscribers, and brings one that is late or has fallen behind up to date."""

import asyncio
from array import array
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from tokenloom.api.errors import ShutdownError, TokenloomError
from tokenloom.api.kv_events import (
    KVCacheCreatedData,
    KVCacheEvent,
    KVCacheRemovedData,
    KVCacheStoredBlockData,
    KVCacheStoredData,
    KVCacheUpdatedData,
    UniqueToken,
)
from tokenloom.executor.waiting import ANY, Timeout, Waiters, deadline_after

EVENTS_PER_BATCH = 32  # so that a long backlog or a large snapshot does not hold the event loop


class _Block(NamedTuple):
    """A reusable block, without the object that an event has for each token."""

    hash: int
    parent_hash: int | None
    tokens: "array[int]"
    priority: int
    lora_id: int | None
    salt_hash: int | None

    def as_stored(self) -> KVCacheStoredData:
        block = KVCacheStoredBlockData(self.hash, list(map(UniqueToken, self.tokens)), self.priority, self.lora_id)
        return KVCacheStoredData(self.parent_hash, [block], self.salt_hash)


class KvEventLog:
    """Keeps the newest KV cache events for `get_latest_events` and for subscribers, and drops the oldest when full.

    It also follows which blocks the events leave in the cache, so that it can give a subscriber a snapshot.
    """

    def __init__(self, max_size: int, tokens_per_block: int) -> None:
        self.tokens_per_block = tokens_per_block
        self._untaken = deque[KVCacheEvent](maxlen=max_size)  # for `get_latest_events`
        self._history = deque[KVCacheEvent](maxlen=max_size)  # for subscribers
        self._num_events = 0  # those that have left the history included
        self._created: KVCacheEvent | None = None
        self._blocks: dict[int, _Block] = {}  # by hash. A block is stored after its parent, and removed with it
        self._waiters = Waiters()

    def put(self, event: KVCacheEvent) -> None:
        self._untaken.append(event)
        self._history.append(event)
        self._num_events += 1
        self._apply(event)
        self._waiters.wake(ANY)

    def close(self) -> None:
        """Ends every wait and every subscription, once the events so far have been read."""
        self._waiters.close()

    def require_events(self) -> None:
        if not self._history.maxlen:
            raise TokenloomError("KV cache events are off: set KvCacheConfig.event_buffer_max_size")

    async def get_latest_events(self, timeout_ms: Timeout = None) -> list[KVCacheEvent]:
        """Waits for at least one event, or for the timeout, and takes those that no earlier call has taken."""
        self.require_events()
        if self._waiters.is_closed and not self._untaken:
            raise ShutdownError("The executor has stopped, so no more KV cache events will come")
        await self._waiters.wait(ANY, lambda: self._untaken, deadline_after(timeout_ms, per_second=1000))
        events = list(self._untaken)
        self._untaken.clear()
        return events

    def subscribe(self) -> AsyncGenerator[list[KVCacheEvent], None]:
        """Yields batches of events until the executor stops. It takes none away from other readers.

        It starts with a snapshot: a `KVCacheCreatedData`, then a `KVCacheStoredData` for each block in the cache. A
        subscriber that falls behind by more than `event_buffer_max_size` events gets another in place of those.
        """
        self.require_events()
        return self._batches()

    async def _batches(self) -> AsyncGenerator[list[KVCacheEvent], None]:
        num_read = 0
        while num_new := await self._count_new(num_read):
            can_go_on = num_read and num_new <= len(self._history)
            events = self._newest(num_new) if can_go_on else self._snapshot()
            num_read = self._num_events
            while batch := list(islice(events, EVENTS_PER_BATCH)):
                yield batch
                await asyncio.sleep(0)

    async def _count_new(self, num_read: int) -> int:
        """Waits for events beyond the first `num_read`, and counts them. It returns 0 once no more will come."""
        await self._waiters.wait(ANY, lambda: self._num_events > num_read, None)
        return self._num_events - num_read

    def _newest(self, count: int) -> Iterator[KVCacheEvent]:
        return reversed(list(islice(reversed(self._history), count)))

    def _snapshot(self) -> Iterator[KVCacheEvent]:
        """Yields events that describe the cache as it is when the first is taken. All have the newest event's id."""
        assert self._created is not None
        created, blocks = replace(self._created, event_id=self._history[-1].event_id), list(self._blocks.values())
        yield created
        for block in blocks:
            yield replace(created, data=block.as_stored())

    def _apply(self, event: KVCacheEvent) -> None:
        """Changes the record of the cache's blocks as an event says."""
        match event.data:
            case KVCacheCreatedData():
                self._created, self._blocks = event, {}
            case KVCacheStoredData(parent_hash, blocks, salt_hash):
                for each in blocks:
                    tokens = array("I", [token.token_id for token in each.tokens])
                    block = _Block(each.block_hash, parent_hash, tokens, each.priority, each.lora_id, salt_hash)
                    self._blocks[block.hash], parent_hash = block, block.hash
            case KVCacheRemovedData(block_hashes):
                for block_hash in block_hashes:
                    self._blocks.pop(block_hash, None)
            case KVCacheUpdatedData(block_hash, priority) if priority and block_hash in self._blocks:
                self._blocks[block_hash] = self._blocks[block_hash]._replace(priority=priority.new_value)
