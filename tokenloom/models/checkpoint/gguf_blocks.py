"""Unpacks GGUF's blocks onto the grids of `kernels/grids.py`, without a change to any weight.

Each function takes bytes [rows, blocks, bytes of a block]. A block's fields are listed in their stored order; `d` and
`m` are float16.
"""

from collections.abc import Callable

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tokenloom.kernels.formats import StoredMatrix, WeightFormat
from tokenloom.kernels.grids import FP4, UINT4, UINT5, UINT6, UINT8

GROUP, K_BLOCK = 32, 256


def _q8_0(blocks: Tensor) -> StoredMatrix:
    """d, and 32 int8: a weight is d * q."""
    return StoredMatrix(UINT8, (blocks[..., 2:] ^ 128).flatten(1), _halves(blocks, 0), group=GROUP)


def _q4_0(blocks: Tensor) -> StoredMatrix:
    """d, and 32 nibbles: d * (q - 8)."""
    return StoredMatrix(UINT4, _fields(blocks[..., 2:], 4).flatten(1), _halves(blocks, 0), group=GROUP)


def _q4_1(blocks: Tensor) -> StoredMatrix:
    """d, m, and 32 nibbles: d * q + m."""
    codes = _fields(blocks[..., 4:], 4).flatten(1)
    return StoredMatrix(UINT4, codes, _halves(blocks, 0), group=GROUP, mins=-_halves(blocks, 2))


def _q5_0(blocks: Tensor) -> StoredMatrix:
    """d, 32 fifth bits, and 32 nibbles: d * (q - 16)."""
    return StoredMatrix(UINT5, _five_bits(blocks[..., 2:]), _halves(blocks, 0), group=GROUP)


def _q5_1(blocks: Tensor) -> StoredMatrix:
    """d, m, 32 fifth bits, and 32 nibbles: d * q + m."""
    return StoredMatrix(UINT5, _five_bits(blocks[..., 4:]), _halves(blocks, 0), group=GROUP, mins=-_halves(blocks, 2))


def _q4_k(blocks: Tensor) -> StoredMatrix:
    """d, m, 12 bytes of scales and minimums, and 256 nibbles: d * scale * q - m * minimum."""
    return _with_k_scales(UINT4, _fields(blocks[..., 16:], 4, run=32), blocks)


def _q5_k(blocks: Tensor) -> StoredMatrix:
    """As Q4_K, with 256 fifth bits before the nibbles."""
    codes = _fields(blocks[..., 48:], 4, run=32).add_(_fields(blocks[..., 16:48], 1), alpha=16)
    return _with_k_scales(UINT5, codes, blocks)


def _q6_k(blocks: Tensor) -> StoredMatrix:
    """256 nibbles, 256 pairs of top bits, 16 int8 scales, and d: d * scale * (q - 32)."""
    codes = _fields(blocks[..., :128], 4, run=64).add_(_fields(blocks[..., 128:192], 2, run=32), alpha=16)
    scales = blocks[..., 192:208].flatten(1).contiguous().view(torch.int8)
    return StoredMatrix(UINT6, codes.flatten(1), scales, group=16, block=K_BLOCK, block_scales=_halves(blocks, 208))


def _mxfp4(blocks: Tensor) -> StoredMatrix:
    """A power of two in one byte, and 32 floats of four bits."""
    scales = blocks[..., 0].contiguous().view(torch.float8_e8m0fnu)
    return StoredMatrix(FP4, _fields(blocks[..., 1:], 4).flatten(1), scales, group=GROUP)


UNPACKERS: dict[Type, tuple[WeightFormat, Callable[[Tensor], StoredMatrix]]] = {
    Type.Q8_0: (UINT8, _q8_0),
    Type.Q4_0: (UINT4, _q4_0),
    Type.Q4_1: (UINT4, _q4_1),
    Type.Q5_0: (UINT5, _q5_0),
    Type.Q5_1: (UINT5, _q5_1),
    Type.Q4_K: (UINT4, _q4_k),
    Type.Q5_K: (UINT5, _q5_k),
    Type.Q6_K: (UINT6, _q6_k),
    Type.MXFP4: (FP4, _mxfp4),
}


def _fields(packed: Tensor, bits: int, run: int | None = None) -> Tensor:
    """Unpacks the last axis, `run` bytes at a time: the lowest field of each of those, then the next, and so on."""
    runs = torch.unflatten(packed.clone(memory_format=torch.contiguous_format), -1, (-1, run or packed.shape[-1]))
    words = runs if runs.shape[-1] % 4 else runs.view(torch.int32)  # which are a quarter of the work
    fields = torch.stack([words >> shift for shift in range(0, 8, bits)], -2)  # faster than a tensor of shifts
    return fields.view(torch.uint8).bitwise_and_((1 << bits) - 1).flatten(-3)


def _halves(blocks: Tensor, offset: int) -> Tensor:
    """Returns the float16 that each block has at an offset, as [rows, blocks]."""
    return blocks.view(torch.float16)[..., offset // 2].contiguous()


def _five_bits(packed: Tensor) -> Tensor:
    return _fields(packed[..., 4:], 4).add_(_fields(packed[..., :4], 1, run=1), alpha=16).flatten(1)


def _with_k_scales(format: WeightFormat, codes: Tensor, blocks: Tensor) -> StoredMatrix:
    """Adds the scales and minimums of a block's eight groups, which have six bits each.

    Those of the first four groups have a byte each. Its top two bits go with a nibble, for one of the last four groups.
    """
    first, nibbles = blocks[..., 4:12], _fields(blocks[..., 12:16], 4)
    early, late = first & 63, nibbles.add_(first >> 6, alpha=16)
    scales, mins = (torch.cat([early[..., part], late[..., part]], 2).flatten(1) for part in (slice(4), slice(4, 8)))
    d, m, codes = _halves(blocks, 0), _halves(blocks, 2), codes.flatten(1)
    return StoredMatrix(format, codes, scales, group=GROUP, mins=mins, block=K_BLOCK, block_scales=d, block_mins=m)
