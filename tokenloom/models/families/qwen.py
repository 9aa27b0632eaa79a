"""Qwen 2 and 2.5, with biased queries, keys and values; Qwen 3, with a norm on each head; and their experts."""

from dataclasses import replace
from typing import Any

from tokenloom.models.blocks.attention import AttentionSpec
from tokenloom.models.families import llama
from tokenloom.models.families.mixture import EXPERTS, experts_of, shared_expert_of
from tokenloom.models.router import RouterSpec
from tokenloom.models.spec import LayerSpec, ModelSpec

GATED_SHARED_EXPERT = replace(EXPERTS, shared_gate="layers.{}.mlp.shared_expert_gate")


def describe_2(config: Any) -> ModelSpec:
    attention = llama.attention_of(config, has_qkv_bias=True)
    return llama.model_of(config, llama.layers_by_type(config, config.layer_types, attention))


def describe_3(config: Any) -> ModelSpec:
    return llama.model_of(config, llama.layers_by_type(config, config.layer_types, _attention_3(config)))


def describe_2_moe(config: Any) -> ModelSpec:
    layers = llama.layers_by_type(config, config.layer_types, llama.attention_of(config, has_qkv_bias=config.qkv_bias))
    shared = shared_expert_of(config, "shared_expert", config.shared_expert_intermediate_size)
    return _with_experts(config, layers, shared=shared, names=GATED_SHARED_EXPERT if shared else EXPERTS)


def describe_3_moe(config: Any) -> ModelSpec:
    layer_types = ["sliding_attention"] * config.num_hidden_layers  # the window is None unless it is in use
    return _with_experts(config, llama.layers_by_type(config, layer_types, _attention_3(config)))


def _attention_3(config: Any) -> AttentionSpec:
    names = replace(llama.ATTENTION, head_norms=llama.HEAD_NORMS)
    return llama.attention_of(config, names=names, **llama.attention_biases(config))


def _with_experts(config: Any, layers: list[LayerSpec], **changes: Any) -> ModelSpec:
    """Returns the model in which the config's sparse layers have experts in place of their MLP."""
    if config.num_experts:
        router = RouterSpec(config.num_experts, config.num_experts_per_tok, normalizes=config.norm_topk_prob)
        experts = experts_of(config, router, config.moe_intermediate_size, **changes)
        for number, layer in enumerate(layers):
            if number not in config.mlp_only_layers and (number + 1) % config.decoder_sparse_step == 0:
                layers[number] = LayerSpec((layer.blocks[0], experts))
    return llama.model_of(config, layers)
