"""Answers a JSON Lines file of prompts, in order. A bad line is reported with its number, and the rest go on."""

import inspect
import re
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec
from tqdm import tqdm

from tokenloom.api.errors import InvalidArgumentError, RequestError
from tokenloom.text.greedy import apply_command_line_rule
from tokenloom.text.llm import LLM, PROGRESS_DELAY_S
from tokenloom.text.params import SamplingParams
from tokenloom.text.result import GenerationResult

MAX_IN_FLIGHT = 1024
CHAT_SWITCHES = "parallel_tool_calls", "add_generation_prompt", "continue_final_message"

Record = dict[str, Any]


def params_of(flags: Record, line: Record | None = None) -> SamplingParams:
    """Returns the params that the flags give, overridden by the fields of an input line."""
    given = {name: value for name, value in flags.items() if value is not None} | (line or {})
    settings = {name: given[name] for name in SamplingParams.__struct_fields__ if name in given}
    if isinstance(bias := settings.get("logit_bias"), dict):  # JSON's keys are always strings
        settings["logit_bias"] = {int(key) if re.fullmatch(r"\d{1,10}", key) else key: x for key, x in bias.items()}
    return SamplingParams(**apply_command_line_rule(settings))


def answer_file(llm: LLM, lines: list[str], output: BinaryIO, flags: Record, as_chat: bool) -> int:
    """Writes a record for each line that is not blank, and returns the exit status, which is 1 if any failed."""
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    started_s, num_failed, num_tokens = time.perf_counter(), 0, 0
    records = _answer(llm, numbered, flags, as_chat)
    for record in tqdm(records, total=len(numbered), unit="prompt", delay=PROGRESS_DELAY_S):
        output.write(msgspec.json.encode(record) + b"\n")
        output.flush()
        num_tokens += sum(len(each["token_ids"]) for each in record.get("outputs", []))
        if "error" in record:
            num_failed += 1
            tqdm.write(f"line {record['line']}: {record['error']}", file=sys.stderr)
    speed = num_tokens / (time.perf_counter() - started_s)
    print(f"{len(numbered) - num_failed} answered, {num_failed} failed: {speed:.1f} tokens/s", file=sys.stderr)
    return int(num_failed > 0)


def _answer(llm: LLM, lines: list[tuple[int, str]], flags: Record, as_chat: bool) -> Iterator[Record]:
    """Yields the lines' records in order, while up to MAX_IN_FLIGHT later lines are being generated."""
    in_flight = deque[tuple[Record, GenerationResult | None]]()
    for number, line in lines:
        record: Record = {"line": number}
        try:
            record["input"] = _parse(line)
            in_flight.append((record, _start(llm, record["input"], flags, as_chat)))
        except InvalidArgumentError as error:
            in_flight.append((record | {"error": str(error)}, None))
        if len(in_flight) > MAX_IN_FLIGHT:
            yield _complete(*in_flight.popleft())
    while in_flight:
        yield _complete(*in_flight.popleft())


def _parse(line: str) -> Any:
    try:
        return msgspec.json.decode(line.encode())
    except (UnicodeError, msgspec.DecodeError, RecursionError) as error:
        is_text = not isinstance(error, UnicodeError) and "\0" not in line
        raise InvalidArgumentError(f"not JSON: {error}" if is_text else "not UTF-8: save the file as UTF-8") from None


def _start(llm: LLM, given: Any, flags: Record, as_chat: bool) -> GenerationResult:
    fields = {"prompt": given} if isinstance(given, str) else given
    if not isinstance(fields, dict) or ("prompt" in fields) == ("messages" in fields):
        raise InvalidArgumentError('expected a string, or an object with either "prompt" or "messages"')
    if not isinstance(fields.get("prompt", ""), str) or not isinstance(fields.get("messages", []), list):
        raise InvalidArgumentError('"prompt" must be a string, and "messages" a list')
    if "messages" in fields or as_chat:
        messages = fields.get("messages", [{"role": "user", "content": fields.get("prompt")}])
        return llm.chat_async(messages, params_of(flags, fields), **_chat_keywords(fields))
    return llm.generate_async(fields["prompt"], params_of(flags, fields))


def _chat_keywords(fields: Record) -> Record:
    """Returns the keywords of `LLM.chat` that a line has. A key of such a name but another type is the user's own."""
    keywords = {name: fields[name] for name in CHAT_SWITCHES if isinstance(fields.get(name), bool)}
    if isinstance(tools := fields.get("tools"), list) and all(isinstance(tool, dict) for tool in tools):
        keywords |= {"tools": tools, "tool_choice": fields.get("tool_choice") or "auto"}
    if isinstance(variables := fields.get("chat_template_kwargs"), dict):
        if taken := variables.keys() & inspect.signature(LLM.chat_async).parameters.keys():
            raise InvalidArgumentError(f"chat_template_kwargs.{min(taken)} is no variable of a template")
        keywords |= variables
    return keywords


def _complete(record: Record, result: GenerationResult | None) -> Record:
    """Waits for a line's generation, and returns its record with the outputs or the error."""
    if result is None:
        return record
    try:
        outputs = result.result().outputs
    except RequestError as error:
        return record | {"error": str(error)}
    names = "text", "token_ids", "finish_reason", "stop_reason", "logprobs"
    record["text"] = outputs[0].text
    record["outputs"] = [{name: x for name in names if (x := getattr(output, name)) is not None} for output in outputs]
    for written, output in zip(record["outputs"], outputs, strict=True):
        if output.reasoning or output.tool_calls:
            written["message"] = output.message
    return record | ({"prompt_logprobs": result.prompt_logprobs} if result.prompt_logprobs else {})
