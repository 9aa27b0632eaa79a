"""Changes to the set of reusable KV blocks, for routers that place requests by prefix.

The hashes are public: they are the same in every process and on every machine, and a later release must keep them.
"""

import hashlib
import struct
from collections.abc import Sequence

from msgspec import Struct


def hash_block(parent_hash: int, tokens: Sequence[int]) -> int:
    """Returns the hash of a block. That of a prompt's first follows 0, or the salt's hash if it has a salt."""
    return hash_bytes(parent_hash.to_bytes(8, "little") + pack_tokens(tokens))


def hash_salt(cache_salt_id: int) -> int:
    """Returns what events show of a salt, since whoever had the id itself could reuse its blocks."""
    return hash_bytes(b"salt:" + cache_salt_id.to_bytes(8, "little"))


def hash_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}i", *tokens)


class UniqueToken(Struct):
    token_id: int
    token_extra_id: int = 0


class KVCacheStoredBlockData(Struct):
    block_hash: int
    tokens: list[UniqueToken]
    priority: int
    lora_id: int | None = None
    cache_level: int = 0


class KVCacheEventDiffInt(Struct):
    old_value: int
    new_value: int


class KVCacheCreatedData(Struct, tag=True):
    """The cache has been created, with this many blocks. It is empty, whatever earlier events have said."""

    num_blocks_per_cache_level: list[int]


class KVCacheStoredData(Struct, tag=True):
    """These blocks have become reusable. They follow the block `parent_hash`, or start a prompt if that is None."""

    parent_hash: int | None
    blocks: list[KVCacheStoredBlockData]  # the last has fewer tokens than a block holds, if a sequence ended in it
    salt_hash: int | None = None  # `hash_salt` of the `cache_salt_id` that a request needs to reuse them


class KVCacheRemovedData(Struct, tag=True):
    """These blocks can no longer be reused."""

    block_hashes: list[int]


class KVCacheUpdatedData(Struct, tag=True):
    """A reusable block's retention priority has changed."""

    block_hash: int
    priority: KVCacheEventDiffInt | None = None
    cache_level: KVCacheEventDiffInt | None = None


KVCacheEventData = KVCacheCreatedData | KVCacheStoredData | KVCacheRemovedData | KVCacheUpdatedData


class KVCacheEvent(Struct):
    event_id: int
    data: KVCacheEventData
    window_size: int
    attention_dp_rank: int | None = None
