"""The supported architectures, by the `model_type` of their config."""

from transformers import CONFIG_MAPPING

from tokenloom.api.errors import ModelError
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.families import gpt2, llama
from tokenloom.models.spec import DecoderSpec

FAMILIES = {"gpt2": gpt2.describe, "llama": llama.describe}


def describe(checkpoint: Checkpoint) -> DecoderSpec:
    model_type = checkpoint.config.get("model_type")
    if model_type not in FAMILIES:
        raise ModelError(
            f"{checkpoint.name} has model_type={model_type!r}, an architecture that is not supported; "
            f"these are: {', '.join(FAMILIES)}"
        )
    if quantization := checkpoint.config.get("quantization_config"):
        raise ModelError(f"{checkpoint.name} is already quantised, which is not supported: {quantization}")
    try:
        return FAMILIES[model_type](CONFIG_MAPPING[model_type].from_dict(dict(checkpoint.config)))
    except Exception as error:  # transformers' checks raise many types
        raise ModelError(f"The config.json of {checkpoint.name} cannot be used: {error}") from None
