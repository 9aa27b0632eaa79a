"""The tensors that make up one quantised matrix, and the unpacking of the codes in them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.kernels.grids import UINT4, UINT8
from tokenloom.models.checkpoint.encoded import EncodedTensor

INTEGER_GRIDS = {grid.bits: grid for grid in (UINT4, UINT8)}
ALL = slice(None)


class Source(Protocol):
    """What these readers need of a `Checkpoint`."""

    name: str

    @property
    def tensors(self) -> Mapping[str, tuple[Path, Tensor]]: ...
    def read(self, name: str, slices: tuple[slice, ...]) -> Tensor: ...


class Mislabelled(ModelError):
    """A matrix's tensors do not have the layout that was tried."""


@dataclass(frozen=True)
class Parts:
    """The stored tensors whose names start with one matrix's `stem`. A part is known by the rest of its name."""

    source: Source
    stem: str  # a module's name and a dot, or the name of fused experts' parameter
    method: str  # what the config calls the format

    def has(self, part: str) -> bool:
        return self.stem + part in self.source.tensors

    def describe(self, part: str, dtypes: Collection[torch.dtype], ndim: int | None = None) -> Tensor:
        """Returns a meta tensor like a part, which must be there and have one of these types."""
        if not self.has(part):
            self.mismatch(f"it has no tensor {self.stem}{part}")
        _, tensor = self.source.tensors[self.stem + part]
        if tensor.dtype not in dtypes:
            self.mismatch(f"{self.stem}{part} is {tensor.dtype}, and not {' or '.join(map(str, dtypes))}")
        if ndim is not None and tensor.ndim != ndim:
            self.mismatch(f"{self.stem}{part} has the shape {list(tensor.shape)}, and not {ndim} dimensions")
        return tensor

    def require(self, part: str, dtypes: Collection[torch.dtype], shape: Sequence[int]) -> None:
        """Checks a part's type and shape. Writers differ in which dimensions of size 1 they keep."""
        found = list(self.describe(part, dtypes).shape)
        if [size for size in found if size != 1] != [size for size in shape if size != 1]:
            self.mismatch(f"{self.stem}{part} has the shape {found}, and not {list(shape)}")

    def read(self, part: str, *slices: slice) -> Tensor:
        return self.source.read(self.stem + part, slices)

    def read_as(self, part: str, shape: Sequence[int], *slices: slice) -> Tensor:
        """Reads from a part as if it had `shape`, which it may differ from as `require` allows."""
        if self.source.tensors[self.stem + part][1].shape == tuple(shape):
            return self.read(part, *slices)
        return self.read(part).view(*shape)[slices]

    def require_inputs_in_order(self, part: str, group: int) -> None:
        """Refuses act-order, given the part that has the group of each input, if there is one."""
        if self.has(part) and not (groups := self.read(part).long()).equal(torch.arange(len(groups)) // group):
            raise ModelError(
                f"{self.source.name} is quantised with act-order, which is not supported: {self.stem}{part} does not "
                "put adjacent inputs in a group"
            )

    def mismatch(self, what: str) -> NoReturn:
        raise Mislabelled(f"The config of {self.source.name} says that it is quantised as {self.method}, but {what}")


Layout = Callable[[Parts], EncodedTensor]  # it checks a matrix's tensors, and raises Mislabelled if they do not fit


class Scheme(NamedTuple):
    """How a checkpoint's config says that it is quantised."""

    method: str
    layouts: list[Layout]


def count_of(size: int, group: int) -> int:
    """Returns how many groups cover `size`."""
    return -(-size // group)


def covering(rows: range, group: int) -> tuple[slice, slice]:
    """Returns the groups that cover these rows, and where the rows lie among all of those groups' rows."""
    first = rows.start // group
    return slice(first, count_of(rows.stop, group)), slice(rows.start - first * group, rows.stop - first * group)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Splits each element of [rows, words] into its codes of 4 or 8 bits, the lowest first, as uint8."""
    packed = words.flatten()[:, None].view(torch.uint8).reshape(len(words), -1)
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], dim=2).flatten(1)


def unpack_rows(words: Tensor, bits: int, order: Sequence[int] | None = None) -> Tensor:
    """Splits each row of int32 [words, columns] into a row for each code. Row i takes the code at `order[i]`."""
    codes = unpack(words, bits).view(*words.shape, -1)
    return torch.stack([codes[..., place] for place in order or range(codes.shape[2])], dim=1).flatten(0, 1)
