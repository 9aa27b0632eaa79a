"""The bodies of completions and chat completions, with vLLM's additions. As in vLLM, unknown fields are ignored."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.serving.common.errors import NotFoundError
from tokenloom.serving.common.json_input import ValueBudget
from tokenloom.serving.common.service import Service
from tokenloom.serving.openai.tools import PastToolCall, Tool
from tokenloom.text.params import SamplingParams

NumLikeliest = Annotated[int, Meta(ge=0, le=20)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: dict[str, Any] = {}


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def schema(self) -> dict[str, Any]:
        """Returns the JSON schema that the output must follow."""
        if self.type == "json_object":
            return {"type": "object"}
        if self.json_schema is None:
            raise InvalidArgumentError("response_format has no json_schema")
        return self.json_schema.schema


class Body(Struct, kw_only=True):
    """Holds the fields that both calls have. Those from `max_tokens` on are SamplingParams' own."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: Annotated[int, Meta(ge=-(2**63))] | None = None
    n: int | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None

    def to_params(self, service: Service, **decided: Any) -> SamplingParams:
        """Checks the body and returns its params. It overrides the server's defaults, and `decided` overrides it."""
        service.require_ready()
        if self.model not in (None, *(known := [service.settings.name, *service.settings.adapters])):
            raise NotFoundError(f"model={self.model!r:.200} does not exist; this server has {known}")
        service.check_ids("stop_token_ids", self.stop_token_ids or [])
        service.check_ids("logit_bias", list(self.logit_bias or {}))
        names = (name for name in Body.__struct_fields__ if name in SamplingParams.__struct_fields__)
        given = {name: value for name in names if (value := getattr(self, name)) not in (None, "")}
        if self.response_format and self.response_format.type != "text":
            given["guided_json"] = self.response_format.schema()
        if (self.seed or 0) < 0:
            given["seed"] += 2**64
        return SamplingParams(**service.settings.defaults | given | decided)


class Completion(Body):
    """The body of `/v1/completions`."""

    prompt: str | list[str | int | list[int]]
    echo: bool | None = None
    logprobs: NumLikeliest | None = None
    best_of: int | None = None
    suffix: str | None = None

    def prompts(self) -> list[str] | list[list[int]]:
        """Returns the prompts as a list, in whichever of the four forms they were given."""
        if self.suffix:
            raise UnsupportedError("suffix is not supported")
        if self.best_of not in (None, 1, self.n):
            raise UnsupportedError(f"best_of={self.best_of}: it must be 1 or n")
        given: list[Any] = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        if len(kinds := {type(each) for each in given}) > 1:
            raise InvalidArgumentError("prompt mixes texts, token ids and lists of those")
        return [given] if kinds <= {int} else given


class Part(Struct):
    type: str
    text: str = ""


class Message(Struct, omit_defaults=True):
    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[PastToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self, budget: ValueBudget) -> dict[str, Any]:
        """Returns the message as a chat template takes it, with its parts joined into one text."""
        parts = [Part("text", self.content)] if isinstance(self.content, str) else self.content or []
        if kinds := {part.type for part in parts} - {"text"}:
            raise UnsupportedError(f"messages has content of the type {kinds.pop()!r:.100}; only text is supported")
        role = "system" if self.role == "developer" else self.role
        calls = [call.for_template(budget) for call in self.tool_calls or ()]
        optional = {"name": self.name, "tool_calls": calls, "tool_call_id": self.tool_call_id}
        message = {"role": role, "content": "\n".join(part.text for part in parts)}
        return {**message, **{key: value for key, value in optional.items() if value}}


class Chat(Body):
    """The body of `/v1/chat/completions`."""

    messages: list[Message]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: NumLikeliest | None = None
    chat_template_kwargs: dict[str, bool] | None = None  # switches only: a client must not supply a template to run
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    functions: list[Any] | None = None
