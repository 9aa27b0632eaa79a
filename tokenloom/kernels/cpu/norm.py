"""The residual addition and the norm that follows it."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from tokenloom.kernels.cpu.functions import copy
from tokenloom.kernels.cpu.jit import Floats, Longs, Operator, arguments, given
from tokenloom.kernels.cpu.simd import LANES, fma, lane_sum, load_first, splat, store_first
from tokenloom.kernels.cpu.thread_pool import Operation
from tokenloom.kernels.interface import Norm

ROWS_PER_PIECE = 8


class AddNorm(NamedTuple):
    updates: Floats
    num_updates: int
    between_updates: int
    update_stride: int
    residual: Floats
    residual_stride: int
    out: Floats
    out_stride: int
    weight: Floats
    bias: Floats
    eps: float
    centered: bool
    replaces_residual: bool
    num_rows: int
    width: int


def add_norm(updates: Tensor | None, residual: Tensor, norm: Norm | None, out: Tensor) -> Operation:
    """Returns the operation that adds the updates to the residual in order, and writes its norm to `out`."""
    operands = AddNorm(
        updates=updates,
        num_updates=0 if updates is None else len(updates),
        between_updates=0 if updates is None else updates.stride(0),
        update_stride=0 if updates is None else updates.stride(1),
        residual=residual,
        residual_stride=residual.stride(0),
        out=out,
        out_stride=out.stride(0),
        **vars(norm) if norm else dict.fromkeys(Norm.__annotations__, 0),
        num_rows=len(out),
        width=out.shape[1],
    )
    return Operation(_add_norm, -(-len(out) // ROWS_PER_PIECE), operands)


@Operator
def _add_norm(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, AddNorm)
    for row in range(piece * ROWS_PER_PIECE, min(a.num_rows, (piece + 1) * ROWS_PER_PIECE)):
        residual, updates = a.residual + row * a.residual_stride, a.updates + row * a.update_stride
        total = splat(0.0)
        for i in range(0, a.width, LANES):
            x = load_first(residual + i, a.width - i, 0.0)
            for update in range(a.num_updates):
                x = x + load_first(updates + update * a.between_updates + i, a.width - i, 0.0)
            store_first(residual + i, a.width - i, x)
            total = total + x
        if not given(a.weight):
            copy(residual, a.out + row * a.out_stride, a.width)
            continue
        mean = np.float32(lane_sum(total) / a.width if a.centered else 0.0)

        squares = splat(0.0)
        for i in range(0, a.width, LANES):
            x = load_first(residual + i, a.width - i, mean) - mean
            squares = fma(x, x, squares)
        scale = 1 / np.sqrt(lane_sum(squares) / a.width + a.eps)

        for i in range(0, a.width, LANES):
            x = (load_first(residual + i, a.width - i, 0.0) - mean) * scale * load_first(a.weight + i, a.width - i, 0.0)
            if given(a.bias):
                x = x + load_first(a.bias + i, a.width - i, 0.0)
            store_first(a.out + row * a.out_stride + i, a.width - i, x)
            if a.replaces_residual:
                store_first(residual + i, a.width - i, x)
