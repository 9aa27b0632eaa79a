"""Rounds activations to integers, with a scale for each group.

Eight bits alone would be too coarse, since one outlier sets the scale of its group. So each vector is first multiplied
by a Hadamard matrix, which spreads an outlier over all lanes, and the weights are packed with the inverse.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.kernels.cpu import grid_tile
from tokenloom.kernels.cpu.byte_vectors import SUMS_IN_HALVES
from tokenloom.kernels.cpu.functions import maximum
from tokenloom.kernels.cpu.grid_layout import STEP
from tokenloom.kernels.cpu.integer_tile import GROUP, TRAILER
from tokenloom.kernels.cpu.jit import Floats, Ints, Longs, Operator, arguments, inline, view_as
from tokenloom.kernels.cpu.simd import (
    LANES,
    ROUNDER,
    floor,
    hadamard,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    load_first,
    splat,
    store,
    store_low_bits,
)
from tokenloom.kernels.cpu.thread_pool import Operation
from tokenloom.kernels.cpu.tile import stack_tile

ROWS_PER_PIECE = 8
EXCESS = 128  # added to an int8 weight to make it unsigned
HADAMARD = reduce(torch.kron, [torch.tensor([[1, 1], [1, -1]], dtype=torch.float64)] * (LANES.bit_length() - 1))


def counter_rotate(weight: Tensor) -> Tensor:
    """Multiplies weights by the inverse Hadamard matrix. In float64 the sums are exact, whatever their order."""
    vectors = functional.pad(weight, (0, -weight.shape[1] % LANES)).unflatten(1, (-1, LANES))
    return torch.cat([(part.double() @ (HADAMARD / LANES)).float() for part in vectors.split(256)]).flatten(1)


class Round(NamedTuple):
    x: Floats
    x_stride: int
    out: Ints
    out_stride: int
    num_rows: int
    depth: int
    num_groups: int
    group: int
    middle: int


class Rounding(NamedTuple):
    """One way to round activations. The result has a row of 32-bit words for each group of inputs.

    That row holds every token's words in turn, so that a tile reads one run of memory.
    """

    operator: Operator
    group: int
    words: int  # for one token's group, with any trailer
    middle: int = 0  # of the unsigned weights that the result is for

    def shape_for(self, x: Tensor) -> tuple[int, int]:
        """Returns the result's shape. It has zeros up to the end of a grid's last step."""
        unit = max(self.group, STEP)
        return -(-x.shape[1] // unit) * unit // self.group, len(x) * self.words

    def operation(self, x: Tensor, out: Tensor) -> Operation:
        operands = Round(x, x.stride(0), out, out.stride(0), *x.shape, len(out), self.group, self.middle)
        return Operation(self.operator, -(-len(x) // ROWS_PER_PIECE), operands)


class Product(NamedTuple):
    """An operator that multiplies by a matrix, and how the activations must first be rounded for it."""

    operator: Operator
    rounding: Rounding | None = None


@inline
def _round(a: Round, piece: int, integer: Any, per_word: int, limit: int) -> None:
    values = stack_tile()
    for row in range(piece * ROWS_PER_PIECE, min(a.num_rows, (piece + 1) * ROWS_PER_PIECE)):
        x, out = a.x + row * a.x_stride, a.out + row * (GROUP // per_word + TRAILER)
        for start in range(0, a.depth, GROUP):
            top, total = splat(1e-30), splat(0.0)
            for i in range(0, GROUP, LANES):
                vector = load_first(x + (start + i), a.depth - start - i, 0.0)
                vector = hadamard(vector) if per_word == 4 else vector
                store(values + i, vector)
                top = maximum(top, maximum(vector, 0 - vector))
            peak = lane_max(top)
            for i in range(0, GROUP, LANES):
                rounded = load(values + i) * (np.float32(limit) / peak) + ROUNDER
                store_low_bits(view_as(out, integer) + i, rounded)
                total = total + (rounded - ROUNDER)
            trailer, whole = out + GROUP // per_word, lane_sum(total)
            trailer[0] = -EXCESS * np.int32(whole) if per_word == 4 else 0
            view_as(trailer, np.float32)[1] = peak * np.float32(1 / limit) + whole * np.float32(0)  # passes NaN on
            out = out + a.out_stride


@Operator
def _to_pairs(frame: Longs, piece: int, _: int) -> None:
    _round(arguments(frame, Round), piece, np.int16, 2, 32767)


@Operator
def _to_quads(frame: Longs, piece: int, _: int) -> None:
    _round(arguments(frame, Round), piece, np.int8, 4, 127)


@Operator
def _to_spans(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Round)
    num_words = a.group // 4
    is_upper = floor(lane_numbers() / 2) - 2 * floor(lane_numbers() / 4)  # the lanes that go to a word's upper half
    for row in range(piece * ROWS_PER_PIECE, min(a.num_rows, (piece + 1) * ROWS_PER_PIECE)):
        x, out = a.x + row * a.x_stride, a.out + row * (num_words + grid_tile.TRAILER)
        for start in range(0, a.num_groups * a.group, a.group):
            top, total = splat(1e-30), splat(0.0)
            for k in range(start, start + a.group, LANES):
                vector = load_first(x + k, a.depth - k, 0.0)
                top = maximum(top, maximum(vector, 0 - vector))
            peak = lane_max(top)
            for k in range(start, start + a.group, LANES):
                rounded = load_first(x + k, a.depth - k, 0.0) * (np.float32(127) / peak) + ROUNDER
                store_low_bits(view_as(out, np.int8) + (k - start), rounded)
                total = total + (rounded - ROUNDER)
            trailer, whole = out + num_words, lane_sum(total)
            trailer[grid_tile.START] = -a.middle * np.int32(whole)
            if SUMS_IN_HALVES:
                upper, halves = lane_sum(total * is_upper), view_as(trailer + grid_tile.START, np.int16)
                halves[0], halves[1] = -a.middle * np.int32(whole - upper), -a.middle * np.int32(upper)
            view_as(trailer, np.float32)[grid_tile.SCALE] = peak * np.float32(1 / 127)
            view_as(trailer, np.float32)[grid_tile.SUM] = whole  # which passes NaN on
            out = out + a.out_stride


PAIRS = Rounding(_to_pairs, GROUP, GROUP // 2 + TRAILER)
QUADS = Rounding(_to_quads, GROUP, GROUP // 4 + TRAILER)


def in_spans(span: int, middle: int) -> Rounding:
    """Returns the rounding to 8 bits that `grid_tile` reads. A stored grid allows no rotation, so spans are short."""
    return Rounding(_to_spans, span, span // 4 + grid_tile.TRAILER, middle)
