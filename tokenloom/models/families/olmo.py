"""OLMo 2 and 3: norms on the updates and not on the inputs, and on all queries and keys. OLMo 3 adds windows."""

from dataclasses import replace
from typing import Any

from tokenloom.models.blocks.normed_attention import NormedAttentionSpec
from tokenloom.models.families import llama
from tokenloom.models.positions import Rope
from tokenloom.models.spec import LayerSpec, ModelSpec

ATTENTION = replace(llama.ATTENTION, norm=None, update_norm="layers.{}.post_attention_layernorm")
MLP = replace(llama.MLP, norm=None, update_norm="layers.{}.post_feedforward_layernorm")


def describe_2(config: Any) -> ModelSpec:
    return llama.model_of(config, [_layer(config)] * config.num_hidden_layers)


def describe_3(config: Any) -> ModelSpec:
    size = llama.head_size_of(config)
    layers = {
        kind: _layer(config, window=llama.window_of(config, kind), rope=Rope.of(config, size, layer_type=kind))
        for kind in set(config.layer_types)
    }
    return llama.model_of(config, [layers[kind] for kind in config.layer_types])


def _layer(config: Any, **changes: Any) -> LayerSpec:
    changes |= {"names": ATTENTION, "norms": llama.HEAD_NORMS, "eps": config.rms_norm_eps}
    attention = llama.attention_of(config, kind=NormedAttentionSpec, **llama.attention_biases(config), **changes)
    return LayerSpec((attention, llama.mlp_of(config, names=MLP)))
