"""Qwen3-Next and Qwen 3.5: Gated DeltaNet in most layers, and attention with a gate in the rest."""

from dataclasses import replace
from typing import Any

from tokenloom.models.blocks.base import BlockSpec, NormSpec
from tokenloom.models.blocks.convolution import Taps
from tokenloom.models.blocks.delta_net import DeltaNetSpec
from tokenloom.models.blocks.gated_attention import GatedAttentionSpec
from tokenloom.models.blocks.mlp import activation_of
from tokenloom.models.blocks.recurrent import RecurrentNames
from tokenloom.models.families import llama, qwen
from tokenloom.models.spec import LayerSpec, ModelSpec

# A text model may be read from the files of a multimodal one. `mtp` predicts further tokens, as drafts.
STACK = replace(llama.STACK, other_prefixes=("model.language_model.",), unread=frozenset({"mtp", "visual"}))
DELTA_NET = RecurrentNames(norm=llama.ATTENTION.norm, owner="layers.{}.linear_attn")


def describe_3_5(config: Any) -> ModelSpec:
    return _describe(config, [llama.mlp_of(config)] * config.num_hidden_layers)


def describe_3_5_moe(config: Any) -> ModelSpec:
    experts = qwen.experts_of(config, normalizes=True, shared_size=config.shared_expert_intermediate_size)
    return _describe(config, [experts] * config.num_hidden_layers)


def describe_next(config: Any) -> ModelSpec:
    return _describe(config, qwen.feed_forwards(config, config.shared_expert_intermediate_size), is_by_key_head=True)


def _describe(config: Any, feed_forwards: list[BlockSpec], is_by_key_head: bool = False) -> ModelSpec:
    activation = activation_of(config, "hidden_act")
    delta_net = DeltaNetSpec(
        names=DELTA_NET,
        hidden_size=config.hidden_size,
        num_heads=config.linear_num_value_heads,
        num_key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        taps=Taps(f"{DELTA_NET.owner}.conv1d", config.linear_conv_kernel_dim, activation=activation),
        eps=config.rms_norm_eps,
        is_by_key_head=is_by_key_head,
    )
    names = replace(llama.ATTENTION, head_norms=llama.HEAD_NORMS)
    attention = llama.attention_of(config, True, GatedAttentionSpec, names=names, **llama.attention_biases(config))
    mixers = llama.by_layer_type(config, linear_attention=delta_net, full_attention=attention)
    layers = map(LayerSpec, zip(mixers, feed_forwards, strict=True))
    return llama.model_of(config, layers, names=STACK, norm=NormSpec(config.rms_norm_eps, gain_offset=1.0))
