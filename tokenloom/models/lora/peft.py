"""Reads an adapter from a folder that PEFT has saved."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.messages.adapter import PEFT_CONFIG, PEFT_WEIGHTS
from tokenloom.models.checkpoint.files import read_tensors
from tokenloom.storage.reading import read_json

TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_[AB]\.weight")
# An option in none of these three sets must be off, so that one which PEFT adds later is refused and not ignored.
HONOURED = {"peft_type", "r", "lora_alpha", "alpha_pattern", "use_rslora", "bias", "init_lora_weights"}
SHOWN_BY_THE_TENSORS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "rank_pattern"}
OF_NO_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
    "ensure_weight_tying",
}
ALLOWED_VALUES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],  # the others change the base weights
}


def read(folder: Path) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields the name of each module that the adapter changes, its A, and its B with the scale applied."""
    weights = next((folder / name for name in PEFT_WEIGHTS if (folder / name).is_file()), None)
    if weights is None or not (folder / PEFT_CONFIG).is_file():
        raise ModelError(f"{folder} is not a folder with {PEFT_CONFIG} and {PEFT_WEIGHTS[0]}")
    config = read_json(folder / PEFT_CONFIG)
    if parameters := config.get("target_parameters"):
        raise ModelError(
            f"the PEFT option target_parameters={parameters!r:.100} is not supported: it is how PEFT puts LoRA on "
            "experts or on their router"
        )
    for option, value in config.items():
        is_known = option in HONOURED | SHOWN_BY_THE_TENSORS | OF_NO_EFFECT
        if value not in ALLOWED_VALUES.get(option, [value]) or (value and not is_known):
            raise ModelError(f"the PEFT option {option}={value!r:.100} is not supported")

    tensors = read_tensors(weights)
    if others := [name for name in tensors if not TENSOR_NAME.fullmatch(name)]:
        raise ModelError(f"the adapter holds {others[0]}, and only lora_A and lora_B of linear modules are supported")
    for name in (name for name in tensors if name.endswith("A.weight")):
        module = TENSOR_NAME.sub(r"\1", name)
        down, up = tensors[name], tensors.get(name.replace(".lora_A.", ".lora_B."))
        if up is None or down.ndim != 2 or up.shape[1:] != down.shape[:1]:
            raise ModelError(f"the adapter has no lora_B that fits {name}")
        yield module, down, up.float() * _scale(config, module, len(down))


def _scale(config: dict[str, Any], module: str, lora_rank: int) -> float:
    """Returns the factor by which PEFT multiplies a module's update."""
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    divisor = math.sqrt(lora_rank) if config.get("use_rslora") else lora_rank
    return float(next(alphas, config.get("lora_alpha", 8))) / divisor
