"""The inner loop of a product of int16 activations and int8 weights.

One instruction multiplies two inputs for every output of a vector. A group's sum is exact, and the groups are added in
order, so a row's bits do not depend on the other rows.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenloom.kernels.cpu.simd import (
    F32V,
    FEATURES,
    I32V,
    LANES,
    emit_call,
    emit_load,
    emit_splat,
    emit_store,
    vector,
)
from tokenloom.kernels.cpu.tile import (
    BFLOAT16_PAIR,
    I64,
    PANEL,
    emit_by_height,
    emit_in_order,
    emit_prefetch,
    emit_weights,
)
from tokenloom.kernels.int8 import GROUP

PAIR_BYTES = 2 * PANEL  # a panel's weights for two inputs
I16 = ir.IntType(16)
PAIRS = ir.VectorType(I16, 2 * LANES)
X86_PAIR_SUMS = {
    16: ("+avx512bw", "avx512.pmaddw.d.512"),
    8: ("+avx2", "avx2.pmadd.wd"),
    4: ("+sse2", "sse2.pmadd.wd"),
}


def _emit_add_pairs(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """total[i] + a[2i] * b[2i] + a[2i + 1] * b[2i + 1]."""
    if LANES == 16 and "+avx512vnni" in FEATURES:  # LLVM splits the intrinsic in two, which halves the speed
        binding.initialize_native_asmparser()
        kind = ir.FunctionType(I32V, [I32V, PAIRS, PAIRS])
        return builder.asm(kind, "vpdpwssd $3, $2, $0", "=v,0,v,v", [total, a, b], side_effect=False)
    feature, name = X86_PAIR_SUMS[LANES]
    if feature in FEATURES:
        pair_sums = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(I32V, [PAIRS] * 2), f"llvm.x86.{name}"
        )
        return builder.add(total, builder.call(pair_sums, [a, b]))
    products = builder.mul(*(builder.sext(x, ir.VectorType(I32V.element, 2 * LANES)) for x in (a, b)))
    even, odd = (builder.shuffle_vector(products, products, I32V([*range(i, 2 * LANES, 2)])) for i in (0, 1))
    return builder.add(total, builder.add(even, odd))


def _emit_tile(builder: Any, height: int, args: list[Any]) -> None:
    out, x, x_stride, weights, scales, num_groups, ahead, pace = args
    targets = [builder.gep(out, [I64(i * LANES)]) for i in range(2 * height)]
    sums = [cgutils.alloca_once(builder, I32V) for _ in targets]
    for target in targets:
        emit_store(builder, target, F32V([0.0] * LANES))

    with cgutils.for_range(builder, num_groups) as group:
        for total in sums:
            builder.store(I32V([0] * LANES), total)
        with cgutils.for_range(builder, I64(GROUP // 2)) as loop:
            pair = builder.add(builder.mul(group.index, I64(GROUP // 2)), loop.index)
            left = builder.gep(weights, [builder.mul(pair, I64(PAIR_BYTES))])
            emit_prefetch(builder, builder.gep(weights, [builder.add(ahead, builder.mul(pair, pace))]))
            stored = ir.VectorType(ir.IntType(8), 2 * LANES)
            halves = [builder.sext(emit_load(builder, builder.gep(left, [I64(i)]), stored), PAIRS) for i in (0, PANEL)]
            for row in range(height):
                two = builder.load(builder.gep(x, [builder.add(builder.mul(I64(row), x_stride), pair)]))
                inputs = builder.bitcast(emit_splat(builder, two), PAIRS)
                for total, half in zip(sums[2 * row : 2 * row + 2], halves, strict=True):
                    builder.store(_emit_add_pairs(builder, builder.load(total), inputs, half), total)
                emit_in_order(builder)
        factors = emit_weights(
            builder, BFLOAT16_PAIR, builder.gep(scales, [builder.mul(group.index, I64(LANES))]), None
        )
        for i, (total, target) in enumerate(zip(sums, targets, strict=True)):
            exact = builder.sitofp(builder.load(total), F32V)
            emit_store(builder, target, emit_call(builder, "fma", exact, factors[i % 2], emit_load(builder, target)))


@intrinsic
def multiply_integers(_: Any, height: Any, operands: Any) -> Any:
    """Fills out [height, PANEL]. Operands: out, x as int32 pairs, its stride, weights, scales, groups, ahead, pace."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        emit_by_height(builder, args[0], lambda rows: _emit_tile(builder, rows, cgutils.unpack_tuple(builder, args[1])))

    return types.void(types.intp, operands), emit


@intrinsic
def store_int16(_: Any, pointer: Any, x: Any) -> Any:
    """Rounds to the nearest."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        in_low_bits = builder.bitcast(builder.fadd(args[1], F32V([1.5 * 2**23] * LANES)), I32V)
        kind = ir.VectorType(I16, LANES)
        builder.store(builder.trunc(in_low_bits, kind), builder.bitcast(args[0], kind.as_pointer()), align=2)

    return types.void(pointer, vector), emit
