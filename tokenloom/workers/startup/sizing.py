"""Decides how much a rank takes on: whether the weights fit, and the size of the batch and of the KV pool."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from msgspec.structs import replace
from tqdm import tqdm

from tokenloom.api.config import ExecutorConfig, KvCacheConfig
from tokenloom.api.errors import ModelError
from tokenloom.api.extensions import PeftCacheConfig
from tokenloom.api.model_info import ModelInfo
from tokenloom.kvcache.groups import form_groups, longest_chunk, longest_sequence, merged, room_for_longest
from tokenloom.messages.limits import MAX_DRAFT_TOKENS, STATES_PER_DRAFT_ROW, CacheGroup, Limits
from tokenloom.models.sharding import Shard
from tokenloom.models.spec import ModelSpec
from tokenloom.workers.kv_pool import KvPool, needs_of
from tokenloom.workers.startup.rank_device import RankDevice

DEFAULT_MAX_BATCH_SIZE = 256
DEFAULT_MAX_SEQ_LEN = 2048  # of a model that has no limit of its own
DEFAULT_MAX_BEAM_ROWS = 512  # each takes three vocabularies of floats
# Enough to keep the device busy, and few enough that streams do not stall for long.
HOST_MAX_NUM_TOKENS, GPU_MAX_NUM_TOKENS = 512, 8192
MIN_ENCODER_STEP = 1024  # tokens. Whole texts give nearly every step a size of its own, which costs a capture
GPU_MIN_CHUNK = 2048  # in a model with some full layers, a narrow window cuts a prompt no finer than this
HOST_FRACTION, GPU_FRACTION = 0.5, 0.9  # a worker shares the host's memory with its caller and everything else
HOST_FREE_TOKENS, HOST_CHEAP_TOKENS = 4, 12
DRAFT_POOL_SHARE = 8  # the draft model gets at most one byte in this many of the KV cache's
ADAPTER_HOST_BYTES, ADAPTER_FRACTION = 2**30, 0.02
GRAPH_BYTES = 2**30  # left free on a GPU
SAVED_STATES_PER_ROW = 3  # at most: near the end of a prompt, near that of its output, and at the very end
SPARE_STATE_SHARE = 4  # where states are few, one in this many is kept from the rows, for drafts and for saving

# What an error advises when memory runs out.
SMALLER_STEPS = "lower max_num_tokens or max_batch_size, or raise tensor_parallel_size"
SMALLER_POOL = "lower KvCacheConfig.free_gpu_memory_fraction"


class PoolSize(NamedTuple):
    """How much a KV pool holds. Its blocks have all layers, as the config counts them."""

    num_blocks: int
    num_states: int


def check_fit(model: str, num_bytes: int, rank_device: RankDevice, qualifier: str = "") -> None:
    """Refuses a model if `num_bytes`, one rank's share of its weights, would not fit the device."""
    if (needed := num_bytes * rank_device.num_sharers) > (free := rank_device.free_memory()):
        remedy = (
            f' on {rank_device.device}: raise tensor_parallel_size, or set device="cpu"' if rank_device.is_gpu else ""
        )
        raise ModelError(
            f"{model} is too large for memory: its weights take {qualifier}{_size(needed)}, and {_size(free)} is free"
            f"{remedy}"
        )


@contextmanager
def needing_memory(
    what: str, remedy: str, rank_device: RankDevice, kind: type[Exception] = ModelError
) -> Iterator[None]:
    """Turns running out of GPU memory into an error that says what needed it, and what to change."""
    try:
        yield
    except torch.OutOfMemoryError:
        held, free = _size(rank_device.gpu_memory_held()), _size(rank_device.free_memory())
        raise kind(f"{rank_device.device} has no room for {what}, with {held} held and {free} free: {remedy}") from None


def within_config(spec: ModelSpec, config: ExecutorConfig, model: str) -> tuple[ModelSpec, int]:
    """Returns the model with the narrower of its own windows and the config's, and the longest sequence allowed."""
    cache, max_seq_len = config.kv_cache_config, config.max_seq_len or spec.max_positions or DEFAULT_MAX_SEQ_LEN
    if (limit := spec.max_scaled_positions) and max_seq_len > limit:
        raise config.invalid("max_seq_len", f"{model} has only {limit} positions")
    if (spec.encoder or spec.is_bidirectional) and cache.max_attention_window:
        raise cache.invalid("max_attention_window", "a model with an encoder takes no window")
    if spec.is_bidirectional:  # a text is never chunked, so it must fit a step
        max_seq_len = min(max_seq_len, config.max_num_tokens or max_seq_len)
    return spec.with_windows(cache.window_of, max_seq_len), max_seq_len


