"""Reads a rank's part of a checkpoint's tensors, and holds each to the shape that the config implies."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.models.checkpoint import DTYPES, Checkpoint
from tokenloom.models.spec import WeightNames

Axis = tuple[int, range]  # its whole length, and the run of it that this rank holds

ROWS_COMPARED_AT_ONCE = 2048


def whole(size: int) -> Axis:
    return size, range(size)


class Reader:
    def __init__(self, checkpoint: Checkpoint, names: WeightNames) -> None:
        self._checkpoint, self._names = checkpoint, names

    def find(self, module: str, part: str = "weight") -> str | None:
        names = (f"{each}.{part}" for each in (module, *self._names.aliases.get(module, ())))
        keys = (prefix + name for name in names for prefix in (self._names.prefix, ""))
        return next((key for key in keys if key in self._checkpoint.tensors), None)

    def read(self, module: str, *axes: Axis, part: str = "weight") -> Tensor:
        """The kernels trust their shapes, so nothing reaches them but through here."""
        model, shape = self._checkpoint.name, [size for size, _ in axes]
        if (key := self.find(module, part)) is None:
            raise ModelError(f"{model} has no tensor {module}.{part}")
        _, stored = self._checkpoint.tensors[key]
        if list(stored.shape) != shape:
            raise ModelError(f"{key} in {model} has the shape {list(stored.shape)}; its config implies {shape}")
        if stored.dtype not in DTYPES:
            raise ModelError(f"{key} in {model} is {stored.dtype}; weights must be float32, float16 or bfloat16")
        return self._checkpoint.read(key, tuple(slice(held.start, held.stop) for _, held in axes))

    def table(self, module: str, rows: Axis, columns: Axis, dtype: torch.dtype | None) -> "Table":
        def read(part: slice) -> Tensor:
            tensor = self.read(module, (rows[0], rows[1][part]), columns)
            return tensor.to(dtype or tensor.dtype)

        return Table((len(rows[1]), len(columns[1])), read(slice(1)).dtype, read)


@dataclass(frozen=True)
class Table:
    """An embedding can be most of a model, so it is read a run of rows at a time."""

    shape: tuple[int, int]
    dtype: torch.dtype
    read: Callable[[slice], Tensor]

    def __getitem__(self, rows: slice) -> Tensor:
        return self.read(rows)

    def equals(self, other: "Table") -> bool:
        runs = (slice(at, at + ROWS_COMPARED_AT_ONCE) for at in range(0, self.shape[0], ROWS_COMPARED_AT_ONCE))
        return all(self[run].equal(other[run]) for run in runs)
