"""The instructions in which a thread works on its own registers."""

import numpy as np

from ptxsim.decoding import decodes
from ptxsim.parsing import Register, bits_of
from ptxsim.values import (
    HALVES,
    POISON,
    dtype_of,
    fitted,
    is_float,
    join,
    narrow,
    number_reader,
    reader,
    split,
    stack,
    to_e4m3,
    to_float32,
)

SMALLEST_NORMAL = np.finfo(np.float32).tiny


def in_float64(function):
    """Widens to float64, for a result that must be rounded only once. A product of two float32 is exact there."""
    return lambda first, *others: function(first.astype(np.float64), *others)


FLOAT = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": in_float64(lambda a, b, c: a * b + c),
    "min": np.fmin,
    "max": np.fmax,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": in_float64(lambda x: 1 / np.sqrt(x)),
    "ex2": in_float64(np.exp2),
    "lg2": in_float64(np.log2),
    "sin": in_float64(np.sin),
    "cos": in_float64(np.cos),
    "tanh": in_float64(np.tanh),
}
INTEGER = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # toward zero
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
COMPARISONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    **dict.fromkeys(["lt", "lo"], np.less),
    **dict.fromkeys(["le", "ls"], np.less_equal),
    **dict.fromkeys(["gt", "hi"], np.greater),
    **dict.fromkeys(["ge", "hs"], np.greater_equal),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}
# These are true of NaN, so each is the opposite of one above.
OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def applying(function, instruction, *types):
    """Returns a step that sets the first operand to a function of the others. The last type serves for the rest."""
    output, *inputs = instruction.operands
    reads = [number_reader(each, types[min(i, len(types) - 1)]) for i, each in enumerate(inputs)]
    if len(reads) == 2:  # most are, and this spares them a list
        read_a, read_b = reads

        def step(cohort):
            registers = cohort.registers
            registers[output] = function(read_a(registers), read_b(registers))
    else:

        def step(cohort):
            registers = cohort.registers
            registers[output] = function(*[read(registers) for read in reads])

    return step


@decodes(*FLOAT, *INTEGER, modifiers="r[nzmp] ftz sat approx full NaN lo")
def calculate(instruction):
    (type_name,), name, modifiers = instruction.types, instruction.name, instruction.modifiers
    if not is_float(type_name):
        return applying(INTEGER[name], instruction, type_name)
    function = {"min": np.minimum, "max": np.maximum}[name] if "NaN" in modifiers else FLOAT[name]
    if type_name in HALVES or _rounding(instruction) != "rn":
        function = in_float64(function)
    return applying(_rounded(function, instruction, type_name), instruction, type_name)


def _rounding(instruction):
    return next((each for each in instruction.modifiers if each in ("rz", "rm", "rp")), "rn")


def _rounded(function, instruction, type_name):
    """Makes a function on numbers give its result in a float type, as the instruction's modifiers say."""
    rounding, saturates = _rounding(instruction), "sat" in instruction.modifiers
    flushes = "ftz" in instruction.modifiers and type_name == "f32"
    if rounding != "rn" and type_name != "f32":
        raise NotImplementedError

    def rounded(*values):
        result = function(*map(_flushed, values)) if flushes else function(*values)
        if saturates:
            result = np.fmin(np.fmax(result, 0), 1)
        if type_name == "f32":
            result = to_float32(result, rounding)
            return _flushed(result) if flushes else result
        if type_name == "f64":
            return result.astype(np.float64)
        return join(narrow(result, type_name)) if type_name.endswith("x2") else narrow(result, type_name)

    return rounded


def _flushed(value):
    return value * (np.abs(value) >= SMALLEST_NORMAL)


@decodes("min.relu", "max.relu")
def clamp_at_zero(instruction):
    function = INTEGER[instruction.name]
    return applying(lambda a, b: np.maximum(function(a, b), 0), instruction, *instruction.types)


@decodes("mul.wide", "mad.wide")
def multiply_wide(instruction):
    (type_name,) = instruction.types
    wide_name = f"{type_name[0]}{2 * bits_of(type_name)}"
    wide, function = dtype_of(wide_name), INTEGER[instruction.name]
    return applying(lambda a, *rest: function(a.astype(wide), *rest), instruction, type_name, type_name, wide_name)


@decodes("mul.hi", "mad.hi")
def multiply_high(instruction):
    (type_name,) = instruction.types
    bits = bits_of(type_name)
    wide = object if bits == 64 else dtype_of(f"{type_name[0]}64")  # Python's integers have room for 128 bits

    def high_half(a, b, addend=0):
        return (a.astype(wide) * b.astype(wide) >> bits).astype(a.dtype) + addend

    return applying(high_half, instruction, type_name)


@decodes("setp", modifiers=" ".join([*COMPARISONS, *OPPOSITES, "ftz"]))
def compare(instruction):
    (type_name,), relation = instruction.types, instruction.modifiers[0]
    ordered = COMPARISONS[OPPOSITES.get(relation, relation)]
    holds = (lambda a, b: ~ordered(a, b)) if relation in OPPOSITES else ordered
    if isinstance(instruction.operands[0], Register):
        return applying(holds, instruction, type_name)
    if not type_name.endswith("x2"):
        raise NotImplementedError
    (low, high), (read_a, read_b) = instruction.outputs, (number_reader(x, type_name) for x in instruction.operands[1:])

    def step(cohort):
        both = holds(read_a(cohort.registers), read_b(cohort.registers))
        cohort.registers[low], cohort.registers[high] = both[..., 0], both[..., 1]

    return step


