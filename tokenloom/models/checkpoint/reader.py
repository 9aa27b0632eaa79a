"""Reads a rank's part of a checkpoint's tensors, and checks each against the shape that the config implies."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.models.checkpoint.checkpoint import DTYPES, Checkpoint
from tokenloom.models.spec import ModelSpec, StackNames
from tokenloom.models.split import Axis

ROWS_COMPARED_AT_ONCE = 2048


def stored_dtype(checkpoint: Checkpoint, spec: ModelSpec) -> torch.dtype:
    """Returns the narrowest type that holds the model's matrices as they are stored.

    Routers do not count, since some are kept in float32 beside 16-bit experts. Nor do a convolution's taps.
    """
    routers = set(map(Reader(checkpoint, spec.names).find, spec.routers))
    counted = (x for name, (_, x) in checkpoint.tensors.items() if not (name in routers or spec.names.is_unread(name)))
    return dtype_holding(tensor for tensor in counted if tensor.ndim == 2 or (tensor.ndim == 3 and tensor.shape[1] > 1))


def dtype_holding(tensors: Iterable[Tensor]) -> torch.dtype:
    """Returns the narrowest type that holds all of these tensors that are floats."""
    stored = {tensor.dtype for tensor in tensors if tensor.dtype in DTYPES}
    return reduce(torch.promote_types, stored or {torch.float32})


class Reader:
    """Finds tensors by the names that a family gives their modules."""

    def __init__(self, checkpoint: Checkpoint, names: StackNames) -> None:
        self._checkpoint, self._names = checkpoint, names

    def find(self, module: str, parameter: str = "weight") -> str | None:
        """Returns the name under which a parameter is stored, trying all its spellings and prefixes, or None."""
        names = [f"{each}.{parameter}" for each in (module, *self._names.aliases.get(module, ()))]
        names += [names[0].replace(*renaming) for renaming in self._names.renamings]
        keys = (prefix + name for name in names for prefix in self._names.prefixes)
        return next((key for key in keys if key in self._checkpoint.tensors), None)

    def common_dtype(self, modules: Iterable[str]) -> torch.dtype:
        """Returns the narrowest type that holds the weights of all these modules."""
        return dtype_holding(self._checkpoint.tensors[key][1] for key in map(self.find, modules) if key)

    def read(self, module: str, *axes: Axis, parameter: str = "weight") -> Tensor:
        """Returns the held runs of a parameter. Every weight is checked here, because the kernels trust its shape."""
        model, shape = self._checkpoint.name, [size for size, _ in axes]
        if (key := self.find(module, parameter)) is None:
            raise ModelError(f"{model} has no tensor {module}.{parameter}")
        _, stored = self._checkpoint.tensors[key]
        if list(stored.shape) != shape:
            raise ModelError(f"{key} in {model} has the shape {list(stored.shape)}; its config implies {shape}")
        if stored.dtype not in DTYPES:
            raise ModelError(f"{key} in {model} is {stored.dtype}; weights must be float32, float16 or bfloat16")
        return self._checkpoint.read(key, tuple(slice(held.start, held.stop) for _, held in axes))

    def table(self, module: str, rows: Axis, columns: Axis, dtype: torch.dtype | None) -> "Table":
        """Returns a table, such as an embedding, whose rows are read and converted to `dtype` only on demand."""

        def read(run: slice) -> Tensor:
            tensor = self.read(module, Axis(rows.size, rows.held[run]), columns)
            return tensor.to(dtype or tensor.dtype)

        return Table((len(rows.held), len(columns.held)), read(slice(1)).dtype, read)


@dataclass(frozen=True)
class Table:
    """A matrix that is read a run of rows at a time, because an embedding can be most of a model's memory."""

    shape: tuple[int, int]
    dtype: torch.dtype
    read: Callable[[slice], Tensor]

    def __getitem__(self, rows: slice) -> Tensor:
        return self.read(rows)

    def equals(self, other: "Table") -> bool:
        runs = (slice(at, at + ROWS_COMPARED_AT_ONCE) for at in range(0, self.shape[0], ROWS_COMPARED_AT_ONCE))
        return all(self[run].equal(other[run]) for run in runs)
