"""Answers the entries that are a prompt or a chat, with any settings beside it."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from tokenloom.api.errors import InvalidArgumentError, RequestError
from tokenloom.cli.batch.entries import Answer, Entry, Record, parse_json, settings_in
from tokenloom.text.chat.request import effort_arguments
from tokenloom.text.greedy import apply_command_line_rule
from tokenloom.text.guide_fields import Guide, ResponseFormat, StructuredOutputs, only_guide
from tokenloom.text.llm import LLM
from tokenloom.text.params import GUIDES, SamplingParams
from tokenloom.text.result import GenerationResult

LENGTHS = "max_new_tokens", "max_output_tokens", "max_completion_tokens"  # other names of max_tokens; the last wins
CHAT_SWITCHES = "parallel_tool_calls", "add_generation_prompt", "continue_final_message"
KEYS = (
    *("prompt", "messages", *SamplingParams.__struct_fields__, *LENGTHS),
    *("top_logprobs", "use_beam_search", "best_of", "response_format", "structured_outputs"),
    *("tools", "tool_choice", *CHAT_SWITCHES, "chat_template_kwargs", "reasoning_effort"),
)


class Prompts:
    """Starts the generation of each entry. `flags` are the fields of SamplingParams that the entries override."""

    def __init__(self, llm: LLM, flags: Record, as_chat: bool) -> None:
        self._llm, self._flags, self._as_chat = llm, flags, as_chat

    def start(self, entry: Entry) -> Callable[[], Answer]:
        """Returns the call that waits for the entry's answer."""
        if entry.error:
            return partial(Answer, {"line": entry.number, "error": entry.error})
        record = {"line": entry.number, "input": entry.value}
        try:
            return partial(_complete, record, self._generate(entry.value))
        except InvalidArgumentError as error:
            return partial(Answer, record | {"error": str(error)})

    @staticmethod
    def error_in(record: Record) -> str | None:
        return record.get("error")

    def _generate(self, given: Any) -> GenerationResult:
        given = {"prompt": given} if isinstance(given, str) else given
        fields = settings_in(given, KEYS) if isinstance(given, dict) else {}
        if ("prompt" in fields) == ("messages" in fields):
            raise InvalidArgumentError('expected a string, or an object with either "prompt" or "messages"')
        if not isinstance(fields.get("prompt", ""), str) or not isinstance(fields.get("messages", []), list):
            hint = '. With pandas, save with orient="records"' * isinstance(fields.get("prompt"), dict)
            raise InvalidArgumentError(f'"prompt" must be a string, and "messages" a list{hint}')
        fields |= {
            name: bool(fields[name]) for name in ("use_beam_search", *CHAT_SWITCHES) if fields.get(name) in (0, 1)
        }
        params = params_of(self._flags, fields)
        if "messages" in fields or self._as_chat:
            messages = fields.get("messages", [{"role": "user", "content": fields.get("prompt")}])
            return self._llm.chat_async(messages, params, **_chat_keywords(fields))
        if "tools" in fields and (choice := fields.get("tool_choice") or "auto") not in ("auto", "none"):
            raise InvalidArgumentError(f"tool_choice={choice!r:.100} needs a chat, and this prompt is raw")
        return self._llm.generate_async(fields["prompt"], params)


def params_of(flags: Record, fields: Record) -> SamplingParams:
    """Returns the params that the flags give, overridden by an entry's fields, which may have OpenAI's names."""
    settings = flags | {name: fields[name] for name in SamplingParams.__struct_fields__ if name in fields}
    if lengths := [name for name in LENGTHS if name in fields]:
        settings["max_tokens"] = fields[name := lengths[-1]]
        if not (type(fields[name]) is int and fields[name] > 0):
            raise InvalidArgumentError(f"{name}={fields[name]!r:.100}: expected a positive whole number")
    if isinstance(switch := fields.get("logprobs", isinstance(fields.get("top_logprobs"), int)), bool):
        settings["logprobs"] = fields.get("top_logprobs", 0) if switch else None
    if fields.get("use_beam_search") is True:
        settings |= {"use_beam_search": True, "best_of": fields.get("best_of")}
    elif isinstance(best_of := fields.get("best_of"), int) and best_of not in (1, settings.get("n")):
        raise InvalidArgumentError(f"best_of={best_of}: without use_beam_search, it must be 1 or n")
    if guides := _guides_in(fields):
        settings |= only_guide([(name, name, fields[name]) for name in GUIDES if name in fields] + guides)
    if isinstance(bias := settings.get("logit_bias"), dict):  # JSON's keys are always strings
        settings["logit_bias"] = {int(key) if re.fullmatch(r"\d{1,10}", key) else key: x for key, x in bias.items()}
    return SamplingParams(**apply_command_line_rule(settings))


def _guides_in(fields: Record) -> list[Guide]:
    """Returns the guides in OpenAI's and vLLM's fields. A key of such a name that is no object is the user's own."""
    guides: list[Guide] = []
    try:
        if isinstance(given := _as_object(name := "response_format", fields), dict):
            guides += msgspec.convert(given, ResponseFormat).guides(name)
        if isinstance(given := _as_object(name := "structured_outputs", fields), dict):
            guides += msgspec.convert(given, StructuredOutputs).guides()
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(f"{name}={given!r:.100}: {error}") from None
    return guides


def _as_object(name: str, fields: Record) -> Any:
    """Returns a field's value. A text that is meant as an object, being JSON or the name of a type, becomes one."""
    if not isinstance(given := fields.get(name), str):
        return given
    if name == "response_format" and given in ("json_object", "json_schema"):
        return {"type": given}
    try:
        return parse_json(given) if given.lstrip().startswith("{") else given
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{name}={given!r:.100}: {error}") from None


def _chat_keywords(fields: Record) -> Record:
    """Returns the keywords of `LLM.chat` that an entry has. A key of such a name but another type is the user's own."""
    keywords = {name: fields[name] for name in CHAT_SWITCHES if isinstance(fields.get(name), bool)}
    if isinstance(tools := fields.get("tools"), list) and all(isinstance(tool, dict) for tool in tools):
        keywords |= {"tools": tools, "tool_choice": fields.get("tool_choice") or "auto"}
    if isinstance(effort := fields.get("reasoning_effort"), str):
        keywords |= effort_arguments(effort)
    if isinstance(variables := fields.get("chat_template_kwargs"), dict):
        if taken := variables.keys() & inspect.signature(LLM.chat_async).parameters.keys():
            raise InvalidArgumentError(f"chat_template_kwargs.{min(taken)} is no variable of a template")
        keywords |= variables
    return keywords


def _complete(record: Record, result: GenerationResult) -> Answer:
    """Waits for an entry's generation, and adds the outputs or the error to its record."""
    try:
        outputs = result.result().outputs
    except RequestError as error:
        return Answer(record | {"error": str(error)}, is_repeatable=isinstance(error, InvalidArgumentError))
    names = "text", "token_ids", "finish_reason", "stop_reason", "logprobs"
    record["text"] = outputs[0].text
    record["outputs"] = [{name: x for name in names if (x := getattr(output, name)) is not None} for output in outputs]
    for written, output in zip(record["outputs"], outputs, strict=True):
        if output.reasoning or output.tool_calls:
            written["message"] = output.message
    if result.prompt_logprobs:
        record["prompt_logprobs"] = result.prompt_logprobs
    return Answer(record, sum(len(output.token_ids) for output in outputs))
