"""Reads one client's JSON, in the names of DJL's FasterTransformer handler and of its later ones."""

import reprlib
from typing import Any, NamedTuple

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.text.greedy import apply_djl_rule
from tokenloom.text.params import SamplingParams

RENAMED = {
    **dict.fromkeys(["max_seq_len", "max_length", "max_new_tokens"], "max_tokens"),
    **dict.fromkeys(["min_length", "min_new_tokens"], "min_tokens"),
    "num_beams": "beam_width",
    "len_penalty": "length_penalty",
    "random_seed": "seed",
    "stop_sequences": "stop",
    "bad_sequences": "bad_words",
    "ignore_eos_token": "ignore_eos",
}
DEFAULTS = {"max_tokens": 50, "length_penalty": 0.0}
# Parameters that are not built, or for which a reply has no place. Each is accepted at the value that asks for nothing.
UNBUILT: dict[str, Any] = {
    **dict.fromkeys(["n", "best_of", "num_return_sequences", "typical_p"], 1),
    **dict.fromkeys(["beam_search_diversity_rate", "no_repeat_ngram_size", "top_n_tokens"], 0),
    **dict.fromkeys(["details", "decoder_input_details", "watermark", "early_stopping"], False),
    **dict.fromkeys(["is_return_output_log_probs", "is_return_cum_log_probs", "is_return_cross_attentions"], False),
    **dict.fromkeys(["return_output_length", "return_cum_log_probs"], 0),
    **dict.fromkeys(["logprobs", "prompt_logprobs"], 0),
    "bad_words_list": [],
    "stop_words_list": [],
    "spaces_between_special_tokens": True,
}


class Body(NamedTuple):
    """Holds what one client has asked for."""

    prompts: list[str]
    params: list[SamplingParams]  # one for each prompt
    return_full_text: bool | None
    is_streamed: bool

    @classmethod
    def read(cls, inputs: Any, *, streams: bool) -> "Body":
        """Reads and checks a client's input. `streams` is the server's default, which the body's "stream" overrides."""
        try:
            body = inputs.get_as_json()
            prompts = [body["inputs"]] if isinstance(body["inputs"], str) else body["inputs"]
            given = {name: x for name, x in (body.get("parameters") or {}).items() if x is not None}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise InvalidArgumentError('expected JSON with "inputs", and perhaps an object of "parameters"') from None
        if not (prompts and isinstance(prompts, list) and all(isinstance(prompt, str) for prompt in prompts)):
            raise InvalidArgumentError('"inputs" must be a string or a list of strings')
        if adapters := body.get("adapters"):
            raise UnsupportedError(f"adapters={reprlib.repr(adapters)} is not supported")
        given |= {name: _switch(name, given[name]) for name in ("return_full_text", "do_sample") if name in given}

        is_streamed = streams if body.get("stream") is None else _switch("stream", body["stream"])
        return_full_text = given.pop("return_full_text", None)
        params = _params(given, len(prompts))
        if is_streamed and params[0].beam_width > 1:
            raise UnsupportedError(f"beam_width={params[0].beam_width}: beams cannot be streamed")
        return cls(prompts, params, return_full_text, is_streamed)


def _switch(name: str, value: Any) -> bool:
    """Reads true or false, which may come as a number or a text."""
    if (word := str(value).lower()) not in ("true", "false", "1", "0"):
        raise InvalidArgumentError(f"{name}={reprlib.repr(value)}: expected true or false")
    return word in ("true", "1")


def _params(given: dict[str, Any], num_prompts: int) -> list[SamplingParams]:
    """Returns each prompt's params, which differ only if there is a length for each."""
    fields = dict(DEFAULTS)
    for name, value in given.items():
        if (name in UNBUILT and value == UNBUILT[name]) or (name == "stop" and value is False):
            continue
        if name in UNBUILT or RENAMED.get(name, name) not in ("do_sample", *SamplingParams.__struct_fields__):
            raise UnsupportedError(f"The parameter {name!r:.100} is not supported, and is {reprlib.repr(value)}")
        fields[RENAMED.get(name, name)] = value
    settings = apply_djl_rule(fields)
    lengths = length if isinstance(length := settings.pop("max_tokens"), list) else [length] * num_prompts
    if len(lengths) != num_prompts:
        raise InvalidArgumentError(f"max_seq_len has {len(lengths)} lengths for {num_prompts} prompts")
    return [SamplingParams(max_tokens=length, **settings) for length in lengths]
