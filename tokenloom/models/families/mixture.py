"""What the mixtures of experts share. Each is a variation on Llama, with these functions in place of its MLP."""

from dataclasses import replace
from typing import Any

from tokenloom.models.blocks.experts import ExpertsNames, ExpertsSpec
from tokenloom.models.blocks.mlp import MlpNames, MlpSpec, activation_of
from tokenloom.models.families import llama
from tokenloom.models.router import RouterSpec

EXPERTS = ExpertsNames(norm=llama.MLP.norm, router="layers.{}.mlp.gate", experts="layers.{}.mlp.experts")


def experts_of(config: Any, router: RouterSpec, inner_size: int, **changes: Any) -> ExpertsSpec:
    """Returns experts that are each like Llama's MLP, with any of their fields changed."""
    if "activation" not in changes:
        changes["activation"] = activation_of(config, "hidden_act")
    sizes = {"hidden_size": config.hidden_size, "inner_size": inner_size, "eps": config.rms_norm_eps}
    return replace(ExpertsSpec(names=EXPERTS, router=router, **sizes), **changes)


def shared_expert_of(config: Any, module: str, inner_size: int) -> MlpSpec | None:
    """Returns the expert that every token takes, or None if it has no width."""
    gate, up, down = (f"layers.{{}}.mlp.{module}.{part}" for part in EXPERTS.parts)
    names, activation = MlpNames(norm=None, up=(gate, up), out=down), activation_of(config, "hidden_act")
    # Not Llama's MLP at another size, since a config without dense layers may have no `intermediate_size`.
    mlp = MlpSpec(names=names, hidden_size=config.hidden_size, inner_size=inner_size, activation=activation, gated=True)
    return mlp if inner_size else None
