"""Phi 3, 3.5 and 4: Llama with merged matrices, and often LongRoPE."""

from dataclasses import replace
from typing import Any

from tokenloom.models.families import llama
from tokenloom.models.spec import ModelSpec

NAMES = replace(llama.NAMES, qkv=("layers.{}.self_attn.qkv_proj",), mlp_in=("layers.{}.mlp.gate_up_proj",))


def describe(config: Any) -> ModelSpec:
    windows = [config.sliding_window] * config.num_hidden_layers
    return llama.like_llama(config, windows, has_partial_rope=True, names=NAMES)
