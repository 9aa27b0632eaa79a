"""Qwen 2 and 2.5, with biased queries, keys and values; Qwen 3, with a norm on each head; and their experts."""

from dataclasses import replace
from typing import Any

from tokenloom.models.blocks.attention import AttentionSpec
from tokenloom.models.blocks.base import BlockSpec
from tokenloom.models.families import llama, mixture
from tokenloom.models.router import RouterSpec
from tokenloom.models.spec import LayerSpec, ModelSpec

GATED_SHARED_EXPERT = replace(mixture.EXPERTS, shared_gate="layers.{}.mlp.shared_expert_gate")


def describe_2(config: Any) -> ModelSpec:
    attention = llama.attention_of(config, has_qkv_bias=True)
    return llama.model_of(config, llama.layers_by_type(config, config.layer_types, attention))


def describe_3(config: Any) -> ModelSpec:
    return llama.model_of(config, llama.layers_by_type(config, config.layer_types, _attention_3(config)))


def describe_2_moe(config: Any) -> ModelSpec:
    attention = llama.attention_of(config, has_qkv_bias=config.qkv_bias)
    return _describe_moe(config, config.layer_types, attention, config.shared_expert_intermediate_size)


def describe_3_moe(config: Any) -> ModelSpec:
    layer_types = ["sliding_attention"] * config.num_hidden_layers  # the window is None unless it is in use
    return _describe_moe(config, layer_types, _attention_3(config), shared_size=0)


def experts_of(config: Any, normalizes: bool, shared_size: int) -> BlockSpec:
    """Returns Qwen's experts, with a gated shared one unless that has no width."""
    router = RouterSpec(config.num_experts, config.num_experts_per_tok, normalizes=normalizes)
    shared = mixture.shared_expert_of(config, "shared_expert", shared_size)
    names = GATED_SHARED_EXPERT if shared else mixture.EXPERTS
    return mixture.experts_of(config, router, config.moe_intermediate_size, shared=shared, names=names)


def feed_forwards(config: Any, shared_size: int) -> list[BlockSpec]:
    """Returns each layer's feed-forward block: experts in the config's sparse layers, and else an MLP."""
    mlp = llama.mlp_of(config)
    experts = experts_of(config, config.norm_topk_prob, shared_size) if config.num_experts else mlp
    return [
        mlp if number in config.mlp_only_layers or (number + 1) % config.decoder_sparse_step else experts
        for number in range(config.num_hidden_layers)
    ]


def _attention_3(config: Any) -> AttentionSpec:
    names = replace(llama.ATTENTION, head_norms=llama.HEAD_NORMS)
    return llama.attention_of(config, names=names, **llama.attention_biases(config))


def _describe_moe(config: Any, layer_types: list[str], attention: AttentionSpec, shared_size: int) -> ModelSpec:
    mixers = [replace(attention, window=llama.window_of(config, kind)) for kind in layer_types]
    return llama.model_of(config, map(LayerSpec, zip(mixers, feed_forwards(config, shared_size), strict=True)))
