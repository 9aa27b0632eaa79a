"""Reads one reply, token by token, into content, reasoning and calls.

transformers' response parser finds the regions. It sees only text, so a tag that is no markup where it stands is first
broken by a mark that no text has: a special token that the model has only spelled, or any tag within an argument's
value or a guided answer.
"""

import re
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from tokenloom.text.chat.arguments import JsonArguments
from tokenloom.text.chat.calls import JsonCallStream, whole_calls
from tokenloom.text.chat.lark import AddedToken
from tokenloom.text.chat.markup import CALLS, CONTENT, Markup
from tokenloom.text.chat.messages import REASONING_KEYS
from tokenloom.text.chat.parts import Part, PartCollector
from tokenloom.text.chat.schemas import ToolSchema

MARK = "\udfff"  # half of a surrogate pair
NUM_RECENT = 256  # characters, which hold any tag, and any opener with its tool's name


@dataclass(frozen=True)
class Reading:
    """Holds what the readers of one chat's replies share."""

    markup: Markup
    added_tokens: Mapping[str, AddedToken]
    tools: Mapping[str, ToolSchema]
    guides_calls: bool
    guides_answer: bool  # then nothing in the content is markup
    max_calls: float
    shows_special_tokens: bool  # in the text that the readers are given

    @cached_property
    def special_tags(self) -> dict[int, str]:
        return {x.id: tag for tag in self.markup.tags if (x := self.added_tokens.get(tag)) and x.is_special}

    @cached_property
    def tag_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.markup.tags, key=len, reverse=True))) or "(?!)")


