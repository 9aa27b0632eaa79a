"""Mistral and its kin: Llama with windows. Ministral 3 tempers its attention, and Mixtral has experts."""

from dataclasses import replace
from typing import Any

from tokenloom.models.blocks.tempered_attention import TemperedAttentionSpec
from tokenloom.models.families.llama import STACK, attention_of, layers_by_type, mlp_of, model_of
from tokenloom.models.families.mixture import EXPERTS, experts_of
from tokenloom.models.router import RouterSpec
from tokenloom.models.spec import LayerSpec, ModelSpec

MIXTRAL_STACK = replace(STACK, renamings=((".mlp.", ".block_sparse_moe."),))
MIXTRAL_EXPERTS = replace(EXPERTS, parts=("w1", "w3", "w2"))


def describe(config: Any) -> ModelSpec:
    # transformers takes a config that lists its layers' types for a Ministral, in which only some have the window.
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return model_of(config, layers_by_type(config, layer_types, attention_of(config)))


def describe_ministral_3(config: Any) -> ModelSpec:
    rope, tempering = config.rope_parameters, {}
    if beta := rope.get("llama_4_scaling_beta"):
        tempering = {"kind": TemperedAttentionSpec, "beta": beta, "period": rope["original_max_position_embeddings"]}
    layer = LayerSpec((attention_of(config, window=config.sliding_window, **tempering), mlp_of(config)))
    return model_of(config, [layer] * config.num_hidden_layers)


def describe_mixtral(config: Any) -> ModelSpec:
    router = RouterSpec(config.num_local_experts, config.num_experts_per_tok)
    experts = experts_of(config, router, config.intermediate_size, names=MIXTRAL_EXPERTS)
    layer = LayerSpec((attention_of(config, window=config.sliding_window), experts))
    return model_of(config, [layer] * config.num_hidden_layers, names=MIXTRAL_STACK)
