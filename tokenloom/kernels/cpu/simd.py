"""A float32 vector as wide as the host's registers, for use in Numba functions.

Vectors have + - * /, and a number stands for a vector of copies. Every operation rounds as IEEE says, lane by lane.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Vector: TypeAlias = Any


# These describe the CPU that Numba compiles for. NUMBA_CPU_FEATURES can switch features off.
_triple, CPU_NAME, _features = cpu_target.target_context.codegen().magic_tuple()
IS_X86 = _triple.startswith("x86")
FEATURES = {*_features.split(","), *["+sse2"] * IS_X86}
LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx2" in FEATURES else 4  # SSE, NEON
# How far apart the lanes are that a tree over all lanes joins at each of its levels.
DISTANCES = [LANES >> level for level in range(1, LANES.bit_length())]
REGISTERS = 16 if IS_X86 and LANES < 16 else 32
HAS_BFLOAT16 = LANES == 16 and "+avx512bf16" in FEATURES  # which every CPU with AMX has too
ROUNDER = 1.5 * 2**23  # adding it rounds a float to a whole number, which the low bits then hold
I32 = ir.IntType(32)
F32V = ir.VectorType(ir.FloatType(), LANES)
I32V = ir.VectorType(I32, LANES)
I16V = ir.VectorType(ir.IntType(16), LANES)

binding.initialize_native_asmparser()  # for the few instructions that are written as assembly


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(f"f32x{LANES}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, F32V)


vector = VectorType()


def emit_splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
    return builder.shuffle_vector(first, first, I32V([0] * LANES))


def emit_call(builder: Any, name: str, *vectors: Any) -> Any:
    kind = ir.FunctionType(F32V, [F32V] * len(vectors))
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32"), vectors)


def emit_words(value: int) -> Any:
    """Returns a constant that has these 32 bits in each lane."""
    return I32V([(value + 2**31) % 2**32 - 2**31] * LANES)


def emit_from_float16(builder: Any, bits: Any) -> Any:
    """Widens float16, given as I16V. Without F16C, LLVM would call a library that Numba does not link."""
    if not IS_X86 or "+f16c" in FEATURES:
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), F32V)
    moved = builder.and_(builder.shl(builder.sext(bits, I32V), emit_words(13)), emit_words(0x8FFFFFFF))
    finite = builder.fmul(builder.bitcast(moved, F32V), F32V([2.0**112] * LANES))  # which corrects the exponent's bias
    is_finite = builder.icmp_unsigned("!=", builder.and_(moved, emit_words(0x0F800000)), emit_words(0x0F800000))
    return builder.select(is_finite, finite, builder.bitcast(builder.or_(moved, emit_words(0x7F800000)), F32V))


def _as_vectors(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    return [
        arg if kind == vector else emit_splat(builder, context.cast(builder, arg, kind, types.float32))
        for arg, kind in zip(args, signature.args, strict=True)
    ]


def _lanewise(emit: Callable[..., Any]) -> Any:
    """Makes the code generator for `emit(builder, *vectors)`."""
    return lambda context, builder, signature, args: emit(builder, *_as_vectors(context, builder, signature, args))


for _operator, _emit in [
    (operator.add, ir.IRBuilder.fadd),
    (operator.sub, ir.IRBuilder.fsub),
    (operator.mul, ir.IRBuilder.fmul),
    (operator.truediv, ir.IRBuilder.fdiv),
]:
    type_callable(_operator)(lambda _: lambda a, b: vector if vector in (a, b) else None)
    for _operands in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(_operator, *_operands)(_lanewise(_emit))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return vector(value), _lanewise(lambda _, x: x)


@intrinsic
def lane_numbers(_: Any) -> Any:
    return vector(), lambda *_: F32V([float(lane) for lane in range(LANES)])


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Returns a * b + c, rounded once."""
    return vector(a, b, c), _lanewise(lambda builder, *xs: emit_call(builder, "fma", *xs))


@intrinsic
def floor(_: Any, x: Any) -> Any:
    return vector(x), _lanewise(lambda builder, x: emit_call(builder, "floor", x))


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Returns `then if a < b else otherwise` for each lane. A comparison with NaN is false."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return vector(a, b, then, otherwise), _lanewise(emit)


@intrinsic
def all_less(_: Any, a: Any, b: Any) -> Any:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_ordered("<", a, b), ir.IntType(LANES))
        return builder.icmp_unsigned("==", mask, mask.type(-1))

    return types.boolean(a, b), _lanewise(emit)


