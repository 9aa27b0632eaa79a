"""How a matrix on a grid lies in memory, at the size that its checkpoint has.

A step is the codes of one panel for STEP inputs. Unpacked, it is 16 vectors of bytes: for each word of four inputs, one
vector for each half of the panel. Packed, two such vectors share the nibbles of one, and any further bits follow. The
steps of all panels are numbered through, and step n lies in plane n % PLANES. FP8 is never multiplied as integers, so
its step is simply [STEP, PANEL].

A panel's scales keep their stored types. They lie together, field after field, each as [groups or blocks, PANEL].
"""

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.api.errors import ModelError
from tokenloom.kernels.cpu import linear, tile
from tokenloom.kernels.cpu.byte_vectors import TAKES_FULL_BYTES
from tokenloom.kernels.cpu.simd import LANES
from tokenloom.kernels.cpu.tile import PANEL
from tokenloom.kernels.formats import BY_BLOCK, BY_GROUP, Scaling, StoredMatrix
from tokenloom.kernels.grids import E2M1_LEVELS, FP4, FP8, Grid
from tokenloom.kernels.mapped_memory import Allocate

STEP = 32
PLANES = tile.PLANES * tile.ROW_PANELS  # as many streams of memory as a lone row of floats reads
VECTOR_BYTES, STEP_VECTORS = 4 * LANES, 2 * STEP // 4
WEIGHTS_PACKED_AT_ONCE = 2**20  # few enough to stay in the cache while they are rounded
NIBBLES = 0x0F0F0F0F  # the lower one of each byte of a word
FP4_MIDDLE = 12
FP4_BYTES = [int(FP4_MIDDLE + sign * 2 * level) for sign in (1, -1) for level in E2M1_LEVELS]  # what a code unpacks to


def lies_in_bytes(grid: Grid) -> bool:
    """Whether a grid's codes are packed as they are. Eight bits are two nibbles where the CPU multiplies those."""
    return grid.bits == 8 and TAKES_FULL_BYTES


def middle_of(grid: Grid) -> int:
    """Returns the middle one of the bytes that a grid's codes unpack to."""
    return FP4_MIDDLE if grid == FP4 else grid.middle


def fields_of(scaling: Scaling) -> dict[str, tuple[torch.dtype, int]]:
    """Returns the fields of a panel's scales in their order, each with its type and how many inputs share a row."""
    sizes = dict.fromkeys(BY_GROUP, scaling.group) | dict.fromkeys(BY_BLOCK, scaling.block)
    return {name: (dtype, size) for name, size in sizes.items() if (dtype := getattr(scaling, name))}


def pack(zeros: Allocate, stored: StoredMatrix, gated: bool) -> tuple[Tensor, Tensor]:
    """Returns the codes as bytes [PLANES, steps / PLANES, a step's rows, PANEL], and the scales as [panels, bytes]."""
    grid, scaling, (num_rows, depth) = stored.format, stored.final_scaling, stored.shape
    assert isinstance(grid, Grid) and scaling
    num_panels, num_steps, fields = -(-num_rows // PANEL), -(-depth // STEP), fields_of(scaling)
    step_shape = STEP * grid.bits // 8, PANEL
    codes = linear.planes(zeros, (PLANES, -(-num_panels * num_steps // PLANES), *step_shape), torch.uint8)
    scale_bytes = sum(dtype.itemsize * PANEL * -(-depth // size) for dtype, size in fields.values())
    scales = zeros((num_panels, scale_bytes), torch.uint8)

    count = PLANES * -(-WEIGHTS_PACKED_AT_ONCE // (PLANES * PANEL * depth))  # of panels; each slab starts in plane 0
    for first in range(0, num_panels, count):
        slab = _panels(stored, range(first, first + count), gated)
        steps = _squeezed(linear.by_panel(slab.values[:], gated), grid).view(-1, *step_shape)
        for i, plane in enumerate(codes[:, first * num_steps // PLANES :]):
            plane[: len(steps[i::PLANES])] = steps[i::PLANES]
        scales[first : first + count] = torch.cat([_by_group(getattr(slab, name), gated) for name in fields], 1)
    return codes, scales


def _panels(stored: StoredMatrix, panels: range, gated: bool) -> StoredMatrix:
    """Returns the encoded rows of a run of panels. Of a gated matrix, these are a run of each half."""
    half = stored.shape[0] // 2
    if not gated:
        return stored.cut(slice(panels.start * PANEL, panels.stop * PANEL)).encoded()
    start, stop = panels.start * LANES, min(half, panels.stop * LANES)
    return StoredMatrix.joined([stored.cut(slice(at + start, at + stop)).encoded() for at in (0, half)])


def _squeezed(codes: Tensor, grid: Grid) -> Tensor:
    """Packs codes [panels, 2, LANES, inputs] step after step."""
    if grid == FP8 and (codes & 0x7F == 0x7F).any():  # the kernels would read these as 480
        raise ModelError("Some fp8 weights are not a number")
    padded = functional.pad(codes, (0, -codes.shape[3] % STEP)).contiguous()
    if grid == FP8:
        return padded.permute(0, 3, 1, 2).contiguous()
    words = padded.view(torch.int32)  # [panels, 2, LANES, words], which is a quarter of the work
    if lies_in_bytes(grid):
        return words.permute(0, 3, 1, 2).contiguous().view(torch.uint8)
    digits = (
        [_shared(words & NIBBLES, 4), _shared(words >> 4 & NIBBLES, grid.bits - 4)]
        if grid.bits > 4
        else [_shared(words, 4)]
    )
    return torch.cat([each.permute(0, 2, 3, 1) for each in digits], 2).contiguous().view(torch.uint8)


def _shared(words: Tensor, bits: int) -> Tensor:
    """Puts as many adjacent vectors of `bits` bits into one as fit, the first in the lowest bits.

    It takes words [panels, 2, LANES, words], and returns [panels, LANES, steps, vectors].
    """
    shared = words[:, 0].add(words[:, 1], alpha=1 << bits)
    while (bits := 2 * bits) < 8:
        shared = shared[..., ::2].add(shared[..., 1::2], alpha=1 << bits)
    return torch.unflatten(shared, 2, (words.shape[3] * 4 // STEP, -1))


def _by_group(field: Tensor, gated: bool) -> Tensor:
    """Lays a field [outputs, groups] out as the bytes of [panels, groups, PANEL]."""
    as_integers = field.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[field.itemsize])  # FP8 cannot be padded
    return linear.by_panel(as_integers, gated).permute(0, 3, 1, 2).flatten(1).contiguous().view(torch.uint8)
