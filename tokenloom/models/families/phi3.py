"""Phi 3, 3.5 and 4: Llama with merged matrices, and often LongRoPE."""

from dataclasses import replace
from typing import Any

from tokenloom.models.families import llama
from tokenloom.models.spec import LayerSpec, ModelSpec

ATTENTION = replace(llama.ATTENTION, qkv=("layers.{}.self_attn.qkv_proj",))
MLP = replace(llama.MLP, up=("layers.{}.mlp.gate_up_proj",))


def describe(config: Any) -> ModelSpec:
    attention = llama.attention_of(config, has_partial_rope=True, names=ATTENTION, window=config.sliding_window)
    layer = LayerSpec((attention, llama.mlp_of(config, names=MLP)))
    return llama.model_of(config, [layer] * config.num_hidden_layers)
