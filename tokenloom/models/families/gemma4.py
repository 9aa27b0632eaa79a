"""Gemma 4. Its full layers have wider heads, and it may have shared KV caches, per-layer inputs or experts."""

from dataclasses import replace
from typing import Any

from tokenloom.api.errors import ModelError
from tokenloom.models.blocks.attention import AttentionSpec
from tokenloom.models.blocks.base import BlockSpec, TensorSpec
from tokenloom.models.blocks.experts import ExpertsNames
from tokenloom.models.blocks.layer_input import LayerInputNames, LayerInputSpec
from tokenloom.models.blocks.mlp import activation_of
from tokenloom.models.families import gemma, llama
from tokenloom.models.families.mixture import experts_of
from tokenloom.models.positions import Rope
from tokenloom.models.router import RouterSpec
from tokenloom.models.spec import LayerSpec, ModelSpec
from tokenloom.models.split import whole

QUERY, KEY, VALUE = gemma.ATTENTION.qkv
QUERY_NORM, _ = llama.HEAD_NORMS
ATTENTION = replace(gemma.ATTENTION, head_norms=llama.HEAD_NORMS)
KEYS_AS_VALUES = replace(ATTENTION, qkv=(QUERY, KEY, KEY))
# A layer that reads another's cache has no keys to norm. The kernel takes two norms, and then ignores the second.
QUERIES_ONLY = replace(ATTENTION, qkv=(QUERY,), head_norms=(QUERY_NORM, QUERY_NORM))
MLP_BESIDE_EXPERTS = replace(gemma.MLP, update_norm="layers.{}.post_feedforward_layernorm_1")
EXPERTS = ExpertsNames(
    norm=None,
    own_norm="layers.{}.pre_feedforward_layernorm_2",
    router="layers.{}.router.proj",
    router_owner="layers.{}.router",
    experts="layers.{}.experts",
    update_norm="layers.{}.post_feedforward_layernorm_2",
    joint_norm=gemma.MLP.update_norm,
)
LAYER_INPUT = LayerInputNames(
    norm=None,
    table="embed_tokens_per_layer",
    projection="per_layer_model_projection",
    projection_norm="per_layer_projection_norm",
    gate="layers.{}.per_layer_input_gate",
    out="layers.{}.per_layer_projection",
    update_norm="layers.{}.post_per_layer_input_norm",
)
SCALAR = TensorSpec("layers.{}", (whole(1),), "layer_scalar")


def describe(config: Any) -> ModelSpec:
    layers = [
        LayerSpec((attention, *_after_attention(config, number, attention.cache_owner is not None)), scalar=SCALAR)
        for number, attention in enumerate(_attentions(config))
    ]
    sharing = range(len(layers) - config.num_kv_shared_layers, len(layers))
    unread = frozenset(module.format(number) for number in sharing for module in (KEY, VALUE))
    scales = {"embedding_scale": config.hidden_size**0.5, "logit_cap": config.final_logit_softcapping}
    return llama.model_of(config, layers, names=replace(llama.STACK, unread=unread), **scales)


def _attentions(config: Any) -> list[AttentionSpec]:
    """Returns each layer's attention. The last layers may read the cache of the last other layer of their type."""
    by_type = {kind: config.per_layer_config[kind] for kind in set(config.layer_types)}
    ropes = {kind: Rope.of(own, own.head_dim, layer_type=kind) for kind, own in by_type.items()}
    attentions: list[AttentionSpec] = []
    owners: dict[str, int] = {}
    for number, kind in enumerate(config.layer_types):
        if number < config.num_hidden_layers - config.num_kv_shared_layers:
            owners[kind] = number
            attention = llama.attention_of(
                config.per_layer_config[number],
                names=KEYS_AS_VALUES if config.attention_k_eq_v and kind == "full_attention" else ATTENTION,
                window=llama.window_of(config, kind),
                rope=ropes[kind],
                scale=1.0,
                norms_values=True,
                **llama.attention_biases(config),
            )
        elif kind in owners:
            attention = replace(attentions[owners[kind]], names=QUERIES_ONLY, cache_owner=owners[kind])
        else:
            raise ModelError(f"num_kv_shared_layers={config.num_kv_shared_layers} leaves no {kind} layer with a cache")
        attentions.append(attention)
    return attentions


def _after_attention(config: Any, number: int, shares_cache: bool) -> list[BlockSpec]:
    activation = activation_of(config, "hidden_activation")
    inner_size = config.intermediate_size * (2 if config.use_double_wide_mlp and shares_cache else 1)
    has_experts = getattr(config, "enable_moe_block", False)  # the unified model has no such switches
    names = MLP_BESIDE_EXPERTS if has_experts else gemma.MLP
    blocks: list[BlockSpec] = [llama.mlp_of(config, "hidden_activation", names=names, inner_size=inner_size)]
    if has_experts:
        router = RouterSpec(config.num_experts, config.top_k_experts, has_learned_factors=True)
        blocks.append(experts_of(config, router, config.moe_intermediate_size, names=EXPERTS, activation=activation))
    if getattr(config, "hidden_size_per_layer_input", 0):
        if (vocab_size := config.vocab_size_per_layer_input) < config.vocab_size:
            raise ModelError(
                f"vocab_size_per_layer_input={vocab_size} leaves out some of the {config.vocab_size} tokens"
            )
        layer_input = LayerInputSpec(
            names=LAYER_INPUT,
            hidden_size=config.hidden_size,
            size=config.hidden_size_per_layer_input,
            layer=number,
            num_layers=config.num_hidden_layers,
            vocab_size=vocab_size,
            activation=activation,
            eps=config.rms_norm_eps,
        )
        blocks.append(layer_input)
    return blocks
