"""Matrices that are stored as [outputs, inputs], with a scale for each tile. All layouts but GPTQ's and AWQ's are."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.kernels.formats import FLOAT_FORMATS, WHOLE_ROW, StoredMatrix
from tokenloom.kernels.grids import Grid
from tokenloom.models.checkpoint.quantized.stored import Parts, count_of, covering, unpack, unpack_rows

Tile = tuple[int, int]  # how many outputs and inputs share a scale
PER_TENSOR: Tile = WHOLE_ROW, WHOLE_ROW
PER_CHANNEL: Tile = 1, WHOLE_ROW

FLOATS, E4M3 = (*FLOAT_FORMATS,), (torch.float8_e4m3fn,)
POWERS_OF_TWO = torch.uint8, torch.float8_e8m0fnu  # either way, a byte is an exponent plus 127


@dataclass(frozen=True, kw_only=True)
class TiledMatrix:
    """A matrix, or one for each expert. Its fields of type str name its parts."""

    parts: Parts
    format: Grid
    shape: tuple[int, ...]
    codes: str  # signed if they are int8. Those of four bits are packed, with adjacent inputs in an element
    scales: str
    tile: Tile
    scale_dtypes: tuple[torch.dtype, ...] = FLOATS
    zeros: str | None = None  # int8 like the scales, or int32 with the codes of adjacent outputs in a word
    factor: str | None = None  # one number that multiplies every weight
    is_divisor: bool = False  # that number divides them

    def __post_init__(self) -> None:
        self.parts.require(self.scales, self.scale_dtypes, self._tiles)
        if self.zeros:
            self.parts.require(self.zeros, [torch.int8, torch.int32], self._zeros_shape(self.zeros))
        if self.factor:
            self.parts.require(self.factor, FLOATS, [])

    def read(self, rows: range, expert: int | None = None) -> StoredMatrix:
        leading = () if expert is None else (slice(expert, expert + 1),)
        codes = self.parts.read(self.codes, *leading, slice(rows.start, rows.stop)).view(len(rows), -1)
        is_signed = codes.dtype == torch.int8
        values = self._unsigned(codes) if is_signed else unpack(codes, self.format.bits)[:, : self.shape[-1]]
        scales = self._by_row(self.scales, leading, rows)
        factor = self.parts.read(self.factor).float() if self.factor else None
        return StoredMatrix(
            self.format,
            values,
            scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales,
            self._zero_points(self.zeros, rows) if self.zeros else None,
            self.tile[1],
            block=0 if factor is None else WHOLE_ROW,
            block_scales=None if factor is None else (1 / factor if self.is_divisor else factor).repeat(len(rows), 1),
        )

    @property
    def _tiles(self) -> list[int]:
        return [*self.shape[:-2], *map(count_of, self.shape[-2:], self.tile)]

    def _zeros_shape(self, part: str) -> list[int]:
        height, width = self._tiles
        return [count_of(height, 32 // self.format.bits) if self._is_packed(part) else height, width]

    def _is_packed(self, part: str) -> bool:
        return self.parts.describe(part, [torch.int8, torch.int32]).dtype == torch.int32

    def _by_row(self, part: str, leading: tuple[slice, ...], rows: range) -> Tensor:
        """Reads a part that has an element for each tile, and repeats them for each of these rows."""
        tiles, own = covering(rows, self.tile[0])
        by_tile = self.parts.read_as(part, self._tiles, *leading, tiles).flatten(0, -2)
        return by_tile[torch.arange(own.start, own.stop) // self.tile[0]]

    def _zero_points(self, part: str, rows: range) -> Tensor:
        if not self._is_packed(part):
            return self._unsigned(self._by_row(part, (), rows))
        bits, height = self.format.bits, self.tile[0]
        words, own = covering(rows, height * 32 // bits)
        by_tile = unpack_rows(self.parts.read_as(part, self._zeros_shape(part), words), bits)
        return by_tile[torch.arange(own.start, own.stop) // height]

    def _unsigned(self, signed: Tensor) -> Tensor:
        return signed.view(torch.uint8) + self.format.middle  # which wraps around
