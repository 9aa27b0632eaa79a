"""Widens the codes of a grid to floats in registers, for a product or a lookup. `grid_layout` says where they lie.

A code is not converted, which is slow. Its bits are moved into those of a 16-bit float, and two multiply-adds make
that the weight. Each of these instructions handles two weights.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.functions import IS_COMPILED, Block, Bundle, Pointer, await_inputs, own_row
from tokenloom.kernels.cuda.grid_layout import Layout, layout_of
from tokenloom.kernels.cuda.target import launch_options
from tokenloom.kernels.interface import Matrix

WORDS_AT_ONCE = 1024


@triton.jit
def sum_widened(
    x: Pointer,  # [tile height, 1]: where each row starts
    is_real: Block,  # the same
    rows: Bundle,  # [tile width, 1] each: where a row's codes start, where its scales start, and whether it exists
    layout: tl.constexpr,
    tile_depth: tl.constexpr,
) -> Block:
    """Returns the sums [tile width, tile height]. The weights are the left operand, so they stay in registers."""
    span: tl.constexpr = layout.span
    k = tl.arange(0, layout.step)[None, :]
    total = tl.zeros((rows[0].shape[0], x.shape[0]), tl.float32)
    for start in range(0, layout.depth, tile_depth):
        for j in tl.static_range(0, tile_depth, span):
            steps = _widen_span(rows, start, j, tile_depth, layout, x.dtype.element_ty)
            for i in tl.static_range(_num_steps(layout)):
                at = start + (j + i * layout.step) + k
                inputs = tl.load(x + at, is_real & is_below(at, layout.depth, tile_depth), 0.0)
                total = tl.dot(steps[i], tl.trans(inputs), total, input_precision="ieee")
    return total


def embed(ids: Tensor | None, table: Matrix, held: range, out: Tensor, scale: float = 1.0) -> None:
    """Writes the table's row for each id to `out`. Without `ids`, row i of `out` gets the row of id i."""
    layout = layout_of(table)
    assert layout
    num_spans = WORDS_AT_ONCE // layout.step
    _embed_grid[len(out), triton.cdiv(layout.depth, num_spans * layout.span)](
        *(ids, held.start, held.stop, table.weights, table.weights.stride(0), table.scales, scale),
        *(out, out.stride(0), layout, num_spans),
        **launch_options(),
    )


@triton.jit(do_not_specialize=["first", "end"])
def _embed_grid(
    ids: Pointer,
    first: int,
    end: int,
    table: Pointer,
    stride: int,
    scales: Pointer,
    scale: float,
    out: Pointer,
    out_stride: int,
    layout: tl.constexpr,
    num_spans: tl.constexpr,
) -> None:
    await_inputs()
    starts = (tl.program_id(1) * num_spans + tl.arange(0, num_spans)[:, None]) * layout.span
    token = own_row(0) if ids is None else tl.load(ids + own_row(0)).to(tl.int64)
    row = token - first + tl.zeros((num_spans, 1), tl.int64)
    is_read = starts < tl.where((token >= first) & (token < end), layout.depth, 0)
    rows = table + row * stride, scales + row * layout.num_words, is_read
    steps = _widen_span(rows, starts, 0, layout.span, layout, tl.float32)
    for i in tl.static_range(_num_steps(layout)):
        at = starts + i * layout.step + tl.arange(0, layout.step)[None, :]
        tl.store(out + own_row(0) * out_stride + at, tl.where(is_read, steps[i] * scale, 0.0), at < layout.depth)


