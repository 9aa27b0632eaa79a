"""Paged attention over a ragged batch.

A program takes one KV head and a tile: a few adjacent tokens of one sequence, with all their queries that share the
head. It sums the positions in splits of a fixed length, each from nothing, and folds the splits together in order. A
small batch spreads its splits over many programs and leaves the folding to a second kernel; a large one folds as it
goes. The tile shape and the arithmetic are the same either way, and what a query cannot see changes nothing. So a
token gets the same bits in a prompt chunk of any size as when it is decoded alone.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.functions import AS_WRITTEN, Block, Pointer, own_row, tanh
from tokenloom.kernels.cuda.paging import locate
from tokenloom.kernels.interface import Attention, Batch, LayerCache

SPLIT = tl.constexpr(256)  # positions
NOTHING = tl.constexpr(-1e30)  # the peak of no scores: finite, so that subtracting it never gives NaN
FULL_GRID = 512  # programs that keep a large GPU busy
MAX_PARTIAL_BYTES = 256 * 2**20
PLAN_BLOCK = 1024


class Shape(NamedTuple):
    queries: int
    keys: int
    head: int
    num_stages: int

    @classmethod
    def of(cls, attention: Attention, dtype: torch.dtype) -> "Shape":
        """Within the 99 KB of shared memory that every GPU since Ampere has."""
        head = max(16, triton.next_power_of_2(attention.head_size))
        side = min(max(16384 // (head * dtype.itemsize), 16), 64)
        return cls(max(side, triton.next_power_of_2(attention.group)), side, head, 2 if head <= 256 else 1)


def plan(batch: Batch, attention: Attention, dtype: torch.dtype) -> Tensor:
    """The first token of each tile, then -1. A tile ends with its sequence, or at a multiple of its length."""
    num_tokens, length = len(batch.tokens), Shape.of(attention, dtype).queries // attention.group
    tiles = batch.positions.new_empty(min(num_tokens, num_tokens // length + 2 * len(batch.block_table)))
    _plan[(1,)](batch.positions, batch.rows, num_tokens, tiles, len(tiles), length, PLAN_BLOCK, **AS_WRITTEN)
    return tiles


@triton.jit(do_not_specialize=["num_tokens", "num_tiles"])
def _plan(
    positions: Pointer,
    rows: Pointer,
    num_tokens: int,
    tiles: Pointer,
    num_tiles: int,
    length: tl.constexpr,
    block: tl.constexpr,
) -> None:
    count = tl.zeros((), tl.int32)
    for start in range(0, num_tokens, block):
        token = start + tl.arange(0, block)
        position, row = tl.load(positions + token, token < num_tokens, -1), tl.load(rows + token, token < num_tokens, 0)
        previous_row = tl.load(rows + token - 1, (token > 0) & (token < num_tokens), -1)
        begins = (position >= 0) & ((position % length == 0) | (row != previous_row))
        tl.store(tiles + count + tl.cumsum(begins.to(tl.int32)) - 1, token, begins)
        count += tl.sum(begins.to(tl.int32))
    for start in range(count, num_tiles, block):
        tile = start + tl.arange(0, block)
        tl.store(tiles + tile, -1, tile < num_tiles)


def attend(qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor) -> None:
    assert batch.plan is not None
    shape, num_tokens, bias = Shape.of(attention, qkv.dtype), len(qkv), attention.distance_bias
    num_splits = triton.cdiv(batch.block_table.shape[1] * cache.tokens_per_block, SPLIT.value)
    num_lanes = min(num_splits, FULL_GRID // (num_tokens * attention.num_kv_heads))

    sums = stats = None
    size = num_tokens, attention.num_heads, num_splits, shape.head
    if num_lanes > 1 and 4 * torch.Size(size).numel() <= MAX_PARTIAL_BYTES:
        sums, stats = (qkv.new_empty((*size[:3], last), dtype=torch.float32) for last in (shape.head, 2))
    window = attention.window or 2**30
    _attend[len(batch.plan), attention.num_kv_heads, 1 if sums is None else num_lanes](
        *(qkv, qkv.stride(0), out, out.stride(0), sums, stats, num_splits, num_tokens),
        *(batch.plan, batch.positions, batch.lengths, batch.rows, batch.block_table, batch.block_table.stride(0)),
        *(cache.keys, cache.values, cache.keys.shape[1], cache.tokens_per_block),
        *(attention.scale, window, attention.soft_cap, attention.alibi_slopes),
        *(bias, 0 if bias is None else bias.shape[1], attention.group, attention.head_size, *shape[:3]),
        num_stages=shape.num_stages,
        **AS_WRITTEN,
    )
    if sums is not None:
        _merge[num_tokens, attention.num_heads](
            *(sums, stats, num_splits, batch.positions, batch.lengths, window),
            *(out, out.stride(0), attention.head_size, shape.head),
            num_warps=1,
            **AS_WRITTEN,
        )


@triton.jit
def _fold(
    total: Block, peak: Block, mass: Block, split_total: Block, split_peak: Block, split_mass: Block
) -> tuple[Block, Block, Block]:
    """A softmax in progress is its weighted values, its greatest score, and the sum of its weights."""
    new_peak = tl.maximum(peak, split_peak)
    old, new = tl.exp(peak - new_peak), tl.exp(split_peak - new_peak)
    return total * old[:, None] + split_total * new[:, None], new_peak, mass * old + split_mass * new


@triton.jit(do_not_specialize=["num_splits", "num_tokens", "blocks_per_row", "num_blocks", "window"])
def _attend(
    qkv: Pointer,
    qkv_stride: int,
    out: Pointer,
    out_stride: int,
    sums: Pointer,  # [tokens, heads, splits, block size], if `_merge` is to fold them
    stats: Pointer,  # [tokens, heads, splits, peak | mass]
    num_splits: int,
    num_tokens: int,
    tiles: Pointer,
    positions: Pointer,
    lengths: Pointer,
    rows: Pointer,
    block_table: Pointer,
    blocks_per_row: int,
    keys: Pointer,
    values: Pointer,
    num_blocks: int,
    tokens_per_block: tl.constexpr,
    scale: float,
    window: int,
    soft_cap: tl.constexpr,
    alibi_slopes: Pointer,
    distance_bias: Pointer,
    num_distances: int,
    group: tl.constexpr,
    head_size: tl.constexpr,
    num_queries: tl.constexpr,
    num_keys: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    first, kv_head = tl.load(tiles + tl.program_id(0)), own_row(1)
    if first < 0:
        return
    row, first_position = tl.load(rows + first), tl.load(positions + first)
    blocks, length = block_table + row.to(tl.int64) * blocks_per_row, num_queries // group
    oldest = tl.maximum(first_position + 1 - window, 0)
    first_split = oldest // SPLIT + tl.program_id(2)
    end = first_position + length if lengths is None else tl.load(lengths + first)
    if first_split * SPLIT >= end:  # the grid is made for the longest sequence there can be
        return

    # Query q is head q % group of token q // group.
    query, i = tl.arange(0, num_queries), tl.arange(0, block_size)[None, :]
    token, position = (first + query // group).to(tl.int64), first_position + query // group
    head, is_real = (
        kv_head * group + query % group,
        (token < num_tokens) & (position // length == first_position // length),
    )
    is_real &= (tl.load(rows + token, is_real, -1) == row) & (tl.load(positions + token, is_real, -1) == position)
    inside = is_real[:, None] & (i < head_size)
    queries = tl.load(qkv + (token * qkv_stride + head * head_size)[:, None] + i, inside, 0.0)
    if lengths is None:
        end = tl.max(tl.where(is_real, position, 0)) + 1

    total = tl.zeros((num_queries, block_size), tl.float32)
    peak, mass = tl.full((num_queries,), NOTHING, tl.float32), tl.zeros((num_queries,), tl.float32)
    for split in range(first_split, tl.cdiv(end, SPLIT), tl.num_programs(2)):
        split_total = tl.zeros((num_queries, block_size), tl.float32)
        split_peak, split_mass = tl.full((num_queries,), NOTHING, tl.float32), tl.zeros((num_queries,), tl.float32)
        split_start = tl.maximum(split * SPLIT, oldest // num_keys * num_keys)
        for start in range(split_start, tl.minimum((split + 1) * SPLIT, end), num_keys):
            # Any other slot may hold another request's NaN, which a weight of zero would not cancel.
            seen = tl.multiple_of(start, num_keys) + tl.arange(0, num_keys)
            is_written = (seen >= oldest) & (seen < end)
            slots = locate(blocks, seen, is_written, kv_head * num_blocks, tokens_per_block)[:, None] * head_size + i
            key = tl.load(keys + slots, is_written[:, None] & (i < head_size), 0.0)
            value = tl.load(values + slots, is_written[:, None] & (i < head_size), 0.0)

            scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
            distance = position[:, None] - seen[None, :]
            if soft_cap is not None:
                scores = soft_cap * tanh(scores / soft_cap)
            if alibi_slopes is not None:
                scores -= tl.load(alibi_slopes + head)[:, None] * distance
            if distance_bias is not None:
                column = tl.minimum(tl.maximum(num_distances // 2 + distance, 0), num_distances - 1)
                scores += tl.load(distance_bias + head[:, None] * num_distances + column)
            is_visible = (distance >= 0) & (distance < window) if lengths is None else is_written[None, :]
            scores = tl.where(is_visible, scores, -float("inf"))

            new_peak = tl.maximum(split_peak, tl.max(scores, 1))
            weights, old = tl.exp(scores - new_peak[:, None]), tl.exp(split_peak - new_peak)
            split_total = tl.dot(weights.to(value.dtype), value, split_total * old[:, None], input_precision="ieee")
            split_peak, split_mass = new_peak, split_mass * old + tl.sum(weights, 1)

        if sums is None:
            total, peak, mass = _fold(total, peak, mass, split_total, split_peak, split_mass)
        else:
            part = (token * tl.num_programs(1) * group + head) * num_splits + split
            tl.store(sums + part[:, None] * block_size + i, split_total, is_real[:, None])
            tl.store(stats + 2 * part, split_peak, is_real)
            tl.store(stats + 2 * part + 1, split_mass, is_real)
    if sums is None:
        mass = tl.where(is_real, mass, 1.0)
        tl.store(out + (token * out_stride + head * head_size)[:, None] + i, total / mass[:, None], inside)


@triton.jit(do_not_specialize=["num_splits", "window"])
def _merge(
    sums: Pointer,
    stats: Pointer,
    num_splits: int,
    positions: Pointer,
    lengths: Pointer,
    window: int,
    out: Pointer,
    out_stride: int,
    head_size: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    token, head, i = own_row(0), own_row(1), tl.arange(0, block_size)[None, :]
    position = tl.load(positions + token)
    if position < 0:
        return
    total = tl.zeros((1, block_size), tl.float32)
    peak, mass = tl.full((1,), NOTHING, tl.float32), tl.zeros((1,), tl.float32)
    end = position + 1 if lengths is None else tl.load(lengths + token)
    for split in tl.range(tl.maximum(position + 1 - window, 0) // SPLIT, tl.cdiv(end, SPLIT), num_stages=4):
        part = (token * tl.num_programs(1) + head) * num_splits + split + tl.arange(0, 1)
        split_total = tl.load(sums + part[:, None] * block_size + i)
        total, peak, mass = _fold(
            total, peak, mass, split_total, tl.load(stats + 2 * part), tl.load(stats + 2 * part + 1)
        )
    tl.store(out + token * out_stride + head * head_size + i, total / mass[:, None], i < head_size)
