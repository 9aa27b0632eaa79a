"""Granite, dense or with experts: Llama with four multipliers."""

from dataclasses import replace
from typing import Any

from tokenloom.api.errors import ModelError
from tokenloom.models.blocks.base import BlockSpec, NormSpec
from tokenloom.models.families import llama
from tokenloom.models.families.mixture import EXPERTS, experts_of
from tokenloom.models.router import RouterSpec
from tokenloom.models.spec import LayerSpec, ModelSpec

MOE_EXPERTS = replace(EXPERTS, router="layers.{}.block_sparse_moe.router", experts="layers.{}.block_sparse_moe.experts")
MOE_RENAMINGS = (
    ("router.weight", "router.layer.weight"),
    ("experts.gate_up_proj", "input_linear.weight"),
    ("experts.down_proj", "output_linear.weight"),
)


def describe(config: Any) -> ModelSpec:
    return _describe(config, llama.mlp_of(config, **llama.mlp_biases(config)))


def describe_moe(config: Any) -> ModelSpec:
    router = RouterSpec(config.num_local_experts, config.num_experts_per_tok)
    model = _describe(config, experts_of(config, router, config.intermediate_size, names=MOE_EXPERTS))
    return replace(model, names=replace(model.names, renamings=MOE_RENAMINGS))


def _describe(config: Any, feed_forward: BlockSpec) -> ModelSpec:
    # The residual is kept divided by the updates' multiplier, so they need none. Only norms read it, and those give
    # the same result once their epsilon is divided by the square.
    if not (multiplier := config.residual_multiplier) > 0:
        raise ModelError(f"residual_multiplier={multiplier} is not supported; it must be positive")
    attention = llama.attention_of(config, scale=float(config.attention_multiplier), **llama.attention_biases(config))
    return llama.model_of(
        config,
        [LayerSpec((attention, feed_forward))] * config.num_hidden_layers,
        norm=NormSpec(config.rms_norm_eps / multiplier**2),
        embedding_scale=config.embedding_multiplier / multiplier,
        output_scale=1 / config.logits_scaling,
    )
