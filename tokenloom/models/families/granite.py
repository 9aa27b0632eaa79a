"""Granite, dense or with experts: Llama with four multipliers. Granite 4 has Mamba-2 in most layers."""

from dataclasses import replace
from typing import Any

from tokenloom.api.errors import ModelError
from tokenloom.models.blocks.base import BlockSpec, NormSpec
from tokenloom.models.blocks.convolution import Taps
from tokenloom.models.blocks.mamba import MambaSpec, step_limits_of
from tokenloom.models.blocks.mlp import MlpNames, activation_of
from tokenloom.models.blocks.recurrent import RecurrentNames
from tokenloom.models.families import llama
from tokenloom.models.families.mixture import EXPERTS, experts_of
from tokenloom.models.router import RouterSpec
from tokenloom.models.spec import LayerSpec, ModelSpec

MOE_EXPERTS = replace(EXPERTS, router="layers.{}.block_sparse_moe.router", experts="layers.{}.block_sparse_moe.experts")
MOE_RENAMINGS = (
    ("router.weight", "router.layer.weight"),
    ("experts.gate_up_proj", "input_linear.weight"),
    ("experts.down_proj", "output_linear.weight"),
)
STACK = replace(llama.STACK, renamings=MOE_RENAMINGS)
MAMBA = RecurrentNames(norm=llama.ATTENTION.norm, owner="layers.{}.mamba")
SHARED_MLP = MlpNames(
    norm=llama.MLP.norm, up=("layers.{}.shared_mlp.input_linear",), out="layers.{}.shared_mlp.output_linear"
)


def describe(config: Any) -> ModelSpec:
    mlp = llama.mlp_of(config, **llama.mlp_biases(config))
    return _describe(config, [_attention(config)] * config.num_hidden_layers, mlp)


def describe_moe(config: Any) -> ModelSpec:
    return _describe(config, [_attention(config)] * config.num_hidden_layers, _experts(config))


def describe_hybrid(config: Any) -> ModelSpec:
    for name in "mamba_d_state", "mamba_d_conv", "mamba_n_groups":  # transformers lets these be null
        if getattr(config, name) is None:
            raise ModelError(f"{name}=None, but it must be a number")
    activation = activation_of(config, "hidden_act")
    mamba = MambaSpec(
        names=MAMBA,
        hidden_size=config.hidden_size,
        num_heads=config.mamba_n_heads,
        num_key_heads=config.mamba_n_groups,
        key_size=config.mamba_d_state,
        value_size=config.mamba_d_head,
        taps=Taps(f"{MAMBA.owner}.conv1d", config.mamba_d_conv, config.mamba_conv_bias, activation),
        eps=config.rms_norm_eps,
        has_bias=config.mamba_proj_bias,
        step_limits=step_limits_of(config),
    )
    attention = _attention(config) if config.position_embedding_type == "rope" else _attention(config, rope=None)
    mixers = llama.by_layer_type(config, linear_attention=mamba, full_attention=attention)
    mlp = llama.mlp_of(config, names=SHARED_MLP, inner_size=config.shared_intermediate_size)
    if not config.num_local_experts:
        return _describe(config, mixers, mlp)
    return _describe(config, mixers, _experts(config, shared=mlp if mlp.inner_size else None))


def _attention(config: Any, **changes: Any) -> BlockSpec:
    changes |= llama.attention_biases(config)
    return llama.attention_of(config, scale=float(config.attention_multiplier), **changes)


def _experts(config: Any, **changes: Any) -> BlockSpec:
    router = RouterSpec(config.num_local_experts, config.num_experts_per_tok)
    return experts_of(config, router, config.intermediate_size, names=MOE_EXPERTS, **changes)


def _describe(config: Any, mixers: list[BlockSpec], feed_forward: BlockSpec) -> ModelSpec:
    # The residual is kept divided by the updates' multiplier, so they need none. Only norms read it, and those give
    # the same result once their epsilon is divided by the square.
    if not (multiplier := config.residual_multiplier) > 0:
        raise ModelError(f"residual_multiplier={multiplier} is not supported; it must be positive")
    return llama.model_of(
        config,
        (LayerSpec((mixer, feed_forward)) for mixer in mixers),
        names=STACK,
        norm=NormSpec(config.rms_norm_eps / multiplier**2),
        embedding_scale=config.embedding_multiplier / multiplier,
        output_scale=1 / config.logits_scaling,
    )
