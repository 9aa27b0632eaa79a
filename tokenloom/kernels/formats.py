"""Weight formats, and the stored matrix that a loader hands to `Kernels.pack`.

A format says how a matrix is stored, whichever back end runs it. Each back end has a table, `FORMATS`, of the formats
that it can pack and multiply. "Adding a weight format" in docs/kernels.md lists the steps for a new one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.api.errors import ModelError


class Weights(Protocol):
    """A 2-D tensor, or an object that reads its rows on demand, so that a large one is never in memory twice."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def __getitem__(self, rows: slice, /) -> Tensor: ...


@dataclass(frozen=True)
class WeightFormat:
    """A way to store weights. This base class is plain floats; a quantised format overrides its methods."""

    name: str
    dtype: torch.dtype  # of the stored values
    default_group: int = 0  # how many inputs share a scale when float weights are quantised at load

    @property
    def is_quantized(self) -> bool:
        return self.default_group > 0

    def quantize(self, weight: Tensor, group: int) -> "StoredMatrix":
        """Rounds float weights [outputs, inputs] to this format."""
        return StoredMatrix(self, weight.to(self.dtype))

    def dequantize(self, stored: "StoredMatrix") -> Tensor:
        """Returns the weights that a matrix in this format stands for, as float32 [outputs, inputs]."""
        return stored.values[:].float()

    def takes(self, scaling: "Scaling") -> bool:
        """Whether values in this format can come with such scales."""
        return False


class SymmetricInt8(WeightFormat):
    """8-bit integers without zero points: a weight is its value times the bfloat16 scale of its group."""

    def quantize(self, weight: Tensor, group: int) -> "StoredMatrix":
        groups = in_groups(weight.float(), group)
        scales = (groups.abs().amax(2) / 127).clamp(min=torch.finfo(torch.bfloat16).tiny).bfloat16()
        values = (groups / scales[..., None]).round_().clamp_(-128, 127).to(torch.int8)
        return StoredMatrix(self, values.flatten(1)[:, : weight.shape[1]], scales, group=group)

    def dequantize(self, stored: "StoredMatrix") -> Tensor:
        assert stored.scales is not None
        groups = in_groups(stored.values[:], stored.group) * stored.scales[..., None].float()
        return groups.flatten(1)[:, : stored.shape[1]]

    def takes(self, scaling: "Scaling") -> bool:
        return scaling == Scaling(scaling.group, scales=torch.bfloat16)


FLOAT32 = WeightFormat("float32", torch.float32)
FLOAT16 = WeightFormat("float16", torch.float16)
BFLOAT16 = WeightFormat("bfloat16", torch.bfloat16)
INT8 = SymmetricInt8("int8", torch.int8, default_group=64)

FLOAT_FORMATS = {each.dtype: each for each in (FLOAT32, FLOAT16, BFLOAT16)}

WHOLE_ROW = 2**30  # as the size of a group or a block: all of an output's inputs
CUT_UNIT = 32  # stored scales let a matrix be cut at any multiple of this many inputs
BY_GROUP, BY_BLOCK = ("scales", "zeros", "mins"), ("block_scales", "block_mins")  # the fields that hold scales


