"""Where a prompt goes in a request. Above the executor, only this module asks whether the model has an encoder.

A decoder-only model continues its prompt. A model with an encoder, such as T5, takes the prompt as its encoder input,
and its decoder begins a new text from one start token.
"""

from typing import Any

from tokenloom.api.model_info import ModelInfo
from tokenloom.api.request import Request


def continues_prompt(model: ModelInfo) -> bool:
    """Whether the model's output continues its prompt. Only then is a prompt echoed by default, or given log probs."""
    return model.decoder_start_token_id is None


def decoder_input(model: ModelInfo, prompt: list[int], start_id: int | None = None) -> list[int]:
    """Returns the tokens that the output follows. `start_id` takes the place of the model's own start token."""
    if model.decoder_start_token_id is None:
        return prompt
    return [model.decoder_start_token_id if start_id is None else start_id]


def request_for(
    model: ModelInfo, prompt: list[int], max_tokens: int, *, start_id: int | None = None, **fields: Any
) -> Request:
    """Returns a request that has the prompt in the field where this model takes it. `fields` are those of `Request`."""
    model.require_generation()
    encoder_input = None if continues_prompt(model) else prompt
    return Request(decoder_input(model, prompt, start_id), max_tokens, encoder_input_token_ids=encoder_input, **fields)


def prompt_of(request: Request) -> list[int]:
    """Returns the prompt that `request_for` put into a request."""
    return request.encoder_input_token_ids or request.input_token_ids


def starts_new_text(request: Request) -> bool:
    """Whether a request's output follows no text, but only the decoder's start token."""
    return request.encoder_input_token_ids is not None and len(request.input_token_ids) == 1
