"""Reads calls out of the regions that transformers' parser has found: as they come, or once they are whole."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tokenloom.text.chat.arguments import TaggedArguments
from tokenloom.text.chat.formats import CallFormat
from tokenloom.text.chat.schemas import ToolSchema

STRUCTURE = re.compile(r'[\\"{}]')
NOT_FINITE = {"Infinity": sys.float_info.max, "-Infinity": -sys.float_info.max}


class JsonCallStream:
    """Follows a region that a guide keeps valid, and passes on each call's JSON arguments as they come."""

    def __init__(self, head: str) -> None:
        self._head, self._before = re.compile(head + r"(?=\{)"), ""
        self._depth, self._is_in_string, self._escapes_next = 0, False, False

    @property
    def is_between_calls(self) -> bool:
        return self._depth == 0

    def feed(self, text: str) -> Iterator[tuple[str | None, str]]:
        """Yields pieces of arguments. The first of a call comes with the tool's name."""
        while text:
            name = None
            if self.is_between_calls:
                self._before += text
                if not (head := self._head.search(self._before)):
                    return
                name, text, self._before = head[1], self._before[head.end() :], ""
            end = self._scan(text)
            yield name, text[:end]
            text = text[end:]

    def _scan(self, text: str) -> int:
        """Returns how much of the text belongs to the arguments."""
        start, self._escapes_next = int(self._escapes_next), False
        while mark := STRUCTURE.search(text, start):
            start = mark.end()
            if mark[0] == "\\":
                start, self._escapes_next = start + 1, start == len(text)
            elif mark[0] == '"':
                self._is_in_string = not self._is_in_string
            elif not self._is_in_string:
                self._depth += 1 if mark[0] == "{" else -1
                if self._depth == 0:
                    return start
        return len(text)


def whole_calls(value: Any, calls: CallFormat | None, tools: Mapping[str, ToolSchema]) -> list[tuple[str, str]]:
    """Returns the name and JSON arguments of each call in a region's value, or none unless all call a known tool."""
    if isinstance(value, str) and calls and calls.json_head and (head := re.match(calls.json_head, value)):
        value = {"name": head[1], "arguments": value[head.end() :]}
    found = []
    for each in value if isinstance(value, list) else [value]:
        function = each.get("function", each) if isinstance(each, dict) else None
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and name in tools):
            return []
        if (arguments := _as_object(function.get("arguments", function.get("parameters", {})))) is None:
            return []
        if calls and isinstance(calls.arguments, TaggedArguments):
            arguments = calls.arguments.typed(tools[name], arguments)
        found.append((name, _json_of(arguments)))
    return found


def _json_of(arguments: dict[str, Any]) -> str:
    """Returns valid JSON, even for a number that no float holds, or half of a surrogate pair."""
    finite = json.loads(json.dumps(arguments), parse_constant=NOT_FINITE.get)
    return json.dumps(finite, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _as_object(arguments: Any) -> dict[str, Any] | None:
    try:
        decoded = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return None
    return decoded if isinstance(decoded, dict) else None
