"""The weight formats of the CUDA kernels: how each is packed, and which tiles and lookup it takes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.cuda import embedding, grid_layout, widening
from tokenloom.kernels.cuda.linear_tiles import Tiles, float_tiles, grid_tiles, int8_tiles
from tokenloom.kernels.formats import BFLOAT16, FLOAT16, FLOAT32, INT8, Scaling, StoredMatrix, WeightFormat, in_groups
from tokenloom.kernels.grids import GRIDS
from tokenloom.kernels.interface import Kernels, Matrix

ROWS_QUANTIZED_AT_ONCE = 8192

Packed = tuple[Tensor, Tensor | None, Scaling | None]  # the weights, their scales, and a grid's scaling


def _pack_floats(kernels: Kernels, stored: StoredMatrix) -> Packed:
    """Copies the weights as [outputs, inputs], in the type of their inputs, which the tensor cores require."""
    dtype = stored.format.dtype if stored.is_exact else None
    return kernels.activations(stored.shape[0], stored.shape[1], dtype).copy_(stored.encoded().values[:]), None, None


def _pack_int8(kernels: Kernels, stored: StoredMatrix) -> Packed:
    """Returns integers [outputs, inputs padded to whole groups] and float32 scales [outputs, groups]."""
    slabs = [slab.encoded(kernels.device) for slab in stored.slabs(ROWS_QUANTIZED_AT_ONCE)]
    integers = torch.cat([in_groups(slab.values[:], stored.group).flatten(1) for slab in slabs])
    return integers, torch.cat([slab.scales for slab in slabs if slab.scales is not None]).float(), None


class Support(NamedTuple):
    """How the CUDA kernels run one weight format."""

    pack: Callable[[Kernels, StoredMatrix], Packed]
    tiles: Tiles
    embed: Callable[[Tensor | None, Matrix, range, Tensor, float], None]  # also dequantises weights for cuBLAS
    groups: tuple[int, ...] | None = None


# All formats share `linear.multiply_tile`, which is specialised for each when it compiles.
FORMATS: dict[WeightFormat, Support] = {
    **dict.fromkeys((FLOAT32, FLOAT16, BFLOAT16), Support(_pack_floats, float_tiles, embedding.embed)),
    INT8: Support(_pack_int8, int8_tiles, embedding.embed, groups=(embedding.GROUP.value,)),
    **dict.fromkeys(GRIDS, Support(grid_layout.pack, grid_tiles, widening.embed)),
}
