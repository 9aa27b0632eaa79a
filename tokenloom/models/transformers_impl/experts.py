"""Runs a module of experts with the kernels that group tokens by expert, in place of its own loop over them.

That is done for the plainest kind in transformers' experts interface: gated MLPs without biases. The model's own router
still chooses. Any other kind keeps its loop, with one product for each chosen expert.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenloom.kernels.formats import StoredMatrix, WeightFormat
from tokenloom.kernels.interface import NO_EXPERT, Activation, Kernels, MatrixSet, Routing
from tokenloom.models.blocks.uses import ExpertsUse
from tokenloom.models.matrix import MatrixSpec
from tokenloom.models.router import RouterSpec
from tokenloom.models.split import whole
from tokenloom.models.transformers_impl.shortcuts import gate_activation
from tokenloom.models.transformers_impl.weights import Use, Weight

# What the interface says of a module, with the values of the plainest kind.
PLAIN = {"has_gate": True, "is_concatenated": True, "has_bias": False, "is_transposed": False}


@dataclass(frozen=True)
class Experts:
    """A module whose `forward` takes the tokens, the numbers of their experts, and those experts' weights."""

    module: Any
    up: Weight  # [experts, gate and up outputs, inputs]
    down: Weight
    activation: Activation

    @classmethod
    def of(cls, module: Any) -> "Experts | None":
        """Returns None for a module of any other kind."""
        if any(getattr(module, name, None) != value for name, value in PLAIN.items()):
            return None
        up, down = module.gate_up_proj, module.down_proj
        is_plain = all(isinstance(each, Weight) and each.uses == {Use.PRODUCT} for each in (up, down))
        if not is_plain or getattr(module, "has_post_expert_norm", False) or [*module.parameters(), *module.buffers()]:
            return None
        activation = gate_activation(lambda gate, up: module._apply_gate(torch.cat([gate, up], -1)), down.shape[2])
        return None if activation is None else cls(module, up, down, activation)

    @property
    def use(self) -> ExpertsUse:
        count, size, inner_size = self.down.shape
        up = MatrixSpec([(self.up.name, whole(2 * inner_size))], whole(size), activation=self.activation, gated=True)
        down = MatrixSpec([(self.down.name, whole(size))], whole(inner_size))
        top_k = min(count, getattr(self.module.config, "num_experts_per_tok", None) or 2)
        return ExpertsUse(RouterSpec(count, top_k), range(count), up, down, adds=False)

    def pack(self, kernels: Kernels, format: WeightFormat | None) -> None:
        """Packs the experts, and gives the module a `forward` that runs them."""

        def pack_set(weight: Weight, activation: Activation, gated: bool) -> MatrixSet:
            stored = (StoredMatrix.from_floats(each, format) for each in weight.drop())
            return kernels.make_set([kernels.pack(each, None, activation, gated) for each in stored])

        sets = pack_set(self.up, self.activation, True), pack_set(self.down, Activation.NONE, False)
        self.module.forward = partial(_mix, kernels, *sets)


def _mix(
    kernels: Kernels, up: MatrixSet, down: MatrixSet, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    x = hidden_states.to(kernels.dtype).contiguous()
    assert x.shape == (len(top_k_index), up.members[0].shape[1])  # the kernels trust it
    numbers, order = top_k_index.sort(dim=1)
    numbers = numbers.masked_fill(numbers >= len(up.members), NO_EXPERT)  # transformers' way of choosing none
    routing = Routing(numbers.int().contiguous(), top_k_weights.gather(1, order).float().contiguous())
    kernels.mix_experts(x, routing, up, down, out := torch.empty_like(x), adds=False)
    return out.float()
