"""How a matrix on a grid lies in memory, at the size that its checkpoint has.

A step is the codes of one panel for STEP inputs. Unpacked, it is 16 vectors of bytes: for each word of four inputs, one
vector for each half of the panel. Packed, two such vectors share the nibbles of one, and any further bits follow. The
steps of all panels are numbered through, and step n lies in plane n % PLANES.

A panel's scales keep their stored types. They lie together, field after field, each as [groups or blocks, PANEL].
"""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.api.errors import ModelError
from tokenloom.kernels.cpu import linear
from tokenloom.kernels.cpu.byte_vectors import TAKES_FULL_BYTES
from tokenloom.kernels.cpu.jit import to_frame
from tokenloom.kernels.cpu.simd import LANES
from tokenloom.kernels.cpu.tile import PANEL, PLANES
from tokenloom.kernels.formats import BY_BLOCK, BY_GROUP, Scaling, StoredMatrix
from tokenloom.kernels.grids import E2M1_LEVELS, FP4, FP8, GRIDS, SCALE_DTYPES, Grid
from tokenloom.kernels.mapped_memory import Allocate

STEP = 32
VECTOR_BYTES, STEP_VECTORS = 4 * LANES, 2 * STEP // 4
FIELDS = (*BY_GROUP, *BY_BLOCK)
ABSENT = -1  # in place of a field's type
RECIPROCAL_BITS = 40  # `k * reciprocal >> RECIPROCAL_BITS` divides exactly, for any k that a matrix has
WEIGHTS_PACKED_AT_ONCE = 2**18  # few enough to stay in the cache while they are rounded
FP4_MIDDLE = 12
FP4_BYTES = [int(FP4_MIDDLE + sign * 2 * level) for sign in (1, -1) for level in E2M1_LEVELS]  # what a code unpacks to


class Layout(NamedTuple):
    """What an operator must know to read one matrix. A type is an index into SCALE_DTYPES."""

    grid: int  # an index into GRIDS
    step_bytes: int
    unit: float  # the level that a difference of 1 between unpacked bytes stands for
    zero: float  # the unpacked byte that stands for 0, if there are no zero points
    group_reciprocal: int
    block_reciprocal: int
    scales_type: int
    zeros_type: int
    mins_type: int
    block_scales_type: int
    block_mins_type: int
    zeros_at: int  # where the field starts among its panel's bytes
    mins_at: int
    block_scales_at: int
    block_mins_at: int
    panel_bytes: int


def lies_in_bytes(grid: Grid) -> bool:
    """Whether a grid's codes are packed as they are. Eight bits are two nibbles where the CPU multiplies those."""
    return grid == FP8 or (grid.bits == 8 and TAKES_FULL_BYTES)


def middle_of(grid: Grid) -> int:
    """Returns the middle one of the bytes that a grid's codes unpack to."""
    return FP4_MIDDLE if grid == FP4 else grid.middle


@cache
def layout_of(grid: Grid, scaling: Scaling, depth: int) -> Tensor:
    """Returns a matrix's `Layout` as a frame. Captured operations point into it, so it is never freed."""
    dtypes = [getattr(scaling, name) for name in FIELDS]
    sizes = [scaling.block if name in BY_BLOCK else scaling.group for name in FIELDS]
    lengths = (
        dtype.itemsize * PANEL * -(-depth // size) if dtype else 0 for dtype, size in zip(dtypes, sizes, strict=True)
    )
    layout = Layout(
        GRIDS.index(grid),
        STEP * PANEL * grid.bits // 8,
        0.5 if grid == FP4 else 1.0,
        0.0 if scaling.mins else middle_of(grid),
        *(-(-(1 << RECIPROCAL_BITS) // size) if size else 0 for size in (scaling.group, scaling.block)),
        *(SCALE_DTYPES.index(dtype) if dtype else ABSENT for dtype in dtypes),
        *accumulate(lengths),
    )
    return torch.tensor(to_frame(layout))


def pack(zeros: Allocate, stored: StoredMatrix, gated: bool) -> tuple[Tensor, Tensor]:
    """Returns the codes as bytes [PLANES, steps / PLANES, rows, PANEL], and the scales as bytes [panels, ...]."""
    grid, (num_rows, depth) = stored.format, stored.shape
    assert isinstance(grid, Grid) and (scaling := stored.final_scaling)
    num_panels, num_steps = -(-num_rows // PANEL), -(-depth // STEP)
    codes = linear.planes(
        zeros, (PLANES, -(-num_panels * num_steps // PLANES), STEP * grid.bits // 8, PANEL), grid.dtype
    )
    scales = zeros((num_panels, int(layout_of(grid, scaling, depth)[-1])), torch.uint8)
    size = PLANES * -(-WEIGHTS_PACKED_AT_ONCE // (PLANES * PANEL * depth))  # in panels; each slab starts in plane 0
    for first in range(0, num_panels, size):
        slab = _panels(stored, range(first, first + size), gated)
        steps = _squeezed(linear.by_panel(slab.values[:], gated), grid).view(-1, *codes.shape[2:])
        for i, plane in enumerate(codes[:, first * num_steps // PLANES :]):
            plane[: len(steps[i::PLANES])] = steps[i::PLANES]
        fields = (field for name in FIELDS if (field := getattr(slab, name)) is not None)
        scales[first : first + size] = torch.cat([_by_group(field, gated) for field in fields], 1)
    return codes, scales


def _panels(stored: StoredMatrix, panels: range, gated: bool) -> StoredMatrix:
    """Returns the encoded rows of a run of panels. Of a gated matrix, these are a run of each half."""
    half = stored.shape[0] // 2
    if not gated:
        return stored.cut(slice(panels.start * PANEL, panels.stop * PANEL)).encoded()
    start, stop = panels.start * LANES, min(half, panels.stop * LANES)
    return StoredMatrix.joined([stored.cut(slice(at + start, at + stop)).encoded() for at in (0, half)])


def _squeezed(codes: Tensor, grid: Grid) -> Tensor:
    """Packs codes [panels, 2, LANES, inputs] as [steps, 2 * bits, VECTOR_BYTES]."""
    if grid == FP8 and (codes & 0x7F == 0x7F).any():  # the kernels would read these as 480
        raise ModelError("Some fp8 weights are not a number")
    padded = functional.pad(codes, (0, -codes.shape[3] % STEP)).contiguous()
    words = padded.view(torch.int32).unflatten(3, (-1, STEP // 4)).permute(0, 3, 4, 1, 2).contiguous()
    vectors = words.view(torch.uint8).view(-1, STEP_VECTORS, VECTOR_BYTES)
    if lies_in_bytes(grid):
        return vectors
    parts = [(vectors & 15, 4), (vectors >> 4, grid.bits - 4)]
    return torch.cat([_share_bytes(part, bits) for part, bits in parts if bits], 1)


def _share_bytes(vectors: Tensor, bits: int) -> Tensor:
    """Puts as many adjacent vectors of `bits` bits into one as fit, the first in the lowest bits."""
    shared, *others = vectors.unflatten(1, (-1, 8 // bits)).unbind(2)
    for i, other in enumerate(others, 1):
        shared = shared | other << i * bits
    return shared


def _by_group(field: Tensor, gated: bool) -> Tensor:
    """Lays a field [outputs, groups] out as the bytes of [panels, groups, PANEL]."""
    as_integers = field.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[field.itemsize])  # FP8 cannot be padded
    return linear.by_panel(as_integers, gated).permute(0, 3, 1, 2).flatten(1).contiguous().view(torch.uint8)
