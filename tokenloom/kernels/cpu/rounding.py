"""Prepares activations for a product: as integers with a scale for each group, as bfloat16, or as floats in steps.

Eight bits alone would be too coarse for int8's groups of 64, since one outlier sets the scale of its group. So there
each vector is first multiplied by a Hadamard matrix, which spreads an outlier over all lanes, and the weights are
packed with the inverse.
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
    bfloat16_bits,
    floor,
    from_bfloat16_bits,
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
    group: int
    middle: int


class Rounding(NamedTuple):
    """One way to prepare activations for a product. The result has a row of 32-bit words for each group of inputs.

    That row holds every token's words in turn, so that a tile reads one run of memory. Without groups, the result has
    a row for each token, as x has.
    """

    operator: Operator
    group: int = 0
    words: int = 0  # for one token's group, with any trailer
    middle: int = 0  # of the unsigned weights that the result is for

    def shape_for(self, x: Tensor) -> tuple[int, int]:
        """Returns the result's shape. It has zeros after the last input, at least to the end of a grid's step."""
        unit = max(self.group, STEP)
        depth = -(-x.shape[1] // unit) * unit
        return (depth // self.group, len(x) * self.words) if self.group else (len(x), depth // 2)

    def operation(self, x: Tensor, out: Tensor) -> Operation:
        operands = Round(x, x.stride(0), out, out.stride(0), len(x), x.shape[1], self.group, self.middle)
        return Operation(self.operator, -(-len(x) // ROWS_PER_PIECE), operands)


class Product(NamedTuple):
    """An operator that multiplies by a matrix, and how the activations must first be rounded for it."""

    operator: Operator
    rounding: Rounding | None = None


@inline
def _rows_of(a: Round, piece: int) -> tuple[int, int]:
    return piece * ROWS_PER_PIECE, min(a.num_rows, (piece + 1) * ROWS_PER_PIECE)


@inline
def _round(a: Round, piece: int, integer: Any, per_word: int, limit: int) -> None:
    values = stack_tile()
    for row in range(*_rows_of(a, piece)):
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
    for row in range(*_rows_of(a, piece)):
        x, out = a.x + row * a.x_stride, a.out + row * (num_words + grid_tile.TRAILER)
        for start in range(0, -(-a.depth // STEP) * STEP, a.group):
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
            view_as(trailer, np.float32)[grid_tile.SCALE] = peak * np.float32(1 / 127) + whole * np.float32(0)
            view_as(trailer, np.float32)[grid_tile.SUM] = whole
            out = out + a.out_stride


@inline
def _copy_steps(a: Round, piece: int, rounds: bool) -> None:
    for row in range(*_rows_of(a, piece)):
        x, out = a.x + row * a.x_stride, view_as(a.out, np.float32) + row * STEP
        for k in range(0, -(-a.depth // STEP) * STEP, LANES):
            vector = load_first(x + k, a.depth - k, 0.0)
            store(
                out + (k // STEP * a.out_stride + k % STEP),
                from_bfloat16_bits(bfloat16_bits(vector)) if rounds else vector,
            )


@Operator
def _to_float32_steps(frame: Longs, piece: int, _: int) -> None:
    _copy_steps(arguments(frame, Round), piece, False)


@Operator
def _to_bfloat16_steps(frame: Longs, piece: int, _: int) -> None:
    _copy_steps(arguments(frame, Round), piece, True)


@Operator
def _to_bfloat16(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Round)
    for row in range(*_rows_of(a, piece)):
        x, out = a.x + row * a.x_stride, view_as(a.out + row * a.out_stride, np.int16)
        for k in range(0, a.depth, LANES):
            store_low_bits(out + k, bfloat16_bits(load_first(x + k, a.depth - k, 0.0)))


BFLOAT16_WORDS = Rounding(_to_bfloat16)
FLOAT32_STEPS = Rounding(_to_float32_steps, STEP, STEP)  # which only copies
BFLOAT16_STEPS = Rounding(_to_bfloat16_steps, STEP, STEP)  # as float32
PAIRS = Rounding(_to_pairs, GROUP, GROUP // 2 + TRAILER)
QUADS = Rounding(_to_quads, GROUP, GROUP // 4 + TRAILER)


def in_spans(span: int, middle: int) -> Rounding:
    """Returns the rounding to 8 bits that `grid_tile` reads. A stored grid allows no rotation, so spans are short."""
    return Rounding(_to_spans, span, span // 4 + grid_tile.TRAILER, middle)
