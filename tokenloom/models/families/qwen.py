"""Qwen 2 and 2.5, with biased queries, keys and values; Qwen 3, with a norm on each head."""

from dataclasses import replace
from typing import Any

from tokenloom.models.families.llama import ATTENTION, HEAD_NORMS, attention_of, layers_by_type, model_of
from tokenloom.models.spec import ModelSpec


def describe_2(config: Any) -> ModelSpec:
    attention = attention_of(config, has_qkv_bias=True)
    return model_of(config, layers_by_type(config, config.layer_types, attention))


def describe_3(config: Any) -> ModelSpec:
    names, has_bias = replace(ATTENTION, head_norms=HEAD_NORMS), config.attention_bias
    attention = attention_of(config, names=names, has_qkv_bias=has_bias, has_out_bias=has_bias)
    return model_of(config, layers_by_type(config, config.layer_types, attention))
