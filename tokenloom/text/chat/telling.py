"""Tells a model about its tools, its past calls and their results, where its chat template would leave them out."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from tokenloom.text.chat.content import TOOL_ROLES
from tokenloom.text.chat.formats import CallFormat
from tokenloom.text.chat.messages import Message
from tokenloom.text.chat.template import Template

# Both were tried on SmolLM2's 135M and 1.7B. Without the reminder, the larger answers a result with the same call.
INSTRUCTIONS = """You have access to the following tools:
{tools}

If no tool is needed, or its result is already there, just answer in a sentence. Otherwise call the tool like this:
{example}"""
REMINDER = "Now tell me the answer in words, unless you need another tool."
# In the content of the system and the assistant, these tags would become the model's own tokens.
TAG_START = re.compile(r"<(?=/?\w+>)")


def with_tools(messages: list[Message], tools: Sequence[Any], calls: CallFormat, template: Template) -> list[Message]:
    """Returns the messages with the tools at the end of the system's, or before the user's if there can be none."""
    listed = "\n".join(_json_of(tool.get("function", tool)) for tool in tools)
    told = INSTRUCTIONS.format(tools=listed, example=calls.example)
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{told}"}, *rest]
    if template.shows_system or first["role"] != "user":
        return [{"role": "system", "content": told}, *messages]
    return [first | {"content": f"{told}\n\n{first['content']}"}, *rest]


def with_calls_as_content(messages: list[Message]) -> list[Message]:
    """Returns the messages with each past call in the content, as the model was told to write it."""
    return [_calls_as_content(message) if "tool_calls" in message else message for message in messages]


def with_results_from_user(messages: list[Message]) -> list[Message]:
    """Returns the messages with the tools' results in one turn of the user, since roles may have to alternate."""
    result: list[Message] = []
    for _, group in groupby(messages, lambda message: message["role"] in (*TOOL_ROLES, "user")):
        turns = list(group)
        if any(turn["role"] in TOOL_ROLES for turn in turns):
            lines = [_as_users_text(turn) for turn in turns]
            if turns[-1]["role"] in TOOL_ROLES:
                lines.append(REMINDER)
            turns = [{"role": "user", "content": "\n".join(lines)}]
        result += turns
    return result


def _calls_as_content(message: Message) -> Message:
    functions = [call.get("function", call) for call in message["tool_calls"]]
    calls = [_json_of({"name": each["name"], "arguments": each["arguments"]}) for each in functions]
    lines = [str(message["content"]), *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return {key: x for key, x in message.items() if key != "tool_calls"} | {"content": "\n".join(filter(None, lines))}


def _as_users_text(message: Message) -> str:
    text = content if isinstance(content := message["content"], str) else _json_of(content)
    return f"<tool_response>\n{text}\n</tool_response>" if message["role"] in TOOL_ROLES else text


def _json_of(value: Any) -> str:
    return TAG_START.sub(r"\\u003c", json.dumps(value, ensure_ascii=False, default=str))
