"""GPT-NeoX, Pythia and their kin."""

from typing import Any

from tokenloom.models.positions import Rope
from tokenloom.models.spec import ATTENTION, MLP, LayerSpec, ModelSpec, NormSpec, WeightNames, activation_of

NAMES = WeightNames(
    prefix="gpt_neox.",
    embedding="embed_in",
    attention_norm="layers.{}.input_layernorm",
    qkv=("layers.{}.attention.query_key_value",),
    attention_out="layers.{}.attention.dense",
    mlp_norm="layers.{}.post_attention_layernorm",
    mlp_in=("layers.{}.mlp.dense_h_to_4h",),
    mlp_out="layers.{}.mlp.dense_4h_to_h",
    final_norm="final_layer_norm",
    head="embed_out",
    aliases={"embed_out": ("lm_head",)},
    qkv_by_head=True,
)


def describe(config: Any) -> ModelSpec:
    head_size = config.hidden_size // config.num_attention_heads
    return ModelSpec(
        names=NAMES,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_size=head_size,
        layers=(LayerSpec(head_size**-0.5, Rope.of(config, head_size, is_partial=True)),) * config.num_hidden_layers,
        activation=activation_of(config, "hidden_act"),
        norm=NormSpec(config.layer_norm_eps, centered=True),
        tied_head=config.tie_word_embeddings,
        biased=MLP | ATTENTION if config.attention_bias else MLP,
        is_parallel=config.use_parallel_residual,
    )
