"""Tells Dynamo's router which prefixes the KV cache holds."""

from typing import Any, Protocol

from cachetools import LRUCache

from tokenloom.api.kv_events import KVCacheCreatedData, KVCacheRemovedData, KVCacheStoredData, hash_salt
from tokenloom.executor.kv_event_log import KvEventLog

MAX_SALT_BYTES, BYTES_AN_ENTRY = 2**24, 200


class Publisher(Protocol):
    """The part of Dynamo's `KvEventPublisher` that is used."""

    def publish_batch(self, events: list[dict[str, Any]], /) -> None: ...


class KvPublisher:
    """Translates the executor's events.

    Dynamo's router hashes a block's tokens itself, with the adapter's name and the salt's text, and knows our hashes
    only as the names of blocks. It takes only full blocks.
    """

    def __init__(self, log: KvEventLog, adapters: dict[str, int]) -> None:
        self._log = log
        self._lora_names = {task_id: name for name, task_id in adapters.items()}
        self._salts = LRUCache[int, str](MAX_SALT_BYTES, lambda salt: min(BYTES_AN_ENTRY + len(salt), MAX_SALT_BYTES))
        self._published: set[int] = set()

    def note_salt(self, salt: str, cache_salt_id: int) -> None:
        """Remembers the text of a request's salt, of which events have only a hash."""
        self._salts[hash_salt(cache_salt_id)] = salt

    async def run(self, publisher: Publisher) -> None:
        """Publishes the cache's changes until the executor stops."""
        async for events in self._log.subscribe():
            batch = []
            for event in events:
                match event.data:
                    case KVCacheCreatedData():  # after a restart of the ranks, or before a snapshot
                        batch += self._removed(list(self._published))
                    case KVCacheRemovedData(block_hashes):
                        batch += self._removed(block_hashes)
                    case KVCacheStoredData() as stored:
                        batch += self._stored(stored)
            if batch:
                publisher.publish_batch(batch)

    def _removed(self, block_hashes: list[int]) -> list[dict[str, Any]]:
        known = [each for each in block_hashes if each in self._published]
        self._published.difference_update(known)
        return [{"type": "removed", "block_hashes": list(map(_signed, known))}] if known else []

    def _stored(self, stored: KVCacheStoredData) -> list[dict[str, Any]]:
        size, parent = self._log.tokens_per_block, stored.parent_hash
        blocks = [block for block in stored.blocks if len(block.tokens) == size]
        salt = None if stored.salt_hash is None else self._salts.get(stored.salt_hash)
        is_orphan = parent is not None and parent not in self._published
        if not blocks or is_orphan or (salt is None and stored.salt_hash is not None):
            return []  # without its salt, a block would draw requests that may not reuse it
        self._published.update(block.block_hash for block in blocks)
        event = {
            "type": "stored",
            "token_ids": [token.token_id for block in blocks for token in block.tokens],
            "num_block_tokens": [size] * len(blocks),
            "block_hashes": [_signed(block.block_hash) for block in blocks],
            "parent_hash": None if parent is None else _signed(parent),
            "lora_name": None if (task_id := blocks[0].lora_id) is None else self._lora_names[task_id],
            "cache_salt": salt,
        }
        return [event]


def _signed(block_hash: int) -> int:
    return (block_hash + 2**63) % 2**64 - 2**63
