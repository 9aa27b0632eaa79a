"""SmolLM3: Llama in which some layers have no RoPE."""

from dataclasses import replace
from typing import Any

from tokenloom.models.families import llama
from tokenloom.models.spec import LayerSpec, ModelSpec


def describe(config: Any) -> ModelSpec:
    attention = llama.attention_of(config, **llama.attention_biases(config))
    mlp, layers = llama.mlp_of(config, **llama.mlp_biases(config)), []
    for number, layer_type in enumerate(config.layer_types):
        rope = attention.rope if config.no_rope_layers[number] else None  # in spite of its name, 1 means RoPE
        layers.append(LayerSpec((replace(attention, rope=rope, window=llama.window_of(config, layer_type)), mlp)))
    return llama.model_of(config, layers)
