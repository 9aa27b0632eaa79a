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

from tokenloom.kernels.cpu.jit import Floats, spliced
from tokenloom.kernels.cpu.simd import (
    CPU_NAME,
    F32V,
    HAS_BFLOAT16,
    I16V,
    I32,
    I32V,
    IS_X86,
    LANES,
    REGISTERS,
    emit_call,
    emit_from_float16,
    emit_load,
    emit_splat,
    emit_store,
    vector,
)

PANEL = 2 * LANES  # the width of a tile, in outputs
TILE_ROWS = 12 if REGISTERS == 32 else 6  # two sums a row, beside two weight vectors and a broadcast
# A packed matrix is spread over planes, which are read side by side. Intel cores read eight streams of memory faster
# than one, and AMD cores slower.
PLANES = 8 if IS_X86 and not CPU_NAME.startswith("znver") else 1
# How many panels a lone row takes side by side. On Zen before AVX-512, one panel's two sums leave memory idle, and more
# planes would slow a batch.
ROW_PANELS = 4 if IS_X86 and PLANES == 1 and LANES == 8 else 1

# Numba has no 16-bit floats, so the type of a pointer names the format behind it.
FLOAT16 = types.uint16
BFLOAT16_PAIR = types.uint32  # columns i and i + LANES of a panel, which a shift and a mask turn into float32
BFLOAT16_DOT = types.int32  # two adjacent inputs of a column. The rows of x then hold such words too

I64 = ir.IntType(64)


def _emit_bfloat16s(builder: Any, pairs: Any) -> list[Any]:
    """Widens the lower and the upper bfloat16 of each lane."""
    words = builder.bitcast(pairs, I32V)
    halves = builder.shl(words, I32V([16] * LANES)), builder.and_(words, I32V([-0x10000] * LANES))
    return [builder.bitcast(half, F32V) for half in halves]


def _emit_add(builder: Any, kind: Any, total: Any, inputs: Any, weights: Any) -> Any:
    """Adds a product to each lane, or for BFLOAT16_DOT two, the upper first."""
    if kind != BFLOAT16_DOT:
        return emit_call(builder, "fma", inputs, weights, total)
    if HAS_BFLOAT16:  # as assembly, since llvmlite has no bfloat16 type
        signature = ir.FunctionType(F32V, [F32V] * 3)
        return builder.asm(signature, "vdpbf16ps $3, $2, $0", "=v,0,v,v", [total, inputs, weights], side_effect=False)
    for factors in reversed([*zip(_emit_bfloat16s(builder, inputs), _emit_bfloat16s(builder, weights), strict=True)]):
        total = emit_call(builder, "fma", *factors, total)
    return total


def emit_weights(builder: Any, kind: Any, left: Any, right: Any) -> list[Any]:
    """Loads the two halves of a panel row, and widens them to float32."""
    if kind == BFLOAT16_PAIR:
        return _emit_bfloat16s(builder, emit_load(builder, left))
    if kind == FLOAT16:
        return [emit_from_float16(builder, emit_load(builder, half, I16V)) for half in (left, right)]
    return [emit_load(builder, left), emit_load(builder, right)]


def emit_prefetch(builder: Any, pointer: Any, offset_bytes: int = 0) -> None:
    pointer = builder.gep(builder.bitcast(pointer, cgutils.voidptr_t), [I64(offset_bytes)])
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
    read, into_l2, data = I32(0), I32(2), I32(1)
    builder.call(
        cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), [pointer, read, into_l2, data]
    )


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    return types.void(pointer), lambda context, builder, _, args: emit_prefetch(builder, args[0])


def emit_in_order(builder: Any, *in_memory: Any) -> None:
    """Emits a barrier that no load moves across.

    Without it, LLVM loads all rows' inputs first, and spills the sums to make room. The barrier also stops LLVM from
    keeping in registers what the given pointers point to.
    """
    kind = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in in_memory])
    builder.asm(kind, "", "r," * len(in_memory) + "~{memory}", in_memory, side_effect=True)


def emit_now(builder: Any, value: Any) -> Any:
    """Forces a vector to be computed here. LLVM would delay it, and keep its operands in registers meanwhile."""
    in_register = "=vw,0"  # x86 calls a vector register v, and ARM w
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", in_register, [value], side_effect=True)


def emit_walk(builder: Any, rows: tuple[Any, Any], walk: Any, unroll: int, emit_row: Callable[..., None]) -> None:
    """Emits the loop over a range of panel rows, which must start in plane 0. `multiply_tile` describes `walk`.

    For each row it calls `emit_row` with the row's number, its offset, and the offset to prefetch.
    """
    (start, end), (step, ahead, *in_planes) = rows, cgutils.unpack_tuple(builder, walk)

    def emit_turn(first: Any, length: int) -> None:
        here, there, stride = builder.mul(first, step), ahead, step
        if in_planes:
            (pace, stride), turn = in_planes, builder.udiv(first, I64(PLANES))
            here = builder.add(builder.mul(builder.urem(first, I64(PLANES)), stride), builder.mul(turn, step))
            there = builder.add(ahead, builder.mul(turn, builder.sub(pace, step)))
        for i in range(length):
            emit_row(builder.add(first, I64(i)), here, builder.add(here, there))
            here = builder.add(here, stride)

    rest = builder.and_(end, I64(-unroll))
    with cgutils.for_range_slice(builder, start, rest, I64(unroll)) as (first, _):
        for i in range(0, unroll, PLANES):
            emit_turn(builder.add(first, I64(i)), min(unroll, PLANES))
    if unroll > 1:
        with cgutils.for_range(builder, end, rest) as loop:
            emit_turn(loop.index, 1)


