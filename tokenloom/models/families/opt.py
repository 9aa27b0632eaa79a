"""OPT. The 350M model norms after each sublayer, and has a narrower embedding."""

from dataclasses import replace
from typing import Any

from tokenloom.models.spec import ATTENTION, MLP, LayerSpec, ModelSpec, NormSpec, WeightNames, activation_of

FIRST_NORM, SECOND_NORM = "decoder.layers.{}.self_attn_layer_norm", "decoder.layers.{}.final_layer_norm"
NAMES = WeightNames(
    prefix="model.",
    embedding="decoder.embed_tokens",
    positions="decoder.embed_positions",
    attention_norm=FIRST_NORM,
    qkv=tuple(f"decoder.layers.{{}}.self_attn.{name}_proj" for name in "qkv"),
    attention_out="decoder.layers.{}.self_attn.out_proj",
    mlp_norm=SECOND_NORM,
    mlp_in=("decoder.layers.{}.fc1",),
    mlp_out="decoder.layers.{}.fc2",
    final_norm="decoder.final_layer_norm",
    first_position=2,
)


def describe(config: Any) -> ModelSpec:
    names, norm = NAMES, NormSpec(1e-5, centered=True, is_learned=config.layer_norm_elementwise_affine)
    if not config.do_layer_norm_before:
        last = SECOND_NORM.format(config.num_hidden_layers - 1)
        names = replace(names, attention_norm=SECOND_NORM, mlp_norm=FIRST_NORM, final_norm=last)
        norm = replace(norm, replaces_residual=True, comes_after=True)
    elif config._remove_final_layer_norm:
        names = replace(names, final_norm=None)
    if is_projected := config.word_embed_proj_dim != config.hidden_size:
        names = replace(names, projections=("decoder.project_in", "decoder.project_out"))
    head_size = config.hidden_size // config.num_attention_heads
    return ModelSpec(
        names=names,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        hidden_size=config.hidden_size,
        mlp_size=config.ffn_dim,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_size=head_size,
        layers=(LayerSpec(head_size**-0.5),) * config.num_hidden_layers,
        activation=activation_of(config, "activation_function"),
        norm=norm,
        tied_head=config.tie_word_embeddings,
        biased=ATTENTION | MLP if config.enable_bias else frozenset(),
        embedding_size=config.word_embed_proj_dim if is_projected else None,
    )
