"""Paged attention over the work that `attention_plan` lists.

A program takes an item for one KV head, with all the queries that share the head. If the item's tile is spread over
several, each leaves its part of the softmax in memory, and the last to arrive folds the parts in order.

In invariant mode the positions are summed in splits of a fixed length, each from nothing, and the splits are folded in
order: in registers, or from memory. The arithmetic is the same either way, and what a query cannot see changes nothing.
So a token gets the same bits in a prompt chunk of any size as when it is decoded alone.
"""

from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.attention_plan import MAX_LATENT_GROUP, SPLIT, Work, padded, read_item
from tokenloom.kernels.cuda.functions import Block, Bundle, Pointer, await_inputs, clip, own_row, tanh
from tokenloom.kernels.cuda.paging import (
    KEY,
    QUERY,
    find_blocks,
    load_rotated,
    locate,
    pool_of,
    rotation_of,
    store_token,
)
from tokenloom.kernels.cuda.target import launch_options
from tokenloom.kernels.heads import in_small_groups, latent_queries, with_copies
from tokenloom.kernels.interface import Attention, Batch, LayerCache

NOTHING = tl.constexpr(-1e30)  # the peak of no scores: finite, so that subtracting it never gives NaN
LOG2_E = tl.constexpr(1.4426950408889634)
NO_WINDOW = 2**30
NO_ROTATION = None, 0.0, None, None, 0, False, False  # in place of `rotation_of`

# A softmax in progress. For each query: the weighted sum of the values, the greatest score as a power of 2, and the sum
# of the weights.
Softmax: TypeAlias = Bundle


def attend(
    qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor, work: Work, *, writes: bool
) -> None:
    """Runs attention for one list of work. With `writes` it also does `write_kv`, which needs one token a sequence."""
    if attention.latent_size:
        cache = with_copies(cache, attention := in_small_groups(attention, MAX_LATENT_GROUP))
    tile, bias, value_block = work.tile, attention.distance_bias, padded(attention.value_size)
    totals, stats = (
        qkv.new_empty((work.max_parts, attention.num_heads, last), dtype=torch.float32) for last in (value_block, 2)
    )
    _attend[attention.num_kv_heads, work.num_lanes](
        *(qkv, qkv.stride(0), latent_queries(qkv, attention), out, out.stride(0)),
        *(len(qkv), batch.positions, batch.rows),
        *(work.header, work.items, work.arrivals, totals, stats, batch.block_table, batch.block_table.stride(0)),
        *(*pool_of(cache), writes, *(rotation_of(attention, batch) if writes else NO_ROTATION)),
        *(attention.scale, batch.lengths is None, attention.window or NO_WINDOW, attention.soft_cap),
        *(attention.alibi_slopes, bias, 0 if bias is None else bias.shape[1], attention.sinks),
        *(attention.group, attention.head_size, padded(attention.head_size), attention.value_size, value_block),
        *(work.tile_tokens, tile.queries, tile.keys),
        *(triton.next_power_of_2(work.tile_tokens * attention.group), work.is_invariant),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **launch_options(),
    )


