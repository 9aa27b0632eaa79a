"""Linear layers on packed weights.

A panel is the weights of PANEL outputs, which lie together for each input. A packed matrix is [PLANES, panels, inputs /
PLANES, PANEL], where input k is in plane k % PLANES. A gated panel holds LANES gate columns, then their up columns.

The rows of x are divided into bands. One piece of work multiplies a band by a run of panels, tile by tile.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.kernels import lora_table
from tokenloom.kernels.cpu.functions import activate, clamped_gate, tanh
from tokenloom.kernels.cpu.jit import (
    Floats,
    Ints,
    Longs,
    Operator,
    arguments,
    function,
    given,
    inline,
    spliced,
    view_as,
)
from tokenloom.kernels.cpu.simd import LANES, Vector, load, load_first, store_first
from tokenloom.kernels.cpu.thread_pool import Operation
from tokenloom.kernels.cpu.tile import (
    BFLOAT16_PAIR,
    FLOAT16,
    PANEL,
    PLANES,
    ROW_PANELS,
    TILE_ROWS,
    multiply_row,
    multiply_tile,
    prefetch,
    stack_tile,
)
from tokenloom.kernels.formats import StoredMatrix
from tokenloom.kernels.interface import Matrix
from tokenloom.kernels.mapped_memory import Allocate

BAND_BYTES = 256 * 1024  # the rows of x that one piece takes; they stay in L2 while its panels stream past
PAGE_BYTES = 4096
PIECES_PER_THREAD = 4
ROWS_PACKED_AT_ONCE = 2048
PREFETCH_ROWS = 64 // PLANES  # how far ahead a lone tile fetches in each plane


def pack(zeros: Allocate, stored: StoredMatrix, gated: bool) -> tuple[Tensor, None]:
    """Packs a matrix of floats, which has no scales."""
    return pack_panels(zeros, stored, gated, PLANES), None


def pack_panels(zeros: Allocate, stored: StoredMatrix, gated: bool, num_planes: int = 1) -> Tensor:
    """Lays floats out as [planes, panels, inputs / planes, PANEL]. In bfloat16, a panel's two halves alternate."""
    (num_rows, depth), dtype = stored.shape, stored.format.dtype
    packed = planes(zeros, (num_planes, -(-num_rows // PANEL), -(-depth // num_planes), PANEL), dtype)
    for start, slab in panel_slabs(stored, gated):
        # A half at a time, since torch's innermost loop would otherwise copy two weights.
        for half, weights in enumerate(by_panel(slab.values[:], gated).unbind(1)):
            columns = slice(half, None, 2) if dtype == torch.bfloat16 else slice(half * LANES, (half + 1) * LANES)
            copy_to_planes(weights.transpose(1, 2), packed[:, start // PANEL :, :, columns])
    return packed


def pack_bias(bias: Tensor | None, gated: bool) -> Tensor | None:
    """Returns the bias as float32, in the order of the panels' columns."""
    return None if bias is None else by_panel(bias.float()[:, None], gated).flatten().clone()


def planes(zeros: Allocate, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocates [planes, ...]. Each plane starts at another offset in its page, to spread a panel over L1's sets."""
    count, size, page = shape[0], math.prod(shape[1:]), PAGE_BYTES // dtype.itemsize
    return zeros((count, size + (page // count - size) % page * (count > 1)), dtype)[:, :size].view(shape)


def copy_to_planes(panels: Tensor, packed: Tensor) -> None:
    """Copies [panels, inputs, ...] to the start of the planes, input k to plane k % planes."""
    for i, plane in enumerate(packed):
        rows = panels[:, i :: len(packed)]
        plane[: len(rows), : rows.shape[1]].view(rows.shape).copy_(rows)


def panel_slabs(stored: StoredMatrix, gated: bool) -> Iterator[tuple[int, StoredMatrix]]:
    """Yields encoded slabs of whole panels, each with the number of its first row. A gated matrix's are gated too."""
    num_parts = 2 if gated else 1
    height, size = stored.shape[0] // num_parts, ROWS_PACKED_AT_ONCE // num_parts
    for start in range(0, height, size):
        rows = (slice(part * height + start, part * height + min(start + size, height)) for part in range(num_parts))
        yield start * num_parts, StoredMatrix.joined([stored.cut(each) for each in rows]).encoded()


def by_panel(weight: Tensor, gated: bool) -> Tensor:
    """Reshapes [outputs, inputs] to [panels, 2, LANES, inputs], and pads the last panel with zeros."""
    parts = weight.unflatten(0, (2 if gated else 1, -1))
    if padding := -parts.shape[1] % (LANES if gated else PANEL):
        parts = functional.pad(parts, (0, 0, 0, padding))
    return parts.unflatten(1, (-1, LANES)).transpose(0, 1) if gated else parts[0].unflatten(0, (-1, 2, LANES))


class Linear(NamedTuple):
    """The arguments of every format's product operator. `depth` counts inputs, and `width` outputs."""

    x: Floats
    x_stride: int
    out: Floats
    out_stride: int
    weights: Floats
    scales: Floats
    bias: Floats
    activation: int
    gated: bool
    gate_limit: float  # 0 unless the gate is clamped
    gate_slope: float
    soft_cap: float
    num_rows: int
    depth: int
    plane_rows: int  # how many rows a panel has in each plane
    plane_step: int  # the distance between planes, in panel rows
    width: int
    num_panels: int
    band_rows: int
    num_threads: int
    pieces_per_band: int
    lora_slots: Ints
    lora_table: Longs
    addends: Floats  # [rows, outputs], for the rows whose slot has an update
    addend_stride: int


def rows_per_band(row_bytes: int) -> int:
    return TILE_ROWS * max(4, BAND_BYTES // (row_bytes * TILE_ROWS))


def linear(
    operator: Operator,
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    num_threads: int,
    lora_slots: Tensor | None,
    addends: Tensor | None,
) -> Operation:
    """Returns the operation that runs a format's product operator, divided into pieces for this many threads."""
    num_panels, plane_rows = -(-matrix.shape[0] // PANEL), matrix.weights.shape[2]
    band_rows = rows_per_band(x.nbytes // len(out))
    gate_limit, gate_slope = matrix.gate_clamp or (0.0, 0.0)
    num_bands = -(-len(out) // band_rows)
    num_threads = min(num_threads, num_panels)
    pieces_per_band = num_threads * min(num_panels // num_threads, -(-PIECES_PER_THREAD // num_bands))
    operands = Linear(
        x=x,
        x_stride=x.stride(0),
        out=out,
        out_stride=out.stride(0),
        weights=matrix.weights,
        scales=matrix.scales,
        bias=matrix.bias,
        activation=matrix.activation,
        gated=matrix.gated,
        gate_limit=gate_limit,
        gate_slope=gate_slope,
        soft_cap=matrix.soft_cap,
        num_rows=len(out),
        depth=matrix.shape[1],
        plane_rows=plane_rows,
        plane_step=matrix.weights.stride(0) // matrix.weights.stride(2),
        width=out.shape[1],
        num_panels=num_panels,
        band_rows=band_rows,
        num_threads=num_threads,
        pieces_per_band=pieces_per_band,
        lora_slots=lora_slots,
        lora_table=matrix.lora_table and matrix.lora_table.table,
        addends=addends,
        addend_stride=0 if addends is None else addends.stride(0),
    )
    return Operation(operator, num_bands * pieces_per_band, operands)


@inline
def rows_of(a: Linear, piece: int) -> tuple[int, int]:
    """Returns the first row of a piece's band, and how many rows the band has."""
    first_row = piece // a.pieces_per_band * a.band_rows
    return first_row, min(a.band_rows, a.num_rows - first_row)


@inline
def panels_of(a: Linear, piece: int) -> tuple[int, int]:
    """Returns the start and stop of a piece's panels.

    Threads claim pieces in turn. With this order each mostly goes on where it left off, with panels that it has already
    prefetched.
    """
    turn, thread = divmod(piece % a.pieces_per_band, a.num_threads)
    part = thread * (a.pieces_per_band // a.num_threads) + turn
    return part * a.num_panels // a.pieces_per_band, (part + 1) * a.num_panels // a.pieces_per_band


@inline
def tile_of(first_row: int, num_rows: int, num_tiles: int, tile: int) -> tuple[int, int]:
    """Returns a tile's first row and its height. Heights are nearly equal, as a short tile stalls on its own sums."""
    row = tile * num_rows // num_tiles
    return first_row + row, (tile + 1) * num_rows // num_tiles - row


@inline
def walk_of(a: Linear, step: int, num_tiles: int, tile: int) -> tuple[int, int, int, int]:
    """Returns a tile's `walk` for `multiply_tile`. Each prefetches a share of the next panel, to keep memory busy."""
    size = a.plane_rows * step
    if num_tiles == 1:
        return step, PREFETCH_ROWS * step, step, a.plane_step * step
    return step, (num_tiles + tile) * size // num_tiles, -(-step // num_tiles), a.plane_step * step


@spliced
def multiply_piece(a: Linear, weights: Any, step: int, depth: int, piece: int) -> None:
    """Multiplies a band of rows by a run of panels, each of `depth` rows that are `step` elements of `weights` long."""
    first_row, num_rows = rows_of(a, piece)
    num_tiles = -(-num_rows // TILE_ROWS)
    sums = stack_tile()
    start, stop = panels_of(a, piece)
    if ROW_PANELS > 1 and num_rows == 1:
        start = _multiply_lone_row(a, weights, step, depth, first_row, start, stop)
    for panel in range(start, stop):
        w = weights + panel * a.plane_rows * step
        for tile in range(num_tiles):
            row, height = tile_of(first_row, num_rows, num_tiles, tile)
            x, walk = a.x + row * a.x_stride, walk_of(a, step, num_tiles, tile)
            multiply_tile(height, sums, PANEL, x, a.x_stride, w, w + LANES, depth, False, walk)
            finish(a, sums, row, height, panel)


@function
def _multiply_lone_row(a: Linear, weights: Any, step: int, depth: int, row: int, start: int, stop: int) -> int:
    """Multiplies a row by ROW_PANELS equal runs of these panels, side by side. Returns the first panel left over."""
    run, size, sums = (stop - start) // ROW_PANELS, a.plane_rows * step, stack_tile()
    x, walk = a.x + row * a.x_stride, (step, PREFETCH_ROWS // ROW_PANELS * step)
    for panel in range(start, start + run):
        multiply_row(sums, x, weights + panel * size, run * size, depth, walk)
        for i in range(ROW_PANELS):
            finish(a, sums + i * PANEL, row, 1, panel + i * run)
    return start + run * ROW_PANELS


@function
def finish(a: Linear, sums: Floats, first_row: int, height: int, panel: int) -> None:
    """Applies the LoRA updates, the bias, the activation, the gate and the cap to a tile's sums, and stores them."""
    column = panel * (LANES if a.gated else PANEL)
    for row in range(height):
        left, right = load(sums + row * PANEL), load(sums + row * PANEL + LANES)
        if given(a.addends) and _has_update(a, first_row + row):
            addends, count = a.addends + (first_row + row) * a.addend_stride + column, a.width - column
            others = addends + (a.width if a.gated else LANES)
            left = left + load_first(addends, count, 0.0)
            right = right + load_first(others, count if a.gated else count - LANES, 0.0)
            prefetch(addends + PANEL)  # a band has more rows than the CPU's own prefetcher can follow
            prefetch(others + PANEL)
        if given(a.bias):
            left, right = left + load(a.bias + panel * PANEL), right + load(a.bias + panel * PANEL + LANES)
        out, left = a.out + (first_row + row) * a.out_stride + column, activate(left, a.activation)
        if a.gated:
            product = clamped_gate(left, right, a.gate_limit, a.gate_slope) if a.gate_limit else left * right
            store_first(out, a.width - column, _cap(a, product))
        else:
            store_first(out, a.width - column, _cap(a, left))
            store_first(out + LANES, a.width - column - LANES, _cap(a, activate(right, a.activation)))


@inline
def _has_update(a: Linear, row: int) -> bool:
    slot = a.lora_slots[row]
    return bool(slot >= 0 and a.lora_table[slot * lora_table.WIDTH] > 0)


@inline
def _cap(a: Linear, x: Vector) -> Vector:
    return a.soft_cap * tanh(x / a.soft_cap) if a.soft_cap else x


@Operator
def linear_float32(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Linear)
    multiply_piece(a, a.weights, PANEL, a.depth, piece)


@Operator
def linear_float16(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Linear)
    multiply_piece(a, view_as(a.weights, FLOAT16), PANEL, a.depth, piece)


@Operator
def linear_bfloat16(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Linear)
    multiply_piece(a, view_as(a.weights, BFLOAT16_PAIR), LANES, a.depth, piece)
