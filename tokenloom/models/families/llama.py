"""Llama 2 and 3, and SmolLM. Most newer families are variations on it."""

from typing import Any

from tokenloom.models.positions import Rope
from tokenloom.models.spec import ATTENTION, MLP, LayerSpec, ModelSpec, NormSpec, WeightNames, activation_of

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
HEAD_NORMS = "layers.{}.self_attn.q_norm", "layers.{}.self_attn.k_norm"


def describe(config: Any) -> ModelSpec:
    return like_llama(config, biased=attention_biases(config) | (MLP if config.mlp_bias else set()))


def like_llama(
    config: Any,
    windows: list[int | None] | None = None,
    activation_field: str = "hidden_act",
    has_partial_rope: bool = False,
    **changes: Any,
) -> ModelSpec:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if "layers" not in changes:
        rope = Rope.of(config, head_size, is_partial=has_partial_rope)
        windows = windows or [None] * config.num_hidden_layers
        changes["layers"] = tuple(LayerSpec(head_size**-0.5, rope, window) for window in windows)
    changes = {"names": NAMES, "norm": NormSpec(config.rms_norm_eps), **changes}
    return ModelSpec(
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=head_size,
        activation=activation_of(config, activation_field),
        tied_head=config.tie_word_embeddings,
        gated=True,
        **changes,
    )


def attention_biases(config: Any) -> frozenset[str]:
    return ATTENTION if config.attention_bias else frozenset()


def windows_by_type(config: Any) -> list[int | None]:
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]