def first_limits(shard: Shard, config: ExecutorConfig, rank_device: RankDevice, model: ModelInfo) -> Limits:
    """Returns the limits that the config implies. For now the pool is one block and one state: it gets what is left."""
    max_batch_size = config.max_batch_size or DEFAULT_MAX_BATCH_SIZE
    chunk = max(GPU_MAX_NUM_TOKENS if rank_device.is_gpu else HOST_MAX_NUM_TOKENS, config.max_beam_width)
    if model.is_encoder_only:
        max_num_tokens = config.max_num_tokens or max(chunk, MIN_ENCODER_STEP, model.max_seq_len)
    else:
        max_num_tokens = config.max_num_tokens or (chunk if config.enable_chunked_context else model.max_seq_len)
    beam_rows = max_num_tokens if config.max_batch_size else min(max_num_tokens, DEFAULT_MAX_BEAM_ROWS)
    num_rows = min(max_batch_size * config.max_beam_width, max(max_batch_size, beam_rows, config.max_beam_width))
    limits = Limits(
        model,
        max_batch_size,
        max_num_tokens,
        num_rows,
        num_blocks=1,
        pp_size=shard.pp_size,
        long_rope_after=shard.spec.long_rope_after,
        num_states=int(shard.spec.is_recurrent),
    )
    limits = _with_cache_groups(limits, shard.spec, config, GPU_MIN_CHUNK if rank_device.is_gpu else 0)
    if rank_device.is_gpu:
        return limits
    return replace(limits, num_free_tokens=HOST_FREE_TOKENS, num_cheap_tokens=HOST_CHEAP_TOKENS)


def as_draft(limits: Limits, target: Limits) -> Limits:
    """Returns a model's first limits as a draft model: with one cache group, and short of LongRoPE's border."""
    max_seq_len = min(limits.model.max_seq_len, target.model.max_seq_len)
    return replace(
        limits,
        model=replace(limits.model, max_seq_len=min(max_seq_len, limits.long_rope_after or max_seq_len)),
        num_rows=min(limits.max_batch_size * target.pp_size, target.num_rows),
        cache_groups=(CacheGroup(),),
        max_chunk=None,
        long_rope_after=None,
    )


def _with_cache_groups(limits: Limits, spec: ModelSpec, config: ExecutorConfig, min_chunk: int) -> Limits:
    """Adds the cache groups. They are merged if their windows would save less room than their padding takes."""
    shards = [Shard(spec, pp_size=limits.pp_size, pp_rank=pp_rank) for pp_rank in range(limits.pp_size)]
    stages = [needs_of(shard.kv_specs) for shard in shards]
    groups = form_groups(stages)
    choices = [
        replace(limits, cache_groups=each, max_chunk=longest_chunk(each, config.enable_chunked_context, min_chunk))
        for each in (groups, merged(groups))
    ]
    return min(choices, key=lambda each: room_for_longest(each, stages, config.kv_cache_config.tokens_per_block))


def with_kernels(limits: Limits, name: str) -> Limits:
    """Adds the name of the kernels, and whether steps overlap with them."""
    # The reference kernels read each batch back from the device, so overlap would only make them deliver later.
    can_overlap = name == "cuda" and limits.pp_size == 1 and os.environ.get("TOKENLOOM_OVERLAP") != "0"
    return replace(limits, model=replace(limits.model, kernels=name), can_overlap=can_overlap)


def with_adapters(limits: Limits, spec: ModelSpec, config: PeftCacheConfig, rank_device: RankDevice) -> Limits:
    """Adds how much memory adapters may take. It measures what is free, so the weights must have been loaded."""
    # The config counts in "module layers": the widest module's matrices at the optimal LoRA rank.
    module_layer = 4 * config.optimal_adapter_size * spec.widest_lora_module
    spare = _spare_bytes(rank_device)
    in_use = config.num_device_module_layer * module_layer or (config.device_cache_percent or ADAPTER_FRACTION) * spare
    kept = config.num_host_module_layer * module_layer or config.host_cache_size or ADAPTER_HOST_BYTES
    return replace(limits, adapter_host_bytes=kept, adapter_device_bytes=int(min(in_use, spare / 2)))


