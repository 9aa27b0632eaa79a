"""The body of a TGI call, and TGI's checks of it. Null means unset, and unknown keys are ignored."""

import secrets
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.serving.common.service import Service
from tokenloom.text.greedy import apply_tgi_rule
from tokenloom.text.params import SamplingParams
from tokenloom.text.prompts import continues_prompt

MAX_BEST_OF, MAX_STOP_SEQUENCES, MAX_TOP_N_TOKENS = 2, 4, 5

Positive = Annotated[int, Meta(gt=0)]
Factor = Annotated[float, Meta(gt=0)]


class Grammar(Struct):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: dict[str, Any] | str

    def to_field(self) -> dict[str, Any]:
        """Returns the grammar as a field of SamplingParams."""
        if self.type == "json_schema" and isinstance(self.value, dict):
            return {"guided_json": self.value.get("schema", self.value)}
        return {"guided_regex" if self.type == "regex" else "guided_json": self.value}


class Parameters(Struct):
    max_new_tokens: Positive | None = None
    do_sample: bool | None = None
    temperature: Factor | None = None
    top_k: Positive | None = None
    top_p: Annotated[float, Meta(gt=0, lt=1)] | None = None
    repetition_penalty: Factor | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    seed: int | None = None
    stop: Annotated[list[str], Meta(max_length=MAX_STOP_SEQUENCES)] | None = None
    best_of: Annotated[int, Meta(gt=0, le=MAX_BEST_OF)] | None = None
    truncate: Positive | None = None
    top_n_tokens: Annotated[int, Meta(ge=0, le=MAX_TOP_N_TOKENS)] | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    typical_p: float | None = None
    watermark: bool | None = None
    grammar: Grammar | None = None
    adapter_id: str | None = None

    def to_params(self, service: Service, *, is_streamed: bool) -> SamplingParams:
        """Checks the parameters as TGI does, and returns them as SamplingParams.

        A seed is drawn here if none was given, because the reply reports it.
        """
        for name in "typical_p", "watermark":
            if (value := getattr(self, name)) is not None and value is not False:
                raise UnsupportedError(f"`{name}` is not supported")
        if self.adapter_id not in (None, *service.settings.adapters):
            known = list(service.settings.adapters)
            raise InvalidArgumentError(f"`adapter_id` {self.adapter_id!r:.200} is not one of this server's: {known}")
        if (self.truncate or 0) >= (limit := service.model.max_seq_len):
            raise InvalidArgumentError(f"`truncate` must be less than {limit}. Given: {self.truncate}")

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
                "`decoder_input_details` is not supported when streaming tokens",
            ),
        ]:
            if is_wrong:
                raise InvalidArgumentError(why)
        return params


class Body(Struct):
    inputs: Annotated[str, Meta(min_length=1)]
    parameters: Parameters = field(default_factory=lambda: Parameters(do_sample=True))
    stream: bool | None = None
