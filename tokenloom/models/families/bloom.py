"""BLOOM: ALiBi, and a norm on the embedding."""

from typing import Any

from tokenloom.kernels.interface import Activation
from tokenloom.models.blocks.attention import AttentionNames, AttentionSpec, Heads
from tokenloom.models.blocks.base import NormSpec
from tokenloom.models.blocks.mlp import MlpNames, MlpSpec
from tokenloom.models.spec import LayerSpec, ModelSpec, StackNames

STACK = StackNames(
    prefix="transformer.", embedding="word_embeddings", embedding_norm="word_embeddings_layernorm", final_norm="ln_f"
)
ATTENTION = AttentionNames(
    norm="h.{}.input_layernorm",
    qkv=("h.{}.self_attention.query_key_value",),
    out="h.{}.self_attention.dense",
    is_qkv_by_head=True,
)
MLP = MlpNames(norm="h.{}.post_attention_layernorm", up=("h.{}.mlp.dense_h_to_4h",), out="h.{}.mlp.dense_4h_to_h")


def describe(config: Any) -> ModelSpec:
    hidden_size, replaces_residual = config.hidden_size, config.apply_residual_connection_post_layernorm
    has_out_bias = not (config.slow_but_exact and config.pretraining_tp > 1)  # transformers' sliced products drop it
    attention = AttentionSpec(
        names=ATTENTION,
        hidden_size=hidden_size,
        heads=Heads(config.n_head, config.n_head, hidden_size // config.n_head),
        has_alibi=True,
        has_qkv_bias=True,
        has_out_bias=has_out_bias,
    )
    mlp = MlpSpec(
        names=MLP,
        hidden_size=hidden_size,
        inner_size=4 * hidden_size,
        activation=Activation.GELU_TANH,
        has_up_bias=True,
        has_out_bias=has_out_bias,
    )
    return ModelSpec(
        names=STACK,
        vocab_size=config.vocab_size,
        max_positions=None,
        hidden_size=hidden_size,
        layers=(LayerSpec((attention, mlp)),) * config.n_layer,
        norm=NormSpec(config.layer_norm_epsilon, centered=True, replaces_residual=replaces_residual),
        tied_head=config.tie_word_embeddings,
    )
