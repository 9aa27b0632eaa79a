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
    return f'{{"name": "{name}", "arguments": '


class ToolCallPiece(NamedTuple):
    number: int
    arguments: str
    name: str | None = None  # in a call's first piece

    def to_delta(self) -> dict[str, Any]:
        if self.name is None:
            return {"index": self.number, "function": {"arguments": self.arguments}}
        function = {"name": self.name, "arguments": self.arguments}
        return {"index": self.number, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def join(pieces: list[ToolCallPiece]) -> list[dict[str, Any]]:
    calls = [list(group) for _, group in groupby(pieces, lambda piece: piece.number)]
    deltas = [call[0]._replace(arguments="".join(piece.arguments for piece in call)).to_delta() for call in calls]
    return [{key: value for key, value in delta.items() if key != "index"} for delta in deltas]


class ToolCallParser(Protocol):
    num_calls: int

    def feed(self, text: str, *, is_last: bool) -> tuple[str, list[ToolCallPiece]]:
        """The content and the pieces of calls that this text settles."""


class ForcedCallParser:
    """The whole reply is a head, the arguments and a brace, which a grammar sees to."""

    def __init__(self) -> None:
        self.num_calls, self._held = 0, ""

    def feed(self, text: str, *, is_last: bool) -> tuple[str, list[ToolCallPiece]]:
        self._held, name = self._held + text, None
        if not self.num_calls:
            if not (head := HEAD.match(self._held)):
                return "", []
            self.num_calls, self._held, name = 1, self._held[head.end() :], head[1]
        arguments = self._held.removesuffix("}")  # which may be the last
        self._held = self._held[len(arguments) :]
        return "", [ToolCallPiece(0, arguments, name)] if arguments or name else []


class ToolCall(msgspec.Struct):
    name: str
    arguments: dict[str, Any] | str = {}


class TaggedCallParser:
    """A call is given out whole, once it has been read. Tags around anything else stay in the content."""

    def __init__(self) -> None:
        self.num_calls, self._held = 0, ""

    def feed(self, text: str, *, is_last: bool) -> tuple[str, list[ToolCallPiece]]:
        content, calls, rest = "", [], self._held + text
        while OPENING_TAG in rest:
            before, _, after = rest.partition(OPENING_TAG)
            body, closing, following = after.partition(CLOSING_TAG)
            if not (closing or is_last):
                break
            if call := self._read(body):
                content += before.rstrip()
                calls.append(call)
            else:
                content += before + OPENING_TAG + body + closing
            rest = following

        # What may begin a tag waits, and the blanks before it. Blanks around calls are no content.
        starts = (
            i for i in range(len(rest)) if rest[i] == "<" and OPENING_TAG.startswith(rest[i : i + len(OPENING_TAG)])
        )
        settled = rest if is_last else rest[: next(starts, len(rest))]
        settled = settled if is_last and not self.num_calls else settled.rstrip()
        self._held = rest[len(settled) :]
        return content + settled, calls

    def _read(self, body: str) -> ToolCallPiece | None:
        try:
            call = msgspec.json.decode(body, type=ToolCall)
        except (msgspec.DecodeError, RecursionError):
            return None
        self.num_calls += 1
        arguments = (
            call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments, ensure_ascii=False)
        )
        return ToolCallPiece(self.num_calls - 1, arguments, call.name)
