"""Gives PTX's types and operands their form in NumPy.

A register's value is an array [programs, threads], in which an axis has length 1 if the value is the same along it.
Most address arithmetic therefore costs one program's worth. No array is ever changed in place.
"""

import numpy as np

from ptxsim.fault import Fault
from ptxsim.parsing import Negated, Register, bits_of

UNSIGNED = {1: np.dtype(bool)} | {bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}
POISON = {bits: ~np.zeros((1, 1), dtype) for bits, dtype in UNSIGNED.items()}
HALVES = ("f16", "bf16", "f16x2", "bf16x2")
# What the codes of e4m3 stand for, up to the sign. It has no infinity, and the last code is NaN.
E4M3_SIZES = np.array([(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)])
E4M3_VALUES = np.concatenate([E4M3_SIZES, [np.nan], -E4M3_SIZES, [np.nan]]).astype(np.float32)


def dtype_of(type_name):
    """Returns NumPy's type for one of PTX's. The narrower floats are held as their bits."""
    bits = bits_of(type_name)
    if type_name in ("f32", "f64"):
        return np.dtype(f"f{bits // 8}")
    return np.dtype(f"i{bits // 8}") if type_name[0] == "s" else UNSIGNED[bits]


def is_float(type_name):
    return "f" in type_name


def as_bits(value):
    """Returns a register's bits. A NaN that arithmetic left there becomes the one NaN that a GPU makes."""
    bits = value.view(UNSIGNED[8 * value.itemsize]) if value.dtype.kind in "if" else value
    if value.dtype.kind == "f" and (is_nan := np.isnan(value)).any():
        return np.where(is_nan, POISON[8 * value.itemsize] >> 1, bits)
    return bits


def reader(operand, type_name):
    """Returns a function from the registers to the operand's value."""
    dtype, bits = dtype_of(type_name), bits_of(type_name)
    if isinstance(operand, int):
        constant = np.full((1, 1), operand % 2**bits, UNSIGNED[bits]).view(dtype)
        return lambda _: constant
    if isinstance(operand, Negated):
        read_predicate = reader(operand.predicate, "pred")
        return lambda registers: ~read_predicate(registers)
    if not isinstance(operand, Register):
        raise Fault(f"the simulator does not know the operand {operand}")

    poison = POISON[operand.bits]
    if operand.bits > bits:
        return lambda registers: as_bits(registers.get(operand, poison)).astype(UNSIGNED[bits]).view(dtype)

    def read(registers):
        value = registers.get(operand, poison)
        if value.dtype is dtype:
            return value
        return (as_bits(value) if value.dtype.kind == "f" else value).view(dtype)

    return read


def number_reader(operand, type_name):
    """Like `reader`, but widens 16-bit and 8-bit floats. A packed pair gets a last axis of 2."""
    read = reader(operand, type_name)
    if type_name not in (*HALVES, "e4m3x2"):
        return read
    if type_name.endswith("x2"):
        return lambda registers: widen(split(read(registers), bits_of(type_name) // 2), type_name)
    return lambda registers: widen(read(registers), type_name)


def fitted(value, register):
    """Extends a value to its register's width, with its sign if it has one."""
    if 8 * value.itemsize >= register.bits:
        return value
    return value.astype(f"{value.dtype.kind}{register.bits // 8}")


def split(value, bits):
    """Splits values [...] into narrower ones [..., parts], the lowest first."""
    return value[..., None].view(UNSIGNED[bits])


def join(parts):
    """Joins values [..., parts] into wider ones [...]."""
    return np.ascontiguousarray(parts).view(UNSIGNED[8 * parts.itemsize * parts.shape[-1]])[..., 0]


def stack(values, shape=None):
    """Broadcasts arrays to a shape, and stacks them as [*shape, arrays]."""
    shape = shape or np.broadcast_shapes(*(value.shape for value in values))
    stacked = np.empty((*shape, len(values)), values[0].dtype)
    for i, value in enumerate(values):
        stacked[..., i] = value
    return stacked


def widen(bits, type_name):
    """Turns the bits of 16-bit or 8-bit floats into float32."""
    if type_name.startswith("e4m3"):
        return E4M3_VALUES[bits]
    if type_name.startswith("bf16"):
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return bits.view(np.float16).astype(np.float32)


def narrow(value, type_name):
    """Returns the bits of the nearest 16-bit floats, with ties to even."""
    if type_name.startswith("f16"):
        bits = value.astype(np.float16).view(np.uint16)
    else:
        wide = _rounded_to_odd(value)
        bits = ((wide + (0x7FFF + (wide >> 16 & 1))) >> 16).astype(np.uint16)
    return np.where(np.isnan(value), np.uint16(0x7FFF), bits)


def to_e4m3(value):
    """Returns the bits of the nearest e4m3, with ties to even. Whatever is too large gets the largest."""
    borders = (E4M3_SIZES[:-1] + E4M3_SIZES[1:]) / 2
    below, above = (np.searchsorted(borders, np.abs(value), side) for side in ("left", "right"))
    codes = np.where(below % 2, above, below) | np.signbit(value) << 7
    return np.where(np.isnan(value), 0x7F, codes).astype(np.uint8)


def to_float32(value, rounding):
    """Rounds to nearest ("rn"), toward zero ("rz"), down ("rm") or up ("rp")."""
    nearest = value.astype(np.float32, copy=False)
    if rounding == "rn":
        return nearest
    toward = np.float32({"rz": 0, "rm": -np.inf, "rp": np.inf}[rounding])
    went_the_wrong_way = np.where(value > toward, nearest > value, nearest < value)
    return np.where(went_the_wrong_way, np.nextafter(nearest, toward), nearest)


def _rounded_to_odd(value):
    """Returns float32 bits whose last one says that more was cut off, so a second rounding sees no false tie."""
    if value.dtype == np.float32:
        return value.view(np.uint32)
    cut = to_float32(value, "rz")
    return cut.view(np.uint32) | (cut != value)