@decodes("selp")
def select(instruction):
    bits = f"b{bits_of(instruction.types[0])}"
    return applying(lambda a, b, condition: np.where(condition, a, b), instruction, bits, bits, "pred")


@decodes("mov", "cvta.global", "cvta.to.global")
def move(instruction):
    (output, source), bits = instruction.operands, bits_of(instruction.types[0])
    if isinstance(source, list):
        reads = [reader(part, f"b{bits // len(source)}") for part in source]

        def step(cohort):
            cohort.registers[output] = join(stack([read(cohort.registers) for read in reads]))
    elif isinstance(output, list):
        read = reader(source, f"b{bits}")

        def step(cohort):
            parts = split(read(cohort.registers), bits // len(output))
            for i, part in enumerate(output):
                cohort.registers[part] = parts[..., i]
    elif isinstance(source, Register):

        def step(cohort):
            cohort.registers[output] = cohort.registers.get(source, POISON[bits])
    else:
        return applying(lambda constant: constant, instruction, "pred" if bits == 1 else f"b{bits}")
    return step


@decodes("cvt", modifiers="r[nzmp]i? ftz sat")
def convert(instruction):
    (to, source), output = instruction.types, instruction.operands[0]
    to_whole = next((TO_WHOLE[each] for each in instruction.modifiers if each in TO_WHOLE), lambda x: x)
    if to == "e4m3x2":  # PTX has no such conversion that does not saturate
        raise NotImplementedError
    if to.endswith("x2"):
        function = _rounded(_as_pair, instruction, to)
    elif is_float(to):
        function = _rounded(to_whole, instruction, to)
    else:
        dtype, saturates = dtype_of(to), is_float(source) or "sat" in instruction.modifiers

        def function(x):
            return fitted(_saturated(to_whole(x), dtype) if saturates else x.astype(dtype), output)

    return applying(function, instruction, source)


@decodes("cvt.rn.satfinite")
def convert_to_fp8(instruction):
    to, source = instruction.types
    if to != "e4m3x2":
        raise NotImplementedError
    return applying(lambda *values: join(to_e4m3(_as_pair(*values))), instruction, source)


def _as_pair(high, low=None):
    """Returns a conversion's inputs as [..., low | high]. A single one is a pair already."""
    return high if low is None else stack([low, high])


def _saturated(value, dtype):
    limits = np.iinfo(dtype)
    result = np.where(value >= limits.max, limits.max, np.where(value <= limits.min, limits.min, value.astype(dtype)))
    has_64_bits = 8 in (value.itemsize, dtype.itemsize)
    return np.where(np.isnan(value), dtype.type(1) << (limits.bits - 1) if has_64_bits else 0, result)


@decodes("shl", "shr")
def shift(instruction):
    """In NumPy as in PTX, a shift by the whole width or more leaves nothing but the sign."""
    function, amount = np.left_shift if instruction.name == "shl" else np.right_shift, instruction.operands[2]
    (type_name,) = instruction.types
    if isinstance(amount, int):
        return applying(function, instruction, type_name)
    return applying(lambda x, n: function(x, np.minimum(n, 64).astype(x.dtype)), instruction, type_name, "u32")


@decodes("shf", modifiers="l r wrap clamp")
def funnel_shift(instruction):
    direction, mode = instruction.modifiers

    def funnel(low, high, amount):
        both, amount = join(stack([low, high])), amount & 31 if mode == "wrap" else np.minimum(amount, 32)
        return (both << amount >> 32 if direction == "l" else both >> amount).astype(np.uint32)

    return applying(funnel, instruction, "u32")


@decodes("bfe")
def extract_field(instruction):
    def extract(x, start, length):
        bits = 8 * x.itemsize
        start, length = (np.minimum(each & 255, bits).astype(x.dtype) for each in (start, length))
        end = np.minimum(start + length, bits)
        return np.where(length == 0, 0, x << (bits - end) >> (bits - end + start))

    return applying(extract, instruction, instruction.types[0], "u32")


@decodes("bfi")
def insert_field(instruction):
    def insert(field, x, start, length):
        start, length = ((each & 255).astype(x.dtype) for each in (start, length))
        mask = ((1 << length) - 1) << start
        return x & ~mask | field << start & mask

    return applying(insert, instruction, *instruction.types * 2, "u32")


@decodes("prmt")
def permute_bytes(instruction):
    """Each digit of the selector picks one of eight bytes, or with its top bit set, spreads that byte's sign."""

    def permute(low, high, selector):
        both, picked = join(stack([low, high])), []
        for i in range(4):
            digit = selector >> 4 * i
            byte = (both >> 8 * (digit & 7)).astype(np.int8)
            picked.append(byte >> (7 * (digit >> 3 & 1)).astype(np.int8))
        return join(stack(picked))

    return applying(permute, instruction, "u32")


@decodes("lop3")
def look_up_bits(instruction):
    table = instruction.operands[4]

    def look_up(a, b, c, _):
        result = np.zeros((1, 1), np.uint32)
        for row in range(8):
            if table >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return applying(look_up, instruction, "u32")


@decodes("popc")
def count_ones(instruction):
    return applying(lambda x: np.bitwise_count(x).astype(np.uint32), instruction, *instruction.types)


@decodes("clz")
def count_leading_zeros(instruction):
    def count(x):
        for amount in 1, 2, 4, 8, 16, 32:
            x = x | x >> amount
        return np.bitwise_count(~x).astype(np.uint32)

    return applying(count, instruction, *instruction.types)
