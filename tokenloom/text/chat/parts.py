"""The parts that a reply is read into. Joining those of a stream gives the whole reply."""

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any, Literal, NamedTuple


class ToolCall(NamedTuple):
    """Names one tool call of a reply. `number` counts them from 0."""

    number: int
    id: str
    name: str


class Part(NamedTuple):
    """Holds a piece of a reply's content, of its reasoning, or of the JSON of one call's arguments."""

    kind: Literal["content", "reasoning", "call"]
    text: str
    call: ToolCall | None = None


def text_of(parts: Iterable[Part], kind: str) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def calls_of(parts: Iterable[Part]) -> list[tuple[ToolCall, str]]:
    """Returns each call that the parts belong to, with what they hold of its arguments."""
    return [(call, text_of(own, "call")) for call, own in groupby(parts, lambda part: part.call) if call]


def as_tool_call(call: ToolCall, arguments: str) -> dict[str, Any]:
    """Returns a call in the form that it has in a message."""
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


class PartCollector:
    """Collects a reply's parts, without the blanks that only set its markup apart."""

    def __init__(self, new_call_id: Callable[[], str], max_calls: float, *, guides_answer: bool) -> None:
        self._new_call_id, self._max_calls, self._guides_answer = new_call_id, max_calls, guides_answer
        self._parts: list[Part] = []
        self._blanks: dict[str, list[str]] = {"content": [], "reasoning": []}  # held until words follow them
        self._call: ToolCall | None = None
        self._has_reasoning = self.has_content = self.has_markup = False
        self.num_calls = 0

    def take(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return parts

    def add_reasoning(self, text: str) -> None:
        self._has_reasoning |= self._add_words("reasoning", text if self._has_reasoning else text.lstrip())

    def add_content(self, text: str) -> None:
        if self.has_markup and not self.has_content:
            self._blanks["content"].clear()
            text = text.lstrip("\n" if self._guides_answer else None)
        if self._max_calls and not self._guides_answer:  # a call may follow
            self.has_content |= self._add_words("content", text)
        elif text:
            self._parts.append(Part("content", text))
            self.has_content = True

    def add_call(self, name: str | None, arguments: str) -> None:
        """Adds to a call's arguments. A name begins the next call."""
        if name is not None:
            self._blanks["content"].clear()
            is_allowed = self.num_calls < self._max_calls
            self._call = ToolCall(self.num_calls, self._new_call_id(), name) if is_allowed else None
            self.num_calls += is_allowed
        if self._call:
            self._parts.append(Part("call", arguments, self._call))

    def finish(self) -> None:
        if not self.num_calls and (blanks := "".join(self._blanks["content"])):
            self._parts.append(Part("content", blanks))

    def _add_words(self, kind: Any, text: str) -> bool:
        """Adds a text but for the blanks at its end, and returns whether it had any more."""
        if words := text.rstrip():
            self._parts.append(Part(kind, "".join([*self._blanks[kind], words])))
            self._blanks[kind].clear()
        self._blanks[kind].append(text[len(words) :])
        return bool(words)
