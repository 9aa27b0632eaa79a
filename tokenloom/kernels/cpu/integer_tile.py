"""The inner loop of a product of integer activations and 8-bit weights.

One instruction multiplies a 32-bit word of inputs for every output of a vector. A group's sum is exact, and the groups
are added in order, so a row's bits do not depend on the other rows.

The weights' type selects one of two layouts. Int8 weights multiply "pairs": two int16 activations to a word. Uint8
weights, which are stored 128 too large, multiply "quads": four int8 activations to a word.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenloom.kernels.cpu.byte_vectors import BYTES, SHORTS, emit_add_products
from tokenloom.kernels.cpu.simd import (
    F32V,
    I32V,
    LANES,
    emit_call,
    emit_load,
    emit_splat,
    emit_store,
)
from tokenloom.kernels.cpu.tile import (
    BFLOAT16_PAIR,
    I64,
    emit_by_height,
    emit_in_order,
    emit_now,
    emit_prefetch,
    emit_walk,
    emit_weights,
)

GROUP = 64  # these kernels are compiled for this many inputs to a scale
TRAILER = 2  # words after a group of activations: the integer that its sums start from, and its scale
PAIRS, QUADS = SHORTS, BYTES


def _emit_tile(builder: Any, kind: Any, height: int, args: list[Any]) -> None:
    out, x, x_stride, weights, scales, num_groups, walk = args
    num_words, stored = GROUP * LANES // kind.count, ir.VectorType(ir.IntType(8), kind.count)
    unroll = 4 if kind == QUADS else 8  # each the fastest on Ice Lake, by a fifth
    targets = [builder.gep(out, [I64(i * LANES)]) for i in range(2 * height)]
    sums = [cgutils.alloca_once(builder, I32V) for _ in targets]
    for target in targets:
        emit_store(builder, target, F32V([0.0] * LANES))
    emit_in_order(builder, out)

    with cgutils.for_range(builder, num_groups) as group:
        first, start = builder.gep(x, [builder.mul(group.index, x_stride)]), builder.mul(group.index, I64(num_words))

        def copies(row: int, word: Any) -> Any:
            pointer = builder.gep(builder.gep(first, [word]), [I64(row * (num_words + TRAILER))])
            return emit_splat(builder, builder.load(pointer))

        def emit_word(word: Any, offset: Any, ahead: Any) -> None:
            for line in range(0, 2 * kind.count, 64):
                emit_prefetch(builder, builder.gep(weights, [ahead]), line)
            pointers = (builder.gep(builder.gep(weights, [offset]), [I64(i)]) for i in (0, kind.count))
            halves = [builder.sext(emit_load(builder, pointer, stored), kind) for pointer in pointers]
            for row in range(height):
                inputs = builder.bitcast(copies(row, builder.sub(word, start)), kind)
                for total, half in zip(sums[2 * row : 2 * row + 2], halves, strict=True):
                    added = emit_add_products(builder, builder.load(total), half, inputs)
                    builder.store(emit_now(builder, added), total)
                emit_in_order(builder)

        for i, total in enumerate(sums):
            builder.store(copies(i // 2, I64(num_words)), total)
        emit_walk(builder, (start, builder.add(start, I64(num_words))), walk, unroll, emit_word)

        factors = emit_weights(
            builder, BFLOAT16_PAIR, builder.gep(scales, [builder.mul(group.index, I64(LANES))]), None
        )
        for row in range(height):
            scale = builder.bitcast(copies(row, I64(num_words + 1)), F32V)
            for total, target, factor in zip(sums[2 * row :], targets[2 * row :], factors, strict=False):
                product = builder.fmul(builder.sitofp(builder.load(total), F32V), scale)
                emit_store(builder, target, emit_call(builder, "fma", product, factor, emit_load(builder, target)))
            emit_in_order(builder)


@intrinsic
def multiply_integers(_: Any, height: Any, operands: Any) -> Any:
    """Multiplies one tile into out [height, PANEL].

    The operands are `out`, x as words, the stride between x's groups, the weights, their scales, the number of groups,
    and a `walk` as for `multiply_tile`.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        kind, values = QUADS if operands[3].dtype == types.uint8 else PAIRS, cgutils.unpack_tuple(builder, args[1])
        emit_by_height(builder, args[0], lambda rows: _emit_tile(builder, kind, rows, values))

    return types.void(types.intp, operands), emit