class Scaling(NamedTuple):
    """Which scales a quantised matrix has, and of what types. The fields are those of `StoredMatrix`."""

    group: int
    block: int = 0
    scales: torch.dtype | None = None
    zeros: torch.dtype | None = None
    mins: torch.dtype | None = None
    block_scales: torch.dtype | None = None
    block_mins: torch.dtype | None = None

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items() if value)


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix in a weight format, before a back end packs it into its own layout.

    A matrix that is quantised at load arrives as floats without scales, and the back end calls `encoded` on a few rows
    at a time. So a large matrix is never in memory twice, and a back end can transform weights before it rounds them.

    `grids.Grid` says what zero points, minimums and blocks mean.
    """

    format: WeightFormat
    values: Weights  # [outputs, inputs], one weight to an element even if it needs fewer bits
    scales: Tensor | None = None  # [outputs, groups]
    zeros: Tensor | None = None  # [outputs, groups]: zero points
    group: int = 0  # how many adjacent inputs of one output share a scale; 0 for floats
    is_exact: bool = False  # the floats keep their type, even where the activations have a narrower one
    mins: Tensor | None = None  # [outputs, groups]
    block: int = 0  # how many adjacent inputs share a scale of scales; 0 if there are none
    block_scales: Tensor | None = None  # [outputs, blocks]
    block_mins: Tensor | None = None  # [outputs, blocks]

    def __post_init__(self) -> None:
        """Checks the scales against the values, because the kernels trust their shapes and types."""
        format, is_scaled = self.format, self.format.is_quantized and self.is_encoded
        if not (self.is_encoded or self.values.dtype in FLOAT_FORMATS):
            raise ModelError(f"{format.name} weights must be {format.dtype} or floats, not {self.values.dtype}")
        if format.is_quantized and self.group < 1:
            raise ModelError(f"{format.name} weights need a positive group size, not {self.group}")
        subject = f"{format.name} weights {tuple(self.shape)} given as {self.values.dtype}"
        for name, (tensor, size) in ({"scales": (None, self.group)} | self._scale_tensors()).items():
            wanted = (self.shape[0], -(-self.shape[1] // size)) if is_scaled and size else None
            if (found := shape_of(tensor)) != wanted:
                raise ModelError(f"{subject} need {name} of shape {wanted}, not {found}")
        if self.scaling and not format.takes(self.scaling):
            raise ModelError(f"{subject} cannot have {self.scaling}")

    @classmethod
    def from_floats(cls, weight: Weights, format: WeightFormat | None = None) -> "StoredMatrix":
        """Describes float weights that are to be held in `format`, or by default in their own type."""
        format = format or FLOAT_FORMATS[weight.dtype]
        return cls(format, weight, group=format.default_group)

    @classmethod
    def joined(cls, parts: Sequence["StoredMatrix"]) -> "StoredMatrix":
        """Joins matrices of one format and scaling, with the outputs of each after those of the last."""
        first = parts[0]
        assert all((part.format, part.scaling) == (first.format, first.scaling) for part in parts)
        if len(parts) == 1:
            return first
        joined: dict[str, Any] = {
            name: torch.cat([getattr(part, name)[:] for part in parts]) for name in ("values", *first._scale_tensors())
        }
        return replace(first, **joined)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def is_encoded(self) -> bool:
        """Whether the values are in the format already, and not floats that have yet to be rounded to it."""
        return self.values.dtype == self.format.dtype

    @property
    def scaling(self) -> Scaling | None:
        """Describes the scales, or is None if there are none."""
        dtypes = {name: tensor.dtype for name, (tensor, _) in self._scale_tensors().items()}
        return Scaling(self.group, self.block, **dtypes) if dtypes else None

    @property
    def final_scaling(self) -> Scaling | None:
        """Describes the scales that the matrix has once it is encoded."""
        if self.is_encoded or not self.format.is_quantized:
            return self.scaling
        return self.cut(slice(1)).encoded().scaling

    def encoded(self, device: torch.device | None = None) -> "StoredMatrix":
        """Reads the values onto `device`, and rounds them to the format there if they are not in it yet."""
        if not self.is_encoded:
            return self.format.quantize(self.values[:].to(device), self.group)
        return self.map_rows(lambda tensor: tensor.to(device))

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "StoredMatrix":
        """Applies a function that picks or reorders rows to the values and to all scales alike."""
        scales: dict[str, Any] = {name: change(tensor) for name, (tensor, _) in self._scale_tensors().items()}
        return replace(self, values=change(self.values[:]), **scales)

    def cut(self, outputs: slice, inputs: slice = slice(None)) -> "StoredMatrix":
        """Returns part of the matrix.

        Floats can be cut anywhere, even if they are quantised afterwards: each part then gets groups of its own. Stored
        scales allow a cut at a multiple of CUT_UNIT. A part that starts within a group or a block gets smaller ones,
        which repeat their scales.
        """
        start, stop, _ = inputs.indices(self.shape[1])
        unit = 1 if self.scales is None or self.group == WHOLE_ROW else gcd(self.group, CUT_UNIT)
        if start % unit or (stop % unit and stop < self.shape[1]):
            raise ModelError(
                f"{self.format.name} weights in groups of {self.group} cannot be cut at inputs {start} to {stop}"
            )

        def resized(size: int) -> int:
            return size if self.scales is None or size in (0, WHOLE_ROW) else gcd(size, start)

        def own(tensor: Tensor, size: int) -> Tensor:
            if resized(size) == size:
                return tensor[outputs, start // size : -(-stop // size)]
            return tensor[outputs][:, torch.arange(start, stop, resized(size)) // size]

        scales: dict[str, Any] = {name: own(*each) for name, each in self._scale_tensors().items()}
        values = self.values[outputs][:, inputs]
        return replace(self, values=values, group=resized(self.group), block=resized(self.block), **scales)

    def slabs(self, num_rows: int) -> Iterator["StoredMatrix"]:
        """Yields the matrix `num_rows` rows at a time, which bounds the memory that packing takes."""
        return (self.cut(slice(start, start + num_rows)) for start in range(0, self.shape[0], num_rows))

    def _scale_tensors(self) -> dict[str, tuple[Tensor, int]]:
        """Returns the scales that there are by their field, each with how many inputs share an element."""
        sizes = dict.fromkeys(BY_GROUP, self.group) | dict.fromkeys(BY_BLOCK, self.block)
        return {name: (tensor, size) for name, size in sizes.items() if (tensor := getattr(self, name)) is not None}


def shape_of(tensor: Tensor | None) -> tuple[int, ...] | None:
    return None if tensor is None else tuple(tensor.shape)


def in_groups(values: Tensor, group: int) -> Tensor:
    """Reshapes [outputs, inputs] to [outputs, groups, group], and pads the last group with zeros."""
    return torch.unflatten(functional.pad(values, (0, -values.shape[1] % group)), 1, (-1, group))


class FormatSupport(Protocol):
    """What every entry in a back end's table of formats has, beside its packer and kernels."""

    @property
    def groups(self) -> tuple[int, ...] | None:
        """The group sizes that the kernels handle, or None for any."""


Support = TypeVar("Support", bound=FormatSupport)


def find_support(table: Mapping[WeightFormat, Support], stored: StoredMatrix, backend: str) -> Support:
    """Looks a matrix's format up in a back end's table, and raises `ModelError` if the back end cannot run it."""
    name, support = stored.format.name, table.get(stored.format)
    if support is None:
        known = ", ".join(each.name for each in table)
        raise ModelError(f"The {backend} kernels do not have the weight format {name}, only {known}")
    if support.groups is not None and stored.group not in support.groups:
        known = " or ".join(map(str, support.groups))
        raise ModelError(f"The {backend} kernels take {name} weights in groups of {known}, not {stored.group}")
    return support
