"""LFM2, dense or with experts: most of its layers have a short convolution in place of attention."""

from dataclasses import replace
from typing import Any

from tokenloom.kernels.interface import Activation
from tokenloom.models.blocks.attention import AttentionNames
from tokenloom.models.blocks.base import BlockSpec, NormSpec
from tokenloom.models.blocks.convolution import ShortConvolutionNames, ShortConvolutionSpec, Taps
from tokenloom.models.blocks.experts import ExpertsNames, ExpertsSpec
from tokenloom.models.blocks.mlp import MlpNames, MlpSpec
from tokenloom.models.families import llama
from tokenloom.models.router import RouterSpec
from tokenloom.models.spec import LayerSpec, ModelSpec

STACK = replace(llama.STACK, final_norm="embedding_norm")
ATTENTION = AttentionNames(
    norm="layers.{}.operator_norm",
    qkv=llama.ATTENTION.qkv,
    out="layers.{}.self_attn.out_proj",
    head_norms=("layers.{}.self_attn.q_layernorm", "layers.{}.self_attn.k_layernorm"),
)
CONVOLUTION = ShortConvolutionNames(
    norm=ATTENTION.norm, projection="layers.{}.conv.in_proj", out="layers.{}.conv.out_proj"
)
MLP = MlpNames(
    norm="layers.{}.ffn_norm",
    up=("layers.{}.feed_forward.w1", "layers.{}.feed_forward.w3"),
    out="layers.{}.feed_forward.w2",
)
EXPERTS = ExpertsNames(
    norm=MLP.norm,
    router="layers.{}.feed_forward.gate",
    router_owner="layers.{}.feed_forward",
    choice_bias="expert_bias",
    experts="layers.{}.feed_forward.experts",
    parts=("w1", "w3", "w2"),
)


def describe(config: Any) -> ModelSpec:
    size = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        size = int(2 * size / 3)
        if config.block_ffn_dim_multiplier is not None:
            size = int(config.block_ffn_dim_multiplier * size)
            size += -size % config.block_multiple_of
    return _describe(config, [_mlp(config, size)] * config.num_hidden_layers)


def describe_moe(config: Any) -> ModelSpec:
    router = RouterSpec(
        config.num_experts,
        config.num_experts_per_tok,
        normalizes=config.norm_topk_prob,
        uses_sigmoid=True,
        factor=config.routed_scaling_factor,
    )
    experts = ExpertsSpec(
        names=EXPERTS if config.use_expert_bias else replace(EXPERTS, choice_bias=None),
        hidden_size=config.hidden_size,
        router=router,
        inner_size=config.moe_intermediate_size,
        eps=config.norm_eps,
        activation=Activation.SILU,
    )
    mlp, numbers = _mlp(config, config.intermediate_size), range(config.num_hidden_layers)
    return _describe(config, [mlp if number < config.num_dense_layers else experts for number in numbers])


def _mlp(config: Any, size: int) -> MlpSpec:
    return MlpSpec(names=MLP, hidden_size=config.hidden_size, inner_size=size, activation=Activation.SILU, gated=True)


def _describe(config: Any, feed_forwards: list[BlockSpec]) -> ModelSpec:
    convolution = ShortConvolutionSpec(
        names=CONVOLUTION,
        hidden_size=config.hidden_size,
        taps=Taps("layers.{}.conv.conv", config.conv_L_cache, config.conv_bias),
        has_bias=config.conv_bias,
    )
    mixers = llama.by_layer_type(config, conv=convolution, full_attention=llama.attention_of(config, names=ATTENTION))
    layers = map(LayerSpec, zip(mixers, feed_forwards, strict=True))
    return llama.model_of(config, layers, names=STACK, norm=NormSpec(config.norm_eps))
