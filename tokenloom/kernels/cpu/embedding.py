"""Looks rows up in a packed matrix."""

from typing import Any, NamedTuple

from torch import Tensor

from tokenloom.kernels.cpu.jit import Floats, Ints, Longs, Operator, arguments, function, inline, view_as
from tokenloom.kernels.cpu.simd import LANES, store
from tokenloom.kernels.cpu.thread_pool import Operation
from tokenloom.kernels.cpu.tile import (
    BFLOAT16_PAIR,
    FLOAT16,
    PANEL,
    PLANES,
    load_weights,
    stack_tile,
)
from tokenloom.kernels.interface import Matrix


class Embed(NamedTuple):
    ids: Ints
    first_id: int
    num_ids: int
    out: Floats
    out_stride: int
    weights: Floats
    scales: Floats
    plane_rows: int
    plane_step: int
    width: int
    scale: float


def embed(operator: Operator, ids: Tensor, table: Matrix, held: range, out: Tensor, scale: float) -> Operation:
    """Returns the lookup's operation. It reads `linear`'s layout, so a tied output layer needs no second copy."""
    packed = table.weights, table.scales, table.weights.shape[2], table.weights.stride(0) // table.weights.stride(2)
    operands = Embed(ids, held.start, len(held), out, out.stride(0), *packed, out.shape[1], scale)
    return Operation(operator, len(ids), operands)


@inline
def row_of(a: Embed, panel: int, k: int) -> int:
    """Returns where a panel's weights for input k lie, counted in panel rows."""
    return k % PLANES * a.plane_step + panel * a.plane_rows + k // PLANES


@inline
def begin_row(a: Embed, token: int) -> tuple[int, Floats]:
    """Returns a token's row in the table, and where it goes. An id that is not held gets zeros, and the row -1."""
    index, out = a.ids[token] - a.first_id, a.out + token * a.out_stride
    if 0 <= index < a.num_ids:
        return index, out
    for k in range(a.width):
        out[k] = 0.0
    return -1, out


@function
def _look_up(a: Embed, weights: Any, step: int, token: int) -> None:
    """Writes one token's row of the table. `step` is the length of a panel row in elements of `weights`."""
    index, out = begin_row(a, token)
    if index < 0:
        return
    panel, column = divmod(index, PANEL)
    row = stack_tile()
    for k in range(a.width):
        left, right = load_weights(weights + row_of(a, panel, k) * step)
        store(row, left)
        store(row + LANES, right)
        out[k] = row[column] * a.scale


@Operator
def embed_float32(frame: Longs, token: int, _: int) -> None:
    a = arguments(frame, Embed)
    _look_up(a, a.weights, PANEL, token)


@Operator
def embed_float16(frame: Longs, token: int, _: int) -> None:
    a = arguments(frame, Embed)
    _look_up(a, view_as(a.weights, FLOAT16), PANEL, token)


@Operator
def embed_bfloat16(frame: Longs, token: int, _: int) -> None:
    a = arguments(frame, Embed)
    _look_up(a, view_as(a.weights, BFLOAT16_PAIR), LANES, token)
