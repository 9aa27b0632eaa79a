"""The weight formats that quantised checkpoints map onto, without a change to any weight.

A grid has a code of a few bits for each weight, which stands for a level. Then

    weight = (level - zero point) * scale * block scale - minimum * block minimum

A group of adjacent inputs shares a scale, a zero point and a minimum, and a block of groups shares the other two. Only
the scale must be there. Integers that have neither zero points nor minimums have their middle code as the zero point.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.kernels.formats import FLOAT_FORMATS, WHOLE_ROW, Scaling, StoredMatrix, WeightFormat, in_groups

E2M1_LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is a sign
SCALE_DTYPES = (*FLOAT_FORMATS, torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu)
MIN_GROUP = 16  # every group is a multiple of this many inputs

BLOCK = 256  # of weights that are rounded at load
TINY = 1e-30


@dataclass(frozen=True)
class Grid(WeightFormat, ABC):
    """A format whose values are codes of `bits` bits, each in a uint8."""

    bits: int = 8

    @abstractmethod
    def levels(self, codes: Tensor) -> Tensor:
        """Returns what the codes stand for, as float32."""

    @property
    def middle(self) -> int:
        """The zero point of a matrix that has neither zero points nor minimums."""
        return 0

    def affine(self, stored: StoredMatrix) -> tuple[Tensor, Tensor]:
        """Returns float32 [outputs, groups] twice: what multiplies a group's levels, and what is then added."""
        assert stored.scales is not None

        def times(by_group: Tensor, by_block: Tensor | None) -> Tensor:
            if by_block is None:
                return by_group.float()
            return by_group.float() * repeat(by_block.float(), stored.block // stored.group, by_group.shape[1])

        factors = times(stored.scales, stored.block_scales)
        if stored.mins is not None:
            return factors, -times(stored.mins, stored.block_mins)
        return factors, -factors * (self.middle if stored.zeros is None else stored.zeros)

    def dequantize(self, stored: StoredMatrix) -> Tensor:
        factors, offsets = (repeat(each, stored.group, stored.shape[1]) for each in self.affine(stored))
        return self.levels(stored.values[:]).mul_(factors).add_(offsets)

    def takes(self, scaling: Scaling) -> bool:
        group, block, _, zeros, mins, block_scales, block_mins = scaling
        return (
            group % MIN_GROUP == 0
            and (block == WHOLE_ROW or block % group == 0)
            and {*scaling[2:]} <= {None, *SCALE_DTYPES}
            and not (zeros and mins)
            and bool(self.middle or not (zeros or mins))
            and bool(block) == bool(block_scales)
            and bool(block_mins) == bool(block and mins)
        )


class IntegerGrid(Grid):
    """A grid whose level is its code."""

    def levels(self, codes: Tensor) -> Tensor:
        return codes.float()

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def quantize(self, weight: Tensor, group: int) -> StoredMatrix:
        """Spreads each group's levels from its least weight to its greatest. Clipping would cost more than it gains.

        The scales and minimums are stored as bytes, with a float16 factor for each block.
        """
        groups, top = in_groups(weight.float(), group), (1 << self.bits) - 1

        mins = -groups.amin(2).clamp(max=0)
        scales = (groups.amax(2) + mins) / top
        (scales, block_scales), (mins, block_mins) = (_as_bytes(each, BLOCK // group) for each in (scales, mins))
        codes = torch.empty(weight.shape, dtype=self.dtype, device=weight.device)
        stored = StoredMatrix(
            self, codes, scales, group=group, mins=mins, block=BLOCK, block_scales=block_scales, block_mins=block_mins
        )
        factors, offsets = (each[..., None] for each in self.affine(stored))  # as they are after their own rounding
        nearest = (groups - offsets).div_(factors.clamp(min=TINY)).round_().clamp_(0, top)
        codes.copy_(nearest.flatten(1)[:, : weight.shape[1]])
        return stored


class E2M1Grid(Grid):
    """Floats of four bits."""

    def levels(self, codes: Tensor) -> Tensor:
        positive = torch.tensor(E2M1_LEVELS, device=codes.device)
        return torch.cat([positive, -positive])[codes.int()]


class E4M3Grid(Grid):
    """Floats of eight bits, whose codes are the bits of `torch.float8_e4m3fn`."""

    def levels(self, codes: Tensor) -> Tensor:
        return codes.view(torch.float8_e4m3fn).float()

    def quantize(self, weight: Tensor, group: int) -> StoredMatrix:
        groups = in_groups(weight.float(), min(group, weight.shape[1]))
        scales = (groups.abs().amax(2) / torch.finfo(torch.float8_e4m3fn).max).clamp(min=TINY)
        codes = (groups / scales[..., None]).to(torch.float8_e4m3fn).view(self.dtype)
        return StoredMatrix(self, codes.flatten(1)[:, : weight.shape[1]], scales, group=group)


UINT4, UINT5, UINT6, UINT8 = (IntegerGrid(f"uint{bits}", torch.uint8, 32, bits) for bits in (4, 5, 6, 8))
FP4 = E2M1Grid("fp4", torch.uint8, 32, bits=4)
FP8 = E4M3Grid("fp8", torch.uint8, WHOLE_ROW, bits=8)
GRIDS: tuple[Grid, ...] = UINT4, UINT5, UINT6, UINT8, FP4, FP8


def repeat(columns: Tensor, times: int, width: int) -> Tensor:
    """Repeats each column, and keeps the first `width`. A single column is left to broadcast."""
    return columns if columns.shape[1] == 1 else columns.repeat_interleave(times, 1)[:, :width]


def _as_bytes(by_group: Tensor, groups_per_block: int) -> tuple[Tensor, Tensor]:
    """Rounds numbers that are not negative to uint8, and returns those with the float16 factor of each block."""
    blocks = in_groups(by_group, groups_per_block)
    factors = (blocks.amax(2) / 255).half()
    factors = factors.nextafter(factors.new_tensor(torch.inf))  # so that the largest fits, however small it is
    return (blocks / factors[..., None]).round_().to(torch.uint8).flatten(1)[:, : by_group.shape[1]], factors
