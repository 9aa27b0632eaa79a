"""The instructions on vectors of bytes that differ from CPU to CPU. Each has a plain form, for any other."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from tokenloom.kernels.cpu.simd import FEATURES, I32, I32V, LANES

BYTES, SHORTS = ir.VectorType(ir.IntType(8), 4 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)

HAS_VNNI = LANES == 16 and "+avx512vnni" in FEATURES
HAS_AVX_VNNI = LANES == 8 and "+avxvnni" in FEATURES
HAS_NEON_DOT = "+dotprod" in FEATURES
# The feature that x86's integer instructions need at this width, and how LLVM names them.
_X86_FEATURE, _X86_NAMES = {
    16: (
        "+avx512bw",
        {"maddubs": "avx512.pmaddubs.w.512", "madd": "avx512.pmaddw.d.512", "shuffle": "avx512.pshuf.b.512"},
    ),
    8: ("+avx2", {"maddubs": "avx2.pmadd.ub.sw", "madd": "avx2.pmadd.wd", "shuffle": "avx2.pshuf.b"}),
    4: ("+ssse3", {"maddubs": "ssse3.pmadd.ub.sw.128", "madd": "sse2.pmadd.wd", "shuffle": "ssse3.pshuf.b.128"}),
}[LANES]
HAS_X86_INTEGERS = _X86_FEATURE in FEATURES
# Without a dot product of bytes, x86 sums them in the two 16-bit halves of each word.
SUMS_IN_HALVES = HAS_X86_INTEGERS and not (HAS_VNNI or HAS_AVX_VNNI)
TAKES_FULL_BYTES = not (SUMS_IN_HALVES or HAS_NEON_DOT)  # whether a weight may be 128 or more


def _emit_intrinsic(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), operands)


def _emit_x86(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    return _emit_intrinsic(builder, f"x86.{_X86_NAMES[name]}", result, *operands)


def emit_add_products(builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
    """Adds to each lane of `total` the products that lie in that lane's word.

    The operands are both SHORTS, or both BYTES, of which the weights are unsigned.
    """
    kind = weights.type
    if kind == BYTES and (HAS_VNNI or HAS_AVX_VNNI):  # as assembly, which LLVM cannot split into two instructions
        code, registers = ("vpdpbusd", "=v,0,v,v") if HAS_VNNI else ("{vex} vpdpbusd", "=x,0,x,x")
        signature = ir.FunctionType(I32V, [I32V, BYTES, BYTES])
        return builder.asm(signature, f"{code} $3, $2, $0", registers, [total, weights, inputs], side_effect=False)
    if kind == SHORTS and HAS_X86_INTEGERS:
        return builder.add(total, _emit_x86(builder, "madd", I32V, weights, inputs))
    wide, per_word = ir.VectorType(I32, kind.count), kind.count // LANES
    products = builder.mul((builder.zext if kind == BYTES else builder.sext)(weights, wide), builder.sext(inputs, wide))
    for i in range(per_word):
        total = builder.add(total, builder.shuffle_vector(products, products, I32V([*range(i, kind.count, per_word)])))
    return total


def emit_add_small_products(builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
    """Does `emit_add_products` on BYTES in the fastest way, which may need small weights. `emit_whole` ends the sum.

    A sum in halves may wrap around on the way, so long as its end fits into 16 bits.
    """
    if SUMS_IN_HALVES:
        products = _emit_x86(builder, "maddubs", SHORTS, weights, inputs)
        return builder.bitcast(builder.add(builder.bitcast(total, SHORTS), products), I32V)
    if HAS_NEON_DOT:
        return _emit_intrinsic(builder, "aarch64.neon.sdot.v4i32.v16i8", I32V, total, weights, inputs)
    return emit_add_products(builder, total, weights, inputs)


def emit_whole(builder: Any, total: Any) -> Any:
    """Returns a sum of `emit_add_small_products` as 32-bit integers."""
    if not SUMS_IN_HALVES:
        return total
    return _emit_x86(builder, "madd", I32V, builder.bitcast(total, SHORTS), SHORTS([1] * SHORTS.count))


def emit_look_up(builder: Any, table: list[int], indices: Any) -> Any:
    """Replaces each byte by its entry in a table of 16."""
    entries = BYTES(table * (LANES // 4))
    if HAS_X86_INTEGERS:
        return _emit_x86(builder, "shuffle", BYTES, entries, indices)
    if "+neon" in FEATURES:
        return _emit_intrinsic(builder, "aarch64.neon.tbl1.v16i8", BYTES, entries, indices)
    found = BYTES(None)
    for index, entry in enumerate(table):
        is_own = builder.icmp_unsigned("==", indices, BYTES([index] * BYTES.count))
        found = builder.select(is_own, BYTES([entry] * BYTES.count), found)
    return found