class ReplyReader:
    """Takes a reply as it is decoded, and collects its parts. They never have to be taken back."""

    def __init__(self, reading: Reading, new_call_id: Callable[[], str]) -> None:
        self._reading = reading
        self._out = PartCollector(new_call_id, reading.max_calls, guides_answer=reading.guides_answer)
        self._due = deque[tuple[int, str]]()  # special tags, each with its offset, until the text has got there
        self._length = self._num_to_skip = 0
        self._recent, self._since_token = "", ""  # the end of what the parser has had, and of the text among that
        self._field = CONTENT
        self._opener = self._body = ""  # of the call that is open
        self._tool: ToolSchema | None = None
        self._stream: JsonCallStream | None = None
        self._is_ending = False  # the parser is closing what the model has left open
        self._end_tag = ""  # the text of the token that has ended the reply, if the parser was given it
        self._was_stopped = False  # by something other than the model
        self._is_cut = False  # it was stopped within a call
        self._parser = self._new_parser(reading.markup.begun) if reading.markup.fields else None
        self.num_reasoning_tokens = 0

    @property
    def ends_in_calls(self) -> bool:
        """Whether the reply has calls, and all of them are whole."""
        return self._out.num_calls > 0 and not self._is_cut

    def take(self) -> list[Part]:
        """Returns the parts that have been settled since the last time."""
        return self._out.take()

    def add(self, token: int, offset: int, text: str) -> None:
        """Takes a token that begins at this offset, and the text that it has settled, which may lag behind it."""
        if self._parser is None:
            self._out.add_content(text)
            return
        if token in self._reading.special_tags:
            self._due.append((offset, self._reading.special_tags[token]))
        was_reasoning = self._field in REASONING_KEYS
        self._weave(text)
        self.num_reasoning_tokens += was_reasoning or self._field in REASONING_KEYS

    def finish(self, text: str, end_token: int | None) -> None:
        """Takes the last text, and the token that has ended the reply, if the model has ended it."""
        if self._parser is None:
            self._out.add_content(text)
            return
        self._weave(text)
        if self._field == CALLS and end_token in self._reading.special_tags:
            self._end_tag = self._reading.special_tags[end_token]
            self._parse(self._end_tag)  # it may be the call's closer
        self._is_ending, self._was_stopped = True, end_token is None
        self._run(self._last_events if end_token is None else lambda parser: parser.finalize()[1])
        self._out.finish()

    def _last_events(self, parser: Any) -> list[dict[str, Any]]:
        """Returns the events that end a reply that was cut short, without what the parser holds of begun markup."""
        reading, events = self._reading, parser.finalize()[1]
        opener = reading.markup.calls.opener if reading.markup.calls and not reading.guides_answer else ""
        starts = (*reading.markup.tags, opener or MARK)
        is_in_call = self._field == CALLS
        return [each for each in events if is_in_call or not each.get("text", "").lstrip().startswith(starts)]

    def _weave(self, text: str) -> None:
        """Gives the parser the text, and the special tags at their places in it."""
        while self._due and (end := self._due[0][0] - self._length) <= len(text):
            self._add_text(text[: max(0, end)])
            text, tag = text[max(0, end) :], self._due.popleft()[1]
            self._parse(tag)
            self._since_token, self._num_to_skip = "", len(tag) if self._reading.shows_special_tokens else 0
        self._add_text(text)

    def _add_text(self, text: str) -> None:
        """Gives the parser some text, with a mark before the last character of each tag that is only text."""
        self._length += len(text)
        text, self._num_to_skip = text[self._num_to_skip :], max(0, self._num_to_skip - len(text))
        window, done = self._since_token + text, len(self._since_token)
        for tag in self._reading.tag_pattern.finditer(window):
            if tag.end() > len(self._since_token):
                self._parse(window[done : tag.end() - 1])
                if self._is_text(tag[0]):
                    self._parse(MARK)
                done = tag.end() - 1
        self._parse(window[done:])
        self._since_token = window[-NUM_RECENT:]

    def _is_text(self, tag: str) -> bool:
        reading = self._reading
        if tag in reading.special_tags.values():
            return True
        if self._field == CALLS:
            if calls := reading.markup.calls:
                return calls.arguments.is_text(tag, self._body, self._tool)
            is_json = reading.markup.fields[CALLS].get("content") == "json"
            return is_json and JsonArguments().is_text(tag, self._body, None)
        return reading.guides_answer and self._out.has_content

    def _parse(self, text: str) -> None:
        if text:
            self._recent = self._recent[-NUM_RECENT:] + text
            self._run(lambda parser: parser.feed(text))

    def _run(self, step: Callable[[Any], list[dict[str, Any]]]) -> None:
        """Runs a step of the parser, and acts on its events."""
        try:
            events = step(self._parser)
        except (ValueError, KeyError, RecursionError):  # a region does not hold what the response template expects
            events, self._parser = [{"type": "region_close", "field": self._field, "value": None}], self._new_parser("")
        for event in events:
            if event["type"] == "region_open":
                self._open(event["field"])
            elif event["type"] == "region_chunk":
                self._add_chunk(event["text"])
            else:
                self._close(event["value"])

    def _new_parser(self, prefix: str) -> Any:
        from transformers.utils.chat_parsing import ResponseParser

        markup = self._reading.markup
        # For calls of a format that we do not know, the parser gives the arguments their types.
        tools = (
            None if markup.calls else [{"name": x, "parameters": tool.root} for x, tool in self._reading.tools.items()]
        )
        parser = ResponseParser(markup.response_template, prefix=prefix, tools=cast(Any, tools))
        for event in parser.initial_events:
            self._field = CONTENT if event["type"] == "region_close" else event["field"]
        self._out.has_markup |= self._field in REASONING_KEYS
        return parser

    def _open(self, field: str) -> None:
        self._field, calls = field, self._reading.markup.calls
        self._out.has_markup |= field in (CALLS, *REASONING_KEYS)
        if field == CALLS:
            opener = self._last_match(self._reading.markup.response_template.fields[CALLS].open_re)
            self._opener, self._body = opener[0] if opener else "", ""
            self._tool = self._reading.tools.get(opener.groupdict().get("name")) if opener else None
            head = calls.json_head if calls and self._reading.guides_calls else None
            self._stream = JsonCallStream(head) if head else None

    def _last_match(self, delimiter: Any) -> Any:
        """Returns the match of a delimiter that the parser has just met, since its events leave that out."""
        return next(reversed(list(delimiter.finditer(self._recent))), None) if delimiter else None

    def _add_chunk(self, text: str) -> None:
        if self._field in REASONING_KEYS:
            self._out.add_reasoning(text.replace(MARK, ""))
        elif self._field != CALLS:
            self._out.add_content(text.replace(MARK, ""))
        else:
            self._body += text
            for name, arguments in self._stream.feed(text.replace(MARK, "")) if self._stream else ():
                self._out.add_call(name, arguments)

    def _close(self, value: Any) -> None:
        field, self._field, calls = self._field, CONTENT, self._reading.markup.calls
        self._is_cut |= field == CALLS and self._was_stopped
        if field != CALLS or self._stream or (self._is_cut and self._reading.guides_calls):
            return
        is_whole = not self._is_cut or (calls and calls.json_head)  # JSON that has been cut short does not parse
        found = whole_calls(_unmarked(value), calls, self._reading.tools) if is_whole else []
        for name, arguments in found:
            self._out.add_call(name, arguments)
        if not found:  # so it is content after all
            closer = self._last_match(self._reading.markup.response_template.fields[CALLS].close_re)
            text = self._opener + self._body + (closer[0] if closer and not self._is_ending else "")
            self._out.add_content(text.replace(MARK, "").removesuffix(self._end_tag))


def _unmarked(value: Any) -> Any:
    if isinstance(value, dict):
        return {_unmarked(key): _unmarked(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_unmarked(each) for each in value]
    return value.replace(MARK, "") if isinstance(value, str) else value
