"""BLOOM: ALiBi, and a norm on the embedding."""

from typing import Any

from tokenloom.kernels.interface import Activation
from tokenloom.models.positions import alibi_slopes
from tokenloom.models.spec import ATTENTION, MLP, LayerSpec, ModelSpec, NormSpec, WeightNames

NAMES = WeightNames(
    prefix="transformer.",
    embedding="word_embeddings",
    embedding_norm="word_embeddings_layernorm",
    attention_norm="h.{}.input_layernorm",
    qkv=("h.{}.self_attention.query_key_value",),
    attention_out="h.{}.self_attention.dense",
    mlp_norm="h.{}.post_attention_layernorm",
    mlp_in=("h.{}.mlp.dense_h_to_4h",),
    mlp_out="h.{}.mlp.dense_4h_to_h",
    final_norm="ln_f",
    qkv_by_head=True,
)


def describe(config: Any) -> ModelSpec:
    head_size, replaces_residual = config.hidden_size // config.n_head, config.apply_residual_connection_post_layernorm
    drops_biases = config.slow_but_exact and config.pretraining_tp > 1  # as transformers' sliced products do
    return ModelSpec(
        names=NAMES,
        vocab_size=config.vocab_size,
        max_positions=None,
        hidden_size=config.hidden_size,
        mlp_size=4 * config.hidden_size,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_size=head_size,
        layers=(LayerSpec(head_size**-0.5),) * config.n_layer,
        activation=Activation.GELU_TANH,
        norm=NormSpec(config.layer_norm_epsilon, centered=True, replaces_residual=replaces_residual),
        tied_head=config.tie_word_embeddings,
        biased=frozenset({"qkv", "mlp_in"}) if drops_biases else ATTENTION | MLP,
        alibi_slopes=alibi_slopes(config.n_head),
    )
