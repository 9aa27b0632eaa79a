"""GPT-2: learned positions, and matrices that are stored transposed."""

from dataclasses import replace
from typing import Any

from tokenloom.models.blocks.attention import AttentionNames, AttentionSpec, Heads
from tokenloom.models.blocks.base import NormSpec
from tokenloom.models.blocks.mlp import MlpNames, MlpSpec, activation_of
from tokenloom.models.spec import LayerSpec, ModelSpec, StackNames

STACK = StackNames(prefix="transformer.", embedding="wte", positions="wpe", final_norm="ln_f", is_transposed=True)
ATTENTION = AttentionNames(norm="h.{}.ln_1", qkv=("h.{}.attn.c_attn",), out="h.{}.attn.c_proj")
MLP = MlpNames(norm="h.{}.ln_2", up=("h.{}.mlp.c_fc",), out="h.{}.mlp.c_proj")


def describe(config: Any) -> ModelSpec:
    heads = Heads(config.n_head, config.n_head, config.n_embd // config.n_head)
    attention = AttentionSpec(
        names=ATTENTION, hidden_size=config.n_embd, heads=heads, has_qkv_bias=True, has_out_bias=True
    )
    mlp = MlpSpec(
        names=MLP,
        hidden_size=config.n_embd,
        inner_size=config.n_inner or 4 * config.n_embd,
        activation=activation_of(config, "activation_function"),
        has_up_bias=True,
        has_out_bias=True,
    )
    scale = heads.size**-0.5 if config.scale_attn_weights else 1.0
    divisors = range(1, config.n_layer + 1) if config.scale_attn_by_inverse_layer_idx else [1] * config.n_layer
    return ModelSpec(
        names=STACK,
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        hidden_size=config.n_embd,
        layers=tuple(LayerSpec((replace(attention, scale=scale / divisor), mlp)) for divisor in divisors),
        norm=NormSpec(config.layer_norm_epsilon, centered=True),
        tied_head=config.tie_word_embeddings,
    )
