"""The supported architectures, by the `model_type` of their config."""

from tokenloom.api.errors import ModelError
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.families import bloom, gemma, gpt2, gpt_neox, gptj, llama, mistral, opt, phi3, qwen, t5
from tokenloom.models.spec import ModelSpec

FAMILIES = {
    "bloom": bloom.describe,
    "gemma2": gemma.describe_2,
    "gemma3_text": gemma.describe_3,
    "gpt2": gpt2.describe,
    "gpt_neox": gpt_neox.describe,
    "gptj": gptj.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "opt": opt.describe,
    "phi3": phi3.describe,
    "qwen2": qwen.describe_2,
    "qwen3": qwen.describe_3,
    "t5": t5.describe,
}
# Config values that change the arithmetic in ways that no family supports.
REFUSED = {"add_cross_attention": True, "use_bidirectional_attention": True, "is_causal": False}


def describe(checkpoint: Checkpoint) -> ModelSpec:
    """Translates a checkpoint's config with its family's function, or raises a ModelError that says why it cannot."""
    from transformers import CONFIG_MAPPING

    model_type = checkpoint.config.get("model_type")
    if model_type not in FAMILIES:
        raise ModelError(
            f"{checkpoint.name} has model_type={model_type!r}, an architecture that is not supported; "
            f"these are: {', '.join(FAMILIES)}"
        )
    if quantization := checkpoint.config.get("quantization_config"):
        raise ModelError(f"{checkpoint.name} is already quantised, which is not supported: {quantization}")
    for name, value in REFUSED.items():
        if checkpoint.config.get(name) == value:
            raise ModelError(f"{checkpoint.name} has {name}={value}, which is not supported")
    try:
        return FAMILIES[model_type](CONFIG_MAPPING[model_type].from_dict(dict(checkpoint.config)))
    except Exception as error:  # transformers' checks raise many types
        raise ModelError(f"The config.json of {checkpoint.name} cannot be used: {error}") from None
