"""Translates a GGUF file's settings into the config that transformers has for the same model.

A file leaves out what llama.cpp has in its code for each architecture, so that is filled in here. A setting that has
no translation is refused.
"""

import struct
from collections.abc import Callable, Mapping
from typing import Any

from gguf import GGMLQuantizationType

from tokenloom.api.errors import ModelError
from tokenloom.storage.gguf.header import StoredList
from tokenloom.storage.gguf.metadata import Metadata
from tokenloom.storage.gguf.tensors import StoredTensor

Config = dict[str, Any]
Tensors = Mapping[str, StoredTensor]

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
ROPE_FACTORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
DEFAULT_THETA = 10_000.0
# Converters write these for any model. The first change nothing here, and the others nothing at these values.
WITHOUT_EFFECT = {
    *("tensor_data_layout", "attention.layer_norm_epsilon", "rope.freq_base_swa"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length", "use_parallel_residual"),
}
OF_VISION = "vision.", "mm."  # the settings of a tower, whose tensors are in a file of their own
NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["expert_count", "expert_used_count", "expert_shared_feed_forward_length"], (0,)),
    **dict.fromkeys(["expert_group_count", "expert_group_used_count"], (0, 1)),
    **dict.fromkeys(["pooling_type", "nextn_predict_layers", "attention.sliding_window"], (0,)),
    **dict.fromkeys(["rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"], (1.0,)),
    "attention.causal": (True,),
    "expert_gating_func": (1,),  # softmax
}


def architecture_of(metadata: Metadata) -> str:
    """Returns the name of the file's architecture, or raises a ModelError if that is not supported."""
    if metadata.get("general.type", str, "model") != "model":
        raise metadata.invalid("general.type", "it is not a model")
    if (architecture := metadata.need("general.architecture", str)) not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise metadata.invalid("general.architecture", f"that architecture is not supported; these are: {known}")
    return architecture


def config_of(metadata: Metadata, tensors: Tensors) -> Config:
    """Returns what the model's config.json would hold, except for its special tokens."""
    settings = metadata.under(architecture := architecture_of(metadata))
    config = _common(settings, tensors)
    config |= ARCHITECTURES[architecture](settings, tensors, config)
    for key in settings.unasked():
        if not (key in WITHOUT_EFFECT or key.startswith(OF_VISION) or settings.peek(key) in NEUTRAL.get(key, ())):
            raise settings.invalid(key, "that setting is not supported")
    return config


