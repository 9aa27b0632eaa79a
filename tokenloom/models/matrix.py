"""Describes one of a rank's matrices: which runs of which stored modules make it up, and what it computes."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from tokenloom.kernels.formats import WeightFormat
from tokenloom.kernels.interface import Activation, GateClamp
from tokenloom.kernels.quantizations import finer_format
from tokenloom.models.split import Axis, end_to_end


@dataclass(frozen=True)
class LoraTarget:
    """Marks a matrix that LoRA adapters may change, and says how TensorRT-LLM's adapters name its outputs."""

    module_ids: dict[int, range]  # by TensorRT-LLM's module id: its run of the whole matrix's outputs
    stored_order: Tensor | None = None  # of those outputs, where the checkpoint keeps them in another order


BY_NAME_ONLY = LoraTarget({})  # of a matrix that PEFT's adapters can name, and TensorRT-LLM's cannot


@dataclass(frozen=True)
class MatrixSpec:
    """A linear layer as one rank holds it. Weights and LoRA adapters are both cut by this one description."""

    outputs: list[tuple[str, Axis]]  # runs of stored modules' outputs, which are joined end to end
    inputs: Axis
    has_bias: bool = False
    activation: Activation = Activation.NONE
    gated: bool = False  # the first half of the outputs is activated, and multiplies the second half
    order: Tensor | None = None  # of the joined outputs, where the kernels need another order than the stored one
    lora: LoraTarget | None = None
    gate_clamp: GateClamp | None = None
    is_reversed: bool = False  # it is applied backwards, from the stored outputs to the stored inputs
    is_table: bool = False  # its rows are looked up by token, and not multiplied
    # A router is never quantised, since a small error changes its choice. Some also compute in float32 on a GPU.
    at_least: Literal["floats", "float32"] | None = None
    num_values: int = 0  # how many of its last outputs are attention's values, which are rounded more finely

    @property
    def modules(self) -> dict[str, int]:
        """The stored modules by name, each with its whole number of outputs."""
        return {module: axis.size for module, axis in self.outputs}

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of outputs and inputs that this rank holds."""
        outputs, inputs = sum(len(axis.held) for _, axis in self.outputs), len(self.inputs.held)
        return (inputs, outputs) if self.is_reversed else (outputs, inputs)

    def formats_at_load(self, format: WeightFormat | None) -> list[tuple[WeightFormat | None, int]]:
        """Returns the format and the number of outputs of each part, if the model is rounded to `format`."""
        outputs, finer = self.shape[0], finer_format(format)
        if finer == format or not self.num_values:
            return [(format, outputs)]
        return [(format, outputs - self.num_values), (finer, self.num_values)]

    def in_layer(self, number: int) -> "MatrixSpec":
        """Returns a copy in whose module names `{}` is replaced by the layer's number."""
        return replace(self, outputs=[(module.format(number), axis) for module, axis in self.outputs])

    def join(self, runs: list[Tensor]) -> Tensor:
        """Joins the rows that were read for each of `outputs`, and puts them in the kernels' order."""
        rows = torch.cat(runs) if len(runs) > 1 else runs[0]
        return rows if self.order is None else rows[self.order]


@dataclass(frozen=True)
class FusedExperts:
    """A stored parameter [experts, outputs, inputs] that holds one matrix of every expert."""

    module: str
    parameter: str  # the biases have this name followed by `_bias`
    experts: Axis
    is_transposed: bool = False  # it is [experts, inputs, outputs]
    is_interleaved: bool = False  # gate and up outputs alternate, and do not follow each other


@dataclass(frozen=True)
class MatrixSetSpec:
    """A rank's matrices of one shape that a kernel chooses among: one for each of its experts, or of its heads."""

    members: list[MatrixSpec]
    fused: FusedExperts | None = None  # where a checkpoint may have them, in place of the members' own modules


def merged_outputs(modules: tuple[str, ...], axes: list[Axis]) -> list[tuple[str, Axis]]:
    """Returns the `outputs` of a matrix that computes several projections, such as queries, keys and values.

    The checkpoint has either a module for each projection, or a single module that holds them all end to end.
    """
    if len(modules) == len(axes):
        return list(zip(modules, axes, strict=True))
    (module,) = modules
    return [(module, run) for run in end_to_end(axes)]
