"""Gemma 1, 2 and the text-only 3. The last two have norms on both sides of each block, and windows on most layers."""

from dataclasses import replace
from typing import Any

from tokenloom.models.blocks.base import NormSpec
from tokenloom.models.families import llama
from tokenloom.models.positions import Rope
from tokenloom.models.spec import LayerSpec, ModelSpec

ATTENTION = replace(llama.ATTENTION, update_norm="layers.{}.post_attention_layernorm")
MLP = replace(llama.MLP, norm="layers.{}.pre_feedforward_layernorm", update_norm="layers.{}.post_feedforward_layernorm")


def describe_1(config: Any) -> ModelSpec:
    layer = LayerSpec((llama.attention_of(config, **llama.attention_biases(config)), llama.mlp_of(config)))
    return _model_of(config, [layer] * config.num_hidden_layers)


def describe_2(config: Any) -> ModelSpec:
    ropes = dict.fromkeys(config.layer_types, Rope.of(config, config.head_dim))
    return _describe(config, ropes, names=ATTENTION, soft_cap=config.attn_logit_softcapping)


def describe_3(config: Any) -> ModelSpec:
    # transformers does not apply this family's `attn_logit_softcapping`.
    ropes = {kind: Rope.of(config, config.head_dim, layer_type=kind) for kind in set(config.layer_types)}
    return _describe(config, ropes, names=replace(ATTENTION, head_norms=llama.HEAD_NORMS))


def _describe(config: Any, ropes: dict[str, Rope], **attention_fields: Any) -> ModelSpec:
    attentions = {
        layer_type: llama.attention_of(
            config,
            rope=rope,
            scale=config.query_pre_attn_scalar**-0.5,
            window=llama.window_of(config, layer_type),
            **llama.attention_biases(config),
            **attention_fields,
        )
        for layer_type, rope in ropes.items()
    }
    mlp = llama.mlp_of(config, "hidden_activation", names=MLP)
    layers = [LayerSpec((attentions[layer_type], mlp)) for layer_type in config.layer_types]
    return _model_of(config, layers, logit_cap=config.final_logit_softcapping)


def _model_of(config: Any, layers: list[LayerSpec], **changes: Any) -> ModelSpec:
    norm = NormSpec(config.rms_norm_eps, gain_offset=1.0)
    return llama.model_of(config, layers, norm=norm, embedding_scale=config.hidden_size**0.5, **changes)
