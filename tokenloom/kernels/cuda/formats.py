"""The weight formats of the CUDA kernels: how each is packed, and which kernels multiply and read it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.cuda import embedding, linear
from tokenloom.kernels.cuda.linear_tiles import Tile, Tiles, float_tiles, int8_tiles
from tokenloom.kernels.formats import BFLOAT16, FLOAT16, FLOAT32, INT8, StoredMatrix, WeightFormat, in_groups
from tokenloom.kernels.interface import Kernels, Matrix

ROWS_QUANTIZED_AT_ONCE = 8192


def _pack_floats(kernels: Kernels, stored: StoredMatrix) -> tuple[Tensor, None]:
    """Copies the weights as [outputs, inputs], in the type of their inputs, which the tensor cores require."""
    dtype = stored.format.dtype if stored.is_exact else None
    return kernels.activations(stored.shape[0], stored.shape[1], dtype).copy_(stored.encoded().values[:]), None


def _pack_int8(kernels: Kernels, stored: StoredMatrix) -> tuple[Tensor, Tensor]:
    """Returns integers [outputs, inputs padded to whole groups] and float32 scales [outputs, groups]."""
    slabs = [slab.encoded(kernels.device) for slab in stored.slabs(ROWS_QUANTIZED_AT_ONCE)]
    integers = torch.cat([in_groups(slab.values[:], stored.group).flatten(1) for slab in slabs])
    return integers, torch.cat([slab.scales for slab in slabs if slab.scales is not None]).float()


class Support(NamedTuple):
    """How the CUDA kernels run one weight format."""

    pack: Callable[[Kernels, StoredMatrix], tuple[Tensor, Tensor | None]]  # returns the weights and their scales
    multiply: Callable[[Tensor, Matrix, Tensor, Tile], None]
    tiles: Tiles
    embed: Callable[[Tensor | None, Matrix, range, Tensor, float], None]  # also dequantises weights for cuBLAS
    groups: tuple[int, ...] | None = None


# These formats share two Triton kernels, which are specialised when they compile on whether there are scales.
FORMATS: dict[WeightFormat, Support] = {
    FLOAT32: Support(_pack_floats, linear.multiply, float_tiles, embedding.embed),
    FLOAT16: Support(_pack_floats, linear.multiply, float_tiles, embedding.embed),
    BFLOAT16: Support(_pack_floats, linear.multiply, float_tiles, embedding.embed),
    INT8: Support(_pack_int8, linear.multiply, int8_tiles, embedding.embed, groups=(embedding.GROUP.value,)),
}
