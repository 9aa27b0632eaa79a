"""The inner loops of a product with weights on a grid. Each adds one step's products to the sums of some rows.

A lone row takes the weights as they are unpacked. More rows share one unpacking, and go through it tile by tile. Both
do the same arithmetic, so a row's bits do not depend on the other rows.

With 8-bit activations, a span is 16 or 32 adjacent inputs that share their scales on both sides, and its sum is an
exact integer. The weights are unsigned, so the sum starts from minus the middle byte times the sum of the activations.
That centres it, and keeps it within the 16 bits in which AVX2 adds.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenloom.kernels.cpu.byte_vectors import BYTES, emit_add_small_products, emit_whole
from tokenloom.kernels.cpu.grid_layout import STEP, lies_in_bytes, middle_of
from tokenloom.kernels.cpu.grid_reading import Halves, StepReader
from tokenloom.kernels.cpu.simd import F32V, I32, LANES, REGISTERS, emit_call, emit_load, emit_splat, emit_store
from tokenloom.kernels.cpu.tile import (
    I64,
    PANEL,
    TILE_ROWS,
    emit_by_height,
    emit_in_order,
    emit_now,
    emit_stack_rows,
    emit_tile,
)
from tokenloom.kernels.formats import Scaling
from tokenloom.kernels.grids import MIN_GROUP, UINT4, UINT6, Grid

HEIGHT = REGISTERS // 4  # of a tile of integers: two sums a row take half the registers
START, SCALE, SUM, TRAILER = range(4)  # the words after a span of activations. SUM is that of their integers


class Rows(NamedTuple):
    """The values, at run time, that say which rows a step multiplies."""

    number: Any
    sums: Any  # [rows, PANEL]
    x: Any  # the first row's words for the step's first inputs. The other rows' follow
    x_stride: Any  # to the words for the next inputs


def span_of(grid: Grid, scaling: Scaling) -> int:
    """Returns how many inputs one integer sum has. Of six bits, 32 products could be too large."""
    return MIN_GROUP if grid == UINT6 or scaling.group % STEP else STEP


def digit_middle(grid: Grid) -> int:
    """Returns the middle of the bytes that integers multiply. Where eight bits are too many, these are two digits."""
    return middle_of(UINT4 if _has_two_digits(grid) else grid)


def _has_two_digits(grid: Grid) -> bool:
    return grid.bits == 8 and not lies_in_bytes(grid)


def emit_integer_step(reader: StepReader, rows: Rows, span: int) -> None:
    """Emits a step on 8-bit activations."""
    builder, middle, row_words = reader.builder, digit_middle(reader.grid), span // 4 + TRAILER

    def emit_spans(multiply: Callable[..., None]) -> None:
        for i, at in enumerate(range(0, STEP, span)):
            x = builder.gep(builder.bitcast(rows.x, I32.as_pointer()), [builder.mul(rows.x_stride, I64(i))])
            words = range(at // 4, (at + span) // 4)
            if _has_two_digits(reader.grid):
                factors, offsets = reader.scales(at, 17 * middle)
                multiply(x, words, partial(reader.digit, upper=False), factors, offsets)
                factors = [builder.fmul(factor, F32V([16.0] * LANES)) for factor in factors]
                multiply(x, words, partial(reader.digit, upper=True), factors, None)
            else:
                multiply(x, words, reader.unpacked, *reader.scales(at, middle))

    def multiply_rows(x: Any, words: range, unpack: Callable[[int], Halves], *scales: Any) -> None:
        unpacked = {word: unpack(word) for word in words}  # LLVM keeps these on the stack if need be
        rest = builder.and_(rows.number, I64(-HEIGHT))
        for start, stop, height in (I64(0), rest, HEIGHT), (rest, rows.number, 1):
            with cgutils.for_range_slice(builder, start, stop, I64(height)) as (row, _):
                sums, own = _at(builder, rows.sums, row, PANEL), _at(builder, x, row, row_words)
                _emit_integer_tile(builder, height, sums, own, words, unpacked.__getitem__, *scales)

    with builder.if_else(builder.icmp_signed("==", rows.number, I64(1))) as (lone, several):
        with lone:
            emit_spans(partial(_emit_integer_tile, builder, 1, rows.sums))
        with several:
            emit_spans(multiply_rows)


def _emit_integer_tile(
    builder: Any,
    height: int,
    out: Any,
    x: Any,
    words: range,
    weights_of: Callable[[int], Halves],
    factors: Halves,
    offsets: Halves | None,
) -> None:
    """Adds one span's products to out [height, PANEL]. x has each row's words and trailer in turn."""

    def copies(row: int, word: int) -> Any:
        return emit_splat(builder, builder.load(builder.gep(x, [I64(row * (len(words) + TRAILER) + word)])))

    sums = [[copies(row, len(words) + START)] * 2 for row in range(height)]
    for i, word in enumerate(words):
        weights = weights_of(word)
        for row, pair in enumerate(sums):
            inputs = builder.bitcast(copies(row, i), BYTES)
            for half in range(2):
                pair[half] = emit_now(builder, emit_add_small_products(builder, pair[half], weights[half], inputs))
            emit_in_order(builder)

    for row, pair in enumerate(sums):
        scale, total = (builder.bitcast(copies(row, len(words) + word), F32V) for word in (SCALE, SUM))
        for half, integers in enumerate(pair):
            product = builder.fmul(builder.sitofp(emit_whole(builder, integers), F32V), factors[half])
            if offsets:
                product = emit_call(builder, "fma", offsets[half], total, product)
            target = builder.gep(out, [I64(row * PANEL + half * LANES)])
            emit_store(builder, target, emit_call(builder, "fma", product, scale, emit_load(builder, target)))
        emit_in_order(builder)


def emit_float_step(reader: StepReader, rows: Rows) -> None:
    """Emits a step on float activations, STEP to a row. The sums are those of the plain tile on the widened weights."""
    builder = reader.builder
    with builder.if_else(builder.icmp_signed("==", rows.number, I64(1))) as (lone, several):
        with lone:
            targets = [builder.gep(rows.sums, [I64(at)]) for at in (0, LANES)]
            sums = [emit_load(builder, target) for target in targets]
            for k, weights in enumerate(reader.weights()):
                value = emit_splat(builder, builder.load(builder.gep(rows.x, [I64(k)])))
                sums = [emit_call(builder, "fma", value, *pair) for pair in zip(weights, sums, strict=True)]
            for target, total in zip(targets, sums, strict=True):
                emit_store(builder, target, total)
        with several:
            widened = emit_stack_rows(builder, STEP)
            emit_widening(reader, widened)
            halves, walk = (widened, builder.gep(widened, [I64(LANES)])), ir.ArrayType(I64, 2)([PANEL, 0])
            with cgutils.for_range_slice(builder, I64(0), rows.number, I64(TILE_ROWS)) as (row, _):
                sums, x = _at(builder, rows.sums, row, PANEL), _at(builder, rows.x, row, STEP)
                operands = [sums, I64(PANEL), x, I64(STEP), *halves, I64(STEP), cgutils.true_bit, walk]
                left = builder.sub(rows.number, row)
                height = builder.select(builder.icmp_signed("<", left, I64(TILE_ROWS)), left, I64(TILE_ROWS))
                emit_by_height(builder, height, partial(emit_tile, builder, types.float32, args=operands))


def emit_widening(reader: StepReader, out: Any) -> None:
    """Writes the step's weights as floats [STEP, PANEL]."""
    for k, halves in enumerate(reader.weights()):
        for at, weights in zip((0, LANES), halves, strict=True):
            emit_store(reader.builder, reader.builder.gep(out, [I64(k * PANEL + at)]), weights)


def _at(builder: Any, pointer: Any, row: Any, width: int) -> Any:
    return builder.gep(pointer, [builder.mul(row, I64(width))])
