"""The request that Dynamo's frontend sends a worker, with only the fields that are obeyed.

Any other that is set is refused by name: media, prompt embeddings, a prefill worker's result, a beam search, a thinking
budget, a structural tag, and whatever a later Dynamo adds.
"""

import re
import struct
from typing import Any

import msgspec
from msgspec import Struct, field

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError

_UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(?P<name>[^`]*)`(?: - at `\$\.(?P<path>.*)`)?")
_OPAQUE = "json", "reasoning_parser_kwargs"  # in which a null is a value


class _Strict(Struct, forbid_unknown_fields=True):
    pass


class GuidedDecoding(_Strict):
    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    backend: str | None = None  # only says whose code enforces the guide


class SamplingOptions(_Strict):
    n: int = 1
    best_of: int | None = None
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    guided_decoding: GuidedDecoding | None = None
    use_beam_search: bool = False
    include_stop_str_in_output: bool = False  # for the frontend, which makes the text


class StopConditions(_Strict):
    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: list[int] = []
    stop_token_ids_visible: list[int] = []
    stop_token_ids_hidden: list[int] = []
    stop: list[str] = []  # the frontend matches these, and then cancels


class OutputOptions(_Strict):
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # The rest is for the frontend.
    skip_special_tokens: bool = True
    no_stop_trim: bool = False
    formatted_prompt: bool = False
    return_tokens_as_token_ids: bool = False


class Routing(Struct):
    """What a worker needs of the router's hints. The others have been acted on by the time that a request is here."""

    lora_name: str | None = None
    cache_salt: str | None = None
    priority: int = 0  # higher is sooner


class ExtraSamplingOptions(_Strict):
    allowed_token_ids: list[int] | None = None
    bad_words_token_ids: list[list[int]] | None = None
    detokenize: bool = True  # a worker never does


class NvExt(_Strict):
    cache_salt: str | None = None
    extra_fields: list[str] = []  # of the response
    token_in: bool = False  # the client has sent token ids


class ExtraArgs(_Strict):
    sampling_options: ExtraSamplingOptions = field(default_factory=ExtraSamplingOptions)
    nvext: NvExt = field(default_factory=NvExt)
    # These two say where reasoning ends, which matters only to a guide.
    reasoning_ended: bool | None = None
    reasoning_parser_kwargs: Any = None


class TraceLink(Struct):
    trace_id: str
    span_id: str


class DynamoRequest(_Strict):
    """What Dynamo calls a `PreprocessedRequest`."""

    token_ids: list[int]
    model: str = ""
    eos_token_ids: list[int] = []
    sampling_options: SamplingOptions = field(default_factory=SamplingOptions)
    stop_conditions: StopConditions = field(default_factory=StopConditions)
    output_options: OutputOptions = field(default_factory=OutputOptions)
    routing: Routing = field(default_factory=Routing)
    extra_args: ExtraArgs = field(default_factory=ExtraArgs)
    require_reasoning: bool = False  # before the guide applies
    migration_link: TraceLink | None = None
    # The rest is for routing, tracing and probing, and changes no token.
    mdc_sum: Any = None
    annotations: Any = None
    router: Any = None
    router_config_override: Any = None
    kv_hint: Any = None
    agent_context: Any = None
    image_cache_scope: Any = None
    request_timestamp_ms: Any = None
    is_probe: bool = field(default=False, name="_HEALTH_CHECK")

    @property
    def cache_salt(self) -> str | None:
        return self.routing.cache_salt or self.extra_args.nvext.cache_salt or None


def read_request(fields: dict[str, Any]) -> DynamoRequest:
    """Returns the request that Dynamo has passed as a dict, or raises if it has a field that is not obeyed."""
    fields = _without_nulls(fields)
    if isinstance(packed := fields.get("token_ids"), bytes):
        fields["token_ids"] = struct.unpack(f"<{len(packed) // 4}i", packed)
    try:
        return msgspec.convert(fields, DynamoRequest)
    except msgspec.ValidationError as error:
        if unknown := _UNKNOWN_FIELD.fullmatch(str(error)):
            name = ".".join(filter(None, unknown.group("path", "name")))
            raise UnsupportedError(f"{name} is set, and Tokenloom's worker does not support it") from None
        raise InvalidArgumentError(str(error)) from None


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the fields that are unset, which Dynamo sends as nulls."""
    return {
        name: _without_nulls(value) if isinstance(value, dict) and name not in _OPAQUE else value
        for name, value in fields.items()
        if value is not None
    }