@intrinsic
def power_of_two(_: Any, n: Any) -> Any:
    """Returns 2 ** n for whole n from -126 to 127."""

    def emit(builder: Any, n: Any) -> Any:
        # The addition leaves n + 127 in the low bits; the shift makes those the exponent.
        biased = builder.bitcast(builder.fadd(n, F32V([2.0**23 + 127] * LANES)), I32V)
        return builder.bitcast(builder.shl(biased, I32V([23] * LANES)), F32V)

    return vector(n), _lanewise(emit)


def _emit_swap(builder: Any, x: Any, distance: int) -> Any:
    return builder.shuffle_vector(x, x, I32V([lane ^ distance for lane in range(LANES)]))


@intrinsic
def hadamard(_: Any, x: Any) -> Any:
    """Multiplies a vector by Sylvester's Hadamard matrix. Applying it twice multiplies by LANES."""

    def emit(builder: Any, x: Any) -> Any:
        for distance in DISTANCES:
            signs = F32V([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
            x = emit_call(builder, "fma", x, signs, _emit_swap(builder, x, distance))
        return x

    return vector(x), _lanewise(emit)


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Folds the lanes as a fixed tree."""

    def emit(builder: Any, x: Any) -> Any:
        for distance in DISTANCES:
            x = combine(builder, x, _emit_swap(builder, x, distance))
        return builder.extract_element(x, I32(0))

    return types.float32(vector), _lanewise(emit)


@intrinsic
def lane_sum(_: Any, x: Any) -> Any:
    return _reduction(ir.IRBuilder.fadd)


@intrinsic
def lane_max(_: Any, x: Any) -> Any:
    return _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))


def emit_load(builder: Any, pointer: Any, kind: Any = F32V) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=2)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, F32V.as_pointer()), align=4)


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    return vector(pointer), lambda context, builder, _, args: emit_load(builder, args[0])


@intrinsic
def store(_: Any, pointer: Any, value: Any) -> Any:
    return types.void(pointer, vector), lambda context, builder, _, args: emit_store(builder, *args)


@intrinsic
def store_low_bits(_: Any, pointer: Any, value: Any) -> Any:
    """Stores the low bits of each lane, as many as the pointer's integer type has."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        kind = ir.VectorType(ir.IntType(pointer.dtype.bitwidth), LANES)
        low = builder.trunc(builder.bitcast(args[1], I32V), kind)
        builder.store(low, builder.bitcast(args[0], kind.as_pointer()), align=1)

    return types.void(pointer, vector), emit


@intrinsic
def bfloat16_bits(_: Any, x: Any) -> Any:
    """Rounds each lane to the nearest bfloat16, ties to even, and returns it in the lane's low bits."""

    def emit(builder: Any, x: Any) -> Any:
        bits, by = builder.bitcast(x, I32V), I32V([16] * LANES)
        half = builder.add(builder.and_(builder.lshr(bits, by), I32V([1] * LANES)), I32V([0x7FFF] * LANES))
        rounded = builder.lshr(builder.add(bits, half), by)
        return builder.bitcast(builder.select(builder.fcmp_ordered("ord", x, x), rounded, I32V([0x7FC0] * LANES)), F32V)

    return vector(x), _lanewise(emit)


@intrinsic
def from_bfloat16_bits(_: Any, x: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(x, I32V), I32V([16] * LANES)), F32V)

    return vector(x), _lanewise(emit)


def _if_whole(builder: Any, count: Any) -> Any:
    """Branches on whether a whole vector fits, to avoid masked access: it is slow on AMD's AVX2, and NEON has none."""
    return builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True)


def _emit_masked(builder: Any, name: str, count: Any, before: list[Any], after: list[Any]) -> Any:
    mask = builder.icmp_signed("<", I32V(list(range(LANES))), emit_splat(builder, builder.trunc(count, I32)))
    args = [*before, I32(4), mask, *after]
    kind = ir.FunctionType(F32V if after else ir.VoidType(), [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32.p0"), args)


@intrinsic
def load_first(_: Any, pointer: Any, count: Any, fill: Any) -> Any:
    """Reads no more than `count` floats; the other lanes hold `fill`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        result = cgutils.alloca_once(builder, F32V)
        with _if_whole(builder, args[1]) as (whole, part):
            with whole:
                builder.store(emit_load(builder, args[0]), result)
            with part:
                fill = emit_splat(builder, args[2])
                builder.store(_emit_masked(builder, "masked.load", args[1], [args[0]], [fill]), result)
        return builder.load(result)

    return vector(pointer, types.intp, types.float32), emit


@intrinsic
def store_first(_: Any, pointer: Any, count: Any, value: Any) -> Any:
    """Writes no more than `count` floats."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        with _if_whole(builder, args[1]) as (whole, part):
            with whole:
                emit_store(builder, args[0], args[2])
            with part:
                _emit_masked(builder, "masked.store", args[1], [args[2], args[0]], [])

    return types.void(pointer, types.intp, vector), emit
