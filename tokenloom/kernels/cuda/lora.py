"""Adds each row's LoRA update to a linear layer's sums, as two products on the tensor cores.

A program has a tile of adjacent rows, and takes the adapters that occur in it one by one, each with all its rows. A
prompt's rows share one adapter, but a small decoding batch may have many. Its tile then gets several programs, called
lanes, which divide the slots among them. The tiles and the order of every sum are fixed, so a row's bits do not depend
on the others.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tokenloom.kernels.cuda.functions import Block, Pointer, await_inputs, own_row
from tokenloom.kernels.cuda.target import launch_options
from tokenloom.kernels.lora_table import WIDTH, LoraTable, spans_of

ENTRY = tl.constexpr(WIDTH)
RANK, DOWN, UP, SPANS = map(tl.constexpr, range(WIDTH))
NO_MORE = tl.constexpr(2**30)
ROW_BLOCK, RANK_BLOCK, DEPTH_BLOCK, WIDTH_BLOCK = map(tl.constexpr, (32, 16, 128, 128))
NUM_SPLITS = tl.constexpr(8)  # the inputs are split this many ways, so that a few rows keep many multiprocessors busy
MAX_LANES = 8


def pack(down: Tensor, up: Tensor, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Returns `down`, `up` transposed, and the spans of its blocks of outputs."""
    blocks = functional.pad(up, (0, 0, 0, -len(up) % WIDTH_BLOCK.value)).unflatten(0, (-1, WIDTH_BLOCK.value))
    factors = (each.to(dtype).contiguous().to(device, copy=True) for each in (down, up.T))
    return *factors, spans_of(blocks.any(1)).to(device, torch.int32)


def add_updates(x: Tensor, lora_slots: Tensor, lora_table: LoraTable, sums: Tensor) -> None:
    num_tiles, max_lora_rank = triton.cdiv(len(x), ROW_BLOCK.value), triton.cdiv(lora_table.max_lora_rank, 16) * 16
    num_lanes = min(len(x), max(1, 2 * MAX_LANES // num_tiles), MAX_LANES)
    narrow = x.new_empty((len(x), NUM_SPLITS.value, max_lora_rank), dtype=torch.float32)
    shared = len(x), lora_slots, lora_table.table, narrow, max_lora_rank
    _shrink[num_tiles, NUM_SPLITS.value, num_lanes](x, x.stride(0), x.shape[1], *shared, **launch_options())
    _expand[num_tiles, triton.cdiv(sums.shape[1], WIDTH_BLOCK.value), num_lanes](
        sums, sums.stride(0), sums.shape[1], *shared, **launch_options()
    )


@triton.jit
def _own_rows(lora_slots: Pointer, height: int) -> tuple[Block, Block]:
    """Returns this tile's rows and their slots, with NO_MORE for a row that is not this lane's."""
    rows = own_row(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    slot = tl.load(lora_slots + rows, rows < height, -1)
    return rows, tl.where((slot >= 0) & (slot % tl.num_programs(2) == tl.program_id(2)), slot, NO_MORE)


@triton.jit
def _follow(entry: Pointer, field: tl.constexpr, dtype: tl.constexpr) -> Pointer:
    """Returns the pointer that a field of a `LoraTable` entry holds."""
    return tl.multiple_of(tl.load(entry + field).to(tl.pointer_type(dtype)), 16)


@triton.jit(do_not_specialize=["height"])
def _shrink(
    x: Pointer,
    x_stride: int,
    depth: int,
    height: int,
    lora_slots: Pointer,
    table: Pointer,
    narrow: Pointer,
    max_lora_rank: int,
) -> None:
    """Writes one split's share of `x @ down.T` to `narrow`."""
    await_inputs()
    rows, row_slots = _own_rows(lora_slots, height)
    split, split_depth = tl.program_id(1), tl.cdiv(depth, NUM_SPLITS * DEPTH_BLOCK) * DEPTH_BLOCK
    slot = tl.min(row_slots)
    while slot < NO_MORE:
        entry, is_own = table + slot * ENTRY, row_slots == slot
        lora_rank = tl.load(entry + RANK).to(tl.int32)
        down = _follow(entry, DOWN, x.dtype.element_ty)  # [LoRA rank, depth]
        for first in range(0, lora_rank, 4 * RANK_BLOCK):
            r, total = first + tl.arange(0, 4 * RANK_BLOCK), tl.zeros((ROW_BLOCK, 4 * RANK_BLOCK), tl.float32)
            for start in range(split * split_depth, tl.minimum((split + 1) * split_depth, depth), DEPTH_BLOCK):
                k = start + tl.arange(0, DEPTH_BLOCK)[None, :]
                inputs = tl.load(x + rows * x_stride + k, is_own & (k < depth), 0.0)
                factors = tl.load(down + r[:, None] * depth + k, (r[:, None] < lora_rank) & (k < depth), 0.0)
                total = tl.dot(inputs, tl.trans(factors), total, input_precision="ieee")
            is_used = r[None, :] < tl.cdiv(lora_rank, RANK_BLOCK) * RANK_BLOCK
            tl.store(narrow + (rows * NUM_SPLITS + split) * max_lora_rank + r[None, :], total, is_own & is_used)
        slot = tl.min(tl.where(row_slots > slot, row_slots, NO_MORE))


@triton.jit(do_not_specialize=["height"])
def _expand(
    sums: Pointer,
    sums_stride: int,
    width: int,
    height: int,
    lora_slots: Pointer,
    table: Pointer,
    narrow: Pointer,
    max_lora_rank: int,
) -> None:
    """Adds the splits up, and adds their product with `up` to one block of outputs."""
    await_inputs()
    rows, row_slots = _own_rows(lora_slots, height)
    i = tl.program_id(1) * WIDTH_BLOCK + tl.arange(0, WIDTH_BLOCK)[None, :]
    slot = tl.min(row_slots)
    while slot < NO_MORE:
        entry, is_own = table + slot * ENTRY, row_slots == slot
        has_update, span = tl.load(entry + RANK) > 0, _follow(entry, SPANS, tl.int32) + 2 * tl.program_id(1)
        start, stop = tl.load(span, has_update, 0), tl.load(span + 1, has_update, 0)
        if start < stop:
            up = _follow(entry, UP, sums.dtype.element_ty)  # [LoRA rank, width]
            total = tl.load(sums + rows * sums_stride + i, is_own & (i < width), 0.0).to(tl.float32)
            for first in tl.range(start // RANK_BLOCK * RANK_BLOCK, stop, RANK_BLOCK, num_stages=1):
                r, inputs = first + tl.arange(0, RANK_BLOCK), tl.zeros((ROW_BLOCK, RANK_BLOCK), tl.float32)
                for split in tl.static_range(NUM_SPLITS):
                    inputs += tl.load(narrow + (rows * NUM_SPLITS + split) * max_lora_rank + r[None, :], is_own, 0.0)
                is_used = (r[:, None] >= start) & (r[:, None] < stop) & (i < width)
                factors = tl.load(up + r[:, None] * width + i, is_used, 0.0)
                total = tl.dot(inputs.to(factors.dtype), factors, total, input_precision="ieee")
            tl.store(sums + rows * sums_stride + i, total, is_own & (i < width))
        slot = tl.min(tl.where(row_slots > slot, row_slots, NO_MORE))
