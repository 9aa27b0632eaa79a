"""Computes what each row's LoRA adapter adds to a linear layer. Rows that share one are gathered into tiles."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.kernels.cpu import linear
from tokenloom.kernels.cpu.functions import copy
from tokenloom.kernels.cpu.jit import Floats, Ints, Longs, Operator, arguments, spliced, view_as
from tokenloom.kernels.cpu.simd import LANES, load, store
from tokenloom.kernels.cpu.thread_pool import Operation
from tokenloom.kernels.cpu.tile import PANEL, TILE_ROWS, multiply_tile, stack_tile
from tokenloom.kernels.formats import StoredMatrix
from tokenloom.kernels.lora_table import WIDTH, LoraTable, spans_of
from tokenloom.kernels.mapped_memory import Allocate

BAND_ROWS = 48
PIECES_PER_BAND = 4  # piece i of a band takes the slots with slot % PIECES_PER_BAND == i
AHEAD = 1024  # how far ahead to prefetch, in floats


def pack(zeros: Allocate, down: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    """Returns `down` in half panels, since a LoRA rank seldom fills whole ones, `up` in panels, and `up`'s spans."""
    halves = functional.pad(down, (0, 0, 0, -len(down) % LANES)).unflatten(0, (-1, LANES)).transpose(1, 2)
    down = zeros(halves.shape, torch.float32).copy_(halves)
    up = linear.pack_panels(zeros, StoredMatrix.from_floats(up), gated=False)[0]
    spans = spans_of(up.any(2))
    return down, up, zeros(spans.shape, torch.int32).copy_(spans)


class LoraUpdates(NamedTuple):
    x: Floats
    x_stride: int
    num_rows: int
    depth: int
    lora_slots: Ints
    table: Longs
    out: Floats
    out_stride: int
    num_panels: int
    scratch: Floats  # [threads, TILE_ROWS, a row of x and then of x @ down.T]
    scratch_stride: int


def scratch_width(depth: int, lora_table: LoraTable) -> int:
    return depth + lora_table.max_lora_rank + PANEL


def compute_updates(x: Tensor, lora_slots: Tensor, lora_table: LoraTable, out: Tensor, scratch: Tensor) -> Operation:
    """Returns the operation that writes each row's update to `out`. It skips rows that have none."""
    outputs = out, out.stride(0), out.shape[1] // PANEL
    operands = LoraUpdates(
        x, x.stride(0), len(x), x.shape[1], lora_slots, lora_table.table, *outputs, scratch, scratch.stride(1)
    )
    return Operation(_compute_updates, -(-len(x) // BAND_ROWS) * PIECES_PER_BAND, operands)


@Operator
def _compute_updates(frame: Longs, piece: int, thread: int) -> None:
    a = arguments(frame, LoraUpdates)
    band, remainder = divmod(piece, PIECES_PER_BAND)
    first, end = band * BAND_ROWS, min(a.num_rows, (band + 1) * BAND_ROWS)
    rows, done = view_as(stack_tile(), np.int32), 0
    for leader in range(first, end):
        slot = a.lora_slots[leader]
        if slot < 0 or slot % PIECES_PER_BAND != remainder or done >> (leader - first) & 1 or not a.table[slot * WIDTH]:
            continue
        height = 0
        for row in range(leader, end):
            if a.lora_slots[row] == slot and height < TILE_ROWS:
                rows[height], height, done = row, height + 1, done | 1 << (row - first)
        _update_tile(a, a.table + slot * WIDTH, rows, height, a.scratch + thread * TILE_ROWS * a.scratch_stride)


@spliced
def _update_tile(a: LoraUpdates, entry: Longs, rows: Ints, height: int, x: Floats) -> None:
    """Gathers rows that share an adapter into the scratch `x`, and multiplies them by `down` and then by `up`."""
    lora_rank, stride, narrow, sums = entry[0], a.scratch_stride, x + a.depth, stack_tile()
    down, up, spans = view_as(entry[1], np.float32), view_as(entry[2], np.float32), view_as(entry[3], np.int32)
    for i in range(height):
        copy(a.x + rows[i] * a.x_stride, x + i * stride, a.depth)
    for column in range(0, lora_rank, PANEL):
        left = down + column * a.depth
        right = left + (LANES * a.depth if column + LANES < lora_rank else 0)
        multiply_tile(height, narrow + column, stride, x, stride, left, right, a.depth, False, (LANES, AHEAD))
    ahead = 4 * lora_rank * PANEL
    for panel in range(a.num_panels):
        start, depth = spans[2 * panel], np.int64(spans[2 * panel + 1] - spans[2 * panel])
        w = up + (panel * lora_rank + start) * PANEL
        multiply_tile(height, sums, PANEL, narrow + start, stride, w, w + LANES, depth, False, (PANEL, ahead))
        for i in range(2 * height):
            store(a.out + rows[i // 2] * a.out_stride + panel * PANEL + i % 2 * LANES, load(sums + i * LANES))
