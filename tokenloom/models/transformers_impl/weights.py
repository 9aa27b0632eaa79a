"""Stands in for the matrices of transformers' modules, so that their products run on our kernels.

It replaces the parameter and not the module. So a linear layer with a `forward` of its own, a scaled embedding and a
loop over experts all run as they are written, and torch hands the products in them to `Weight`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from tokenloom.kernels.formats import StoredMatrix, WeightFormat
from tokenloom.models.transformers_impl.packed import Packed
from tokenloom.models.transformers_impl.refusal import Refusal

WIDENED_AT_ONCE = 2**20  # weights


def is_matrix(module: nn.Module, name: str, parameter: Tensor) -> bool:
    """Whether a parameter is that of a linear layer or an embedding, or has a matrix for each expert."""
    if isinstance(module, nn.Linear | nn.Embedding | Conv1D):
        return name == "weight"
    return parameter.ndim == 3 and "Experts" in type(module).__name__


def is_router(name: str) -> bool:
    """Whether a tensor helps to choose experts. Those stay in float32, since a small error changes the choice."""
    return not {"gate", "router"}.isdisjoint(name.split("."))


class Use(Enum):
    PRODUCT = auto()  # it is stored as [outputs, inputs]
    TRANSPOSED_PRODUCT = auto()
    LOOKUP = auto()
    OTHER = auto()  # the model computes with the values in a way of its own


class Weight:
    """Acts as a float32 matrix, or as a matrix for each expert, whatever type its values are held in.

    Until it is packed it computes with torch, and notes how the model uses it.
    """

    dtype = torch.float32

    def __init__(self, name: str, stored: Tensor, uses: set[Use] | None = None) -> None:
        self.name, self.shape, self.ndim, self.device = name, stored.shape, stored.ndim, stored.device
        self.uses = set() if uses is None else uses  # experts share theirs, since a short pass chooses only some
        self.experts = [Weight(f"{name}.{i}", x, self.uses) for i, x in enumerate(stored if stored.ndim == 3 else ())]
        self.on_product: Callable[[Weight, Tensor], None] | None = None  # is told the input
        self._stored: Tensor | None = stored
        self._packed: Packed | None = None

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """The numbers of outputs and inputs."""
        return self.shape[::-1] if Use.TRANSPOSED_PRODUCT in self.uses else self.shape

    def pack(self, packed: Packed, format: WeightFormat | None) -> None:
        """Moves the values into `packed`, whose kernels compute with them from now on."""
        stored, self.device = self.drop(), packed.kernels.device
        for each, values in zip(self.experts or [self], stored if self.experts else [stored], strict=True):
            by_output = values.T if Use.TRANSPOSED_PRODUCT in self.uses else values
            packed.matrices[each.name] = packed.kernels.pack(StoredMatrix.from_floats(by_output, format))
            each._packed, each.device = packed, self.device

    def keep_on(self, device: torch.device) -> None:
        """Copies the values to this device as float32, where torch goes on computing with them."""
        self._stored, self.device = self._require_stored().to(device, torch.float32, copy=True), device
        for i, each in enumerate(self.experts):
            each._stored, each.device = self._stored[i], device

    def drop(self) -> Tensor:
        """Lets go of the stored values, and returns them."""
        stored = self._require_stored()
        for each in self, *self.experts:
            each._stored = None
        return stored

    def multiply(self, x: Tensor, use: Use) -> Tensor:
        if self._packed:
            return self._packed.multiply(self.name, x)
        self.uses.add(use)
        if self.on_product:
            self.on_product(self, x)
        stored = self._require_stored() if use is Use.PRODUCT else self._require_stored().T
        if stored.dtype == torch.float32:
            return functional.linear(x, stored)
        slabs = stored.split(max(1, WIDENED_AT_ONCE // stored.shape[1]))
        return torch.cat([functional.linear(x, slab.float()) for slab in slabs], dim=-1)

    def look_up(self, ids: Tensor) -> Tensor:
        if self._packed:
            return self._packed.look_up(self.name, ids)
        self.uses.add(Use.LOOKUP)
        return functional.embedding(ids, self._require_stored()).float()

    def values(self) -> Tensor:
        self.uses.add(Use.OTHER)
        return self._require_stored().float()

    def _require_stored(self) -> Tensor:
        if self._stored is None:
            raise Refusal(f"it uses {self.name} in a way that it did not at first")
        return self._stored

    # The rest is what the modelling code asks of a tensor.

    @cached_property
    def T(self) -> "Transposed":
        return Transposed(self)

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def __getitem__(self, index: Any) -> Any:
        is_one = isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
        return self.experts[index] if self.experts and is_one else self.values()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.values(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = HANDLERS[function](*args, **kwargs or {}) if function in HANDLERS else None
        if result is not None:
            return result
        args, kwargs = tree_map_only((Weight, Transposed), lambda each: each.values(), (args, kwargs or {}))
        return function(*args, **kwargs)


@dataclass(frozen=True)
class Transposed:
    """A `Weight`, as the right-hand side of `x @ weight.T`."""

    weight: Weight

    def values(self) -> Tensor:
        return self.weight.values().T

    @classmethod
    def __torch_function__(cls, *call: Any, **options: Any) -> Any:
        return Weight.__torch_function__(*call, **options)


def _linear(input: Tensor, weight: Any, bias: Any = None) -> Tensor | None:
    if not isinstance(weight, Weight):
        return None
    product = weight.multiply(input, Use.PRODUCT)
    return product if bias is None else product.add_(bias)


def _embedding(input: Tensor, weight: Weight, max_norm: float | None = None, **_: Any) -> Tensor | None:
    return weight.look_up(input) if max_norm is None else None


def _matmul(x: Any, other: Any) -> Tensor | None:
    if isinstance(other, Transposed):
        return other.weight.multiply(x, Use.PRODUCT)
    if not isinstance(other, Weight):
        return None
    if not other.experts:
        return other.multiply(x, Use.TRANSPOSED_PRODUCT)
    if x.shape[:-2] != other.shape[:1]:
        return None
    return torch.stack([each.multiply(own, Use.TRANSPOSED_PRODUCT) for own, each in zip(x, other.experts, strict=True)])


def _addmm(bias: Tensor, x: Any, other: Any, **factors: float) -> Tensor | None:
    product = None if factors else _matmul(x, other)
    return None if product is None else product.add_(bias)


# Each returns None for a call that the kernels have no part in.
HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    torch.addmm: _addmm,
    **dict.fromkeys([torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__], _matmul),
}


def stand_in(model: nn.Module) -> list[Weight]:
    """Replaces each of the model's matrices with a `Weight`, and returns those. Tied parameters share one."""
    weights: dict[Tensor, Weight] = {}
    for path, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if is_matrix(module, name, parameter) and not is_router(path):
                if parameter not in weights:
                    weights[parameter] = Weight(f"{path}.{name}".removesuffix(".weight"), parameter.data)
                delattr(module, name)
                setattr(module, name, weights[parameter])
            elif parameter.is_floating_point():
                parameter.data = parameter.data.float()
    return list(weights.values())
