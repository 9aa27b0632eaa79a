"""Multiplies activations by factors, element by element."""

from typing import NamedTuple

from torch import Tensor

from tokenloom.kernels.cpu.jit import Floats, Longs, Operator, arguments
from tokenloom.kernels.cpu.simd import LANES, load_first, splat, store_first
from tokenloom.kernels.cpu.thread_pool import Operation

ROWS_PER_PIECE = 16


class Scale(NamedTuple):
    x: Floats
    x_stride: int
    num_rows: int
    width: int
    factors: Floats
    factor_stride: int  # 0 if all rows share their factors
    factor_step: int  # 0 if a row has one factor


def scale(x: Tensor, factors: Tensor) -> Operation:
    factors = factors.expand(x.shape)
    operands = Scale(x, x.stride(0), len(x), x.shape[1], factors, factors.stride(0), factors.stride(1))
    return Operation(_scale, -(-len(x) // ROWS_PER_PIECE), operands)


@Operator
def _scale(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Scale)
    for row in range(piece * ROWS_PER_PIECE, min(a.num_rows, (piece + 1) * ROWS_PER_PIECE)):
        x, factors = a.x + row * a.x_stride, a.factors + row * a.factor_stride
        for i in range(0, a.width, LANES):
            factor = load_first(factors + i, a.width - i, 0.0) if a.factor_step else splat(factors[0])
            store_first(x + i, a.width - i, load_first(x + i, a.width - i, 0.0) * factor)
