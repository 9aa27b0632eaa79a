"""Checkpoints that wrap a decoder together with towers for images or sound. Only the decoder is read."""

from dataclasses import replace
from typing import Any

from tokenloom.api.errors import ModelError
from tokenloom.models.families import llama
from tokenloom.models.spec import ModelSpec

# By `model_type`: the decoder's module.
WRAPPERS = {
    **dict.fromkeys(["gemma3", "gemma4", "gemma4_unified", "llava", "mistral3"], "language_model"),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], "language_model"),
    "idefics3": "text_model",
}
TOWERS = {
    *("vision_tower", "vision_model", "vision_embedder", "embed_vision", "multi_modal_projector", "connector"),
    *("audio_tower", "embed_audio"),
}


def text_part(config: Any, decoder: ModelSpec) -> ModelSpec:
    """Returns the decoder of `config.text_config` as the wrapper stores it and runs it."""
    if decoder.names.embedding != llama.STACK.embedding:
        raise ModelError(f"text_config has model_type={config.text_config.model_type!r}, which runs only on its own")
    module = WRAPPERS[config.model_type]
    prefixes = f"{module}.model.", f"{module}.", decoder.names.prefix
    unread = decoder.names.unread | TOWERS
    # The wrapper has a head of its own, which leaves out what the decoder's would do to the logits.
    return replace(
        decoder,
        names=replace(decoder.names, prefix=f"model.{module}.", other_prefixes=prefixes, unread=unread),
        tied_head=bool(config.tie_word_embeddings) or decoder.tied_head,
        logit_cap=decoder.logit_cap if config.model_type.startswith("gemma4") else None,
        output_scale=1.0,
    )
