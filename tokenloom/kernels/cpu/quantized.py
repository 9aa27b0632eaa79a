"""Linear layers and embeddings on 8-bit weights, in the two layouts of `integer_tile`: pairs and quads.

A matrix is packed as in `linear`, but each element is a word of two or four inputs. Its scales are bfloat16, in one
plane.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.cpu import linear
from tokenloom.kernels.cpu.embedding import Embed, begin_row, row_of
from tokenloom.kernels.cpu.integer_tile import GROUP, TRAILER, multiply_integers
from tokenloom.kernels.cpu.jit import Longs, Operator, arguments, inline, spliced, view_as
from tokenloom.kernels.cpu.linear import Linear, finish, panels_of, rows_of, tile_of, walk_of
from tokenloom.kernels.cpu.rounding import EXCESS, counter_rotate
from tokenloom.kernels.cpu.simd import LANES, hadamard, load, store_first
from tokenloom.kernels.cpu.tile import BFLOAT16_PAIR, PANEL, PLANES, TILE_ROWS, stack_tile
from tokenloom.kernels.formats import StoredMatrix, SymmetricInt8, in_groups
from tokenloom.kernels.grids import UINT8
from tokenloom.kernels.mapped_memory import Allocate


class RotatedInt8(SymmetricInt8):
    """Int8 weights that were multiplied by the inverse of the Hadamard matrix in `rounding` before they were rounded.

    Only these kernels use it: `CpuKernels.pack` picks it for weights that are quantised at load, if the CPU has VNNI.
    """

    def quantize(self, weight: Tensor, group: int) -> StoredMatrix:
        return super().quantize(counter_rotate(weight), group)

    def dequantize(self, stored: StoredMatrix) -> Tensor:
        return counter_rotate(super().dequantize(stored)) * LANES


ROTATED_INT8 = RotatedInt8("rotated int8", torch.int8, default_group=GROUP)


def as_grid(stored: StoredMatrix) -> StoredMatrix:
    """Returns int8 weights as the same weights on a grid, whose operators can multiply floats."""
    slabs = (slab.encoded() for slab in stored.slabs(linear.ROWS_PACKED_AT_ONCE))
    return StoredMatrix.joined(
        [replace(slab, format=UINT8, values=slab.values[:].view(torch.uint8) + EXCESS) for slab in slabs]
    )


def pack_pairs(zeros: Allocate, stored: StoredMatrix, gated: bool) -> tuple[Tensor, Tensor]:
    """Packs int8 weights two inputs to a word, for 16-bit activations."""
    return _pack(zeros, stored, gated, in_quads=False)


def pack_quads(zeros: Allocate, stored: StoredMatrix, gated: bool) -> tuple[Tensor, Tensor]:
    """Packs int8 weights four inputs to a word, for 8-bit activations. VNNI needs them unsigned."""
    return _pack(zeros, stored, gated, in_quads=True)


def _pack(zeros: Allocate, stored: StoredMatrix, gated: bool, in_quads: bool) -> tuple[Tensor, Tensor]:
    dtype, word = (torch.uint8, torch.int32) if in_quads else (torch.int8, torch.int16)
    num_panels, num_groups = -(-stored.shape[0] // PANEL), -(-stored.shape[1] // GROUP)
    shape = PLANES, num_panels, num_groups * GROUP // word.itemsize // PLANES, PANEL
    packed, scales = linear.planes(zeros, shape, word), []
    for start, slab in linear.panel_slabs(stored, gated):
        assert slab.scales is not None
        integers = in_groups(slab.values[:], GROUP).flatten(1).contiguous()
        words = (integers.view(dtype) + EXCESS if in_quads else integers).view(word)
        panels = linear.by_panel(words, gated).flatten(1, 2).transpose(1, 2)
        linear.copy_to_planes(panels, packed[:, start // PANEL :])
        scales.append(slab.scales.unflatten(0, (2 if gated else 1, -1)))  # [gate | up, rows, groups]
    all_scales = StoredMatrix.from_floats(torch.cat(scales, dim=1).flatten(0, 1))
    return packed[..., None].view(dtype), linear.pack_panels(zeros, all_scales, gated)


@spliced
def _multiply(a: Linear, weights: Any, per_word: int, piece: int) -> None:
    """Multiplies a band of rows by a run of panels. `a.x` holds the integers that `rounding` wrote."""
    first_row, num_rows = rows_of(a, piece)
    num_tiles, num_groups = -(-num_rows // TILE_ROWS), a.plane_rows * PLANES * per_word // GROUP
    step, sums = per_word * PANEL, stack_tile()
    for panel in range(*panels_of(a, piece)):
        w, scales = weights + panel * a.plane_rows * step, view_as(a.scales, BFLOAT16_PAIR) + panel * num_groups * LANES
        for tile in range(num_tiles):
            row, height = tile_of(first_row, num_rows, num_tiles, tile)
            x, walk = view_as(a.x, np.int32) + row * (GROUP // per_word + TRAILER), walk_of(a, step, num_tiles, tile)
            multiply_integers(height, (sums, x, a.x_stride, w, scales, num_groups, walk))
            finish(a, sums, row, height, panel)


@inline
def _look_up(a: Embed, weights: Any, per_word: int, token: int) -> None:
    """Writes one token's row of the table as floats, and undoes the rotation of quads."""
    (index, out), num_groups = begin_row(a, token), -(-a.width // GROUP)
    if index < 0:
        return
    panel, column = divmod(index, PANEL)
    integers, values = weights + per_word * column, stack_tile()
    scales = view_as(a.scales, np.uint16) + (panel * num_groups * PANEL + 2 * (column % LANES) + column // LANES)
    for start in range(0, a.width, LANES):
        for k in range(LANES):
            values[k] = integers[row_of(a, panel, (start + k) // per_word) * per_word * PANEL + k % per_word]
        vector = hadamard(load(values) - EXCESS) if per_word == 4 else load(values)
        scale = np.int32(scales[start // GROUP * PANEL] << 16).view(np.float32)
        store_first(out + start, a.width - start, vector * scale * a.scale)


@Operator
def linear_pairs(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Linear)
    _multiply(a, view_as(a.weights, np.int8), 2, piece)


@Operator
def linear_quads(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Linear)
    _multiply(a, view_as(a.weights, np.uint8), 4, piece)


@Operator
def embed_pairs(frame: Longs, token: int, _: int) -> None:
    a = arguments(frame, Embed)
    _look_up(a, view_as(a.weights, np.int8), 2, token)


@Operator
def embed_quads(frame: Longs, token: int, _: int) -> None:
    a = arguments(frame, Embed)
    _look_up(a, view_as(a.weights, np.uint8), 4, token)