def _common(settings: Metadata, tensors: Tensors) -> Config:
    if EMBEDDING not in tensors:
        raise ModelError(f"{settings.path} has no tensor {EMBEDDING}")
    hidden_size, num_heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_size = settings.size("attention.key_length", hidden_size // num_heads)
    if settings.get("attention.value_length", int, head_size) != head_size:
        raise settings.invalid("attention.value_length", f"values must be as wide as keys, which have {head_size}")
    if (num_layers := settings.size("block_count")) > len(tensors):
        raise settings.invalid("block_count", f"it has only {len(tensors)} tensors")
    if settings.peek("rope.dimension_count") == head_size:  # only Phi 3 takes another
        settings.size("rope.dimension_count")
    length = settings.size("context_length")
    return {
        "vocab_size": settings.size("vocab_size", tensors[EMBEDDING].shape[0]),
        "max_position_embeddings": length,
        "num_hidden_layers": num_layers,
        "hidden_size": hidden_size,
        "intermediate_size": settings.size("feed_forward_length"),
        "num_attention_heads": num_heads,
        "num_key_value_heads": settings.size("attention.head_count_kv", num_heads),
        "head_dim": head_size,
        "rms_norm_eps": settings.need("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(settings, tensors, length),
        "tie_word_embeddings": HEAD not in tensors,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),  # a type's defaults may be out of range
    }


def _rope(settings: Metadata, tensors: Tensors, length: int) -> Config:
    rope: Config = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", float, DEFAULT_THETA)}
    kind = settings.get("rope.scaling.type", str, "linear")
    factor = settings.get("rope.scaling.factor", float, 0.0) or settings.get("rope.scale_linear", float, 0.0) or 1.0
    has_factors = any(name in tensors for name in ROPE_FACTORS)
    if kind not in ("none", "linear", "yarn", "longrope") or (kind == "longrope" and not has_factors):
        raise settings.invalid("rope.scaling.type", "expected none, linear, yarn, or longrope with its tensors")
    if has_factors:
        if factor != 1:
            raise settings.invalid("rope.scaling.factor", "that is not supported beside a tensor of factors")
        return rope | _long_rope(settings, tensors, length)
    if kind == "yarn":
        unscaled = {"original_max_position_embeddings": _unscaled_length(settings)}
        return rope | {"rope_type": kind, "factor": factor} | unscaled | _yarn_options(settings)
    return rope | {"rope_type": kind, "factor": factor} if kind == "linear" and factor != 1 else rope


def _long_rope(settings: Metadata, tensors: Tensors, length: int) -> Config:
    """Translates tensors that divide each frequency. Llama 3 has one: a LongRoPE that never changes."""
    fixed, short, long = (_floats(name, tensors[name]) if name in tensors else None for name in ROPE_FACTORS)
    if not (fixed or (short and long)):
        raise ModelError(f"{settings.path} has only one of the tensors {' and '.join(ROPE_FACTORS[1:])}")
    unscaled = length if fixed else _unscaled_length(settings)
    return {
        "rope_type": "longrope",
        "short_factor": fixed or short,
        "long_factor": fixed or long,
        "attention_factor": settings.get("rope.scaling.attn_factor", float, 1.0),
        "factor": length / unscaled,
        "original_max_position_embeddings": unscaled,
    }


def _unscaled_length(settings: Metadata) -> int:
    key = "rope.scaling.original_context_length"
    return settings.size(key if settings.peek(key) else "context_length")


def _yarn_options(settings: Metadata) -> Config:
    fields = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attn_factor": "attention_factor"}
    given = {field: settings.get(f"rope.scaling.yarn_{key}", float, 0.0) for key, field in fields.items()}
    options: Config = {field: value for field, value in given.items() if value}
    if log_multiplier := settings.get("rope.scaling.yarn_log_multiplier", float, 0.0):
        options |= {"mscale": 1.0, "mscale_all_dim": log_multiplier}
    return options | {"truncate": settings.get("rope.scaling.yarn_truncate", bool, True)}


def _floats(name: str, tensor: StoredTensor) -> list[float]:
    if tensor.type != GGMLQuantizationType.F32 or len(tensor.shape) != 1 or not tensor.shape[0]:
        raise ModelError(
            f"{name} in {tensor.path} is {tensor.type.name} {list(tensor.shape)}; expected a vector of F32"
        )
    return list(struct.unpack(f"<{tensor.shape[0]}f", tensor.read()))


def _llama(settings: Metadata, tensors: Tensors, common: Config) -> Config:
    """Llama, and the Mistrals and Mixtrals that are stored as one."""
    window = {"sliding_window": _window(settings)}
    if settings.peek("expert_count"):
        return {"model_type": "mixtral"} | _experts(settings, "num_local_experts") | window
    if window["sliding_window"]:
        return {"model_type": "mistral"} | window
    biases = {"attention_bias": "blk.0.attn_q.bias" in tensors, "mlp_bias": "blk.0.ffn_up.bias" in tensors}
    return {"model_type": "llama"} | biases


def _mistral_3(settings: Metadata, tensors: Tensors, common: Config) -> Config:
    rope = common["rope_parameters"]
    if beta := settings.get("attention.temperature_scale", float, 0.0):
        rope = rope | {"llama_4_scaling_beta": beta, "original_max_position_embeddings": _unscaled_length(settings)}
    return {"model_type": "ministral3", "rope_parameters": rope, "sliding_window": _window(settings)}


def _qwen_2(settings: Metadata, tensors: Tensors, common: Config) -> Config:
    return {"model_type": "qwen2"}


def _qwen_3(settings: Metadata, tensors: Tensors, common: Config) -> Config:
    return {"model_type": "qwen3", "attention_bias": "blk.0.attn_q.bias" in tensors}


def _qwen_2_moe(settings: Metadata, tensors: Tensors, common: Config) -> Config:
    shared_size = settings.size("expert_shared_feed_forward_length", common["intermediate_size"])
    own = {"norm_topk_prob": False, "shared_expert_intermediate_size": shared_size}
    return (
        {"model_type": "qwen2_moe", "qkv_bias": "blk.0.attn_q.bias" in tensors} | _qwen_experts(settings, common) | own
    )


def _qwen_3_moe(settings: Metadata, tensors: Tensors, common: Config) -> Config:
    own = {"model_type": "qwen3_moe", "norm_topk_prob": True}
    return _qwen_3(settings, tensors, common) | _qwen_experts(settings, common) | own


def _qwen_experts(settings: Metadata, common: Config) -> Config:
    experts = _experts(settings, "num_experts")
    usual = common["intermediate_size"] // experts["num_experts_per_tok"]
    return experts | {"moe_intermediate_size": settings.size("expert_feed_forward_length", usual)}


def _phi_3(settings: Metadata, tensors: Tensors, common: Config) -> Config:
    head_size = common["head_dim"]
    if (num_rotated := settings.size("rope.dimension_count", head_size)) > head_size or num_rotated % 2:
        raise settings.invalid("rope.dimension_count", f"expected an even number up to {head_size}")
    return {
        "model_type": "phi3",
        "rope_parameters": common["rope_parameters"] | {"partial_rotary_factor": num_rotated / head_size},
        "original_max_position_embeddings": _unscaled_length(settings),
        "sliding_window": _window(settings),
    }


def _gemma(settings: Metadata, tensors: Tensors, common: Config) -> Config:
    return {"model_type": "gemma"}


def _gemma_2(settings: Metadata, tensors: Tensors, common: Config) -> Config:
    return {
        "model_type": "gemma2",
        "sliding_window": settings.size("attention.sliding_window", 4096),
        "layer_types": _layer_types(settings, common, period=2),
        "query_pre_attn_scalar": _query_scalar(common, num_layers_of_27b=46),
        "attn_logit_softcapping": settings.get("attn_logit_softcapping", float, 50.0) or None,
        "final_logit_softcapping": settings.get("final_logit_softcapping", float, 30.0) or None,
    }


def _gemma_3(settings: Metadata, tensors: Tensors, common: Config) -> Config:
    window = _window(settings)
    local = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", float, DEFAULT_THETA)}
    return {
        "model_type": "gemma3_text",
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": _layer_types(settings, common, period=6 if window else 1),
        "rope_parameters": {"full_attention": common["rope_parameters"], "sliding_attention": local},
        "query_pre_attn_scalar": _query_scalar(common, num_layers_of_27b=62),
        "final_logit_softcapping": settings.get("final_logit_softcapping", float, 0.0) or None,
    }


def _query_scalar(common: Config, num_layers_of_27b: int) -> int:
    """Returns Gemma's `query_pre_attn_scalar`. No file has it, so the one exception is known by its depth."""
    is_27b = common["num_hidden_layers"] == num_layers_of_27b
    return int(common["hidden_size"] // common["num_attention_heads"] if is_27b else common["head_dim"])


def _layer_types(settings: Metadata, common: Config, period: int) -> list[str]:
    """Returns the type of each layer. The file may list those that slide, or give the period of those that do not."""
    key, num_layers = "attention.sliding_window_pattern", common["num_hidden_layers"]
    if isinstance(settings.peek(key), StoredList):
        slides = list(settings.need(key, StoredList))
    else:
        period = settings.size(key, period)
        slides = [(number + 1) % period for number in range(num_layers)]
    if len(slides) != num_layers:
        raise settings.invalid(key, f"it has {num_layers} layers")
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _window(settings: Metadata) -> int | None:
    return settings.size("attention.sliding_window") if settings.peek("attention.sliding_window") else None


def _experts(settings: Metadata, count_field: str) -> Config:
    count, num_used = settings.size("expert_count"), settings.size("expert_used_count")
    if num_used > count:
        raise settings.invalid("expert_used_count", f"it has only {count} experts")
    return {count_field: count, "num_experts_per_tok": num_used}


ARCHITECTURES: dict[str, Callable[[Metadata, Tensors, Config], Config]] = {
    "llama": _llama,
    "mistral3": _mistral_3,
    "qwen2": _qwen_2,
    "qwen2moe": _qwen_2_moe,
    "qwen3": _qwen_3,
    "qwen3moe": _qwen_3_moe,
    "phi3": _phi_3,
    "gemma": _gemma,
    "gemma2": _gemma_2,
    "gemma3": _gemma_3,
}
