"""The inner loop of a product of 8-bit activations and weights on a grid.

A span is 16 or 32 adjacent inputs that share their scales, in the weights and in the activations. Its sum is an exact
integer, and spans are added in order, so a row's bits do not depend on the other rows.

The weights are unsigned, so each sum starts from minus the middle byte times the sum of the activations. That centres
it, and `span_of` keeps it within the 16 bits that AVX2 adds in.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from tokenloom.kernels.cpu.byte_vectors import BYTES, emit_add_small_products, emit_whole
from tokenloom.kernels.cpu.simd import F32V, LANES, REGISTERS, emit_call, emit_load, emit_splat, emit_store
from tokenloom.kernels.cpu.tile import I64, PANEL, emit_in_order, emit_now

HEIGHT = REGISTERS // 4  # of a tile: two sums a row take half the registers
START, SCALE, SUM, TRAILER = range(4)  # the words after a span of activations. SUM is that of their integers


@intrinsic(prefer_literal=True)
def multiply_span(_: Any, height: Any, span: Any, out: Any, x: Any, weights: Any, scales: Any) -> Any:
    """Adds one span's products to out [height, PANEL]. The first two arguments are constants.

    x has each row's words and trailer in turn. The weights are unpacked, and `scales` is as `read_scales` writes it.
    """
    num_rows, num_words = height.literal_value, span.literal_value // 4

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        out, x, weights, scales = args[2:]

        def at(pointer: Any, index: int) -> Any:
            return builder.gep(pointer, [I64(index)])

        def copies(row: int, word: int) -> Any:
            return emit_splat(builder, builder.load(at(x, row * (num_words + TRAILER) + word)))

        sums = [[copies(row, num_words + START)] * 2 for row in range(num_rows)]
        for word in range(num_words):
            halves = [emit_load(builder, at(weights, (2 * word + i) * BYTES.count), BYTES) for i in range(2)]
            for row, pair in enumerate(sums):
                inputs = builder.bitcast(copies(row, word), BYTES)
                for i, half in enumerate(halves):
                    pair[i] = emit_now(builder, emit_add_small_products(builder, pair[i], half, inputs))
                emit_in_order(builder)

        factors, offsets = ([emit_load(builder, at(scales, first + i)) for i in (0, LANES)] for first in (0, PANEL))
        for row, pair in enumerate(sums):
            scale, total = (builder.bitcast(copies(row, num_words + word), F32V) for word in (SCALE, SUM))
            for i, integers in enumerate(pair):
                product = builder.fmul(builder.sitofp(emit_whole(builder, integers), F32V), factors[i])
                product, target = (
                    emit_call(builder, "fma", offsets[i], total, product),
                    at(out, row * PANEL + i * LANES),
                )
                emit_store(builder, target, emit_call(builder, "fma", product, scale, emit_load(builder, target)))
            emit_in_order(builder)

    return types.void(height, span, out, x, weights, scales), emit