def emit_tile(builder: Any, kind: Any, height: int, args: list[Any]) -> None:
    """Emits `multiply_tile` for one height, and for the format that the type `kind` names."""
    out, out_stride, x, x_stride, left, right, depth, resume, walk = args

    def at(pointer: Any, index: Any, stride: Any) -> Any:
        return builder.gep(pointer, [builder.mul(index, stride)])

    targets = [at(at(out, I64(row), out_stride), I64(half), I64(LANES)) for row in range(height) for half in (0, 1)]
    sums = [cgutils.alloca_once(builder, F32V) for _ in targets]
    for total in sums:
        builder.store(F32V([0.0] * LANES), total)
    with builder.if_then(resume):
        for total, target in zip(sums, targets, strict=True):
            builder.store(emit_load(builder, target), total)

    def emit_row(k: Any, offset: Any, ahead: Any) -> None:
        for half in (left, right)[
            : 2 if kind in (types.float32, BFLOAT16_DOT) and LANES == 16 else 1
        ]:  # one for each cache line
            emit_prefetch(builder, builder.gep(half, [ahead]))
        weights = emit_weights(builder, kind, builder.gep(left, [offset]), builder.gep(right, [offset]))
        for row in range(height):
            value = emit_splat(builder, builder.load(builder.gep(at(x, I64(row), x_stride), [k])))
            for total, weight in zip(sums[2 * row : 2 * row + 2], weights, strict=True):
                builder.store(emit_now(builder, _emit_add(builder, kind, builder.load(total), value, weight)), total)
            emit_in_order(builder)

    emit_walk(builder, (I64(0), depth), walk, PLANES if walk.type.count > 2 else 1, emit_row)
    for total, target in zip(sums, targets, strict=True):
        emit_store(builder, target, builder.load(total))


def emit_by_height(builder: Any, height: Any, emit: Callable[[int], None]) -> None:
    """Emits a switch on `height`, with a separately unrolled loop for each height."""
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
        emit_by_height(builder, args[0], lambda rows: emit_tile(builder, operands[4].dtype, rows, values))

    return types.void(types.intp, operands), emit


@spliced
def multiply_tile(
    height: int,
    out: Floats,
    out_stride: int,
    x: Floats,
    x_stride: int,
    left: Any,
    right: Any,
    depth: int,
    resume: bool,
    walk: tuple[int, ...],
) -> None:
    """Sets out[row, :PANEL] to the sum over k < depth of x[row, k] * w[k], added to what `out` holds if `resume`.

    The halves of w[k] lie at one offset from `left` and `right`. With a walk of (step, ahead), it is `k * step`, and
    what lies `ahead` of it is prefetched. With (step, ahead, pace, plane size), it is `k // PLANES * step` into the
    plane `k % PLANES`, where `ahead + k // PLANES * pace` is prefetched.
    """
    _tile_of_height(height, (out, out_stride, x, x_stride, left, right, depth, resume, walk))


@intrinsic
def multiply_row(_: Any, out: Any, x: Any, weights: Any, spacing: Any, depth: Any, walk: Any) -> Any:
    """Multiplies one row by ROW_PANELS panels of one plane, which lie `spacing` apart, into out[ROW_PANELS, PANEL].

    Each element has the bits that `multiply_tile` gives it, and `walk` is as there.
    """
    kind = weights.dtype

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        out, x, weights, spacing, depth, walk = args
        panels = [builder.gep(weights, [builder.mul(I64(i), spacing)]) for i in range(ROW_PANELS)]
        sums = [cgutils.alloca_once_value(builder, F32V([0.0] * LANES)) for _ in range(2 * ROW_PANELS)]

        def emit_row(k: Any, offset: Any, ahead: Any) -> None:
            value = emit_splat(builder, builder.load(builder.gep(x, [k])))
            for i, panel in enumerate(panels):
                emit_prefetch(builder, builder.gep(panel, [ahead]))
                left = builder.gep(panel, [offset])
                halves = emit_weights(builder, kind, left, builder.gep(left, [I64(LANES)]))
                for total, weight in zip(sums[2 * i : 2 * i + 2], halves, strict=True):
                    builder.store(_emit_add(builder, kind, builder.load(total), value, weight), total)

        emit_walk(builder, (I64(0), depth), walk, 1, emit_row)
        for i, total in enumerate(sums):
            emit_store(builder, builder.gep(out, [I64(i * LANES)]), builder.load(total))

    return types.void(out, x, weights, types.intp, types.intp, types.UniTuple(types.intp, 2)), emit


@intrinsic
def load_weights(_: Any, pointer: Any) -> Any:
    """Returns the two halves of the panel row at `pointer`, as float32."""
    result = types.UniTuple(vector, 2)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        halves = emit_weights(builder, pointer.dtype, args[0], builder.gep(args[0], [I64(LANES)]))
        return context.make_tuple(builder, result, halves)

    return result(pointer), emit


def emit_stack_rows(builder: Any, count: int) -> Any:
    """Allocates [count, PANEL] floats on the function's stack."""
    return builder.bitcast(cgutils.alloca_once(builder, F32V, 2 * count), ir.FloatType().as_pointer())


def stack_rows(count: int) -> Any:
    """Makes a function that allocates [count, PANEL] floats on its caller's stack."""
    signature = types.CPointer(types.float32)()
    return intrinsic(lambda _: (signature, lambda context, builder, *_: emit_stack_rows(builder, count)))


stack_tile = stack_rows(TILE_ROWS)
