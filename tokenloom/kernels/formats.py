"""Weight formats, and the stored matrix that a loader hands to `Kernels.pack`.

A format says how a matrix is stored, whichever back end runs it. Each back end has a table, `FORMATS`, of the formats
that it can pack and multiply. "Adding a weight format" in docs/kernels.md lists the steps for a new one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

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
    """A way to store weights. This base class is plain floats; a quantised format overrides both methods."""

    name: str
    dtype: torch.dtype  # of the stored values
    scale_dtype: torch.dtype | None = None  # None if the format has no scales
    default_group: int = 0  # how many inputs share a scale when float weights are quantised at load
    has_zeros: bool = False  # whether each group has a zero point too

    @property
    def is_quantized(self) -> bool:
        return self.scale_dtype is not None

    def quantize(self, weight: Tensor, group: int) -> "StoredMatrix":
        """Rounds float weights [outputs, inputs] to this format."""
        return StoredMatrix(self, weight.to(self.dtype))

    def dequantize(self, stored: "StoredMatrix") -> Tensor:
        """Returns the weights that a matrix in this format stands for, as float32 [outputs, inputs]."""
        return stored.values[:].float()


class SymmetricInt8(WeightFormat):
    """8-bit integers without zero points: a weight is its value times the scale of its group."""

    def quantize(self, weight: Tensor, group: int) -> "StoredMatrix":
        groups = in_groups(weight.float(), group)
        scales = (groups.abs().amax(2) / 127).clamp(min=torch.finfo(torch.bfloat16).tiny).bfloat16()
        values = (groups / scales[..., None]).round_().clamp_(-128, 127).to(torch.int8)
        return StoredMatrix(self, values.flatten(1)[:, : weight.shape[1]], scales, group=group)

    def dequantize(self, stored: "StoredMatrix") -> Tensor:
        assert stored.scales is not None
        groups = in_groups(stored.values[:], stored.group) * stored.scales[..., None].float()
        return groups.flatten(1)[:, : stored.shape[1]]


FLOAT32 = WeightFormat("float32", torch.float32)
FLOAT16 = WeightFormat("float16", torch.float16)
BFLOAT16 = WeightFormat("bfloat16", torch.bfloat16)
INT8 = SymmetricInt8("int8", torch.int8, scale_dtype=torch.bfloat16, default_group=64)

FLOAT_FORMATS = {each.dtype: each for each in (FLOAT32, FLOAT16, BFLOAT16)}
QUANTIZATIONS: dict[str, WeightFormat] = {"int8": INT8}  # by the value of `ExecutorConfig.quantization`


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix in a weight format, before a back end packs it into its own layout.

    A matrix that is quantised at load arrives as floats without scales, and the back end calls `encoded` on a few rows
    at a time. So a large matrix is never in memory twice, and a back end can transform weights before it rounds them.
    """

    format: WeightFormat
    values: Weights  # [outputs, inputs], one weight to an element even if it needs fewer bits
    scales: Tensor | None = None  # [outputs, groups]
    zeros: Tensor | None = None  # [outputs, groups]: zero points, if the format has them
    group: int = 0  # how many adjacent inputs of one output share a scale; 0 for floats
    is_exact: bool = False  # the floats keep their type, even where the activations have a narrower one

    def __post_init__(self) -> None:
        """Checks the scales and zero points against the values, because the kernels trust their shapes."""
        format, is_scaled = self.format, self.format.is_quantized and self.is_encoded
        if not (self.is_encoded or self.values.dtype in FLOAT_FORMATS):
            raise ModelError(f"{format.name} weights must be {format.dtype} or floats, not {self.values.dtype}")
        if format.is_quantized and self.group < 1:
            raise ModelError(f"{format.name} weights need a positive group size, not {self.group}")
        shape = (self.shape[0], -(-self.shape[1] // self.group)) if is_scaled else None
        subject = f"{format.name} weights {tuple(self.shape)} given as {self.values.dtype}"
        for name, tensor, wanted in (
            ("scales", self.scales, shape),
            ("zero points", self.zeros, shape if format.has_zeros else None),
        ):
            if (found := shape_of(tensor)) != wanted:
                raise ModelError(f"{subject} need {name} of shape {wanted}, not {found}")
        if self.scales is not None and self.scales.dtype != format.scale_dtype:
            raise ModelError(f"{subject} need scales of {format.scale_dtype}, not {self.scales.dtype}")

    @classmethod
    def from_floats(cls, weight: Weights, format: WeightFormat | None = None) -> "StoredMatrix":
        """Describes float weights that are to be held in `format`, or by default in their own type."""
        format = format or FLOAT_FORMATS[weight.dtype]
        return cls(format, weight, group=format.default_group)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def is_encoded(self) -> bool:
        """Whether the values are in the format already, and not floats that have yet to be rounded to it."""
        return self.values.dtype == self.format.dtype

    def encoded(self, device: torch.device | None = None) -> "StoredMatrix":
        """Reads the values onto `device`, and rounds them to the format there if they are not in it yet."""
        values = self.values[:].to(device)
        if not self.is_encoded:
            return self.format.quantize(values, self.group)
        scales, zeros = (None if each is None else each.to(device) for each in (self.scales, self.zeros))
        return replace(self, values=values, scales=scales, zeros=zeros)

    def cut(self, outputs: slice, inputs: slice = slice(None)) -> "StoredMatrix":
        """Returns part of the matrix.

        Stored scales belong to whole groups, so such a matrix's inputs can be cut only at group borders. Floats can
        be cut anywhere, even if they are quantised afterwards: each part then gets groups of its own.
        """
        values = self.values[outputs][:, inputs]
        if self.scales is None:
            return replace(self, values=values)
        start, stop, _ = inputs.indices(self.shape[1])
        if start % self.group or (stop % self.group and stop < self.shape[1]):
            raise ModelError(
                f"{self.format.name} weights in groups of {self.group} cannot be cut at inputs {start} to {stop}"
            )
        groups = outputs, slice(start // self.group, -(-stop // self.group))
        zeros = None if self.zeros is None else self.zeros[groups]
        return replace(self, values=values, scales=self.scales[groups], zeros=zeros)

    def slabs(self, num_rows: int) -> Iterator["StoredMatrix"]:
        """Yields the matrix `num_rows` rows at a time, which bounds the memory that packing takes."""
        return (self.cut(slice(start, start + num_rows)) for start in range(0, self.shape[0], num_rows))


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
