"""Llama 2 and 3, and SmolLM."""

from typing import Any

from tokenloom.models.spec import DecoderSpec, WeightNames, activation_of, rope_of

NAMES = WeightNames(
    prefix="model.",
    embedding="embed_tokens",
    attention_norm="layers.{}.input_layernorm",
    qkv=("layers.{}.self_attn.q_proj", "layers.{}.self_attn.k_proj", "layers.{}.self_attn.v_proj"),
    attention_out="layers.{}.self_attn.o_proj",
    mlp_norm="layers.{}.post_attention_layernorm",
    mlp_in=("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
    mlp_out="layers.{}.mlp.down_proj",
    final_norm="norm",
)


def describe(config: Any) -> DecoderSpec:
    return DecoderSpec(
        names=NAMES,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        attention_scales=(config.head_dim**-0.5,) * config.num_hidden_layers,
        activation=activation_of(config, "hidden_act"),
        norm_eps=config.rms_norm_eps,
        layer_norm=False,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied_head=config.tie_word_embeddings,
        rope=rope_of(config, config.head_dim),
    )
