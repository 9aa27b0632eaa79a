"""Describes the rule by which a token chooses its experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.kernels.interface import Router


@dataclass(frozen=True)
class RouterSpec:
    """A `Router` without its weights, for all ranks."""

    num_experts: int
    top_k: int
    normalizes: bool = True
    uses_sigmoid: bool = False  # such a router has a choice bias
    num_groups: int = 1
    top_groups: int = 1
    factor: float = 1.0  # of all experts' weights
    has_learned_factors: bool = False

    def __post_init__(self) -> None:
        count, groups = self.num_experts, self.num_groups
        if not 1 <= self.top_groups <= groups:
            raise ModelError(f"topk_group={self.top_groups} must be from 1 to n_group={groups}")
        if count % groups or (groups > 1 and count < 2 * groups):
            raise ModelError(f"n_group={groups} does not divide the {count} experts into groups of two or more")
        if not 1 <= self.top_k <= (available := count // groups * self.top_groups):
            raise ModelError(f"num_experts_per_tok={self.top_k}, but a token has {available} experts to choose from")

    def build(self, held: range, device: torch.device, choice_bias: Tensor | None, factors: Tensor | None) -> Router:
        """Returns the router of a rank that holds these experts."""
        if self.factor != 1:
            factors = self.factor * (torch.ones(self.num_experts, device=device) if factors is None else factors)
        rule = self.uses_sigmoid, self.normalizes, factors, choice_bias, self.num_groups, self.top_groups
        return Router(self.top_k, held, *rule)
