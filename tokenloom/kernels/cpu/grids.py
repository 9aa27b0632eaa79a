"""Linear layers and embeddings on weights that lie on a grid, as `grid_layout` packs them.

Each operator is compiled for one grid and one scaling, when a model first needs it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenloom.kernels.cpu import rounding
from tokenloom.kernels.cpu.embedding import Embed, begin_row
from tokenloom.kernels.cpu.grid_layout import STEP
from tokenloom.kernels.cpu.grid_reading import StepReader
from tokenloom.kernels.cpu.grid_tile import (
    TRAILER,
    Rows,
    digit_middle,
    emit_float_step,
    emit_integer_step,
    emit_widening,
    span_of,
)
from tokenloom.kernels.cpu.jit import Longs, Operator, arguments, inline, view_as
from tokenloom.kernels.cpu.linear import Linear, finish, panels_of, rows_of
from tokenloom.kernels.cpu.rounding import Product
from tokenloom.kernels.cpu.simd import LANES, splat, store
from tokenloom.kernels.cpu.tile import PANEL, stack_rows
from tokenloom.kernels.formats import Scaling
from tokenloom.kernels.grids import FP8, Grid
from tokenloom.kernels.interface import Matrix

RUN_ROWS = 96  # how many rows' sums are kept at once

_stack_run, _stack_step = stack_rows(RUN_ROWS), stack_rows(STEP)


def product(matrix: Matrix, activation_dtype: str | None) -> Product:
    """Returns the product for these activations. By default they are integers, unless the levels are not."""
    grid, scaling = matrix.format, matrix.scaling
    assert isinstance(grid, Grid) and scaling
    if activation_dtype or grid == FP8:
        floats = rounding.BFLOAT16_STEPS if activation_dtype == "bfloat16" else rounding.FLOAT32_STEPS
        return Product(_linear(grid, scaling, 0), floats)
    span = span_of(grid, scaling)
    return Product(_linear(grid, scaling, span), rounding.in_spans(span, digit_middle(grid)))


def embed(table: Matrix) -> Operator:
    """Returns the operator that looks this table's rows up."""
    return _embed(table.format, table.scaling)


def _on_step(grid: Grid, scaling: Scaling, emit: Callable[..., None]) -> Any:
    """Makes the function `(place, operands)` that runs what `emit(reader, *operands)` emits for one step."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        place, operands = (cgutils.unpack_tuple(builder, each) for each in args)
        emit(StepReader(builder, grid, scaling, place), *operands)

    return intrinsic(lambda _, place, operands: (types.void(place, operands), generate))


@inline
def _place(a: Any, depth: int, panel: int, step: int) -> tuple[Any, ...]:
    """Returns a `StepReader`'s place, from the arguments of either operator."""
    return view_as(a.weights, np.uint8), a.plane_step, view_as(a.scales, np.uint8), depth, panel, step


@cache
def _linear(grid: Grid, scaling: Scaling, span: int) -> Operator:
    """Makes the operator for integer activations in spans of this length, or for floats if it is 0."""

    def emit(reader: StepReader, *rows: Any) -> None:
        reader.prefetch()
        if span:
            emit_integer_step(reader, Rows(*rows), span)
        else:
            emit_float_step(reader, Rows(*rows))

    multiply = _on_step(grid, scaling, emit)
    groups_per_step, row_words = (STEP // span, span // 4 + TRAILER) if span else (1, STEP)

    def linear_grid(frame: Longs, piece: int, _: int) -> None:
        a, sums = arguments(frame, Linear), _stack_run()
        first_row, num_rows = rows_of(a, piece)
        for first in range(first_row, first_row + num_rows, RUN_ROWS):
            count = min(RUN_ROWS, first_row + num_rows - first)
            for panel in range(*panels_of(a, piece)):
                for i in range(2 * count):
                    store(sums + i * LANES, splat(0.0))
                for step in range(-(-a.depth // STEP)):
                    x = a.x + (step * groups_per_step * a.x_stride + first * row_words)
                    multiply(_place(a, a.depth, panel, step), (count, sums, x, a.x_stride))
                finish(a, sums, first, count, panel)

    return Operator(linear_grid, (grid, scaling, span))


@cache
def _embed(grid: Grid, scaling: Scaling) -> Operator:
    widen = _on_step(grid, scaling, emit_widening)

    def embed_grid(frame: Longs, token: int, _: int) -> None:
        a = arguments(frame, Embed)
        index, out = begin_row(a, token)
        if index < 0:
            return
        (panel, column), weights = divmod(index, PANEL), _stack_step()
        for start in range(0, a.width, STEP):
            widen(_place(a, a.width, panel, start // STEP), (weights,))
            for k in range(min(STEP, a.width - start)):
                out[start + k] = weights[k * PANEL + column] * a.scale

    return Operator(embed_grid, (grid, scaling))
