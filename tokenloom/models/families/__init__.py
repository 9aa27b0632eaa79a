"""The supported architectures, by the `model_type` of their config."""

import json
from typing import Any

from tokenloom.api.errors import ModelError
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.families import (
    bert,
    bloom,
    deepseek,
    gemma,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    gptj,
    granite,
    lfm2,
    llama,
    mistral,
    nemotron_h,
    olmo,
    opt,
    phi3,
    qwen,
    qwen_hybrid,
    smollm3,
    t5,
)
from tokenloom.models.families.multimodal import WRAPPERS, text_part
from tokenloom.models.spec import ModelSpec
from tokenloom.storage.layout import is_encoder

FAMILIES = {
    "bloom": bloom.describe,
    "deepseek_v3": deepseek.describe_v3,
    "gemma": gemma.describe_1,
    "gemma2": gemma.describe_2,
    "gemma3_text": gemma.describe_3,
    "gemma4_text": gemma4.describe,
    "gemma4_unified_text": gemma4.describe,
    "glm4_moe": deepseek.describe_glm,
    "gpt2": gpt2.describe,
    "gpt_neox": gpt_neox.describe,
    "gpt_oss": gpt_oss.describe,
    "gptj": gptj.describe,
    "granite": granite.describe,
    "granitemoe": granite.describe_moe,
    "granitemoehybrid": granite.describe_hybrid,
    "lfm2": lfm2.describe,
    "lfm2_moe": lfm2.describe_moe,
    "llama": llama.describe,
    "ministral": mistral.describe,
    "ministral3": mistral.describe_ministral_3,
    "mistral": mistral.describe,
    "mixtral": mistral.describe_mixtral,
    "nemotron_h": nemotron_h.describe,
    "olmo2": olmo.describe_2,
    "olmo3": olmo.describe_3,
    "opt": opt.describe,
    "phi3": phi3.describe,
    "qwen2": qwen.describe_2,
    "qwen2_moe": qwen.describe_2_moe,
    "qwen3": qwen.describe_3,
    "qwen3_5_moe_text": qwen_hybrid.describe_3_5_moe,
    "qwen3_5_text": qwen_hybrid.describe_3_5,
    "qwen3_moe": qwen.describe_3_moe,
    "qwen3_next": qwen_hybrid.describe_next,
    "smollm3": smollm3.describe,
    "t5": t5.describe,
}
ENCODERS = {"bert": bert.describe, "roberta": bert.describe_roberta, "xlm-roberta": bert.describe_roberta}
# Config values that change the arithmetic in ways that no family supports.
REFUSED: dict[str, list[object]] = {
    "add_cross_attention": [True],
    "use_bidirectional_attention": [True, "all"],
    "is_causal": [False],
}


def describe(checkpoint: Checkpoint) -> ModelSpec:
    """Translates a checkpoint's config with its family's function, or raises a ModelError that says why it cannot."""
    from transformers import CONFIG_MAPPING

    model_type = checkpoint.config.get("model_type")
    families = ENCODERS if is_encoder(checkpoint.config) else FAMILIES
    if model_type not in families and model_type not in WRAPPERS:
        raise ModelError(
            f"{checkpoint.name} has model_type={model_type!r}, an architecture that is not supported; "
            f"these are: {', '.join([*FAMILIES, *WRAPPERS])}, and as encoders {', '.join(ENCODERS)}"
        )
    _check_switches(checkpoint.name, checkpoint.config)
    try:
        config = CONFIG_MAPPING[model_type].from_dict(_with_special_floats(checkpoint.config))
        if model_type in families:
            return families[model_type](config)
        if (text_type := config.text_config.model_type) not in FAMILIES:
            raise ModelError(f"text_config has model_type={text_type!r}, an architecture that is not supported")
        _check_switches("text_config", checkpoint.config.get("text_config") or {})
        return text_part(config, FAMILIES[text_type](config.text_config))
    except Exception as error:  # transformers' checks raise many types
        raise ModelError(f"The config.json of {checkpoint.name} cannot be used: {error}") from None


def _with_special_floats(config: dict[str, Any]) -> Any:
    """Returns a copy of a config with the floats that JSON lacks. transformers saves one as {"__float__": "NaN"}."""
    return json.loads(json.dumps(config), object_hook=lambda x: float(x["__float__"]) if "__float__" in x else x)


def _check_switches(subject: str, config: dict[str, Any]) -> None:
    for name, values in REFUSED.items():
        if config.get(name) in values:
            raise ModelError(f"{subject} has {name}={config[name]!r}, which is not supported")
