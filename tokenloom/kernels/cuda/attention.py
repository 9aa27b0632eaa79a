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

from tokenloom.kernels.cuda.attention_plan import (
    END,
    FIRST_ITEM,
    FIRST_PART,
    NUM_FIELDS,
    POSITION,
    ROW,
    SPLIT,
    START,
    TOKEN,
    Work,
    padded_head,
)
from tokenloom.kernels.cuda.functions import Block, Pointer, await_inputs, own_row, tanh
from tokenloom.kernels.cuda.paging import find_blocks, load_rotated, locate, rotation_of
from tokenloom.kernels.cuda.target import launch_options
from tokenloom.kernels.interface import Attention, Batch, LayerCache

NOTHING = tl.constexpr(-1e30)  # the peak of no scores: finite, so that subtracting it never gives NaN
LOG2_E = tl.constexpr(1.4426950408889634)
NO_WINDOW = 2**30

# A softmax in progress. For each query: the weighted sum of the values, the greatest score as a power of 2, and the sum
# of the weights.
Softmax: TypeAlias = tl.tuple


def attend(
    qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor, work: Work, *, writes: bool
) -> None:
    """If it `writes`, every token must be alone in its sequence, and this does the work of `write_kv` too."""
    tile, bias, block_size = work.tile, attention.distance_bias, padded_head(attention)
    totals, stats = (
        qkv.new_empty((work.max_parts, attention.num_heads, last), dtype=torch.float32) for last in (block_size, 2)
    )
    _attend[attention.num_kv_heads, work.num_lanes](
        *(qkv, qkv.stride(0), out, out.stride(0), len(qkv), batch.positions, batch.rows),
        *(work.header, work.items, work.arrivals, totals, stats, batch.block_table, batch.block_table.stride(0)),
        *(cache.keys, cache.values, cache.keys.shape[1], cache.tokens_per_block),
        *(writes, *(rotation_of(attention, batch) if writes else (None, 0.0, None, None, 0))),
        *(attention.scale, batch.lengths is None, attention.window or NO_WINDOW, attention.soft_cap),
        *(attention.alibi_slopes, bias, 0 if bias is None else bias.shape[1]),
        *(attention.group, attention.head_size, block_size, work.tile_tokens, tile.queries, tile.keys),
        *(triton.next_power_of_2(work.tile_tokens * attention.group), work.is_invariant),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **launch_options(),
    )


