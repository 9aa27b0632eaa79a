"""OPT. The 350M model norms after each block, not before, and has a narrower embedding."""

from dataclasses import replace
from typing import Any

from tokenloom.models.blocks.attention import AttentionNames, AttentionSpec, Heads
from tokenloom.models.blocks.base import NormSpec
from tokenloom.models.blocks.mlp import MlpNames, MlpSpec, activation_of
from tokenloom.models.spec import LayerSpec, ModelSpec, StackNames

STACK = StackNames(
    prefix="model.",
    embedding="decoder.embed_tokens",
    positions="decoder.embed_positions",
    final_norm="decoder.final_layer_norm",
    first_position=2,
)
FIRST_NORM, SECOND_NORM = "decoder.layers.{}.self_attn_layer_norm", "decoder.layers.{}.final_layer_norm"
ATTENTION = AttentionNames(
    norm=FIRST_NORM,
    qkv=tuple(f"decoder.layers.{{}}.self_attn.{name}_proj" for name in "qkv"),
    out="decoder.layers.{}.self_attn.out_proj",
)
MLP = MlpNames(norm=SECOND_NORM, up=("decoder.layers.{}.fc1",), out="decoder.layers.{}.fc2")


def describe(config: Any) -> ModelSpec:
    names, count = STACK, config.num_hidden_layers
    if config.do_layer_norm_before:
        layers = [_layer(config, ATTENTION, MLP)] * count
        if config._remove_final_layer_norm:
            names = replace(names, final_norm=None)
    else:  # a norm after one block is the norm before the next, and replaces the residual
        *before_layers, final_norm = None, *map(SECOND_NORM.format, range(count))
        mlp_names = replace(MLP, norm=FIRST_NORM)
        layers = [_layer(config, replace(ATTENTION, norm=norm), mlp_names) for norm in before_layers]
        names = replace(names, final_norm=final_norm)
    if is_projected := config.word_embed_proj_dim != config.hidden_size:
        names = replace(names, projections=("decoder.project_in", "decoder.project_out"))
    return ModelSpec(
        names=names,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        hidden_size=config.hidden_size,
        layers=tuple(layers),
        norm=NormSpec(
            1e-5,
            centered=True,
            is_learned=config.layer_norm_elementwise_affine,
            replaces_residual=not config.do_layer_norm_before,
        ),
        tied_head=config.tie_word_embeddings,
        embedding_size=config.word_embed_proj_dim if is_projected else None,
    )


def _layer(config: Any, attention_names: AttentionNames, mlp_names: MlpNames) -> LayerSpec:
    hidden_size, num_heads, has_bias = config.hidden_size, config.num_attention_heads, config.enable_bias
    heads = Heads(num_heads, num_heads, hidden_size // num_heads)
    attention = AttentionSpec(
        names=attention_names, hidden_size=hidden_size, heads=heads, has_qkv_bias=has_bias, has_out_bias=has_bias
    )
    mlp = MlpSpec(
        names=mlp_names,
        hidden_size=hidden_size,
        inner_size=config.ffn_dim,
        activation=activation_of(config, "activation_function"),
        has_up_bias=has_bias,
        has_out_bias=has_bias,
    )
    return LayerSpec((attention, mlp))
