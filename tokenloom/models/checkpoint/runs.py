"""Runs of a stored matrix's rows, which are read a slab at a time, so that a large one is never in memory twice."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.formats import BY_BLOCK, BY_GROUP, Scaling, StoredMatrix, WeightFormat

WEIGHTS_PER_SLAB = 2**21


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
    def joined(cls, tables: list["Table"]) -> "Table":
        """Joins tables of one type, with the rows of each after those of the last."""
        *starts, num_rows = accumulate((table.shape[0] for table in tables), initial=0)

        def read(rows: slice) -> Tensor:
            start, stop, _ = rows.indices(num_rows)
            return torch.cat([x[max(start - at, 0) : max(stop - at, 0)] for at, x in zip(starts, tables, strict=True)])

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
        names = [name for name in (*BY_GROUP, *BY_BLOCK) if getattr(first, name) is not None]
        scales: dict[str, Any] = {
            name: getattr(first, name).new_empty((self.shape[0], getattr(first, name).shape[1])) for name in names
        }
        for rows in slabs(self.shape):
            slab = self.read(rows)
            for name in names:
                scales[name][rows] = getattr(slab, name)
        values = Table(self.shape, first.values.dtype, lambda rows: self.read(rows).values[:])
        return replace(first, values=values, **scales)


def slabs(shape: tuple[int, ...]) -> Iterator[slice]:
    """Divides the rows of a matrix into runs that are small enough to unpack at once."""
    step = max(WEIGHTS_PER_SLAB // shape[1], 1)
    return (slice(start, start + step) for start in range(0, shape[0], step))