@triton.jit
def _widen_span(
    rows: Bundle, start: Block, offset: tl.constexpr, unit: tl.constexpr, layout: tl.constexpr, dtype: tl.constexpr
) -> Bundle:
    """Returns the weights [rows, step] of each step of the span at `start + offset`. `unit` divides `start`."""
    codes, _, is_held = rows
    first, k = start + offset, tl.arange(0, layout.step)[None, :]
    if layout.bits == 8:
        words = tl.load(codes + first + k, is_held & is_below(first + k, _rounded_up(layout.depth, 16), unit), 0)
        words = words.to(tl.uint16)
    else:
        is_read = is_held & is_below(first + 0 * k, 2 * layout.high_start, unit)
        words_at = codes.to(tl.pointer_type(tl.uint16)) + first // layout.span * layout.step
        words = tl.load(words_at + k, is_read, 0)
    high_bits: tl.constexpr = layout.bits % 4
    if high_bits:
        highs_at = codes + layout.high_start + _index(start, offset, unit, 8 // high_bits * layout.step) * layout.step
        highs = tl.load(highs_at + k, is_read, 0).to(tl.uint16)
        if high_bits == 1:  # a byte serves two spans
            highs = highs >> tl.cast(4 * _place(start, offset, unit, layout.span, 2), tl.uint16)

    # The interpreter runs no assembly.
    exact: tl.constexpr = dtype if IS_COMPILED else tl.float32
    half: tl.constexpr = tl.bfloat16 if exact == tl.bfloat16 else tl.float16
    # An integer is added to `base`, the power of two whose last place is 1. Levels are then divided by `top`, about the
    # largest, so that a small scale does not underflow in float16. None of this rounds.
    base: tl.constexpr = 1 << half.fp_mantissa_width
    top: tl.constexpr = layout.middle if layout.middle else 4 if layout.bits == 4 else 256
    code_bias: tl.constexpr = 1 if layout.bits == 4 else 7  # of a float's exponent
    bases = tl.full(words.shape, (half.exponent_bias + half.fp_mantissa_width) * base, tl.uint16)
    steps = ()
    for i in tl.static_range(_num_steps(layout)):
        if not layout.middle:
            levels = _multiply_add(
                _as_float(words, 4 * i, layout.bits, half).to(exact),
                2.0 ** (half.exponent_bias - code_bias) / top,
                -0.0,
            )
        elif 2 * top > base:  # bfloat16 has too few bits for a byte, so each half is added on its own
            upper = _move_bits(words, 4, 4, bases, 0).to(half, bitcast=True)
            lower = _move_bits(words, 0, 4, bases, 0).to(half, bitcast=True)
            levels = _multiply_add(lower, 1 / top, _multiply_add(upper, 16 / top, -1 - 17 * base / top))
        else:
            bits = _move_bits(words, 4 * i, layout.bits - high_bits, bases, 0)
            if high_bits:
                bits = _move_bits(highs, high_bits * i, high_bits, bits, 4)
            levels = _multiply_add(bits.to(half, bitcast=True).to(exact), 1 / top, -1 - base / top)
        factors, middles = affine(rows, start, offset + i * layout.step, unit, layout)
        steps += (_multiply_add(levels, factors * top, middles).to(dtype),)  # type: ignore[assignment]
    return steps


@triton.jit
def affine(rows: Bundle, start: Block, offset: tl.constexpr, unit: tl.constexpr, layout: tl.constexpr) -> Bundle:
    """Returns float32 [rows, 1] twice for the group at `start + offset`: its factor, and the middle code's weight."""
    factors = _read_scales(rows, start, offset, unit, layout, "scales")
    if layout.block_scales is not None:
        factors *= _read_scales(rows, start, offset, unit, layout, "block_scales")
    if layout.mins is not None:
        mins = _read_scales(rows, start, offset, unit, layout, "mins")
        if layout.block_mins is not None:
            mins *= _read_scales(rows, start, offset, unit, layout, "block_mins")
        middles = factors * layout.middle - mins
    elif layout.zeros is not None:
        middles = factors * (layout.middle - _read_scales(rows, start, offset, unit, layout, "zeros"))
    else:
        middles = tl.zeros_like(factors)
    return factors, middles


@triton.jit
def _read_scales(
    rows: Bundle, start: Block, offset: tl.constexpr, unit: tl.constexpr, layout: tl.constexpr, name: tl.constexpr
) -> Block:
    """Reads one field as float32."""
    _, scales, is_held = rows
    field: tl.constexpr = getattr(layout, name)
    if field.num_inputs:
        word = _index(start, offset, unit, field.num_inputs * field.per_word)
        if layout.depth % unit:
            word = tl.minimum(word, (layout.depth - 1) // (field.num_inputs * field.per_word))
        place = _place(start, offset, unit, field.num_inputs, field.per_word)
        bits = tl.load(scales + (field.first_word + word), is_held, 0) >> field.first_bit + place * field.bits
    else:
        bits = tl.load(scales + field.first_word, is_held, 0) >> field.first_bit

    if field.dtype == "float32":
        value = bits.to(tl.float32, bitcast=True)
    elif field.dtype == "bfloat16":
        value = (bits << 16).to(tl.float32, bitcast=True)
    elif field.dtype == "float16":
        value = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif field.dtype == "float8_e4m3fn":  # Triton has no such type before sm_89
        value = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif field.dtype == "float8_e8m0fnu":  # the least, 2**-127, is subnormal
        value = tl.maximum((bits & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif field.dtype == "int8":
        value = bits.to(tl.int8).to(tl.float32)
    else:
        tl.static_assert(field.dtype == "uint8")
        value = (bits & 255).to(tl.float32)
    return value


@triton.jit
def _index(start: Block, offset: tl.constexpr, unit: tl.constexpr, size: tl.constexpr) -> Block:
    """Returns `(start + offset) // size`. Offsets with the same result get the same code, so they share their loads."""
    return (start + (offset - offset % _gcd(unit, size))) // size


@triton.jit
def _place(start: Block, offset: tl.constexpr, unit: tl.constexpr, size: tl.constexpr, count: tl.constexpr) -> Block:
    """Returns `(start + offset) // size % count`, as a constant if it is one."""
    return ((offset if count == 1 or unit % (size * count) == 0 else start + offset) // size) % count


@triton.jit
def is_below(at: Block, end: tl.constexpr, unit: tl.constexpr) -> Block:
    """Returns `at < end`, which needs no test in a loop whose steps of `unit` end there."""
    return at < end if end % unit else tl.full(at.shape, True, tl.int1)


@triton.jit
def _as_float(words: Block, first: tl.constexpr, count: tl.constexpr, half: tl.constexpr) -> Block:
    """Makes 16-bit floats of e2m1 or e4m3 codes. The exponents keep their bias, so the values are too small."""
    place: tl.constexpr = half.fp_mantissa_width - (1 if count == 4 else 3)
    signs = _move_bits(words, first + count - 1, 1, tl.zeros_like(words), 15)
    return _move_bits(words, first, count - 1, signs, place).to(half, bitcast=True)


@triton.jit
def _move_bits(words: Block, first: tl.constexpr, count: tl.constexpr, into: Block, place: tl.constexpr) -> Block:
    """Returns `into` with `count` bits of the words, from bit `first` on, set from bit `place` on."""
    if IS_COMPILED:
        moving: tl.constexpr = _moving_assembly(first, count, place)
        moved = tl.inline_asm_elementwise(moving, "=r,r,r", [words, into], tl.uint16, is_pure=True, pack=2)
    else:
        moved = into | (words >> first & (1 << count) - 1) << place
    return moved


@triton.jit
def _multiply_add(x: Block, factors: Block, addends: Block) -> Block:
    """Returns `x * factors + addends` in the type of x, to which the other two are rounded."""
    if x.dtype == tl.float32:
        result = tl.fma(x, factors, addends)
    else:
        fma: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;" if x.dtype == tl.float16 else "fma.rn.bf16x2 $0, $1, $2, $3;"
        operands = [x, tl.cast(factors, x.dtype), tl.cast(addends, x.dtype)]
        result = tl.inline_asm_elementwise(fma, "=r,r,r,r", operands, x.dtype, is_pure=True, pack=2)
    return result


@triton.constexpr_function
def _moving_assembly(first: int, count: int, place: int) -> str:
    """Returns the PTX of `_move_bits` for two words in a register. The table 0xEA is `a & b | c`."""
    shift, mask = "shl" if place > first else "shr", ((1 << count) - 1 << place) * 0x10001
    return f"{{ .reg .b32 t; {shift}.b32 t, $1, {abs(place - first)}; lop3.b32 $0, t, {mask}, $2, 0xEA; }}"


@triton.constexpr_function
def _gcd(a: int, b: int) -> int:
    return math.gcd(a, b)


@triton.constexpr_function
def _num_steps(layout: Layout) -> int:
    return layout.span // layout.step


@triton.constexpr_function
def _rounded_up(size: int, unit: int) -> int:
    return size + -size % unit
