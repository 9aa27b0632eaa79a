"""Runs of a stored matrix's rows, which are read a slab at a time, so that a large one is never in memory twice."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.formats import BY_BLOCK, BY_GROUP, Scaling, StoredMatrix, WeightFormat
from tokenloom.kernels.grids import Grid

WEIGHTS_PER_SLAB = 2**21
TYPICAL_INPUTS = 2048


class Encoding(NamedTuple):
    """How a quantised matrix is stored. Matrices can be joined if they have the same."""

    format: WeightFormat
    scaling: Scaling | None

    @classmethod
    def of(cls, stored: StoredMatrix) -> "Encoding":
        return cls(stored.format, stored.scaling)


@dataclass(frozen=True)
class Table:
    """A matrix that is read a run of rows at a time, because an embedding can be most of a model's memory."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[slice], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "Table":
        return cls(tensor.shape, tensor.dtype, tensor.__getitem__)

    @classmethod
    def joined(cls, tables: list["Table"]) -> "Table":
        """Joins tables of one type, with the rows of each after those of the last."""
        *starts, num_rows = accumulate((table.shape[0] for table in tables), initial=0)

        def read(rows: slice) -> Tensor:
            start, stop, _ = rows.indices(num_rows)
            cuts = (x[max(start - at, 0) : max(stop - at, 0)] for at, x in zip(starts, tables, strict=True))
            pieces = [piece for piece in cuts if len(piece)]
            return torch.cat(pieces) if pieces[1:] else pieces[0]

        return cls((num_rows, tables[0].shape[1]), tables[0].dtype, read) if tables[1:] else tables[0]

    def __getitem__(self, rows: slice) -> Tensor:
        return self.read(rows) if range(self.shape[0])[rows] else torch.empty((0, self.shape[1]), dtype=self.dtype)

    def equals(self, other: "Table") -> bool:
        return all(self[rows].equal(other[rows]) for rows in slabs(self.shape))


@dataclass(frozen=True)
class Run:
    """Adjacent outputs of one stored matrix, with the inputs that a rank holds."""

    shape: tuple[int, int]
    dtype: torch.dtype  # the type of floats that holds its weights
    encoding: Encoding | None  # None if it is stored as floats
    read: Callable[[slice], StoredMatrix]

    def floats(self, dtype: torch.dtype | None = None) -> Table:
        """Returns the weights as floats, which are read, widened and converted to `dtype` only on demand."""

        def read(rows: slice) -> Tensor:
            stored = self.read(rows)
            return (stored.format.dequantize(stored) if self.encoding else stored.values[:]).to(dtype or self.dtype)

        return Table(self.shape, dtype or self.dtype, read)

    def table(self) -> StoredMatrix:
        """Returns a quantised run with all its scales, and with values that are read on demand."""
        first = self.read(slice(1))
        scales: dict[str, Any] = {
            name: row.new_empty((self.shape[0], row.shape[1])) for name, row in _scales_of(first).items()
        }
        for rows in slabs(self.shape):
            for name, slab in _scales_of(self.read(rows)).items():
                scales[name][rows] = slab
        values = Table(self.shape, first.values.dtype, lambda rows: self.read(rows).values[:])
        return replace(first, values=values, **scales)


def bytes_per_weight(sample: StoredMatrix | WeightFormat) -> float:
    """Estimates the memory that a weight takes once packed, with its share of the scales, from a row or a format."""
    if isinstance(sample, WeightFormat):
        sample = StoredMatrix.from_floats(torch.ones(1, TYPICAL_INPUTS), sample).encoded()
    bits = sample.format.bits if isinstance(sample.format, Grid) else 8 * sample.format.dtype.itemsize
    return bits / 8 + sum(scales.nbytes for scales in _scales_of(sample).values()) / prod(sample.shape)


def slabs(shape: tuple[int, ...]) -> Iterator[slice]:
    """Divides the rows of a matrix into runs that are small enough to unpack at once."""
    step = max(WEIGHTS_PER_SLAB // shape[1], 1)
    return (slice(start, start + step) for start in range(0, shape[0], step))


def _scales_of(stored: StoredMatrix) -> dict[str, Tensor]:
    return {name: scales for name in (*BY_GROUP, *BY_BLOCK) if (scales := getattr(stored, name)) is not None}
