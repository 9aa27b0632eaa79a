"""Mistral: Llama with a window on every layer."""

from typing import Any

from tokenloom.models.families.llama import attention_of, layers_by_type, model_of
from tokenloom.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    # transformers takes a config that lists its layers' types for a Ministral, in which only some have the window.
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return model_of(config, layers_by_type(config, layer_types, attention_of(config)))
