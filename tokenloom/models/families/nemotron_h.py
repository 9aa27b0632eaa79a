"""Nemotron-H and Nemotron 3. A layer is a single block: Mamba-2, attention without positions, an MLP, or experts."""

from typing import Any

from tokenloom.models.blocks.attention import AttentionNames
from tokenloom.models.blocks.base import NormSpec
from tokenloom.models.blocks.convolution import Taps
from tokenloom.models.blocks.experts import ExpertsNames, ExpertsSpec
from tokenloom.models.blocks.latent_experts import LatentExpertsSpec
from tokenloom.models.blocks.mamba import MambaSpec, step_limits_of
from tokenloom.models.blocks.mlp import MlpNames, MlpSpec, activation_of
from tokenloom.models.blocks.recurrent import RecurrentNames
from tokenloom.models.families import deepseek, llama
from tokenloom.models.spec import LayerSpec, ModelSpec, StackNames

NORM, MIXER = "layers.{}.norm", "layers.{}.mixer"
STACK = StackNames(
    prefix="backbone.",
    other_prefixes=("model.",),
    embedding="embeddings",
    final_norm="norm_f",
    unread=frozenset({"mtp"}),  # it predicts further tokens, as drafts
)
ATTENTION = AttentionNames(norm=NORM, qkv=tuple(f"{MIXER}.{each}_proj" for each in "qkv"), out=f"{MIXER}.o_proj")
EXPERTS = ExpertsNames(norm=NORM, router=f"{MIXER}.gate", experts=f"{MIXER}.experts", parts=("up_proj", "down_proj"))


def describe(config: Any) -> ModelSpec:
    activation = activation_of(config, "mamba_hidden_act")
    mamba = MambaSpec(
        names=RecurrentNames(norm=NORM, owner=MIXER),
        hidden_size=config.hidden_size,
        num_heads=config.mamba_num_heads,
        num_key_heads=config.n_groups,
        key_size=config.ssm_state_size,
        value_size=config.mamba_head_dim,
        taps=Taps(f"{MIXER}.conv1d", config.conv_kernel, config.use_conv_bias, activation),
        eps=config.layer_norm_epsilon,
        has_bias=config.use_bias,
        step_limits=step_limits_of(config),
    )
    attention = llama.attention_of(config, names=ATTENTION, rope=None)
    mlp = _mlp(config, MIXER, NORM, config.intermediate_size)
    experts = _experts(config) if "moe" in config.layer_types else mlp  # a dense model's sizes of experts mean nothing
    blocks = llama.by_layer_type(config, linear_attention=mamba, full_attention=attention, mlp=mlp, moe=experts)
    layers = (LayerSpec((block,)) for block in blocks)
    # transformers never ties its head.
    return llama.model_of(config, layers, names=STACK, norm=NormSpec(config.layer_norm_epsilon), tied_head=False)


def _mlp(config: Any, module: str, norm: str | None, size: int) -> MlpSpec:
    names = MlpNames(norm=norm, up=(f"{module}.up_proj",), out=f"{module}.down_proj")
    return llama.mlp_of(config, "mlp_hidden_act", names=names, inner_size=size, gated=False, **llama.mlp_biases(config))


def _experts(config: Any) -> ExpertsSpec:
    shared_size = config.moe_shared_expert_intermediate_size
    experts = ExpertsSpec(
        names=EXPERTS,
        hidden_size=config.hidden_size,
        router=deepseek.router_of(config),
        inner_size=config.moe_intermediate_size,
        eps=config.layer_norm_epsilon,
        activation=activation_of(config, "mlp_hidden_act"),
        routes_in_float32=True,
        shared=_mlp(config, f"{MIXER}.shared_experts", None, shared_size) if shared_size else None,
    )
    if config.moe_latent_size is None:
        return experts
    return LatentExpertsSpec(
        **vars(experts),
        projections=(f"{MIXER}.fc1_latent_proj", f"{MIXER}.fc2_latent_proj"),
        latent_size=config.moe_latent_size,
        has_projection_bias=config.mlp_bias,
    )
