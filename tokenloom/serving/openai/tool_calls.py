"""Finds tool calls in a reply as it is written."""

import json
import re
import uuid
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import msgspec

OPENING_TAG, CLOSING_TAG = "<tool_call>", "</tool_call>"
HEAD = re.compile(r'\{"name": "(.*?)", "arguments": ')


def head_of(name: str) -> str:
    """Returns the text with which a forced call of this function begins, up to its arguments."""
    return f'{{"name": "{name}", "arguments": '


class ToolCallPiece(NamedTuple):
    """Holds a part of one tool call's arguments. `number` counts the calls of a choice from 0."""

    number: int
    arguments: str
    name: str | None = None  # only a call's first piece has it

    def to_delta(self) -> dict[str, Any]:
        if self.name is None:
            return {"index": self.number, "function": {"arguments": self.arguments}}
        function = {"name": self.name, "arguments": self.arguments}
        return {"index": self.number, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def join(pieces: list[ToolCallPiece]) -> list[dict[str, Any]]:
    """Joins pieces into the whole tool calls of a reply that is not streamed."""
    calls = [list(group) for _, group in groupby(pieces, lambda piece: piece.number)]
    deltas = [call[0]._replace(arguments="".join(piece.arguments for piece in call)).to_delta() for call in calls]
    return [{key: value for key, value in delta.items() if key != "index"} for delta in deltas]


class ToolCallParser(Protocol):
    """Separates the text of one choice into content and tool calls."""

    num_calls: int

    def feed(self, text: str, *, is_last: bool) -> tuple[str, list[ToolCallPiece]]:
        """Takes the next text, and returns the content and the pieces of calls that are now settled."""


class ForcedCallParser:
    """Reads a reply that a grammar has forced to be one call: its head, its arguments and a closing brace."""

    def __init__(self) -> None:
        self.num_calls, self._held = 0, ""

    def feed(self, text: str, *, is_last: bool) -> tuple[str, list[ToolCallPiece]]:
        self._held, name = self._held + text, None
        if not self.num_calls:
            if not (head := HEAD.match(self._held)):
                return "", []
            self.num_calls, self._held, name = 1, self._held[head.end() :], head[1]
        arguments = self._held.removesuffix("}")  # a brace is held back, since it may be the one that ends the call
        self._held = self._held[len(arguments) :]
        return "", [ToolCallPiece(0, arguments, name)] if arguments or name else []


class ToolCall(msgspec.Struct):
    name: str
    arguments: dict[str, Any] | str = {}


class TaggedCallParser:
    """Reads calls in `<tool_call>` tags, and returns each whole. Tags around anything else stay in the content.

    What it holds back is not searched again, except for what may be the start of a tag.
    """

    def __init__(self) -> None:
        self.num_calls = 0
        self._tag_start = ""
        self._blanks: list[str] = []  # held back, since blanks around a call are not content
        self._body: list[str] | None = None  # the text since an opening tag, until its closing tag

    def feed(self, text: str, *, is_last: bool) -> tuple[str, list[ToolCallPiece]]:
        content, calls, rest = list[str](), list[ToolCallPiece](), self._tag_start + text
        while True:
            tag = OPENING_TAG if self._body is None else CLOSING_TAG
            before, found, rest = rest.partition(tag)
            self._tag_start = "" if found or is_last else _start_of(tag, before)
            before = before.removesuffix(self._tag_start)
            if self._body is None:
                if words := before.rstrip():
                    content += self._take_blanks(), words
                self._blanks.append(before[len(words) :])
                self._body = [] if found else None
            else:
                self._body.append(before)
                if found or is_last:
                    body, blanks, self._body = "".join(self._body), self._take_blanks(), None
                    if call := self._take_call(body):
                        calls.append(call)
                    else:
                        content += blanks, OPENING_TAG, body, found
            if not found:
                break
        if is_last and not self.num_calls:
            content.append(self._take_blanks())
        return "".join(content), calls

    def _take_blanks(self) -> str:
        blanks, self._blanks = "".join(self._blanks), []
        return blanks

    def _take_call(self, body: str) -> ToolCallPiece | None:
        """Counts and returns the call that the text between two tags holds, if it holds one."""
        try:
            call = msgspec.json.decode(body, type=ToolCall)
        except (msgspec.DecodeError, RecursionError):
            return None
        self.num_calls += 1
        arguments = (
            call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments, ensure_ascii=False)
        )
        return ToolCallPiece(self.num_calls - 1, arguments, call.name)


def _start_of(tag: str, text: str) -> str:
    """Returns the end of the text that may be the start of the tag."""
    _, bracket, end = text[-len(tag) :].rpartition("<")
    return bracket + end if bracket and tag.startswith(bracket + end) else ""
