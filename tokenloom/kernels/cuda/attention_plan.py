"""Cuts a ragged batch into attention's work, on the device, so that one graph serves any lengths.

A tile is a few adjacent tokens of one sequence. An item is a tile and a span of the positions that it sees, and a
program takes one item for one KV head. The span is chosen from the batch's real lengths, to give every multiprocessor
work: one long context among short ones is spread over many items, each of which leaves a part of its softmax.

A token that is alone in its sequence is bound by memory, and a run of tokens by arithmetic. So there are two lists of
work, each with its own shape of tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.functions import Block, Bundle, Pointer, await_inputs
from tokenloom.kernels.cuda.target import launch_options, target
from tokenloom.kernels.heads import in_small_groups
from tokenloom.kernels.interface import Attention, Batch

SPLIT = tl.constexpr(256)  # positions; a span is a whole number of these
MAX_PARTS_BYTES = 128 * 2**20
PLAN_BLOCK = 256
MAX_LANES = 65_535  # CUDA's limit on a grid's second side
MAX_LATENT_GROUP = 16  # heads: their sums over a latent of 512 fill the registers
MAX_FUSED_HEAD = 256  # a wider head leaves the kernel no registers to write the cache as well
MAX_WAVES = 4  # a large batch gets this many times the programs that the GPU can run at once

# An item's fields: its tile's first token with its row and position, the start of its span, the end of all that the
# tile sees, and the tile's first part and first item. FIRST_PART is -1 if the tile is not spread.
TOKEN, ROW, POSITION, START, END, FIRST_PART, FIRST_ITEM = map(tl.constexpr, range(7))
NUM_FIELDS = tl.constexpr(8)


class Tile(NamedTuple):
    """How many queries and keys a program handles at once, and how that program is compiled."""

    queries: int
    keys: int
    num_warps: int
    num_stages: int

    @classmethod
    def of(cls, attention: Attention, dtype: torch.dtype, for_runs: bool, is_invariant: bool) -> "Tile":
        """Chooses a tile. In invariant mode both lists get the same one, so a token meets the same instructions."""
        head_bytes = padded(attention.head_size) * dtype.itemsize
        keys = min(max(16384 // head_bytes, 16), 64)
        is_roomy = target().shared_bytes >= 128 * 1024
        if attention.latent_size or attention.head_size > MAX_FUSED_HEAD:
            tile = cls(16, 16 if dtype == torch.float32 else 32, 8, 2 if is_roomy or attention.latent_size else 1)
        elif dtype == torch.float32:  # no tensor cores, so the operands take registers too
            tile = cls(16, min(keys, 32), 4, 2)
        elif head_bytes > 256:
            tile = cls(32 if for_runs and not is_invariant else 16, keys, 4, 3)
        elif is_invariant:  # two softmaxes take registers, which leaves few for the scores of a wide head
            wide = cls(64 if attention.distance_bias is None else 32, 32, 4, 3)
            tile = cls(64, keys, 4, 3) if head_bytes <= 128 else wide
        elif for_runs:
            tile = cls(128, keys, 8, 3 if is_roomy else 2)
        else:
            tile = cls(16, keys, 4, 3)
        return tile._replace(queries=max(tile.queries, triton.next_power_of_2(attention.group)))


def padded(size: int) -> int:
    """Returns the width of the block that holds a head of this size."""
    return max(16, triton.next_power_of_2(size))


class Work(NamedTuple):
    """One list of attention's work, for single tokens or for runs, and the buffers that its programs share."""

    tile: Tile
    tile_tokens: int
    is_invariant: bool  # a part is then one split, and not one span
    header: Tensor  # the number of items, and the span
    items: Tensor  # [items, NUM_FIELDS]
    arrivals: Tensor  # [items, kv heads], at a tile's first item: how many of its items are done. Zero between layers
    num_lanes: int  # programs for each KV head, which take the items in turn
    max_parts: int


def plan(batch: Batch, attention: Attention, dtype: torch.dtype, is_invariant: bool) -> list[Work]:
    """Lists the work for single tokens, and for runs if there can be any."""
    kinds, attention = (False,) if batch.is_decoding else (False, True), in_small_groups(attention, MAX_LATENT_GROUP)
    return [_list_work(batch, attention, dtype, for_runs, is_invariant) for for_runs in kinds]