@triton.jit(do_not_specialize=["num_tokens", "blocks_per_row", "num_blocks", "window"])
def _attend(
    qkv: Pointer,
    qkv_stride: int,
    out: Pointer,
    out_stride: int,
    num_tokens: int,
    positions: Pointer,
    rows: Pointer,
    header: Pointer,
    items: Pointer,
    arrivals: Pointer,
    totals: Pointer,  # [parts, heads, block size]
    stats: Pointer,  # [parts, heads, peak | mass]
    block_table: Pointer,
    blocks_per_row: int,
    keys: Pointer,
    values: Pointer,
    num_blocks: int,
    tokens_per_block: tl.constexpr,
    writes: tl.constexpr,
    gains: Pointer,
    eps: float,
    rope: Pointer,
    angles: Pointer,
    pairs: tl.constexpr,
    scale: float,
    is_causal: tl.constexpr,
    window: int,
    soft_cap: tl.constexpr,
    alibi_slopes: Pointer,
    distance_bias: Pointer,
    num_distances: int,
    group: tl.constexpr,
    head_size: tl.constexpr,
    block_size: tl.constexpr,
    tile_tokens: tl.constexpr,
    num_queries: tl.constexpr,
    num_keys: tl.constexpr,
    num_merged: tl.constexpr,  # enough rows for the real queries of a tile
    is_invariant: tl.constexpr,
) -> None:
    await_inputs(is_light=True)
    kv_head, num_kv_heads, i = tl.program_id(0), tl.num_programs(0), tl.arange(0, block_size)[None, :]
    num_heads, head_start = num_kv_heads * group, own_row(0) * num_blocks * tokens_per_block * head_size
    keys, values = keys + head_start, values + head_start
    num_items, span = tl.load(header), tl.load(header + 1)
    # Backwards, since the last tiles of a prompt take longest.
    for turn in range(tl.program_id(1), num_items, tl.num_programs(1)):
        item = items + (num_items - 1 - turn) * NUM_FIELDS
        first, row, first_position = tl.load(item + TOKEN), tl.load(item + ROW), tl.load(item + POSITION)
        start, end = tl.load(item + START), tl.load(item + END)
        first_part, first_item = tl.load(item + FIRST_PART), tl.load(item + FIRST_ITEM)
        blocks, is_spread = block_table + row.to(tl.int64) * blocks_per_row, first_part >= 0

        count = _count_tokens(first, row, first_position, positions, rows, num_tokens, tile_tokens, num_queries)
        if is_causal:
            end = first_position + count
        oldest = tl.maximum(first_position + 1 - window, 0)
        stop = tl.minimum(start + span, end) if is_spread else end
        part_length = SPLIT if is_invariant else span

        if stop > tl.maximum(start, oldest):  # or else the span lies before this layer's window, or after the tile
            offset, head, is_real = _queries_of(kv_head, count, group, num_queries)
            position = first_position + offset
            begin, j = tl.maximum(start, oldest // num_keys * num_keys), tl.arange(0, num_keys)
            ids = find_blocks(blocks, begin + j[:, None], begin + j[:, None] < stop, tokens_per_block)
            queries_at = qkv + ((first + offset).to(tl.int64) * qkv_stride + head * head_size)[:, None]
            if writes:
                angle, is_newest = tl.load(angles + first), stop == end
                newest = find_blocks(blocks, first_position, is_newest, tokens_per_block)
                place = locate(newest, first_position, tokens_per_block, head_size)
                key_at = qkv + first.to(tl.int64) * qkv_stride + (num_heads + kv_head) * head_size
                key_at += tl.zeros((1, 1), tl.int32)
                new_value = tl.load(key_at + num_kv_heads * head_size + i, is_newest & (i < head_size))
                new_key = load_rotated(key_at, is_newest, gains, 1, eps, rope, angle, pairs, head_size, block_size)
                queries = load_rotated(
                    queries_at, is_real[:, None], gains, 0, eps, rope, angle, pairs, head_size, block_size
                )
                tl.store(keys + place + i, new_key, is_newest & (i < head_size))
                tl.store(values + place + i, new_value, is_newest & (i < head_size))
                tl.debug_barrier()
            else:
                queries = tl.load(queries_at + i, is_real[:, None] & (i < head_size), 0.0)

            parts = (first_part + offset) * num_heads + head  # of the first part; the next is `part_stride` on
            part_stride = tile_tokens * num_heads
            folded, current = _empty(num_queries, block_size), _empty(num_queries, block_size)
            for at in range(begin, stop, num_keys):
                # Any other slot may hold another request's NaN, which a weight of zero would not cancel.
                seen = tl.multiple_of(at, num_keys) + j
                is_written = (seen >= oldest) & (seen < end)
                slots = locate(ids, seen[:, None], tokens_per_block, head_size) + i
                key = tl.load(keys + slots, is_written[:, None] & (i < head_size), 0.0)
                value = tl.load(values + slots, is_written[:, None] & (i < head_size), 0.0)
                # Looked up a turn ahead: the compiler then gives all its stages to the keys and values.
                following = seen[:, None] + num_keys
                ids = find_blocks(blocks, following, following < stop, tokens_per_block)

                scores, to_bits = tl.dot(queries, tl.trans(key), input_precision="ieee"), scale * LOG2_E
                distance = position[:, None] - seen[None, :]
                if soft_cap is not None or alibi_slopes is not None or distance_bias is not None:
                    scores = _shape(
                        scores * scale, head, distance, soft_cap, alibi_slopes, distance_bias, num_distances
                    )
                    to_bits = LOG2_E
                if not is_causal:
                    scores = tl.where(is_written[None, :], scores, -float("inf"))
                elif (at + num_keys > first_position + 1) | (at < end - window):  # some query does not see all
                    scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
                current = _add_scores(current, scores, to_bits, value)

                if is_invariant:  # noqa: SIM102 (this one is settled as it compiles)
                    if ((at + num_keys) % SPLIT == 0) | (at + num_keys >= stop):
                        if is_spread:
                            _store_part(current, totals, stats, parts + at // SPLIT * part_stride, is_real)
                        else:
                            folded = _fold(folded, current)
                        current = _empty(num_queries, block_size)

            outs = out + first.to(tl.int64) * out_stride
            if not is_spread:
                whole = folded if is_invariant else current
                _store_result(whole, outs + offset * out_stride + head * head_size, is_real, head_size)
            else:
                if not is_invariant:
                    _store_part(current, totals, stats, parts + start // span * part_stride, is_real)
                tl.debug_barrier()  # one thread announces what all have stored
                counter = arrivals + first_item * num_kv_heads + kv_head
                if tl.atomic_add(counter, 1, sem="acq_rel") == (end - 1) // span - oldest // span:
                    tl.store(counter, 0)
                    m_offset, m_head, m_is_real = _queries_of(kv_head, count, group, num_merged)
                    merged = _fold_parts(
                        *(totals, stats, (first_part + m_offset) * num_heads + m_head, part_stride, m_is_real),
                        *(oldest // part_length, tl.cdiv(end, part_length)),
                        block_size,
                    )
                    _store_result(merged, outs + m_offset * out_stride + m_head * head_size, m_is_real, head_size)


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
    """How many tokens a tile has."""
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
    """For each query of a tile: its token's offset in the tile, its head, and whether it exists."""
    query = tl.arange(0, block)
    return query // group, kv_head * group + query % group, query // group < count


@triton.jit
def _shape(
    scores: Block,
    head: Block,
    distance: Block,
    soft_cap: tl.constexpr,
    alibi_slopes: Pointer,
    distance_bias: Pointer,
    num_distances: int,
) -> Block:
    """Caps and biases scaled scores."""
    if soft_cap is not None:
        scores = soft_cap * tanh(scores / soft_cap)
    if alibi_slopes is not None:
        scores -= tl.load(alibi_slopes + head)[:, None] * distance
    if distance_bias is not None:
        column = tl.minimum(tl.maximum(num_distances // 2 + distance, 0), num_distances - 1)
        scores += tl.load(distance_bias + head[:, None] * num_distances + column)
    return scores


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
    total, peak, mass = earlier
    later_total, later_peak, later_mass = later
    new_peak = tl.maximum(peak, later_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(later_peak - new_peak)
    return total * old[:, None] + later_total * new[:, None], new_peak, mass * old + later_mass * new


@triton.jit
def _store_part(softmax: Softmax, totals: Pointer, stats: Pointer, parts: Block, is_real: Block) -> None:
    total, peak, mass = softmax
    tl.store(totals + parts[:, None] * total.shape[1] + tl.arange(0, total.shape[1])[None, :], total, is_real[:, None])
    tl.store(stats + 2 * parts, peak, is_real)
    tl.store(stats + 2 * parts + 1, mass, is_real)


@triton.jit
def _fold_parts(
    totals: Pointer,
    stats: Pointer,
    parts: Block,
    stride: Block,
    is_real: Block,
    start: Block,
    stop: Block,
    block_size: tl.constexpr,
) -> Softmax:
    """Other multiprocessors wrote these, so the loads go past L1. Small parts are fetched several at a time."""
    folded, i = _empty(parts.shape[0], block_size), tl.arange(0, block_size)[None, :]
    at_once: tl.constexpr = 8 if parts.shape[0] * block_size <= 1024 else 1
    for first in tl.range(start, stop, at_once, num_stages=1):
        fetched = ()
        for j in tl.static_range(at_once):
            part, exists = parts + (first + j) * stride, is_real & (first + j < stop)
            total = tl.load(totals + part[:, None] * block_size + i, exists[:, None], 0.0, cache_modifier=".cg")
            peak = tl.load(stats + 2 * part, exists, NOTHING, cache_modifier=".cg")
            fetched += ((total, peak, tl.load(stats + 2 * part + 1, exists, 0.0, cache_modifier=".cg")),)
        for j in tl.static_range(at_once):
            folded = _fold(folded, fetched[j])
    return folded


@triton.jit
def _store_result(softmax: Softmax, heads: Pointer, is_real: Block, head_size: tl.constexpr) -> None:
    total, _, mass = softmax
    i = tl.arange(0, total.shape[1])[None, :]
    result = total * (1 / tl.where(is_real, mass, 1.0))[:, None]
    tl.store(heads[:, None] + i, result, is_real[:, None] & (i < head_size))
