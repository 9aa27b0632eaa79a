"""Linear layers on packed weights.

A packed matrix is [PLANES, panels, inputs / PLANES, PANEL]: the weights of PANEL outputs lie together for each input,
and the inputs go to each plane in turn. A gated panel holds LANES gate columns, then their up columns.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.kernels import lora_table
from tokenloom.kernels.cpu.functions import activate, tanh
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
    TILE_ROWS,
    multiply_tile,
    prefetch,
    stack_tile,
)
from tokenloom.kernels.interface import Activation, Matrix, Weights
from tokenloom.kernels.mapped_memory import Allocate

BAND_BYTES = 256 * 1024  # the rows of x that one piece takes; they stay in L2 while its panels stream past
PAGE_BYTES = 4096
PIECES_PER_THREAD = 4
ROWS_PACKED_AT_ONCE = 2048
PREFETCH_ROWS = 64 // PLANES  # how far ahead a lone tile fetches in each plane


def pack(zeros: Allocate, weight: Weights, bias: Tensor | None, activation: Activation, gated: bool) -> Matrix:
    return Matrix(pack_panels(zeros, weight, gated, PLANES), pack_bias(bias, gated), activation, gated)


def pack_panels(zeros: Allocate, weight: Weights, gated: bool, num_planes: int = 1) -> Tensor:
    num_rows, depth = weight.shape
    order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
    packed = planes(zeros, (num_planes, -(-num_rows // PANEL), -(-depth // num_planes), PANEL), weight.dtype)
    for start, slab in slabs(weight, gated):
        deal(by_panel(slab, gated).permute(order), packed[:, start // PANEL :])  # from [panels, 2, LANES, inputs]
    return packed


def pack_bias(bias: Tensor | None, gated: bool) -> Tensor | None:
    return None if bias is None else by_panel(bias.float()[:, None], gated).flatten().clone()


def planes(zeros: Allocate, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Each starts at another place in its page, so that a panel spreads over all the sets of the L1 cache."""
    count, size, page = shape[0], math.prod(shape[1:]), PAGE_BYTES // dtype.itemsize
    return zeros((count, size + (page // count - size) % page * (count > 1)), dtype)[:, :size].view(shape)


def deal(panels: Tensor, packed: Tensor) -> None:
    """Copies [panels, inputs, ...] to the start of each plane, an input to each in turn."""
    for i, plane in enumerate(packed):
        rows = panels[:, i :: len(packed)]
        plane[: len(rows), : rows.shape[1]].view(rows.shape).copy_(rows)


def slabs(weight: Weights, gated: bool) -> Iterator[tuple[int, Tensor]]:
    """Runs of rows that make whole panels, each with the number of its first."""
    size = weight.shape[0] if gated else ROWS_PACKED_AT_ONCE
    return ((start, weight[start : start + size]) for start in range(0, weight.shape[0], size))


def by_panel(weight: Tensor, gated: bool) -> Tensor:
    parts = weight.unflatten(0, (2 if gated else 1, -1))
    if padding := -parts.shape[1] % (LANES if gated else PANEL):
        parts = functional.pad(parts, (0, 0, 0, padding))
    return parts.unflatten(1, (-1, LANES)).transpose(0, 1) if gated else parts[0].unflatten(0, (-1, 2, LANES))


class Linear(NamedTuple):
    x: Floats
    x_stride: int
    out: Floats
    out_stride: int
    weights: Floats
    scales: Floats
    bias: Floats
    activation: int
    gated: bool
    soft_cap: float
    num_rows: int
    depth: int
    plane_rows: int  # of a panel
    plane_step: int  # in panel rows
    width: int
    num_panels: int
    band_rows: int
    num_threads: int
    pieces_per_band: int
    slots: Ints
    bank: Longs
    addends: Floats  # [rows, outputs], for the rows whose slot has an update
    addend_stride: int


def linear(
    operator: Operator,
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    num_threads: int,
    slots: Tensor | None,
    addends: Tensor | None,
) -> Operation:
    num_panels, plane_rows = matrix.weights.shape[1:3]
    band_rows = TILE_ROWS * max(4, BAND_BYTES * len(out) // (x.nbytes * TILE_ROWS))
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
        soft_cap=matrix.soft_cap,
        num_rows=len(out),
        depth=x.shape[1],
        plane_rows=plane_rows,
        plane_step=matrix.weights.stride(0) // matrix.weights.stride(2),
        width=out.shape[1],
        num_panels=num_panels,
        band_rows=band_rows,
        num_threads=num_threads,
        pieces_per_band=pieces_per_band,
        slots=slots,
        bank=matrix.bank and matrix.bank.table,
        addends=addends,
        addend_stride=0 if addends is None else addends.stride(0),
    )
    return Operation(operator, num_bands * pieces_per_band, operands)


@inline
def rows_of(a: Linear, piece: int) -> tuple[int, int]:
    """The first row of a piece's band, and how many it has."""
    first_row = piece // a.pieces_per_band * a.band_rows
    return first_row, min(a.band_rows, a.num_rows - first_row)


@inline
def panels_of(a: Linear, piece: int) -> tuple[int, int]:
    """Threads claim pieces in turn, so each mostly goes on where it left off, with panels that it has prefetched."""
    turn, thread = divmod(piece % a.pieces_per_band, a.num_threads)
    part = thread * (a.pieces_per_band // a.num_threads) + turn
    return part * a.num_panels // a.pieces_per_band, (part + 1) * a.num_panels // a.pieces_per_band


@inline
def tile_of(first_row: int, num_rows: int, num_tiles: int, tile: int) -> tuple[int, int]:
    """Its first row and its height. Heights are even, because a short tile would wait for its own sums."""
    row = tile * num_rows // num_tiles
    return first_row + row, (tile + 1) * num_rows // num_tiles - row


@inline
def walk_of(a: Linear, step: int, num_tiles: int, tile: int) -> tuple[int, int, int, int]:
    """Each tile prefetches its share of the next panel, so that memory is never idle."""
    size = a.plane_rows * step
    if num_tiles == 1:
        return step, PREFETCH_ROWS * step, step, a.plane_step * step
    return step, (num_tiles + tile) * size // num_tiles, -(-step // num_tiles), a.plane_step * step


@spliced
def _multiply(a: Linear, weights: Any, step: int, piece: int) -> None:
    """One band of rows times a run of panels. `step` is the length of a panel row in elements of `weights`."""
    first_row, num_rows = rows_of(a, piece)
    num_tiles = -(-num_rows // TILE_ROWS)
    sums = stack_tile()
    for panel in range(*panels_of(a, piece)):
        w = weights + panel * a.plane_rows * step
        for tile in range(num_tiles):
            row, height = tile_of(first_row, num_rows, num_tiles, tile)
            x, walk = a.x + row * a.x_stride, walk_of(a, step, num_tiles, tile)
            multiply_tile(height, sums, PANEL, x, a.x_stride, w, w + LANES, a.depth, False, walk)
            finish(a, sums, row, height, panel)


@function
def finish(a: Linear, sums: Floats, first_row: int, height: int, panel: int) -> None:
    column = panel * (LANES if a.gated else PANEL)
    for row in range(height):
        left, right = load(sums + row * PANEL), load(sums + row * PANEL + LANES)
        if given(a.addends) and _has_update(a, first_row + row):
            addends, count = a.addends + (first_row + row) * a.addend_stride + column, a.width - column
            others = addends + (a.width if a.gated else LANES)
            left = left + load_first(addends, count, 0.0)
            right = right + (load_first(others, count, 0.0) if a.gated else load(others))
            prefetch(addends + PANEL)  # a band has more rows than the CPU's own prefetcher can follow
            prefetch(others + PANEL)
        if given(a.bias):
            left, right = left + load(a.bias + panel * PANEL), right + load(a.bias + panel * PANEL + LANES)
        out, left = a.out + (first_row + row) * a.out_stride + column, activate(left, a.activation)
        if a.gated:
            store_first(out, a.width - column, _cap(a, left * right))
        else:
            store_first(out, a.width - column, _cap(a, left))
            store_first(out + LANES, a.width - column - LANES, _cap(a, activate(right, a.activation)))


@inline
def _has_update(a: Linear, row: int) -> bool:
    slot = a.slots[row]
    return bool(slot >= 0 and a.bank[slot * lora_table.WIDTH] > 0)


@inline
def _cap(a: Linear, x: Vector) -> Vector:
    return a.soft_cap * tanh(x / a.soft_cap) if a.soft_cap else x


@Operator
def _linear_float32(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Linear)
    _multiply(a, a.weights, PANEL, piece)


@Operator
def _linear_float16(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Linear)
    _multiply(a, view_as(a.weights, FLOAT16), PANEL, piece)


@Operator
def _linear_bfloat16(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Linear)
    _multiply(a, view_as(a.weights, BFLOAT16_PAIR), LANES, piece)


MULTIPLY = {torch.float32: _linear_float32, torch.float16: _linear_float16, torch.bfloat16: _linear_bfloat16}
