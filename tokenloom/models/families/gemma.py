"""Gemma 2, and the text-only Gemma 3: norms on both sides of each sublayer, and windows on most layers."""

from dataclasses import replace
from typing import Any

from tokenloom.models.families import llama
from tokenloom.models.positions import Rope
from tokenloom.models.spec import LayerSpec, ModelSpec, NormSpec

NAMES = replace(
    llama.NAMES,
    mlp_norm="layers.{}.pre_feedforward_layernorm",
    update_norms=("layers.{}.post_attention_layernorm", "layers.{}.post_feedforward_layernorm"),
)


def describe_2(config: Any) -> ModelSpec:
    ropes = dict.fromkeys(config.layer_types, Rope.of(config, config.head_dim))
    return _describe(config, ropes, names=NAMES, attention_cap=config.attn_logit_softcapping)


def describe_3(config: Any) -> ModelSpec:
    """transformers does not apply this family's `attn_logit_softcapping`."""
    ropes = {kind: Rope.of(config, config.head_dim, layer_type=kind) for kind in set(config.layer_types)}
    return _describe(config, ropes, names=replace(NAMES, head_norms=llama.HEAD_NORMS))


def _describe(config: Any, ropes: dict[str, Rope], **changes: Any) -> ModelSpec:
    layers = zip(config.layer_types, llama.windows_by_type(config), strict=True)
    return llama.like_llama(
        config,
        activation_field="hidden_activation",
        layers=tuple(LayerSpec(config.query_pre_attn_scalar**-0.5, ropes[kind], window) for kind, window in layers),
        norm=NormSpec(config.rms_norm_eps, gain_offset=1.0),
        biased=llama.attention_biases(config),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        **changes,
    )
