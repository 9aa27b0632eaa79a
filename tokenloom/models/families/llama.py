"""Llama 2 and 3, and SmolLM. Most newer families are variations on it, and reuse the functions here."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tokenloom.api.errors import ModelError
from tokenloom.models.blocks.attention import AttentionNames, AttentionSpec, Heads
from tokenloom.models.blocks.base import BlockSpec, NormSpec
from tokenloom.models.blocks.mlp import MlpNames, MlpSpec, activation_of
from tokenloom.models.positions import Rope
from tokenloom.models.spec import LayerSpec, ModelSpec, StackNames

STACK = StackNames(prefix="model.", embedding="embed_tokens", final_norm="norm")
ATTENTION = AttentionNames(
    norm="layers.{}.input_layernorm",
    qkv=("layers.{}.self_attn.q_proj", "layers.{}.self_attn.k_proj", "layers.{}.self_attn.v_proj"),
    out="layers.{}.self_attn.o_proj",
)
MLP = MlpNames(
    norm="layers.{}.post_attention_layernorm",
    up=("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
    out="layers.{}.mlp.down_proj",
)
HEAD_NORMS = "layers.{}.self_attn.q_norm", "layers.{}.self_attn.k_norm"


def describe(config: Any) -> ModelSpec:
    layer = LayerSpec((attention_of(config, **attention_biases(config)), mlp_of(config, **mlp_biases(config))))
    return model_of(config, [layer] * config.num_hidden_layers)


def attention_biases(config: Any) -> dict[str, Any]:
    return {"has_qkv_bias": config.attention_bias, "has_out_bias": config.attention_bias}


def mlp_biases(config: Any) -> dict[str, Any]:
    return {"has_up_bias": config.mlp_bias, "has_out_bias": config.mlp_bias}


def head_size_of(config: Any) -> int:
    size: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return size


def attention_of(
    config: Any, has_partial_rope: bool = False, kind: type[AttentionSpec] = AttentionSpec, **changes: Any
) -> AttentionSpec:
    """Returns Llama's attention at the config's sizes, or another `kind` of it, with any of its fields changed."""
    head_size = head_size_of(config)
    if "rope" not in changes:
        changes["rope"] = Rope.of(config, head_size, is_partial=has_partial_rope)
    heads = Heads(config.num_attention_heads, config.num_key_value_heads, head_size)
    return kind(**{"names": ATTENTION, "hidden_size": config.hidden_size, "heads": heads} | changes)


def mlp_of(config: Any, activation_field: str = "hidden_act", **changes: Any) -> MlpSpec:
    """Returns Llama's gated MLP at the config's sizes, with any of its fields changed."""
    mlp = MlpSpec(
        names=MLP,
        hidden_size=config.hidden_size,
        inner_size=config.intermediate_size,
        activation=activation_of(config, activation_field),
        gated=True,
    )
    return replace(mlp, **changes)


def model_of(config: Any, layers: Iterable[LayerSpec], **changes: Any) -> ModelSpec:
    """Returns these layers with Llama's embedding, norms and head, and with any of the model's fields changed."""
    model = ModelSpec(
        names=STACK,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        hidden_size=config.hidden_size,
        layers=tuple(layers),
        norm=changes.pop("norm", None) or NormSpec(config.rms_norm_eps),
        tied_head=config.tie_word_embeddings,
    )
    return replace(model, **changes)


def layers_by_type(config: Any, layer_types: list[str], attention: AttentionSpec) -> list[LayerSpec]:
    """Returns layers of this attention and Llama's MLP, of which the sliding ones have the config's window."""
    mlp = mlp_of(config)
    return [LayerSpec((replace(attention, window=window_of(config, kind)), mlp)) for kind in layer_types]


def by_layer_type(config: Any, **blocks: BlockSpec) -> list[BlockSpec]:
    """Returns the block of each layer, given the one for each of the `layer_types` that the family has."""
    if config.layer_types is None:
        raise ModelError("layer_types=None, but it must list the type of each layer")
    if unknown := [kind for kind in config.layer_types if kind not in blocks]:
        raise ModelError(f"layer_types has {unknown[0]!r}, which is not supported; these are: {', '.join(blocks)}")
    return [blocks[kind] for kind in config.layer_types]


def window_of(config: Any, layer_type: str) -> int | None:
    if layer_type not in ("full_attention", "sliding_attention"):
        raise ModelError(f"layer_types has {layer_type!r}, which is not supported")
    return config.sliding_window if layer_type == "sliding_attention" else None
