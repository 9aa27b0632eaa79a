"""GPT-NeoX and Pythia: RoPE on a part of each head, and usually attention and the MLP in parallel."""

from typing import Any

from tokenloom.models.blocks.attention import AttentionNames, AttentionSpec, Heads
from tokenloom.models.blocks.base import NormSpec
from tokenloom.models.blocks.mlp import MlpNames, MlpSpec, activation_of
from tokenloom.models.positions import Rope
from tokenloom.models.spec import LayerSpec, ModelSpec, StackNames

STACK = StackNames(
    prefix="gpt_neox.",
    embedding="embed_in",
    final_norm="final_layer_norm",
    head="embed_out",
    aliases={"embed_out": ("lm_head",)},
)
ATTENTION = AttentionNames(
    norm="layers.{}.input_layernorm",
    qkv=("layers.{}.attention.query_key_value",),
    out="layers.{}.attention.dense",
    is_qkv_by_head=True,
)
MLP = MlpNames(
    norm="layers.{}.post_attention_layernorm", up=("layers.{}.mlp.dense_h_to_4h",), out="layers.{}.mlp.dense_4h_to_h"
)


def describe(config: Any) -> ModelSpec:
    num_heads = config.num_attention_heads
    heads = Heads(num_heads, num_heads, config.hidden_size // num_heads)
    attention = AttentionSpec(
        names=ATTENTION,
        hidden_size=config.hidden_size,
        heads=heads,
        rope=Rope.of(config, heads.size, is_partial=True),
        has_qkv_bias=config.attention_bias,
        has_out_bias=config.attention_bias,
    )
    mlp = MlpSpec(
        names=MLP,
        hidden_size=config.hidden_size,
        inner_size=config.intermediate_size,
        activation=activation_of(config, "hidden_act"),
        has_up_bias=True,
        has_out_bias=True,
    )
    return ModelSpec(
        names=STACK,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        hidden_size=config.hidden_size,
        layers=(LayerSpec((attention, mlp), is_parallel=config.use_parallel_residual),) * config.num_hidden_layers,
        norm=NormSpec(config.layer_norm_eps, centered=True),
        tied_head=config.tie_word_embeddings,
    )
