"""Changes to the set of reusable KV blocks, for routers that place requests by prefix."""

from msgspec import Struct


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
    """The cache has been created, with this many blocks."""

    num_blocks_per_cache_level: list[int]


class KVCacheStoredData(Struct, tag=True):
    """These blocks have become reusable. They follow the block `parent_hash`, or start a prompt if that is None."""

    parent_hash: int | None
    blocks: list[KVCacheStoredBlockData]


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
