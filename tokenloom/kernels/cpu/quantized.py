"""Linear layers and embeddings on int8 weights. Activations are rounded to int16, with a scale for each row.

A packed matrix is [panels, pairs of inputs, PANEL, 2], and its scales are packed as a bfloat16 matrix is.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.cpu import linear
from tokenloom.kernels.cpu.embedding import Embed
from tokenloom.kernels.cpu.functions import maximum
from tokenloom.kernels.cpu.integer_tile import PAIR_BYTES, multiply_integers, store_int16
from tokenloom.kernels.cpu.jit import Floats, Ints, Longs, Operator, arguments, view_as
from tokenloom.kernels.cpu.linear import Linear, finish, panels_of, prefetch_of, rows_of, tile_of
from tokenloom.kernels.cpu.simd import LANES, lane_max, lane_sum, load, load_first, splat, store
from tokenloom.kernels.cpu.team import Operation
from tokenloom.kernels.cpu.tile import BFLOAT16_PAIR, PANEL, TILE_ROWS, stack_tile
from tokenloom.kernels.host_memory import Allocate
from tokenloom.kernels.int8 import GROUP, quantize
from tokenloom.kernels.interface import Activation, Matrix, Weights

ROWS_PER_PIECE = 8


def pack(zeros: Allocate, weight: Weights, bias: Tensor | None, activation: Activation, gated: bool) -> Matrix:
    num_panels, num_groups = -(-weight.shape[0] // PANEL), -(-weight.shape[1] // GROUP)
    packed, scales = zeros((num_panels, num_groups * GROUP // 2, PANEL, 2), torch.int8), []
    for start, slab in linear.slabs(weight, gated):
        integers, slab_scales = quantize(slab)
        panels = linear.by_panel(integers.flatten(1).view(torch.int16), gated).flatten(1, 2).transpose(1, 2)
        packed[start // PANEL :][: len(panels)].view(torch.int16).squeeze(3).copy_(panels)
        scales.append(slab_scales)
    rest = linear.pack(zeros, torch.cat(scales), bias, activation, gated)
    return Matrix(packed, rest.bias, activation, gated, scales=rest.weights)


def rounded_width(depth: int) -> int:
    """Of a rounded row, in words: pairs of int16, then their scale."""
    return -(-depth // GROUP) * GROUP // 2 + 1


class Round(NamedTuple):
    x: Floats
    x_stride: int
    out: Ints
    out_stride: int
    num_rows: int
    depth: int


def round_rows(x: Tensor, out: Tensor) -> Operation:
    return Operation(_round, -(-len(x) // ROWS_PER_PIECE), Round(x, x.stride(0), out, out.stride(0), *x.shape))


@Operator
def _round(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Round)
    padded = -(-a.depth // GROUP) * GROUP
    for row in range(piece * ROWS_PER_PIECE, min(a.num_rows, (piece + 1) * ROWS_PER_PIECE)):
        x, out = a.x + row * a.x_stride, a.out + row * a.out_stride
        top, nan_or_zero = splat(1e-30), splat(0.0)
        for i in range(0, a.depth, LANES):
            values = load_first(x + i, a.depth - i, 0.0)
            top, nan_or_zero = maximum(top, maximum(values, 0 - values)), nan_or_zero + values * 0
        scale = lane_max(top) / 32767
        for i in range(0, padded, LANES):
            store_int16(view_as(out, np.int16) + i, load_first(x + i, a.depth - i, 0.0) * (1 / scale))
        view_as(out, np.float32)[padded // 2] = scale + lane_sum(nan_or_zero)


@Operator
def multiply(frame: Longs, piece: int, _: int) -> None:
    """Here `x` holds rounded rows, and the depth counts pairs."""
    a = arguments(frame, Linear)
    first_row, num_rows = rows_of(a, piece)
    num_tiles, num_groups, panel_size = -(-num_rows // TILE_ROWS), a.depth // (GROUP // 2), a.depth * PAIR_BYTES
    sums = stack_tile()
    for panel in range(*panels_of(a, piece)):
        w = view_as(a.weights, np.int8) + panel * panel_size
        scales = view_as(a.scales, BFLOAT16_PAIR) + panel * num_groups * LANES
        for tile in range(num_tiles):
            row, height = tile_of(first_row, num_rows, num_tiles, tile)
            x = a.x + row * a.x_stride
            ahead, pace = prefetch_of(a, PAIR_BYTES, num_tiles, tile)
            multiply_integers(height, (sums, view_as(x, np.int32), a.x_stride, w, scales, num_groups, ahead, pace))
            for i in range(2 * height):
                store(sums + i * LANES, load(sums + i * LANES) * x[i // 2 * a.x_stride + a.depth])
            finish(a, sums, row, height, panel)


@Operator
def embed(frame: Longs, token: int, _: int) -> None:
    a = arguments(frame, Embed)
    index, out, num_groups = a.ids[token] - a.first_id, a.out + token * a.out_stride, -(-a.width // GROUP)
    if not 0 <= index < a.num_ids:
        for k in range(a.width):
            out[k] = 0.0
        return
    panel, column = divmod(index, PANEL)
    integers = view_as(a.weights, np.int8) + (panel * num_groups * GROUP * PANEL + 2 * column)
    scales = view_as(a.scales, np.uint16) + (panel * num_groups * PANEL + 2 * (column % LANES) + column // LANES)
    for k in range(a.width):
        scale = np.int32(scales[k // GROUP * PANEL] << 16).view(np.float32)
        out[k] = np.float32(integers[k // 2 * PAIR_BYTES + k % 2]) * scale * a.scale