@triton.jit(do_not_specialize=["num_tokens", "blocks_per_row", "head_rows", "window"])
def _attend(
    qkv: Pointer,
    qkv_stride: int,
    latent_queries: Pointer,  # with the same stride
    out: Pointer,
    out_stride: int,
    num_tokens: int,
    positions: Pointer,
    rows: Pointer,
    header: Pointer,
    items: Pointer,
    arrivals: Pointer,
    totals: Pointer,  # [parts, heads, value block]
    stats: Pointer,  # [parts, heads, peak | mass]
    block_table: Pointer,
    blocks_per_row: int,
    keys: Pointer,
    values: Pointer,
    head_rows: int,
    block_rows: tl.constexpr,
    tokens_per_block: tl.constexpr,
    writes: tl.constexpr,
    gains: Pointer,
    eps: float,
    rope: Pointer,
    rope_positions: Pointer,
    pairs: tl.constexpr,
    norms_values: tl.constexpr,
    stores: tl.constexpr,
    scale: float,
    is_causal: tl.constexpr,
    window: int,
    soft_cap: tl.constexpr,
    alibi_slopes: Pointer,
    distance_bias: Pointer,
    num_distances: int,
    sinks: Pointer,
    group: tl.constexpr,
    head_size: tl.constexpr,
    block_size: tl.constexpr,
    value_size: tl.constexpr,
    value_block: tl.constexpr,
    tile_tokens: tl.constexpr,
    num_queries: tl.constexpr,
    num_keys: tl.constexpr,
    num_merged: tl.constexpr,  # enough rows for the real queries of a tile
    is_invariant: tl.constexpr,
) -> None:
    await_inputs(is_light=True)
    kv_head, num_kv_heads = tl.program_id(0), tl.num_programs(0)
    num_heads, head_start = num_kv_heads * group, own_row(0) * head_rows
    pool = keys + head_start * head_size, values + head_start * value_size
    num_items, span = tl.load(header), tl.load(header + 1)
    part_length, part_stride = SPLIT if is_invariant else span, tile_tokens * num_heads

    for turn in range(tl.program_id(1), num_items, tl.num_programs(1)):
        # Backwards, since the last tiles of a prompt take longest.
        first, row, first_position, start, end, first_part, first_item = read_item(items, num_items - 1 - turn)
        count = _count_tokens(first, row, first_position, positions, rows, num_tokens, tile_tokens, num_queries)
        end = first_position + count if is_causal else end
        oldest, is_spread = tl.maximum(first_position + 1 - window, 0), first_part >= 0
        begin = tl.maximum(start, oldest // num_keys * num_keys)
        stop = tl.minimum(start + span, end) if is_spread else end
        if stop > tl.maximum(start, oldest):  # or else the span lies before this layer's window, or after the tile
            blocks, j = block_table + row.to(tl.int64) * blocks_per_row, tl.arange(0, num_keys)
            block_ids = find_blocks(blocks, begin + j[:, None], begin + j[:, None] < stop, tokens_per_block)
            offset, head, is_real = _queries_of(kv_head, count, group, num_queries)
            own_qkv, own_out = qkv + first.to(tl.int64) * qkv_stride, out + first.to(tl.int64) * out_stride
            queries_at = own_qkv + (offset * qkv_stride + head * head_size)[:, None]
            rope_position = tl.load(rope_positions + first) if writes else 0
            queries = load_rotated(
                queries_at, is_real[:, None], QUERY, gains, eps, rope, rope_position, pairs, head_size, block_size
            )
            queries = _as_factors(queries, keys)
            if latent_queries is not None:
                latent_at = latent_queries + first.to(tl.int64) * qkv_stride + offset * qkv_stride + head * value_size
                second_queries = _as_factors(_load_rows(latent_at[:, None], is_real, value_size, value_block), keys)
            if stores:
                key_at = own_qkv + (num_heads + kv_head) * head_size + tl.zeros((1, 1), tl.int32)
                new_key = load_rotated(key_at, True, KEY, gains, eps, rope, rope_position, pairs, head_size, block_size)
                store_token(
                    *(new_key, key_at + num_kv_heads * head_size, pool, blocks, first_position, stop == end),
                    *(eps, norms_values, tokens_per_block, block_rows, head_size, value_size),
                )
                tl.debug_barrier()

            parts = totals, stats, (first_part + offset) * num_heads + head, part_stride, is_real
            folded, current = _empty(num_queries, value_block), _empty(num_queries, value_block)
            for at in range(begin, stop, num_keys):
                seen = tl.multiple_of(at, num_keys) + j
                is_written = (seen >= oldest) & (seen < end)
                # Unwritten rows are masked: they may hold NaN, which a weight of zero would not cancel.
                cached = locate(block_ids, seen[:, None], tokens_per_block, block_rows)
                key = _load_rows(pool[0] + cached * head_size, is_written, head_size, block_size).to(queries.dtype)
                value = _load_rows(pool[1] + cached * value_size, is_written, value_size, value_block).to(queries.dtype)
                # Looked up a turn ahead, so that the compiler gives all its stages to the keys and values.
                following = seen[:, None] + num_keys
                block_ids = find_blocks(blocks, following, following < stop, tokens_per_block)

                distance = (first_position + offset)[:, None] - seen[None, :]
                products = tl.dot(queries, tl.trans(key), input_precision="ieee")
                if latent_queries is not None:
                    products = tl.dot(second_queries, tl.trans(value), products, input_precision="ieee")
                scores, to_bits = _score(
                    products, scale, soft_cap, alibi_slopes, distance_bias, num_distances, head, distance
                )
                if not is_causal:
                    scores = tl.where(is_written[None, :], scores, -float("inf"))
                elif (at + num_keys > first_position + 1) | (at < end - window):  # some query does not see all
                    scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
                current = _add_scores(current, scores, to_bits, value)

                if is_invariant and ((at + num_keys) % SPLIT == 0) | (at + num_keys >= stop):
                    if is_spread:
                        _store_part(current, parts, at // SPLIT)
                    else:
                        folded = _fold(folded, current)
                    current = _empty(num_queries, value_block)

            if not is_spread:
                _store_result(
                    folded if is_invariant else current, sinks, own_out, out_stride, kv_head, count, group, value_size
                )
            else:
                if not is_invariant:
                    _store_part(current, parts, start // span)
                if _arrive(arrivals + first_item * num_kv_heads + kv_head, tl.cdiv(end, span) - oldest // span):
                    few_offsets, few_heads, are_real = _queries_of(kv_head, count, group, num_merged)
                    all_parts = totals, stats, (first_part + few_offsets) * num_heads + few_heads, part_stride, are_real
                    merged = _fold_parts(all_parts, oldest // part_length, tl.cdiv(end, part_length), value_block)
                    _store_result(merged, sinks, own_out, out_stride, kv_head, count, group, value_size)


@triton.jit
def _count_tokens(
    first: Block,
    row: Block,
    first_position: Block,
    positions: Pointer,
    rows: Pointer,
    num_tokens: int,
    tile_tokens: tl.constexpr,
    block: tl.constexpr,
) -> Block:
    """Returns how many tokens a tile has."""
    count = 1
    if tile_tokens > 1:
        offset = tl.arange(0, block)
        fits = (first + offset < num_tokens) & (offset < tile_tokens - first_position % tile_tokens)
        is_own = tl.load(rows + first + offset, fits, -1) == row
        is_own &= tl.load(positions + first + offset, fits, -1) == first_position + offset
        count = tl.min(tl.where(is_own, block, offset))
    return count


@triton.jit
def _queries_of(kv_head: Block, count: Block, group: tl.constexpr, block: tl.constexpr) -> tuple[Block, Block, Block]:
    """Returns, for each query of a tile, its token's offset in the tile, its head, and whether it exists."""
    query = tl.arange(0, block)
    return query // group, kv_head * group + query % group, query // group < count


@triton.jit
def _load_rows(starts: Pointer, is_real: Block, size: tl.constexpr, block_size: tl.constexpr) -> Block:
    """Loads rows of `size` elements from `starts` [n, 1], padded with zeros."""
    i = tl.arange(0, block_size)[None, :]
    return tl.load(starts + i, is_real[:, None] & (i < size), 0.0)


@triton.jit
def _as_factors(queries: Block, cache: Pointer) -> Block:
    """Returns queries in the type of their products. One instruction widens FP8 to float16, and none to bfloat16."""
    if cache.dtype.element_ty.is_fp8() and queries.dtype == tl.bfloat16:
        queries = clip(queries.to(tl.float32), -65504.0, 65504.0).to(tl.float16)
    return queries


@triton.jit
def _score(
    scores: Block,
    scale: float,
    soft_cap: tl.constexpr,
    alibi_slopes: Pointer,
    distance_bias: Pointer,
    num_distances: int,
    head: Block,
    distance: Block,
) -> tuple[Block, Block]:
    """Turns products into scores, and a factor that makes them base-2 exponents. For plain ones it has the scale."""
    if soft_cap is not None or alibi_slopes is not None or distance_bias is not None:
        scores, scale = scores * scale, 1.0
    if soft_cap is not None:
        scores = soft_cap * tanh(scores / soft_cap)
    if alibi_slopes is not None:
        scores -= tl.load(alibi_slopes + head)[:, None] * distance
    if distance_bias is not None:
        column = tl.minimum(tl.maximum(num_distances // 2 + distance, 0), num_distances - 1)
        scores += tl.load(distance_bias + head[:, None] * num_distances + column)
    return scores, scale * LOG2_E


@triton.jit
def _empty(num_queries: tl.constexpr, block_size: tl.constexpr) -> Softmax:
    total, mass = tl.zeros((num_queries, block_size), tl.float32), tl.zeros((num_queries,), tl.float32)
    return total, tl.full((num_queries,), NOTHING, tl.float32), mass


@triton.jit
def _add_scores(softmax: Softmax, scores: Block, to_bits: Block, value: Block) -> Softmax:
    total, peak, mass = softmax
    new_peak = tl.maximum(peak, tl.max(scores, 1) * to_bits)
    weights, old = tl.exp2(tl.fma(scores, to_bits, -new_peak[:, None])), tl.exp2(peak - new_peak)
    total = tl.dot(weights.to(value.dtype), value, total * old[:, None], input_precision="ieee")
    return total, new_peak, mass * old + tl.sum(weights, 1)


@triton.jit
def _fold(earlier: Softmax, later: Softmax) -> Softmax:
    """Merges the softmaxes of two runs of positions."""
    total, peak, mass = earlier
    later_total, later_peak, later_mass = later
    new_peak = tl.maximum(peak, later_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(later_peak - new_peak)
    return total * old[:, None] + later_total * new[:, None], new_peak, mass * old + later_mass * new


@triton.jit
def _store_part(softmax: Softmax, parts: Bundle, number: Block) -> None:
    """Stores a partial softmax for another program to fold.

    `parts` holds the two buffers, each query's row of them in the first part, the stride between parts, and a mask.
    """
    total, peak, mass = softmax
    totals, stats, first_rows, stride, is_real = parts
    rows, i = first_rows + number * stride, tl.arange(0, total.shape[1])[None, :]
    tl.store(totals + rows[:, None] * total.shape[1] + i, total, is_real[:, None])
    tl.store(stats + 2 * rows, peak, is_real)
    tl.store(stats + 2 * rows + 1, mass, is_real)


@triton.jit
def _arrive(counter: Pointer, num_expected: Block) -> Block:
    """Announces this program's stores. The last to arrive gets True, sees everyone's, and resets the counter."""
    tl.debug_barrier()  # one thread does the atomic, so all must have stored by then
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == num_expected - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def _fold_parts(parts: Bundle, start: Block, stop: Block, block_size: tl.constexpr) -> Softmax:
    """Folds a tile's partial softmaxes in order.

    Other multiprocessors wrote them, so the loads bypass L1. Small parts are fetched several at a time.
    """
    totals, stats, first_rows, stride, is_real = parts
    folded, i = _empty(is_real.shape[0], block_size), tl.arange(0, block_size)[None, :]
    at_once: tl.constexpr = 8 if is_real.shape[0] * block_size <= 1024 else 1
    for number in tl.range(start, stop, at_once, num_stages=1):
        fetched = ()
        for j in tl.static_range(at_once):
            rows, exists = first_rows + (number + j) * stride, tl.where(number + j < stop, is_real, False)
            total = tl.load(totals + rows[:, None] * block_size + i, exists[:, None], 0.0, cache_modifier=".cg")
            peak = tl.load(stats + 2 * rows, exists, NOTHING, cache_modifier=".cg")
            mass = tl.load(stats + 2 * rows + 1, exists, 0.0, cache_modifier=".cg")
            fetched += ((total, peak, mass),)  # type: ignore[assignment]
        for j in tl.static_range(at_once):
            folded = _fold(folded, fetched[j])
    return folded


@triton.jit
def _store_result(
    softmax: Softmax,
    sinks: Pointer,
    out: Pointer,
    out_stride: int,
    kv_head: Block,
    count: Block,
    group: tl.constexpr,
    head_size: tl.constexpr,
) -> None:
    total, peak, mass = softmax
    offset, head, is_real = _queries_of(kv_head, count, group, total.shape[0])
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head) * LOG2_E - peak)
    result, i = total * (1 / tl.where(is_real, mass, 1.0))[:, None], tl.arange(0, total.shape[1])[None, :]
    tl.store(out + (offset * out_stride + head * head_size)[:, None] + i, result, is_real[:, None] & (i < head_size))
