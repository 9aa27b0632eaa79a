"""The matrix instructions: ldmatrix, stmatrix, mma and wgmma.

All are built from 8x8 tiles that a warp holds row by row, four lanes to a row and two neighbouring elements to a lane.
Two 16-bit elements share a register, and two float32 sums take one each. FP8 lies as if every two neighbours along k
were one 16-bit element.

Both products go through `_accumulate`, so they agree to the bit. A GPU rounds otherwise within a step: what carries
over from here is whether two kernels take the same steps in the same order.
"""

import functools
import operator
import re

import numpy as np

from ptxsim.cohorts import WARP_SIZE
from ptxsim.decoding import decodes, do_nothing
from ptxsim.fault import Fault
from ptxsim.memory import ITEMS
from ptxsim.transfers import address_reader
from ptxsim.values import join, reader, split, stack, widen

DEPTH = 16
WARP_GROUP_SIZE = 4 * WARP_SIZE
ROW_BYTES = 16  # of a tile
SWIZZLE_BYTES = (ROW_BYTES, 128, 64, 32)  # by the top two bits of a descriptor


def _accumulate(a, b, sums):
    """Takes one step along k, and rounds once. Float64 holds each product exactly, with 29 bits to spare.

    `a` is [programs, groups, 16 for each warp, k] and `b` is [programs, groups, k, n]. They are reordered, being the
    smaller, so that the product comes out as threads hold their sums: [programs, upper | lower tile, threads, n / 4].
    """
    *groups, depth, width = b.shape
    a = a.reshape(*groups, -1, 2, 8, depth).transpose(0, 3, 1, 2, 4, 5).astype(np.float64, order="C")
    b = b[..., np.arange(width).reshape(-1, 4, 2).swapaxes(0, 1).ravel()].astype(np.float64)
    total = (a.reshape(*a.shape[:3], -1, depth) @ b[:, None]).reshape(len(a), 2, -1, width // 4)
    total += sums
    return total.astype(np.float32)


def _tile_reader(operands):
    """Returns a function from a cohort to [programs, warps, registers, 8, 8], the bits of a tile in each register."""
    reads = [reader(each, "b32") for each in operands]

    def read_tiles(cohort):
        words = stack([read(cohort.registers) for read in reads], cohort.shape)
        words = words.reshape(len(words), -1, WARP_SIZE, len(reads)).swapaxes(2, 3)
        return split(words, 16).reshape(*words.shape[:3], 8, 8)

    return read_tiles


def _as_left_operand(tiles):
    """Joins four tiles into [programs, warps, 16, 16]. They go down first, then across."""
    return tiles.reshape(*tiles.shape[:2], 2, 2, 8, 8).transpose(0, 1, 3, 4, 2, 5).reshape(*tiles.shape[:2], 16, 16)


def _by_register(sums):
    """Every four registers hold 8 columns: a pair in the upper tile, then a pair in the lower."""
    return [sums[:, i // 2 % 2, :, i // 4 * 2 + i % 2] for i in range(2 * sums.shape[3])]


def _read_sums(cohort, reads):
    values = [read(cohort.registers) for read in reads]
    last_values, last_sums = cohort.last_product
    if len(values) == len(last_values) and all(map(operator.is_, values, last_values)):  # as in a chain along k
        return last_sums
    sums = np.empty((cohort.shape[0], 2, cohort.shape[1], len(values) // 2), np.float32)
    for place, value in zip(_by_register(sums), values, strict=True):
        place[...] = value
    return sums


def _write_sums(cohort, outputs, sums):
    values = _by_register(sums)
    cohort.registers.update(zip(outputs, values, strict=True))
    cohort.last_product = values, sums


def _row_addresses(cohort, address, num_tiles):
    """Returns addresses [programs or 1, warps, tiles, 8]. Lane 8i + j names row j of tile i."""
    address = np.broadcast_to(address, (len(address), cohort.num_threads))
    return address.reshape(len(address), -1, 4, 8)[:, :, :num_tiles]


@decodes("ldmatrix.sync.aligned.m8n8", modifiers="x[124] trans shared(::cta)?")
def load_tiles(instruction):
    outputs, read_address = instruction.outputs, address_reader(instruction.operands[1], is_global=False)
    is_transposed = "trans" in instruction.modifiers

    def step(cohort):
        rows = _row_addresses(cohort, read_address(cohort.registers), len(outputs))
        tiles = split(cohort.shared_memory.load(cohort, rows, ROW_BYTES), 16)
        tiles = tiles.swapaxes(3, 4) if is_transposed else tiles
        words = join(np.moveaxis(tiles, 2, 0).reshape(len(outputs), *cohort.shape, 2))
        cohort.registers.update(zip(outputs, words, strict=True))

    return step


@decodes("stmatrix.sync.aligned.m8n8", modifiers="x[124] trans shared(::cta)?")
def store_tiles(instruction):
    address, sources = instruction.operands
    read_address, read_tiles = address_reader(address, is_global=False), _tile_reader(sources)
    is_transposed = "trans" in instruction.modifiers

    def step(cohort):
        tiles = read_tiles(cohort).swapaxes(3, 4) if is_transposed else read_tiles(cohort)
        rows = _row_addresses(cohort, read_address(cohort.registers), len(sources))
        cohort.shared_memory.store(cohort, rows, np.ascontiguousarray(tiles).view(ITEMS[ROW_BYTES])[..., 0])

    return step


def _input_type(instruction):
    known = ["e4m3"] if "k32" in instruction.opcode else ["bf16", "f16"]
    if instruction.types[:3] not in [["f32", each, each] for each in known]:
        raise NotImplementedError
    return instruction.types[1]


def _factors(elements, type_name):
    """Turns 16-bit elements [..., 16] into the floats [..., k] that they hold."""
    return widen(split(elements, 8).reshape(*elements.shape[:-1], -1) if type_name == "e4m3" else elements, type_name)


@decodes("mma.sync.aligned.m16n8k16.row.col", "mma.sync.aligned.m16n8k32.row.col")
def multiply_in_a_warp(instruction):
    (outputs, a, b, sums), type_name = instruction.operands, _input_type(instruction)
    read_a, read_b, sum_reads = _tile_reader(a), _tile_reader(b), [reader(each, "f32") for each in sums]

    def step(cohort):
        left = _as_left_operand(read_a(cohort))
        right = read_b(cohort).swapaxes(2, 3).reshape(*left.shape[:2], 8, DEPTH)  # its tiles are held column by column
        left, right = _factors(left, type_name), _factors(right, type_name).swapaxes(2, 3)
        total = _accumulate(left, right, _read_sums(cohort, sum_reads))
        _write_sums(cohort, outputs, total)

    return step


@decodes("wgmma.mma_async.sync.aligned", modifiers=r"m64n\d+k(16|32)")
def multiply_in_a_warp_group(instruction):
    outputs, a, b, keeps_sums, *signs_and_transposes = instruction.operands
    type_name, width = _input_type(instruction), int(re.search(r"n(\d+)k", instruction.opcode)[1])
    signs, transposes = signs_and_transposes[:2], signs_and_transposes[2:] or [0]  # FP8 has no transposes
    if signs != [1, 1]:
        raise NotImplementedError
    is_in_registers = isinstance(a, list)
    read_a = _tile_reader(a) if is_in_registers else _described_reader(a, 64, transposes[0])
    read_b, read_keeps = _described_reader(b, width, transposes[-1]), reader(keeps_sums, "pred")
    sum_reads = [reader(each, "f32") for each in outputs]

    def step(cohort):
        left = read_a(cohort)
        left = _as_left_operand(left).reshape(len(left), -1, 64, DEPTH) if is_in_registers else left
        keeps = read_keeps(cohort.registers)[:, None, :, None]
        sums = _read_sums(cohort, sum_reads) if keeps.any() else 0.0
        sums = sums if keeps.all() else np.where(keeps, sums, 0)
        right = _factors(read_b(cohort), type_name).swapaxes(2, 3)
        _write_sums(cohort, outputs, _accumulate(_factors(left, type_name), right, sums))

    return step


@decodes("wgmma.fence", "wgmma.commit_group", "wgmma.wait_group", modifiers="sync aligned")
def finished_already(_):
    return do_nothing


def _described_reader(operand, length, is_transposed):
    """Returns a function from a cohort to [programs, warp groups, length, 16], the matrix that a descriptor names."""
    read = reader(operand, "u64")

    def read_matrix(cohort):
        descriptors = read(cohort.registers)
        descriptors = np.broadcast_to(descriptors, (len(descriptors), cohort.num_threads))[:, ::WARP_GROUP_SIZE]
        layout = int(descriptors[0, 0]) >> 16
        if (descriptors >> 16 != layout).any():
            raise Fault("the simulator needs one layout of shared memory for all warp groups")
        offsets, swizzle = _layout(layout << 16, length, is_transposed)
        rows = ((descriptors & 0x3FFF) << 4).astype(np.int64)[..., None, None] + offsets
        rows ^= rows >> 3 & swizzle - ROW_BYTES  # bits 7 and up choose among the 16-byte pieces of a line
        elements = cohort.shared_memory.load(cohort, rows, ROW_BYTES).view(np.uint16)
        return elements.swapaxes(2, 3) if is_transposed else elements

    return read_matrix


@functools.cache
def _layout(descriptor, length, is_transposed):
    """Returns the offset of every 8 elements, as [length, 2] or transposed [16, length / 8], and a line's bytes."""
    leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (16, 32))
    swizzle = SWIZZLE_BYTES[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise Fault("the simulator does not know a descriptor's base offset")
    if swizzle == ROW_BYTES and is_transposed:
        leading, stride = stride, leading
    line, piece = np.ogrid[:DEPTH, : length // 8] if is_transposed else np.ogrid[:length, : DEPTH // 8]
    per_line = swizzle // ROW_BYTES
    offsets = line // 8 * stride + line % 8 * swizzle + piece // per_line * leading + piece % per_line * ROW_BYTES
    return offsets, swizzle
