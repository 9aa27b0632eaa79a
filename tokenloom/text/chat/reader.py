"""Reads one reply, token by token, into content, reasoning and calls.

transformers' response parser finds the regions, in the text as `marking.py` has prepared it.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from tokenloom.text.chat.arguments import JsonArguments
from tokenloom.text.chat.calls import JsonCallStream, whole_calls
from tokenloom.text.chat.lark import AddedToken
from tokenloom.text.chat.marking import MARK, NUM_RECENT, TagMarker
from tokenloom.text.chat.markup import CALLS, CONTENT, Markup
from tokenloom.text.chat.messages import REASONING_KEYS
from tokenloom.text.chat.parts import Part, PartCollector
from tokenloom.text.chat.schemas import ToolSchema


@dataclass(frozen=True)
class Reading:
    """Holds what the readers of one chat's replies share."""

    markup: Markup
    added_tokens: Mapping[str, AddedToken]
    tools: Mapping[str, ToolSchema]
    guides_calls: bool  # a guide keeps the calls valid, so they can be streamed
    guides_answer: bool  # then nothing in the content is markup
    max_calls: float  # 0, 1 or infinity
    shows_special_tokens: bool  # in the text that the readers are given

    @cached_property
    def special_tags(self) -> dict[int, str]:
        """The markup's tags that are special tokens, by their ids."""
        return {x.id: tag for tag in self.markup.tags if (x := self.added_tokens.get(tag)) and x.is_special}

    @cached_property
    def tag_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.markup.tags, key=len, reverse=True))) or "(?!)")


class ReplyReader:
    """Takes a reply as it is decoded, and collects its parts. They never have to be taken back."""

    def __init__(self, reading: Reading, new_call_id: Callable[[], str]) -> None:
        self._reading = reading
        self._out = PartCollector(new_call_id, reading.max_calls, guides_answer=reading.guides_answer)
        self._marker = TagMarker(reading.tag_pattern, shows_special_tokens=reading.shows_special_tokens)
        self._recent = ""  # the end of what the parser has had
        self._field = CONTENT  # of the region that is open
        self._opener = self._body = ""  # of the call that is open
        self._tool: ToolSchema | None = None  # of that call, if its opener names one
        self._stream: JsonCallStream | None = None  # passes that call on as it comes, if a guide keeps it valid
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
            self._marker.add_special_tag(offset, self._reading.special_tags[token])
        was_reasoning = self._field in REASONING_KEYS
        self._marker.feed(text, self._parse, self._is_text)
        self.num_reasoning_tokens += was_reasoning or self._field in REASONING_KEYS

    def finish(self, text: str, end_token: int | None) -> None:
        """Takes the last text, and the token that has ended the reply, if the model has ended it."""
        if self._parser is None:
            self._out.add_content(text)
            return
        self._marker.feed(text, self._parse, self._is_text)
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

    def _is_text(self, tag: str) -> bool:
        """Whether a tag that the text spells at this point is only text, and no markup."""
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
        """Returns a parser that has read `prefix`, and notes the region that this leaves open."""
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
        """Begins a region. For a call it finds the opener, and the tool that this may name."""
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
        """Ends the open region. Calls that were not streamed are read now, and become content if they are invalid."""
        field, calls = self._field, self._reading.markup.calls
        self._field = CONTENT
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
