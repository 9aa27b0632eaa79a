"""BERT, RoBERTa and XLM-RoBERTa: encoders that norm after each block, and have learned positions and token types."""

from dataclasses import replace
from typing import Any

from tokenloom.api.errors import ModelError
from tokenloom.models.blocks.attention import AttentionNames, AttentionSpec, Heads
from tokenloom.models.blocks.base import NormSpec
from tokenloom.models.blocks.mlp import MlpNames, MlpSpec, activation_of
from tokenloom.models.positions import TypedPositions
from tokenloom.models.spec import LayerSpec, ModelSpec, StackNames

LAYER = "encoder.layer.{}"
ATTENTION = AttentionNames(
    norm=None,
    qkv=tuple(f"{LAYER}.attention.self.{name}" for name in ("query", "key", "value")),
    out=f"{LAYER}.attention.output.dense",
)
MLP = MlpNames(
    norm=f"{LAYER}.attention.output.LayerNorm", up=(f"{LAYER}.intermediate.dense",), out=f"{LAYER}.output.dense"
)
OLDER_NAMES = ("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta")


def describe(config: Any) -> ModelSpec:
    return replace(_encoder(config, "bert.", None), classifier=("pooler.dense", "classifier"))


def describe_roberta(config: Any) -> ModelSpec:
    if not isinstance(config.pad_token_id, int) or not 0 <= config.pad_token_id < config.max_position_embeddings - 1:
        raise ModelError(f"pad_token_id={config.pad_token_id!r} leaves no positions, which are counted on from it")
    spec = _encoder(config, "roberta.", config.pad_token_id)
    return replace(spec, classifier=("classifier.dense", "classifier.out_proj"))


def _encoder(config: Any, prefix: str, padding_id: int | None) -> ModelSpec:
    if (kind := getattr(config, "position_embedding_type", None)) not in (None, "absolute"):
        raise ModelError(f"position_embedding_type={kind!r} cannot be run; only 'absolute' can")
    hidden_size, num_heads = config.hidden_size, config.num_attention_heads
    num_positions = config.max_position_embeddings
    heads = Heads(num_heads, num_heads, hidden_size // num_heads)
    attention = AttentionSpec(
        names=ATTENTION, hidden_size=hidden_size, heads=heads, has_qkv_bias=True, has_out_bias=True
    )
    mlp = MlpSpec(
        names=MLP,
        hidden_size=hidden_size,
        inner_size=config.intermediate_size,
        activation=activation_of(config, "hidden_act"),
        has_up_bias=True,
        has_out_bias=True,
    )
    # A norm after one block is the norm before the next, and replaces the residual.
    after_layers = (f"{LAYER}.output.LayerNorm".format(number) for number in range(config.num_hidden_layers))
    *before_layers, final_norm = "embeddings.LayerNorm", *after_layers
    attentions = (replace(attention, names=replace(ATTENTION, norm=norm)) for norm in before_layers)
    return ModelSpec(
        names=StackNames(
            prefix,
            embedding="embeddings.word_embeddings",
            final_norm=final_norm,
            head=None,
            positions="embeddings.position_embeddings",
            renamings=OLDER_NAMES,
        ),
        vocab_size=config.vocab_size,
        max_positions=num_positions if padding_id is None else num_positions - padding_id - 1,
        hidden_size=hidden_size,
        layers=tuple(LayerSpec((each, mlp)) for each in attentions),
        norm=NormSpec(config.layer_norm_eps, centered=True, replaces_residual=True),
        tied_head=False,
        is_bidirectional=True,
        typed_positions=TypedPositions(
            "embeddings.token_type_embeddings", config.type_vocab_size, num_positions, padding_id
        ),
    )
