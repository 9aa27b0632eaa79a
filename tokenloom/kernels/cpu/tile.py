"""The inner loop of every matrix product, attention's included.

A tile is up to TILE_ROWS rows by PANEL columns, held in registers. Each element is one chain of fused multiply-adds
over k, in order, so its bits do not depend on how many rows share the tile.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenloom.kernels.cpu.jit import Floats, function
from tokenloom.kernels.cpu.simd import (
    F32V,
    I32,
    I32V,
    LANES,
    REGISTERS,
    emit_call,
    emit_load,
    emit_splat,
    emit_store,
    vector,
)

PANEL = 2 * LANES
TILE_ROWS = 12 if REGISTERS == 32 else 6  # two sums a row, beside two weight vectors and a broadcast

# Numba has no 16-bit floats, so the type of a pointer names the format behind it.
FLOAT16 = types.uint16
BFLOAT16_PAIR = types.uint32  # columns i and i + LANES of a panel, which a shift and a mask turn into float32

I64 = ir.IntType(64)


def emit_weights(builder: Any, kind: Any, left: Any, right: Any) -> list[Any]:
    if kind == BFLOAT16_PAIR:
        words = emit_load(builder, left, I32V)
        halves = builder.shl(words, I32V([16] * LANES)), builder.and_(words, I32V([-0x10000] * LANES))
        return [builder.bitcast(half, F32V) for half in halves]
    if kind == FLOAT16:
        return [builder.fpext(emit_load(builder, p, ir.VectorType(ir.HalfType(), LANES)), F32V) for p in (left, right)]
    return [emit_load(builder, left), emit_load(builder, right)]


def emit_prefetch(builder: Any, pointer: Any) -> None:
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
    read, into_l2, data = I32(0), I32(2), I32(1)
    builder.call(
        cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), [pointer, read, into_l2, data]
    )


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    return types.void(pointer), lambda context, builder, _, args: emit_prefetch(builder, args[0])


def emit_in_order(builder: Any) -> None:
    """No load moves across this. Left alone, LLVM loads all rows' inputs first, and spills the sums to make room."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _emit_tile(builder: Any, kind: Any, height: int, args: list[Any]) -> None:
    out, out_stride, x, x_stride, left, right, step, depth, resume, ahead, pace = args

    def at(pointer: Any, index: Any, stride: Any) -> Any:
        return builder.gep(pointer, [builder.mul(index, stride)])

    targets = [at(at(out, I64(row), out_stride), I64(half), I64(LANES)) for row in range(height) for half in (0, 1)]
    sums = [cgutils.alloca_once(builder, F32V) for _ in targets]
    for total in sums:
        builder.store(F32V([0.0] * LANES), total)
    with builder.if_then(resume):
        for total, target in zip(sums, targets, strict=True):
            builder.store(emit_load(builder, target), total)

    with cgutils.for_range(builder, depth) as loop:
        halves = at(left, loop.index, step), at(right, loop.index, step)
        for half in (left, right)[: 2 if kind == types.float32 and LANES == 16 else 1]:  # one for each cache line
            emit_prefetch(builder, at(builder.gep(half, [ahead]), loop.index, pace))
        weights = emit_weights(builder, kind, *halves)
        for row in range(height):
            value = emit_splat(builder, builder.load(builder.gep(at(x, I64(row), x_stride), [loop.index])))
            for total, weight in zip(sums[2 * row : 2 * row + 2], weights, strict=True):
                builder.store(emit_call(builder, "fma", value, weight, builder.load(total)), total)
            emit_in_order(builder)

    for total, target in zip(sums, targets, strict=True):
        emit_store(builder, target, builder.load(total))


def emit_by_height(builder: Any, height: Any, emit: Callable[[int], None]) -> None:
    """One unrolled loop for each height."""
    done = builder.append_basic_block()
    switch = builder.switch(height, done)
    for rows in range(1, TILE_ROWS + 1):
        block = builder.append_basic_block()
        switch.add_case(I64(rows), block)
        builder.position_at_end(block)
        emit(rows)
        builder.branch(done)
    builder.position_at_end(done)


@intrinsic
def _tile_of_height(_: Any, height: Any, operands: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        emit_by_height(builder, args[0], lambda rows: _emit_tile(builder, operands[4].dtype, rows, values))

    return types.void(types.intp, operands), emit


@function
def multiply_tile(
    height: int,
    out: Floats,
    out_stride: int,
    x: Floats,
    x_stride: int,
    left: Any,
    right: Any,
    step: int,
    depth: int,
    resume: bool,
    ahead: int,
    pace: int,
) -> None:
    """out[row, :PANEL] = sum over k < depth of x[row, k] * w[k], added to what `out` holds if `resume`.

    The halves of w[k] are at `left + k * step` and `right + k * step`. Meanwhile, `ahead + k * pace` is prefetched.
    """
    _tile_of_height(height, (out, out_stride, x, x_stride, left, right, step, depth, resume, ahead, pace))


@intrinsic
def load_weights(_: Any, pointer: Any) -> Any:
    """The two halves of the panel row at `pointer`."""
    result = types.UniTuple(vector, 2)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        halves = emit_weights(builder, pointer.dtype, args[0], builder.gep(args[0], [I64(LANES)]))
        return context.make_tuple(builder, result, halves)

    return result(pointer), emit


@intrinsic
def stack_tile(_: Any) -> Any:
    """Room for [TILE_ROWS, PANEL] floats in the calling function's frame."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once(builder, F32V, 2 * TILE_ROWS), ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(), emit
