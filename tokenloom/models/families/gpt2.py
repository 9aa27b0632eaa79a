"""GPT-2."""

from typing import Any

from tokenloom.models.spec import ATTENTION, MLP, LayerSpec, ModelSpec, NormSpec, WeightNames, activation_of

NAMES = WeightNames(
    prefix="transformer.",
    embedding="wte",
    positions="wpe",
    attention_norm="h.{}.ln_1",
    qkv=("h.{}.attn.c_attn",),
    attention_out="h.{}.attn.c_proj",
    mlp_norm="h.{}.ln_2",
    mlp_in=("h.{}.mlp.c_fc",),
    mlp_out="h.{}.mlp.c_proj",
    final_norm="ln_f",
    transposed=True,
)


def describe(config: Any) -> ModelSpec:
    head_size = config.n_embd // config.n_head
    scale = head_size**-0.5 if config.scale_attn_weights else 1.0
    by_layer = config.scale_attn_by_inverse_layer_idx
    return ModelSpec(
        names=NAMES,
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        hidden_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_size=head_size,
        layers=tuple(LayerSpec(scale / (layer + 1) if by_layer else scale) for layer in range(config.n_layer)),
        activation=activation_of(config, "activation_function"),
        norm=NormSpec(config.layer_norm_epsilon, centered=True),
        biased=ATTENTION | MLP,
        tied_head=config.tie_word_embeddings,
    )
