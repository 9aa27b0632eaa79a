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

from tokenloom.kernels.cpu.functions import maximum
from tokenloom.kernels.cpu.integer_tile import GROUP, TRAILER
from tokenloom.kernels.cpu.jit import Floats, Ints, Longs, Operator, arguments, inline, view_as
from tokenloom.kernels.cpu.simd import (
    LANES,
    ROUNDER,
    hadamard,
    lane_max,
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


def rounded_shape(x: Tensor, per_word: int) -> tuple[int, int]:
    """Returns the shape of rounded activations, in 32-bit words.

    There is one row for each group. It holds every token's words and trailer in turn, so that a tile reads one run of
    memory.
    """
    return -(-x.shape[1] // GROUP), len(x) * (GROUP // per_word + TRAILER)


class Round(NamedTuple):
    x: Floats
    x_stride: int
    out: Ints
    out_stride: int
    num_rows: int
    depth: int


def round_rows(x: Tensor, out: Tensor, per_word: int) -> Operation:
    """Returns the operation that rounds x to integers, `per_word` of which fit into 32 bits."""
    operands = Round(x, x.stride(0), out, out.stride(0), *x.shape)
    return Operation(_to_quads if per_word == 4 else _to_pairs, -(-len(x) // ROWS_PER_PIECE), operands)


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
