"""Finds transformers' class for a config, and refuses what can be known to be wrong before a weight is read."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig

from tokenloom.models.families import REFUSED
from tokenloom.models.transformers_impl.refusal import Refusal
from tokenloom.storage.layout import CONFIG, is_encoder

# A config may name code in its checkpoint, or kernels on the hub, under these keys.
NAMES_OF_CODE = {"auto_map", "attn_implementation", "_attn_implementation", "experts_implementation"}
LEFT_OUT = NAMES_OF_CODE | {"return_dict"}  # that one would only turn the modules' outputs into tuples
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}
# Layers of these types may be plain attention. Their masks decide.
ATTENTION_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


class Border(NamedTuple):
    """A length past which the model computes in a way that a packed row cannot."""

    length: int
    cause: str


@dataclass(frozen=True)
class Architecture:
    """One of transformers' own model classes, with its config."""

    model_class: Any
    config: Any
    num_weights: int  # of the decoder
    tempered_after: int | None  # the length past which Llama 4 would scale its queries

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Architecture":
        """Reads the contents of a config.json, or raises Refusal."""
        if str(stored.get("model_type")) not in CONFIG_MAPPING:
            own_code = ", and no code is run from a checkpoint (auto_map)" if "auto_map" in stored else ""
            raise Refusal(f"transformers {transformers.__version__} does not have that architecture{own_code}")
        if is_encoder(stored):
            raise Refusal("it is an encoder, and only its native family can pool it")
        config = _read_config(stored)
        model_class = _model_class(config)
        _check_switches(config)
        _check_layers(config)
        text, tempered_after = config.get_text_config(), None
        if getattr(text, "attn_temperature_tuning", False):
            # It goes by a token's place in the row, not by its position. Up to this border it changes nothing.
            text.attn_temperature_tuning, tempered_after = False, text.floor_scale
        with torch.device("meta"):
            empty = model_class._from_config(config, **PLAIN)
        num_weights = sum(weight.numel() for weight in empty.get_decoder().parameters())
        return cls(model_class, config, num_weights, tempered_after)

    @property
    def max_positions(self) -> int | None:
        """The longest sequence that the config allows, or None if it sets no limit."""
        text = self.config.get_text_config()
        limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_target_positions"))
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)

    @property
    def border(self) -> Border | None:
        """The first border that lies within `max_positions`, if there is one."""
        text = self.config.get_text_config()
        ropes = getattr(text, "rope_parameters", None) or {}
        borders = [
            Border(rope["original_max_position_embeddings"], "LongRoPE")
            for rope in (ropes, *ropes.values())  # there is one for all layers, or one for each type
            if isinstance(rope, dict) and rope.get("rope_type") == "longrope"
        ]
        if "chunked_attention" in _layer_types(text):
            borders.append(Border(text.attention_chunk_size, "chunked attention"))
        if self.tempered_after:
            borders.append(Border(self.tempered_after, "attn_temperature_tuning"))
        return min((each for each in borders if each.length < (self.max_positions or 2**63)), default=None)


def _read_config(stored: dict[str, Any]) -> Any:
    """Reads a config as transformers reads a file, which for some types differs from building it from a dict."""
    with tempfile.TemporaryDirectory(prefix="tokenloom-") as folder:
        Path(folder, CONFIG).write_text(json.dumps(_without_code(stored)))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _without_code(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_code(each) for key, each in value.items() if key not in LEFT_OUT}


def _model_class(config: Any) -> Any:
    """Returns the class that a checkpoint with this config was saved from."""
    is_wrapper = config.get_text_config() is not config
    if is_wrapper and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Refusal("it is not a causal language model")
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _check_switches(config: Any) -> None:
    for part in config, config.get_text_config():
        for name, values in (REFUSED | {"is_encoder_decoder": [True]}).items():
            if (value := getattr(part, name, None)) in values:
                raise Refusal(f"it has {name}={value!r}")


def _check_layers(config: Any) -> None:
    text = config.get_text_config()
    if others := _layer_types(text) - ATTENTION_TYPES:
        subject = "it" if text is config else f"its text_config has model_type={text.model_type!r}, which"
        raise Refusal(f"{subject} has layers that are not plain attention: {', '.join(sorted(others))}")


def _layer_types(text: Any) -> set[str]:
    return set(getattr(text, "layer_types", None) or ())
