"""Mistral: Llama with a window on every layer."""

from typing import Any

from tokenloom.models.families.llama import like_llama
from tokenloom.models.spec import ModelSpec


def describe(config: Any) -> ModelSpec:
    # transformers takes a config that lists its layers' types for a Ministral, in which only some have the window.
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return like_llama(config, [config.sliding_window if kind == "sliding_attention" else None for kind in kinds])