def _list_work(batch: Batch, attention: Attention, dtype: torch.dtype, for_runs: bool, is_invariant: bool) -> Work:
    tile, num_tokens = Tile.of(attention, dtype, for_runs, is_invariant), len(batch.tokens)
    tile_tokens = tile.queries // attention.group if for_runs else 1
    # A sequence may start and end in the middle of a tile. Beams of one encoder input can look like a sequence each.
    num_sequences = num_tokens if batch.lengths is not None else min(num_tokens, len(batch.block_table))
    max_tiles = min(num_tokens, num_tokens // tile_tokens + 2 * num_sequences) if for_runs else num_sequences

    # A multiprocessor holds two programs. Several waves even out unequal lengths, and idle programs delay a small step.
    wave = triton.cdiv(2 * target().num_multiprocessors, attention.num_kv_heads)
    num_spans = wave if for_runs else wave * min(triton.cdiv(num_tokens, 4), MAX_WAVES)
    num_lanes = min(num_spans + (num_tokens // tile_tokens if for_runs else num_sequences), MAX_LANES)

    part_bytes = 4 * attention.num_heads * padded(attention.value_size)
    max_parts = MAX_PARTS_BYTES // part_bytes
    if not is_invariant:  # a tile that is spread is longer than a span, so it has fewer than two parts for each
        max_parts = min(max_parts, 2 * num_spans * tile_tokens)

    sizes = [(2,), (max_tiles + num_spans, NUM_FIELDS.value), (max_tiles + num_spans, attention.num_kv_heads)]
    header, items, arrivals = map(batch.positions.new_empty, sizes)
    _plan[(1,)](
        *(batch.positions, batch.rows, batch.lengths, num_tokens, header, items, arrivals, arrivals.numel()),
        *(num_spans, max_parts, for_runs, tile_tokens, is_invariant, PLAN_BLOCK),
        **launch_options(),
    )
    return Work(tile, tile_tokens, is_invariant, header, items, arrivals, num_lanes, max_parts)


@triton.jit
def read_item(items: Pointer, number: Block) -> Bundle:
    """Returns an item's fields, in order."""
    item = items + number * NUM_FIELDS
    token, row, position = tl.load(item + TOKEN), tl.load(item + ROW), tl.load(item + POSITION)
    start, end = tl.load(item + START), tl.load(item + END)
    return token, row, position, start, end, tl.load(item + FIRST_PART), tl.load(item + FIRST_ITEM)


@triton.jit
def _find_tiles(
    token: Block,
    positions: Pointer,
    rows: Pointer,
    lengths: Pointer,
    num_tokens: int,
    for_runs: tl.constexpr,
    tile_tokens: tl.constexpr,
) -> tuple[Block, Block, Block]:
    """Returns each token's row, its position, and how far the tile that begins with it sees: 0 if none does.

    A tile ends with its sequence, or at a multiple of its length.
    """
    position, row = tl.load(positions + token, token < num_tokens, -1), tl.load(rows + token, token < num_tokens, 0)
    is_first = row != tl.load(rows + token - 1, (token > 0) & (token < num_tokens), -1)
    has_next = token + 1 < num_tokens
    is_last = (row != tl.load(rows + token + 1, has_next, -1)) | (tl.load(positions + token + 1, has_next, -1) < 0)
    is_listed = (position >= 0) & ((is_first & is_last) != for_runs)
    begins = is_listed & (is_first | (position % tile_tokens == 0))
    end = (position // tile_tokens + 1) * tile_tokens if lengths is None else tl.load(lengths + token, begins, 0)
    return row, position, tl.where(begins, end, 0)


@triton.jit(do_not_specialize=["num_tokens", "num_counters", "num_spans", "max_parts"])
def _plan(
    positions: Pointer,
    rows: Pointer,
    lengths: Pointer,
    num_tokens: int,
    header: Pointer,
    items: Pointer,
    arrivals: Pointer,
    num_counters: int,
    num_spans: int,
    max_parts: int,
    for_runs: tl.constexpr,
    tile_tokens: tl.constexpr,
    is_invariant: tl.constexpr,
    block: tl.constexpr,
) -> None:
    await_inputs()
    i = tl.arange(0, block)
    for start in range(0, num_counters, block):
        tl.store(arrivals + start + i, 0, start + i < num_counters)

    total = tl.zeros((block,), tl.int64)
    for start in range(0, num_tokens, block):
        total += _find_tiles(start + i, positions, rows, lengths, num_tokens, for_runs, tile_tokens)[2]
    span = tl.maximum(tl.cdiv(tl.sum(total), num_spans * SPLIT), 1).to(tl.int32) * SPLIT

    num_items, num_parts = 0, tl.zeros((), tl.int64)
    for start in range(0, num_tokens, block):
        row, position, end = _find_tiles(start + i, positions, rows, lengths, num_tokens, for_runs, tile_tokens)
        parts = tl.where(end > span, tl.cdiv(end, SPLIT if is_invariant else span) * tile_tokens, 0).to(tl.int64)
        first_part = num_parts + tl.cumsum(parts) - parts
        is_spread = (end > span) & (first_part + parts <= max_parts)
        count = tl.where(is_spread, tl.cdiv(end, span), tl.minimum(end, 1))
        first_item = num_items + tl.cumsum(count) - count
        for j in range(tl.max(count)):
            item, exists = items + (first_item + j) * NUM_FIELDS, j < count
            tl.store(item + TOKEN, start + i, exists)
            tl.store(item + ROW, row, exists)
            tl.store(item + POSITION, position, exists)
            tl.store(item + END, end, exists)
            tl.store(item + START, j * span, exists)
            tl.store(item + FIRST_PART, tl.where(is_spread, first_part, -1), exists)
            tl.store(item + FIRST_ITEM, first_item, exists)
        num_items, num_parts = num_items + tl.sum(count), num_parts + tl.sum(parts)
    tl.store(header, num_items)
    tl.store(header + 1, span)