def with_pool(limits: Limits, config: ExecutorConfig, affordable: list[PoolSize]) -> Limits:
    """Adds the pool that every rank can afford, and cuts the longest sequence and the batch to what that holds."""
    num_blocks, num_states = map(min, zip(*affordable, strict=True))
    if num_states:
        num_rows = min(limits.num_rows, num_states - num_states // SPARE_STATE_SHARE)
        max_batch_size = min(limits.max_batch_size, num_rows)
        limits = replace(limits, num_states=num_states, num_rows=num_rows, max_batch_size=max_batch_size)
    max_seq_len, block_size = limits.model.max_seq_len, config.kv_cache_config.tokens_per_block
    num_tables = 1 + limits.has_encoder  # of a request, each as long as a sequence may be
    if config.kv_cache_config.max_tokens is None:
        most = max(limits.num_rows, DEFAULT_MAX_BATCH_SIZE) * num_tables * math.ceil(max_seq_len / block_size)
        num_blocks = min(num_blocks, most)

    limits = replace(limits, num_blocks=num_blocks * len(limits.windows))
    room = longest_sequence(limits, block_size)
    if room < max_seq_len and config.fail_fast_on_attention_window_too_large:
        why = f"the KV cache holds {room} tokens, and a sequence may have {max_seq_len}"
        raise config.invalid("fail_fast_on_attention_window_too_large", why)
    return replace(limits, model=replace(limits.model, max_seq_len=room))


def pool_budget(config: KvCacheConfig, rank_device: RankDevice, limits: Limits) -> int:
    """Returns how many bytes this rank's KV cache may take.

    The smallest of the config's sizes counts. Only `max_tokens`, set alone, may go past the default share of memory.
    """
    fraction = config.free_gpu_memory_fraction or (
        GPU_FRACTION if rank_device.is_gpu or config.max_tokens else HOST_FRACTION
    )
    spare = _spare_bytes(rank_device)
    return min(int(spare * fraction), max(0, spare - limits.adapter_device_bytes), config.max_gpu_total_bytes or 2**63)


def with_draft(
    limits: Limits, pool: KvPool, draft: Limits, draft_pool: KvPool, config: KvCacheConfig, budget: int
) -> tuple[Limits, int]:
    """Adds the draft model with a pool of its own, and returns what that leaves of the budget too.

    The pool holds no more tokens than the target's could, nor than its rows can have. The rows' states get up to half
    of its share.
    """
    size, bytes_each, share = config.tokens_per_block, draft_pool.bytes_per_block, budget // DRAFT_POOL_SHARE
    row_bytes = STATES_PER_DRAFT_ROW * draft_pool.bytes_per_state
    num_rows = max(1, _how_many(share // 2, row_bytes, draft.num_rows))
    most = min(num_rows * math.ceil(draft.model.max_seq_len / size), _most_blocks(config))
    most = _how_many(budget, bytes_each + pool.bytes_per_block * len(limits.windows), most)
    num_blocks = max(1, _how_many(share - num_rows * row_bytes, bytes_each, most))
    num_states = STATES_PER_DRAFT_ROW * num_rows if draft.num_states else 0
    model = replace(draft.model, max_seq_len=min(draft.model.max_seq_len, num_blocks * size))
    draft = replace(draft, model=model, num_rows=num_rows, num_blocks=num_blocks, num_states=num_states)
    identity = limits.identity and replace(limits.identity, draft=draft.identity)
    num_bytes = num_blocks * bytes_each + num_rows * row_bytes
    return replace(limits, draft=draft, identity=identity), max(0, budget - num_bytes)


def affordable_pool(
    pool: KvPool, config: KvCacheConfig, rank_device: RankDevice, limits: Limits, budget: int
) -> PoolSize:
    """Returns how many blocks and states fit a budget of bytes, given a pool that shows their sizes.

    States get up to half, and whatever the blocks have no use for.
    """
    bytes_per_block, free = pool.bytes_per_block * len(limits.windows), rank_device.free_memory()
    if budget < (least := bytes_per_block + pool.bytes_per_state):
        smallest = "one block and one recurrent state need" if pool.bytes_per_state else "one block needs"
        raise ModelError(
            f"The KV cache may take {_size(budget)} of the {_size(free)} that is free, and {smallest} "
            f"{_size(least)}: free some memory, lower max_num_tokens or max_batch_size, "
            "or raise KvCacheConfig.free_gpu_memory_fraction or max_gpu_total_bytes"
        )
    most_blocks, num_states = _most_blocks(config), 0
    if limits.num_states:
        num_rows = min(limits.num_rows, most_blocks)
        num_spare = (
            SAVED_STATES_PER_ROW * num_rows if config.enable_block_reuse else num_rows // (SPARE_STATE_SHARE - 1)
        )
        for_blocks = min(max(budget // 2, bytes_per_block), most_blocks * bytes_per_block)
        num_states = max(
            1, _how_many(budget - for_blocks, pool.bytes_per_state, num_rows + num_spare + MAX_DRAFT_TOKENS)
        )
    return PoolSize(_how_many(budget - num_states * pool.bytes_per_state, bytes_per_block, most_blocks), num_states)


def _most_blocks(config: KvCacheConfig) -> int:
    return math.ceil((config.max_tokens or 2**31) / config.tokens_per_block)


def _how_many(num_bytes: int, bytes_each: int, most: int) -> int:
    return min(num_bytes // bytes_each, most) if bytes_each else most


def _spare_bytes(rank_device: RankDevice) -> int:
    return max(0, rank_device.free_memory() // rank_device.num_sharers - (GRAPH_BYTES if rank_device.is_gpu else 0))


def _size(num_bytes: int) -> str:
    return tqdm.format_sizeof(num_bytes, "B")
