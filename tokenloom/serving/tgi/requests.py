"""The body of a TGI call, and TGI's checks of it. Null means unset, and unknown keys are ignored.

The Rust router has the same rules, in `router/router/src/validation.rs`. `tests/tgi_cases.py` holds the two together.
"""

import reprlib
import secrets
from collections.abc import Callable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.api.validation import INT32_MAX
from tokenloom.serving.common.service import MAX_STOP_LENGTH, Service
from tokenloom.text.greedy import apply_tgi_rule
from tokenloom.text.params import SamplingParams
from tokenloom.text.prompts import continues_prompt

MAX_BEST_OF, MAX_STOP_SEQUENCES, MAX_TOP_N_TOKENS = 2, 4, 5

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class Grammar(Struct):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: Any

    def to_field(self) -> dict[str, Any]:
        """Returns the grammar as a field of SamplingParams."""
        value = self.value
        if self.type == "regex":
            return {"guided_regex": _grammar_value(value, str, "a string")}
        if self.type == "json_schema" and isinstance(value, dict):
            value = value.get("schema", value)
        return {"guided_json": _grammar_value(value, dict | str, "a schema, as an object or a string")}


class Parameters(Struct):
    """Holds a call's options. Decoding checks only their types, since a stream reports a broken rule as an event."""

    max_new_tokens: Int64 | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: Int64 | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: list[str] | None = None
    best_of: Int64 | None = None
    truncate: Int64 | None = None
    top_n_tokens: Int64 | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    typical_p: float | None = None
    watermark: bool | None = None
    grammar: Grammar | None = None
    adapter_id: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= (self.seed or 0) < 2**64:  # msgspec's own bounds end at 63 bits
            raise ValueError(f"`seed` must be >= 0 and < 2**64. Given: {self.seed}")

    def to_params(self, service: Service, *, is_streamed: bool) -> SamplingParams:
        """Checks the parameters as TGI does, and returns them as SamplingParams.

        A seed is drawn here if none was given, because the reply reports it.
        """
        self._check_ranges(service.model.max_seq_len - 1)
        self._check_offered(service)

        # A client that says do_sample=false has not left sampling to the server's defaults.
        defaults = {} if self.do_sample is False else service.settings.defaults
        names = "do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "frequency_penalty", "stop", "seed"
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        settings = apply_tgi_rule(defaults | given)
        settings.setdefault("seed", secrets.randbits(63))
        params = SamplingParams(
            **settings | (self.grammar.to_field() if self.grammar else {}),
            max_tokens=self.max_new_tokens,
            n=self.best_of or 1,
            logprobs=self.top_n_tokens or 0,
            prompt_logprobs=0 if self.decoder_input_details and continues_prompt(service.model) else None,
            include_stop_str_in_output=True,
        )
        for is_wrong, why in [
            (params.n > 1 and not params.temperature, "you must use sampling when `best_of` is > 1"),
            (params.n > 1 and self.seed is not None, "`seed` must not be set when `best_of` > 1"),
            (params.n > 1 and is_streamed, "`best_of` != 1 is not supported when streaming tokens"),
            (
                self.decoder_input_details and is_streamed,
                "`decoder_input_details` == true is not supported when streaming tokens",
            ),
        ]:
            if is_wrong:
                raise InvalidArgumentError(why)
        return params

    def _check_ranges(self, max_input: int) -> None:
        _within("temperature", self.temperature, lambda x: x > 0, "strictly positive")
        _within("repetition_penalty", self.repetition_penalty, lambda x: x > 0, "strictly positive")
        _within("frequency_penalty", self.frequency_penalty, lambda x: -2 <= x <= 2, ">= -2.0 and <= 2.0")
        _within("top_p", self.top_p, lambda x: 0 < x < 1, "> 0.0 and < 1.0")
        _within("max_new_tokens", self.max_new_tokens, lambda x: x > 0, "strictly positive")
        _count_within("top_k", self.top_k, 1, INT32_MAX)
        _count_within("truncate", self.truncate, 1, max_input)
        _count_within("best_of", self.best_of, 1, MAX_BEST_OF)
        _count_within("top_n_tokens", self.top_n_tokens, 0, MAX_TOP_N_TOKENS)
        stops = self.stop or []
        _within("stop", len(stops), lambda x: x <= MAX_STOP_SEQUENCES, f"at most {MAX_STOP_SEQUENCES} sequences")
        rule = f"sequences of 1 to {MAX_STOP_LENGTH} characters"
        for stop in stops:
            _within("stop", len(stop), lambda x: 0 < x <= MAX_STOP_LENGTH, rule)

    def _check_offered(self, service: Service) -> None:
        """Raises for an option that is not built, or an adapter that the operator has not named."""
        if self.typical_p is not None:
            raise UnsupportedError(f"`typical_p` is not supported. Given: {self.typical_p}")
        if self.watermark:
            raise UnsupportedError("`watermark` is not supported. Given: true")
        if self.adapter_id not in (None, *service.settings.adapters):
            known = list(service.settings.adapters)
            raise InvalidArgumentError(f"`adapter_id` {self.adapter_id!r:.200} is not one of this server's: {known}")


class Body(Struct):
    inputs: str
    parameters: Parameters = field(default_factory=lambda: Parameters(do_sample=True))
    stream: bool | None = None


def _within(name: str, given: float | None, holds: Callable[[float], bool], rule: str) -> None:
    if given is not None and not holds(given):
        raise InvalidArgumentError(f"`{name}` must be {rule}. Given: {given}")


def _count_within(name: str, given: int | None, least: int, most: int) -> None:
    _within(name, given, lambda x: least <= x <= most, f">= {least} and <= {most}")


def _grammar_value(value: Any, kind: Any, expected: str) -> Any:
    if not isinstance(value, kind):
        raise InvalidArgumentError(f"the value of `grammar` must be {expected}. Given: {reprlib.repr(value)}")
    return value
