"""DeepSeek V3, with latent attention, and GLM-4.5, which has its experts beside ordinary attention."""

import math
from dataclasses import replace
from typing import Any

from tokenloom.api.errors import ModelError
from tokenloom.models.blocks.base import BlockSpec
from tokenloom.models.blocks.latent_attention import LatentAttentionNames, LatentAttentionSpec
from tokenloom.models.families import llama
from tokenloom.models.families.mixture import experts_of, shared_expert_of
from tokenloom.models.positions import Rope
from tokenloom.models.router import RouterSpec
from tokenloom.models.spec import LayerSpec, ModelSpec

ATTENTION = LatentAttentionNames(
    norm=llama.ATTENTION.norm,
    query="layers.{}.self_attn.q_b_proj",
    query_down="layers.{}.self_attn.q_a_proj",
    query_norm="layers.{}.self_attn.q_a_layernorm",
    down="layers.{}.self_attn.kv_a_proj_with_mqa",
    latent_norm="layers.{}.self_attn.kv_a_layernorm",
    up="layers.{}.self_attn.kv_b_proj",
    out=llama.ATTENTION.out,
)
LATENT_EPS = 1e-6  # transformers does not take it from the config
# Switches of DeepSeek's own code. transformers runs these values whatever the config says.
FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def describe_v3(config: Any) -> ModelSpec:
    attention = LatentAttentionSpec(
        names=ATTENTION if config.q_lora_rank else replace(ATTENTION, query=llama.ATTENTION.qkv[0]),
        hidden_size=config.hidden_size,
        rope=replace(Rope.of(config, config.qk_rope_head_dim), is_interleaved=bool(config.rope_interleave)),
        num_heads=config.num_attention_heads,
        plain_size=config.qk_nope_head_dim,
        rotary_size=config.qk_rope_head_dim,
        value_size=config.v_head_dim,
        latent_size=config.kv_lora_rank,
        query_latent_size=config.q_lora_rank,
        scale=_scale_of(config),
        eps=LATENT_EPS,
        has_bias=config.attention_bias,
    )
    return _describe(config, attention)


def describe_glm(config: Any) -> ModelSpec:
    names = replace(llama.ATTENTION, head_norms=llama.HEAD_NORMS if config.use_qk_norm else None)
    attention = llama.attention_of(config, has_partial_rope=True, names=names, has_qkv_bias=config.attention_bias)
    return _describe(config, attention)


def router_of(config: Any) -> RouterSpec:
    """Returns DeepSeek's router, which scores by the sigmoid, and chooses among the best groups."""
    return RouterSpec(
        config.n_routed_experts,
        config.num_experts_per_tok,
        normalizes=bool(config.norm_topk_prob),
        uses_sigmoid=True,
        num_groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
        factor=config.routed_scaling_factor,
    )


def _scale_of(config: Any) -> float:
    """Returns the scale of latent attention's scores, which YaRN's `mscale_all_dim` raises."""
    rope, scale = config.rope_parameters, math.pow(config.qk_nope_head_dim + config.qk_rope_head_dim, -0.5)
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim") or rope["factor"] <= 1:
        return scale
    magnitude: float = 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"]) + 1
    return scale * magnitude * magnitude


def _describe(config: Any, attention: BlockSpec) -> ModelSpec:
    for name, fixed in FIXED.items():
        if (value := getattr(config, name, fixed)) != fixed:
            raise ModelError(f"{name}={value!r} is not supported; only {fixed!r} is")
    shared = shared_expert_of(config, "shared_experts", config.moe_intermediate_size * config.n_shared_experts)
    experts = experts_of(config, router_of(config), config.moe_intermediate_size, shared=shared, routes_in_float32=True)
    dense, sparse = LayerSpec((attention, llama.mlp_of(config))), LayerSpec((attention, experts))
    layers = [dense if number < config.first_k_dense_replace else sparse for number in range(config.num_hidden_layers)]
    # The layers after the last predict further tokens, as drafts.
    unread = frozenset(f"layers.{len(layers) + i}" for i in range(config.num_mtp_layers or 0))
    return llama.model_of(config, layers, names=replace(llama.STACK, unread=unread))
