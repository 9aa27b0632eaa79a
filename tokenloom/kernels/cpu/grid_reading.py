"""Emits the code that reads a packed grid: a step's codes as bytes, its scales as floats, and its weights as floats."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from llvmlite import ir

from tokenloom.kernels.cpu.byte_vectors import BYTES, emit_look_up
from tokenloom.kernels.cpu.grid_layout import (
    FP4_BYTES,
    PLANES,
    STEP,
    STEP_VECTORS,
    VECTOR_BYTES,
    fields_of,
    lies_in_bytes,
    middle_of,
)
from tokenloom.kernels.cpu.simd import F32V, I16V, I32V, LANES, emit_call, emit_from_float16, emit_load, emit_words
from tokenloom.kernels.cpu.tile import I64, PANEL, emit_prefetch
from tokenloom.kernels.formats import Scaling
from tokenloom.kernels.grids import FP4, FP8, MIN_GROUP, Grid
from tokenloom.kernels.mapped_memory import CACHE_LINE_BYTES

STEPS_AHEAD = 16  # how far ahead the codes are prefetched
E4M3_BIAS = 256.0
UNITS: dict[Grid, float] = {FP4: 0.5, FP8: E4M3_BIAS}  # what turns the number that a code is read as into its level

Halves = list[Any]  # a vector for each half of a panel


class StepReader:
    """Reads one step of one panel. The grid and the scaling are fixed as the code is emitted.

    `place` has the values, at run time, of the codes, the distance between their planes in rows of PANEL bytes, the
    scales, the number of inputs, the panel and the step.
    """

    def __init__(self, builder: Any, grid: Grid, scaling: Scaling, place: list[Any]) -> None:
        self.builder, self.grid, self._fields = builder, grid, fields_of(scaling)
        self._all_codes, self._plane_step, scales, self._depth, panel, self._step = place
        self._number = builder.add(builder.mul(panel, self._count_of(STEP)), self._step)
        self._codes = self._find_step(self._number)
        self._field_starts, self._panel_bytes = {}, I64(0)
        for name, (dtype, size) in self._fields.items():
            self._field_starts[name] = self._panel_bytes
            length = builder.mul(self._count_of(size), I64(dtype.itemsize * PANEL))
            self._panel_bytes = builder.add(self._panel_bytes, length)
        self._scales = builder.gep(scales, [builder.mul(panel, self._panel_bytes)])
        self._span = STEP if scaling.group % STEP == 0 else MIN_GROUP  # how many inputs surely share their scales

    def prefetch(self) -> None:
        """Prefetches a later step's codes, and this step's share of the next panel's scales."""
        builder = self.builder
        later = self._find_step(builder.add(self._number, I64(STEPS_AHEAD)))
        for at in range(0, STEP * PANEL * self.grid.bits // 8, CACHE_LINE_BYTES):
            emit_prefetch(builder, later, at)
        share = math.ceil(sum(dtype.itemsize * PANEL * STEP / size for dtype, size in self._fields.values()))
        start = builder.gep(self._scales, [builder.add(self._panel_bytes, builder.mul(self._step, I64(share)))])
        for at in range(0, share, CACHE_LINE_BYTES):
            emit_prefetch(builder, start, at)

    def digit(self, word: int, upper: bool) -> Halves:
        """Returns, as bytes, the lower four bits of the codes of four inputs, or the bits above those."""
        return [self.builder.bitcast(self._digit(2 * word + half, upper, 0), BYTES) for half in range(2)]

    def unpacked(self, word: int) -> Halves:
        """Returns the codes of four inputs as bytes. FP4's become integers that are linear in their levels."""
        builder, vectors = self.builder, []
        for number in 2 * word, 2 * word + 1:
            codes = self._packed(number) if lies_in_bytes(self.grid) else self._digit(number, False, 0)
            if self.grid.bits > 4 and not lies_in_bytes(self.grid):
                codes = builder.or_(codes, self._digit(number, True, 4))
            codes = builder.bitcast(codes, BYTES)
            vectors.append(emit_look_up(builder, FP4_BYTES, codes) if self.grid == FP4 else codes)
        return vectors

    def scales(self, at: int, middle: int) -> tuple[Halves, Halves | None]:
        """Returns the factors and offsets of input `at`: a weight is `(its byte - middle) * factor + offset`.

        The offsets are None if they are always zero.
        """
        builder, k = self.builder, self.builder.add(self.builder.mul(self._step, I64(STEP)), I64(at))
        if at:  # which may be in the padding, where there are no scales
            k = builder.select(builder.icmp_unsigned("<", k, self._depth), k, builder.sub(self._depth, I64(1)))
        rows = {name: self._row_of(name, k) for name in self._fields}

        def each(operation: Any, first: Halves, second: Halves | float) -> Halves:
            others = second if isinstance(second, list) else [F32V([float(second)] * LANES)] * 2
            return [operation(*pair) for pair in zip(first, others, strict=True)]

        factors = each(builder.fmul, rows["scales"], rows.get("block_scales", 1.0))
        factors = each(builder.fmul, factors, UNITS.get(self.grid, 1.0))
        if "mins" in rows:
            mins = each(builder.fmul, rows["mins"], rows.get("block_mins", 1.0))
            shift = F32V([float(middle)] * LANES)
            return factors, each(lambda a, b: emit_call(builder, "fma", a, shift, builder.fneg(b)), factors, mins)
        if "zeros" in rows:
            return factors, each(builder.fmul, factors, each(lambda a, b: builder.fsub(b, a), rows["zeros"], middle))
        excess = middle - middle_of(self.grid)
        return factors, each(builder.fmul, factors, excess) if excess else None

    def weights(self) -> Iterator[Halves]:
        """Yields the weights of each input in turn, as floats."""
        builder = self.builder
        for k in range(STEP):
            if k % self._span == 0:
                factors, offsets = self.scales(k, 0)
            if offsets is None:  # which only FP8 has
                pointers = (builder.gep(self._codes, [I64(k * PANEL + at)]) for at in (0, LANES))
                yield [builder.fmul(_emit_e4m3(builder, at), by) for at, by in zip(pointers, factors, strict=True)]
                continue
            if k % 4 == 0:
                words = [builder.bitcast(each, I32V) for each in self.unpacked(k // 4)]
            codes = (builder.and_(builder.lshr(each, emit_words(k % 4 * 8)), emit_words(255)) for each in words)
            levels = (builder.sitofp(each, F32V) for each in codes)
            yield [emit_call(builder, "fma", *each) for each in zip(levels, factors, offsets, strict=True)]

    def _count_of(self, size: int) -> Any:
        """Returns how many runs of this many inputs a row has."""
        return self.builder.udiv(self.builder.add(self._depth, I64(size - 1)), I64(size))

    def _find_step(self, number: Any) -> Any:
        builder = self.builder
        in_plane = builder.mul(builder.udiv(number, I64(PLANES)), I64(STEP * self.grid.bits // 8))
        rows = builder.add(builder.mul(builder.urem(number, I64(PLANES)), self._plane_step), in_plane)
        return builder.gep(self._all_codes, [builder.mul(rows, I64(PANEL))])

    def _packed(self, index: int) -> Any:
        return emit_load(self.builder, self.builder.gep(self._codes, [I64(index * VECTOR_BYTES)]), I32V)

    def _digit(self, number: int, upper: bool, to: int) -> Any:
        """Returns one digit of an unpacked vector's codes, at bit `to` of each byte. x86 can shift only words."""
        builder, bits = self.builder, self.grid.bits - 4 if upper else 4
        index, start = divmod(number * bits, 8)
        packed = self._packed(index + upper * STEP_VECTORS // 2)
        moved = (builder.lshr if start > to else builder.shl)(packed, emit_words(abs(start - to)))
        return builder.and_(moved, emit_words(((1 << bits) - 1 << to) * 0x01010101))

    def _row_of(self, name: str, k: Any) -> Halves:
        """Returns a field's numbers for input k, as floats."""
        builder, (dtype, size) = self.builder, self._fields[name]
        at = builder.add(self._field_starts[name], builder.mul(builder.udiv(k, I64(size)), I64(dtype.itemsize * PANEL)))
        row = builder.gep(self._scales, [at])
        return [_emit_widened(builder, dtype, builder.gep(row, [I64(i * dtype.itemsize)])) for i in (0, LANES)]


def _emit_e4m3(builder: Any, pointer: Any) -> Any:
    """Loads LANES FP8 floats as float32, E4M3_BIAS times too small.

    Their bits become those of float16, whose subnormal numbers cost no time, unlike float32's.
    """
    bits = builder.sext(emit_load(builder, pointer, ir.VectorType(ir.IntType(8), LANES)), I16V)
    bits = builder.and_(builder.shl(bits, I16V([7] * LANES)), I16V([~0x4000] * LANES))
    return emit_from_float16(builder, bits)


def _emit_widened(builder: Any, dtype: torch.dtype, pointer: Any) -> Any:
    """Loads LANES numbers of this type as float32."""
    if dtype == torch.float8_e4m3fn:
        return builder.fmul(_emit_e4m3(builder, pointer), F32V([E4M3_BIAS] * LANES))
    if dtype == torch.float32:
        return emit_load(builder, pointer)
    if dtype == torch.float16:
        return emit_from_float16(builder, emit_load(builder, pointer, I16V))
    narrow = emit_load(builder, pointer, ir.VectorType(ir.IntType(8 * dtype.itemsize), LANES))
    words = (builder.sext if dtype == torch.int8 else builder.zext)(narrow, I32V)
    if not dtype.is_floating_point:
        return builder.sitofp(words, F32V)
    return builder.bitcast(builder.shl(words, emit_words(16 if dtype == torch.bfloat16 else 23)), F32V)
