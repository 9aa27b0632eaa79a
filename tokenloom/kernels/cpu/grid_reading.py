"""Reads a packed grid within a kernel: a step's codes as bytes, a group's scales as floats, and weights as floats."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenloom.kernels.cpu.byte_vectors import BYTES, emit_look_up
from tokenloom.kernels.cpu.grid_layout import (
    ABSENT,
    FP4_BYTES,
    RECIPROCAL_BITS,
    STEP,
    STEP_VECTORS,
    VECTOR_BYTES,
    Layout,
    lies_in_bytes,
)
from tokenloom.kernels.cpu.jit import Bytes, Floats, function, inline, view_as
from tokenloom.kernels.cpu.simd import F32V, I32, I32V, LANES, emit_load, emit_splat, fma, load, store, vector
from tokenloom.kernels.cpu.tile import I64, PANEL, PLANES, emit_switch, prefetch, stack_vectors
from tokenloom.kernels.grids import FP4, FP8, GRIDS, MIN_GROUP, SCALE_DTYPES, Grid
from tokenloom.kernels.mapped_memory import CACHE_LINE_BYTES

IS_FP8 = GRIDS.index(FP8)


def _words(value: int) -> Any:
    return I32V([value] * LANES)


def _emit_bits(builder: Any, packed: Any, start: int, count: int, to: int = 0) -> Any:
    """Takes `count` bits of each byte from bit `start` on, and moves them to bit `to`. x86 can shift only words."""
    moved = builder.lshr(packed, _words(start - to)) if start > to else builder.shl(packed, _words(to - start))
    return builder.and_(moved, _words(((1 << count) - 1 << to) * 0x01010101))


def emit_unpacked(builder: Any, grid: Grid, step: Any, number: int) -> Any:
    """Returns one of a packed step's vectors, with a byte for each weight."""

    def packed(index: int) -> Any:
        return emit_load(builder, builder.gep(step, [I64(index * VECTOR_BYTES)]), I32V)

    if lies_in_bytes(grid):
        return builder.bitcast(packed(number), BYTES)
    codes = _emit_bits(builder, packed(number // 2), number % 2 * 4, 4)
    if extra := grid.bits - 4:
        index, start = divmod(number * extra, 8)
        codes = builder.or_(codes, _emit_bits(builder, packed(STEP_VECTORS // 2 + index), start, extra, to=4))
    codes = builder.bitcast(codes, BYTES)
    return emit_look_up(builder, FP4_BYTES, codes) if grid == FP4 else codes


@intrinsic
def unpack(_: Any, grid: Any, step: Any, out: Any) -> Any:
    """Writes all vectors of a packed step to `out`. `grid` is an index into GRIDS."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        def emit_case(index: int) -> None:
            for i in range(STEP_VECTORS):
                target = builder.bitcast(builder.gep(args[2], [I64(i * VECTOR_BYTES)]), BYTES.as_pointer())
                builder.store(emit_unpacked(builder, GRIDS[index], args[1], i), target, align=1)

        emit_switch(builder, args[0], range(len(GRIDS)), emit_case)

    return types.void(types.intp, step, out), emit


def _emit_e4m3(builder: Any, top_bytes: Any) -> Any:
    """Widens the FP8 float in each word's top byte: its bits go to their places, and a factor corrects the bias."""
    bits = builder.and_(builder.ashr(top_bytes, _words(4)), _words(0x87F00000 - 2**32))
    return builder.fmul(builder.bitcast(bits, F32V), F32V([2.0**120] * LANES))


def _emit_widened(builder: Any, dtype: torch.dtype, pointer: Any) -> Any:
    """Loads LANES numbers of this type as float32."""
    if dtype in (torch.float32, torch.float16):
        narrow = emit_load(builder, pointer, F32V if dtype.itemsize == 4 else ir.VectorType(ir.HalfType(), LANES))
        return builder.fpext(narrow, F32V)
    narrow = emit_load(builder, pointer, ir.VectorType(ir.IntType(8 * dtype.itemsize), LANES))
    words = (builder.sext if dtype == torch.int8 else builder.zext)(narrow, I32V)
    if not dtype.is_floating_point:
        return builder.sitofp(words, F32V)
    if dtype == torch.float8_e4m3fn:
        return _emit_e4m3(builder, builder.shl(words, _words(24)))
    return builder.bitcast(builder.shl(words, _words(16 if dtype == torch.bfloat16 else 23)), F32V)


@intrinsic
def _read_row(_: Any, dtype: Any, field: Any, row: Any) -> Any:
    """Returns the halves of one row of a field [rows, PANEL], as floats. `dtype` is an index into SCALE_DTYPES."""
    result = types.UniTuple(vector, 2)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        halves = [cgutils.alloca_once(builder, F32V) for _ in range(2)]

        def emit_case(index: int) -> None:
            size = SCALE_DTYPES[index].itemsize
            start = builder.gep(args[1], [builder.mul(args[2], I64(PANEL * size))])
            for i, half in enumerate(halves):
                pointer = builder.gep(start, [I64(i * LANES * size)])
                builder.store(_emit_widened(builder, SCALE_DTYPES[index], pointer), half)

        emit_switch(builder, args[0], range(len(SCALE_DTYPES)), emit_case)
        return context.make_tuple(builder, result, [builder.load(half) for half in halves])

    return result(types.intp, field, types.intp), emit


@inline
def read_scales(g: Layout, record: Bytes, k: int, middle: float, out: Floats) -> None:
    """Writes [factors | offsets, PANEL] for input k, by which a weight is `(its byte - middle) * factor + offset`.

    `record` is the scales of the panel.
    """
    group, block = k * g.group_reciprocal >> RECIPROCAL_BITS, k * g.block_reciprocal >> RECIPROCAL_BITS
    left, right = _read_row(g.scales_type, record, group)
    if g.block_scales_type != ABSENT:
        others = _read_row(g.block_scales_type, record + g.block_scales_at, block)
        left, right = left * (others[0] * g.unit), right * (others[1] * g.unit)
    else:
        left, right = left * g.unit, right * g.unit
    store(out, left)
    store(out + LANES, right)
    if g.mins_type != ABSENT:
        mins = _read_row(g.mins_type, record + g.mins_at, group)
        if g.block_mins_type != ABSENT:
            others = _read_row(g.block_mins_type, record + g.block_mins_at, block)
            mins = mins[0] * others[0], mins[1] * others[1]
        left, right = left * middle - mins[0], right * middle - mins[1]
    elif g.zeros_type != ABSENT:
        zeros = _read_row(g.zeros_type, record + g.zeros_at, group)
        left, right = left * (middle - zeros[0]), right * (middle - zeros[1])
    else:
        left, right = left * (middle - g.zero), right * (middle - g.zero)
    store(out + PANEL, left)
    store(out + PANEL + LANES, right)


@inline
def find_step(g: Layout, codes: Bytes, plane_step: int, number: int) -> Bytes:
    return codes + (number % PLANES * plane_step * PANEL + number // PLANES * g.step_bytes)


@inline
def prefetch_bytes(start: Bytes, count: int) -> None:
    for at in range(0, count, CACHE_LINE_BYTES):
        prefetch(start + at)


@intrinsic
def _levels(_: Any, pointer: Any, place: Any, is_fp8: Any) -> Any:
    """Returns as floats the byte at this place of each word of an unpacked vector."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        shift = emit_splat(builder, builder.sub(I32(24), builder.mul(args[1], I32(8))))
        top_bytes = builder.shl(emit_load(builder, args[0], I32V), shift)
        integers = builder.sitofp(builder.lshr(top_bytes, _words(24)), F32V)
        return builder.select(args[2], _emit_e4m3(builder, top_bytes), integers)

    return vector(pointer, types.int32, types.boolean), emit


@inline
def _widen_bytes(unpacked: Bytes, scales: Floats, is_fp8: bool, out: Floats) -> None:
    for half in range(2):
        factor, offset = load(scales + half * LANES), load(scales + PANEL + half * LANES)
        for word in range(MIN_GROUP // 4):
            for place in range(4):
                levels = _levels(unpacked + (2 * word + half) * VECTOR_BYTES, place, is_fp8)
                store(out + ((4 * word + place) * PANEL + half * LANES), fma(levels, factor, offset))


@function
def widen(g: Layout, step: Bytes, record: Bytes, k: int, depth: int, out: Floats) -> None:
    """Writes the weights of the step that starts at input k as floats [STEP, PANEL]."""
    unpacked, scales = view_as(stack_vectors(STEP_VECTORS), np.uint8), stack_vectors(4)
    unpack(g.grid, step, unpacked)
    for at in range(0, STEP, MIN_GROUP):
        read_scales(g, record, min(k + at, depth - 1), np.float32(0), scales)
        if g.grid == IS_FP8:  # as a constant, so that only one way is compiled into each loop
            _widen_bytes(unpacked + at * PANEL, scales, True, out + at * PANEL)
        else:
            _widen_bytes(unpacked + at * PANEL, scales, False, out + at * PANEL)
