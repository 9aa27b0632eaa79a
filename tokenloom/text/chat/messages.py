"""Brings messages from the form in which clients send them to the one that templates read.

All else about a message is kept, with its keys in their order.
"""

import hashlib
import json
import re
import reprlib
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.text.chat.content import TOOL_ROLES, Conversation, check_messages
from tokenloom.text.chat.template import Template

Message = dict[str, Any]
ParseJson = Callable[[str], Any]  # raises ValueError for what is not JSON

TEXT_PARTS = "text", "refusal"  # a part of such a type has its text under that key
REASONING_KEYS = "reasoning_content", "reasoning", "thinking"  # transformers', vLLM's and gpt-oss's name for it
SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")


def for_template(messages: Conversation, template: Template, parse_json: ParseJson = json.loads) -> list[Message]:
    """Returns the messages with parts joined into one text, and the arguments of past calls as objects."""
    check_messages(messages)
    return [_message(f"messages[{i}]", message, template, parse_json) for i, message in enumerate(messages)]


def _message(where: str, given: Mapping[str, Any], template: Template, parse_json: ParseJson) -> Message:
    # Clients send back null for all that a reply lacked, and templates ask only whether a key is there.
    message = {
        key: x for key, x in given.items() if key == "content" or not (x is None or (isinstance(x, list) and not x))
    }
    if message["role"] == "developer" and not template.looks_up("developer"):
        message["role"] = "system"
    message["content"] = _content(where, message, template)
    if "tool_calls" in message:
        if not isinstance(calls := message["tool_calls"], list | tuple):
            raise InvalidArgumentError(f"{where}.tool_calls={reprlib.repr(calls)}: expected a list")
        message["tool_calls"] = [_call(f"{where}.tool_calls", call, template, parse_json) for call in calls]
    if "tool_call_id" in message and template.wants_short_ids:
        message["tool_call_id"] = _short_id(message["tool_call_id"])
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        _place_reasoning(message, reasoning, template)
    return message


def _content(where: str, message: Message, template: Template) -> Any:
    """Returns a content as one text, unless it is data or has parts of a type that the template knows."""
    if (content := message.get("content")) is None:
        return message.get("refusal", "")
    if not isinstance(content, list | tuple) or not all(isinstance(part, Mapping) for part in content):
        return content
    kinds = [str(part.get("type", "text" if "text" in part else None)) for part in content]
    if (other := next((kind for kind in kinds if kind not in TEXT_PARTS), None)) is not None:
        if message["role"] in TOOL_ROLES or template.looks_up(other):
            return content
        raise UnsupportedError(f"{where} has content of the type {other!r:.100}; only text is supported")
    texts = [part.get(kind, "") for kind, part in zip(kinds, content, strict=True)]
    if message["role"] in TOOL_ROLES and not all("type" in part for part in content):
        return content
    if not all(isinstance(text, str) for text in texts):
        raise InvalidArgumentError(f"{where}.content={reprlib.repr(content)}: a part's text must be a string")
    return "\n".join(texts)


def _call(where: str, given: Any, template: Template, parse_json: ParseJson) -> Message:
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InvalidArgumentError(f"{where} holds {reprlib.repr(given)}: expected a function with a name")
    if isinstance(arguments := function.get("arguments") or {}, str):
        with suppress(ValueError, RecursionError):  # a call that was cut short stays as it is
            arguments = parse_json(arguments)
    # The model wrote the name first, and some templates print this as it is. OpenAI's client puts the name last.
    function = {"name": function["name"], **function, "arguments": arguments}
    call = {**given, "function": function} if "function" in given else function
    return call | {"id": _short_id(call.get("id"))} if template.wants_short_ids else call


def _short_id(call_id: Any) -> str:
    """Returns an id of nine letters and digits for any id, such as one that another server has given."""
    text = str(call_id)
    return text if SHORT_ID.fullmatch(text) else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def _place_reasoning(message: Message, reasoning: Any, template: Template) -> None:
    """Puts a message's reasoning under the key that the template reads, if it is under none of those."""
    keys = [key for key in REASONING_KEYS if template.looks_up(key)]
    if not keys or any(key in message for key in keys):
        return
    message[keys[0]] = reasoning
    if keys[0] == "thinking" and "tool_calls" in message and message["content"] and "<|channel|>" in template.source:
        message["thinking"], message["content"] = f"{reasoning}\n{message['content']}", ""  # gpt-oss's refuses both


def with_one_call_each(messages: list[Message]) -> list[Message]:
    """Returns the messages with each call in a turn of its own before its result, for a template that takes one."""
    result, rest = list[Message](), deque(messages)
    while rest:
        message = rest.popleft()
        calls, results = message.get("tool_calls", ()), list[Message]()
        while len(calls) > 1 and rest and rest[0]["role"] in TOOL_ROLES:
            results.append(rest.popleft())
        if not results or len(results) != len(calls):
            result += [message, *results]
            continue
        places = {str(call.get("id")): number for number, call in enumerate(calls)}
        results.sort(key=lambda each: places.get(str(each.get("tool_call_id")), 0))
        for number, (call, its_result) in enumerate(zip(calls, results, strict=True)):
            turn = message if number == 0 else {"role": message["role"], "content": ""}
            result += [turn | {"tool_calls": [call]}, its_result]
    return result


def with_all_fields(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a tool with the fields that are optional to OpenAI, for a template that has failed without them."""
    function = dict(tool.get("function", tool))
    function["description"] = function.get("description") or ""
    function["parameters"] = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    return {**tool, "function": function} if "function" in tool else function


def without_broken_arguments(messages: list[Message]) -> list[Message]:
    """Returns the messages with no arguments for a call that was cut short, for a template that has failed on those."""

    def mended(call: Message) -> Message:
        if "function" in call:
            return call | {"function": mended(call["function"])}
        return call if isinstance(call["arguments"], Mapping) else call | {"arguments": {}}

    return [x | {"tool_calls": list(map(mended, x["tool_calls"]))} if "tool_calls" in x else x for x in messages]
