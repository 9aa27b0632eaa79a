"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from dataclasses import replace
from typing import Any

from tokenloom.api.errors import ModelError
from tokenloom.kernels.interface import Activation, GateClamp
from tokenloom.models.families import llama
from tokenloom.models.families.mixture import EXPERTS, experts_of
from tokenloom.models.router import RouterSpec
from tokenloom.models.spec import LayerSpec, ModelSpec

ATTENTION = replace(llama.ATTENTION, sinks="layers.{}.self_attn")


def describe(config: Any) -> ModelSpec:
    # Older versions of transformers have these as constants.
    limit, slope = getattr(config, "swiglu_limit", 7.0), getattr(config, "swiglu_alpha", 1.702)
    if not limit > 0:
        raise ModelError(f"swiglu_limit={limit} is not supported; it must be positive")
    attention = llama.attention_of(config, names=ATTENTION, **llama.attention_biases(config))
    experts = experts_of(
        config,
        RouterSpec(config.num_local_experts, config.num_experts_per_tok),
        config.intermediate_size,
        names=replace(EXPERTS, router="layers.{}.mlp.router", is_transposed=True),
        activation=Activation.NONE,  # transformers does not apply this family's `hidden_act`
        gate_clamp=GateClamp(float(limit), float(slope)),
        has_bias=True,
    )
    windows = (llama.window_of(config, layer_type) for layer_type in config.layer_types)
    return llama.model_of(config, [LayerSpec((replace(attention, window=window), experts)) for window in windows])
