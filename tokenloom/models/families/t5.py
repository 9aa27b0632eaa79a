"""T5, T5 1.1 and Flan-T5: two stacks, of which the decoder also attends to the output of the encoder."""

from dataclasses import replace
from typing import Any

from tokenloom.models.blocks.attention import AttentionNames, AttentionSpec, Heads
from tokenloom.models.blocks.base import NormSpec
from tokenloom.models.blocks.cross_attention import CrossAttentionNames, CrossAttentionSpec
from tokenloom.models.blocks.mlp import MlpNames, MlpSpec, activation_of
from tokenloom.models.positions import Buckets
from tokenloom.models.spec import LayerSpec, ModelSpec, StackNames

CROSS_ATTENTION = CrossAttentionNames(
    norm="decoder.block.{}.layer.1.layer_norm",
    query="decoder.block.{}.layer.1.EncDecAttention.q",
    key="decoder.block.{}.layer.1.EncDecAttention.k",
    value="decoder.block.{}.layer.1.EncDecAttention.v",
    out="decoder.block.{}.layer.1.EncDecAttention.o",
)


def describe(config: Any) -> ModelSpec:
    heads = Heads(config.num_heads, config.num_heads, config.d_kv)
    cross = CrossAttentionSpec(names=CROSS_ATTENTION, hidden_size=config.d_model, heads=heads, scale=1.0)
    encoder_layer = LayerSpec((_attention(config, "encoder", heads), _mlp(config, "encoder.block.{}.layer.1")))
    decoder_layer = LayerSpec((_attention(config, "decoder", heads), cross, _mlp(config, "decoder.block.{}.layer.2")))
    is_scaled = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
    start = getattr(config, "decoder_start_token_id", None)
    return replace(
        _stack(config, "decoder", (decoder_layer,) * config.num_decoder_layers, head="lm_head"),
        output_scale=config.d_model**-0.5 if is_scaled else 1,
        encoder=_stack(config, "encoder", (encoder_layer,) * config.num_layers, head=None),
        start_token_id=config.pad_token_id or 0 if start is None else start,
    )


def _attention(config: Any, side: str, heads: Heads) -> AttentionSpec:
    block = f"{side}.block.{{}}.layer.0"
    names = AttentionNames(
        norm=f"{block}.layer_norm",
        qkv=tuple(f"{block}.SelfAttention.{name}" for name in "qkv"),
        out=f"{block}.SelfAttention.o",
        distance_bias=f"{block.format(0)}.SelfAttention.relative_attention_bias",  # all layers use the first one's
    )
    buckets = Buckets(config.relative_attention_num_buckets, config.relative_attention_max_distance, side == "encoder")
    return AttentionSpec(names=names, hidden_size=config.d_model, heads=heads, scale=1.0, buckets=buckets)


def _mlp(config: Any, block: str) -> MlpSpec:
    up = tuple(f"{block}.DenseReluDense.{name}" for name in (("wi_0", "wi_1") if config.is_gated_act else ("wi",)))
    return MlpSpec(
        names=MlpNames(norm=f"{block}.layer_norm", up=up, out=f"{block}.DenseReluDense.wo"),
        hidden_size=config.d_model,
        inner_size=config.d_ff,
        activation=activation_of(config, "dense_act_fn"),
        gated=config.is_gated_act,
    )


def _stack(config: Any, side: str, layers: tuple[LayerSpec, ...], head: str | None) -> ModelSpec:
    aliases: dict[str, tuple[str, ...]] = {"shared": ("encoder.embed_tokens", "decoder.embed_tokens")}
    return ModelSpec(
        names=StackNames("", embedding="shared", final_norm=f"{side}.final_layer_norm", head=head, aliases=aliases),
        vocab_size=config.vocab_size,
        max_positions=None,
        hidden_size=config.d_model,
        layers=layers,
        norm=NormSpec(config.layer_norm_epsilon),
        tied_head=config.tie_word_embeddings,
        is_bidirectional=side == "encoder",
    )
