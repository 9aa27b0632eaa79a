"""T5, T5 1.1 and Flan-T5: two stacks, of which the second also attends to the output of the first."""

from dataclasses import replace
from typing import Any

from tokenloom.models.positions import Buckets
from tokenloom.models.spec import LayerSpec, ModelSpec, NormSpec, WeightNames, activation_of

CROSS = "layer_norm", *(f"EncDecAttention.{name}" for name in "qkvo")


def describe(config: Any) -> ModelSpec:
    decoder = _stack(config, "decoder", config.num_decoder_layers)
    start = getattr(config, "decoder_start_token_id", None)
    return replace(
        decoder,
        names=replace(decoder.names, head="lm_head", cross=tuple(f"decoder.block.{{}}.layer.1.{x}" for x in CROSS)),
        output_scale=config.d_model**-0.5
        if getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
        else 1,
        encoder=_stack(config, "encoder", config.num_layers),
        start_token_id=config.pad_token_id or 0 if start is None else start,
    )


def _stack(config: Any, side: str, num_layers: int) -> ModelSpec:
    attention, mlp = f"{side}.block.{{}}.layer.0", f"{side}.block.{{}}.layer.{1 if side == 'encoder' else 2}"
    names = WeightNames(
        prefix="",
        embedding="shared",
        attention_norm=f"{attention}.layer_norm",
        qkv=tuple(f"{attention}.SelfAttention.{name}" for name in "qkv"),
        attention_out=f"{attention}.SelfAttention.o",
        distance_bias=f"{attention.format(0)}.SelfAttention.relative_attention_bias",
        mlp_norm=f"{mlp}.layer_norm",
        mlp_in=tuple(f"{mlp}.DenseReluDense.{name}" for name in (("wi_0", "wi_1") if config.is_gated_act else ("wi",))),
        mlp_out=f"{mlp}.DenseReluDense.wo",
        final_norm=f"{side}.final_layer_norm",
        head=None,
        aliases={"shared": ("encoder.embed_tokens", "decoder.embed_tokens")},
    )
    return ModelSpec(
        names=names,
        vocab_size=config.vocab_size,
        max_positions=None,
        hidden_size=config.d_model,
        mlp_size=config.d_ff,
        num_heads=config.num_heads,
        num_kv_heads=config.num_heads,
        head_size=config.d_kv,
        layers=(LayerSpec(1.0),) * num_layers,
        activation=activation_of(config, "dense_act_fn"),
        norm=NormSpec(config.layer_norm_epsilon),
        tied_head=config.tie_word_embeddings,
        gated=config.is_gated_act,
        buckets=Buckets(
            config.relative_attention_num_buckets, config.relative_attention_max_distance, side == "encoder"
        ),
    )
