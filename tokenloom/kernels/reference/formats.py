"""The weight formats of the reference kernels: how each is held, and how its rows are read back as floats."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.formats import BFLOAT16, FLOAT16, FLOAT32, INT8, StoredMatrix, WeightFormat, in_groups
from tokenloom.kernels.grids import GRIDS, Grid, repeat
from tokenloom.kernels.interface import Matrix

MAX_CONVERTED = 2**25  # how many weights are converted to another type at once

Packed = tuple[WeightFormat, Tensor, Tensor | None]  # the format that a matrix is held in, its weights and its scales


def slab_rows(depth: int) -> int:
    """Returns how many rows of `depth` weights may be converted at once."""
    return max(1, MAX_CONVERTED // depth)


def _pack_floats(stored: StoredMatrix, device: torch.device, dtype: torch.dtype) -> Packed:
    """Copies the weights in the narrower of their own type and the activations'."""
    own = stored.format.dtype
    narrower = own if stored.is_exact else min(dtype, own, key=lambda each: each.itemsize)
    return stored.format, stored.encoded().values[:].to(device, narrower, copy=True).contiguous(), None


def _read_floats(matrix: Matrix, rows: slice | Tensor, depth: int, dtype: torch.dtype) -> Tensor:
    return matrix.weights[rows].to(dtype)


def _pack_int8(stored: StoredMatrix, device: torch.device, dtype: torch.dtype) -> Packed:
    """Holds the integers as [outputs, groups, group], with float32 scales."""
    slabs = [slab.encoded(device) for slab in stored.slabs(slab_rows(stored.shape[1]))]
    if device.type == "cpu" and dtype == torch.float32:  # dequantising at every step would be too slow on a CPU
        return FLOAT32, torch.cat([stored.format.dequantize(slab) for slab in slabs]), None
    integers = torch.cat([in_groups(slab.values[:], stored.group) for slab in slabs])
    return stored.format, integers, torch.cat([slab.scales for slab in slabs if slab.scales is not None]).float()


def _read_int8(matrix: Matrix, rows: slice | Tensor, depth: int, dtype: torch.dtype) -> Tensor:
    assert matrix.scales is not None
    integers = matrix.weights[rows]
    groups = torch.mul(integers, matrix.scales[rows][..., None], out=torch.empty_like(integers, dtype=dtype))
    return groups.flatten(1)[:, :depth]


def _pack_grid(stored: StoredMatrix, device: torch.device, dtype: torch.dtype) -> Packed:
    """Holds a byte for each code, and float32 [outputs, factor | offset, groups]."""
    grid, slabs = stored.format, (slab.encoded(device) for slab in stored.slabs(slab_rows(stored.shape[1])))
    assert isinstance(grid, Grid)
    if device.type == "cpu" and dtype == torch.float32:
        return FLOAT32, torch.cat([grid.dequantize(slab) for slab in slabs]), None
    codes, scales = zip(*((slab.values[:], torch.stack(grid.affine(slab), 1)) for slab in slabs), strict=True)
    return grid, torch.cat(codes), torch.cat(scales)


def _read_grid(matrix: Matrix, rows: slice | Tensor, depth: int, dtype: torch.dtype) -> Tensor:
    assert isinstance(matrix.format, Grid) and matrix.scales is not None and matrix.scaling
    factors, offsets = (repeat(each, matrix.scaling.group, depth) for each in matrix.scales[rows].unbind(1))
    return matrix.format.levels(matrix.weights[rows]).mul_(factors).add_(offsets).to(dtype)


class Support(NamedTuple):
    """How the reference kernels run one weight format."""

    pack: Callable[[StoredMatrix, torch.device, torch.dtype], Packed]
    read_rows: Callable[[Matrix, slice | Tensor, int, torch.dtype], Tensor]  # as floats [rows, inputs] of this type
    groups: tuple[int, ...] | None = None


FORMATS: dict[WeightFormat, Support] = {
    FLOAT32: Support(_pack_floats, _read_floats),
    FLOAT16: Support(_pack_floats, _read_floats),
    BFLOAT16: Support(_pack_floats, _read_floats),
    INT8: Support(_pack_int8, _read_int8),
    **dict.fromkeys(GRIDS, Support(_pack_grid, _read_grid)),
}
