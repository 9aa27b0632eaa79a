"""Qwen 2 and 2.5, with biased queries, keys and values; Qwen 3, with a norm on each head."""

from dataclasses import replace
from typing import Any

from tokenloom.models.families.llama import HEAD_NORMS, NAMES, attention_biases, like_llama, windows_by_type
from tokenloom.models.spec import ModelSpec


def describe_2(config: Any) -> ModelSpec:
    return like_llama(config, windows_by_type(config), biased=frozenset({"qkv"}))


def describe_3(config: Any) -> ModelSpec:
    names = replace(NAMES, head_norms=HEAD_NORMS)
    return like_llama(config, windows_by_type(config), names=names, biased=attention_biases(config))
