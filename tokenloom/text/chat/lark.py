"""Writes the guide of a chat's reply: a frame in Lark, with the schemas and the caller's own guide as its parts."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tokenloom.api.enums import GuideType
from tokenloom.api.errors import InvalidArgumentError
from tokenloom.api.extensions import GuidedDecodingParams
from tokenloom.executor.intake import MAX_COMPOSED_GUIDE_BYTES
from tokenloom.text.guides import lark_string

TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")  # <tool_call>, <|channel>, [ARGS]
FORMS = {GuideType.JSON_SCHEMA: "json", GuideType.REGEX: "regex", GuideType.EBNF_GRAMMAR: "ebnf"}
ANY_TEXT, EMPTY = "/(?s:.*)/", '""'
MAX_PARAMETER_BITS = 64
SENTINELS = r"\x01\x02"  # transformers' parser of Gemma's strings keeps these two characters for itself


class Texts(NamedTuple):
    """Describes a set of texts, by a terminal or else by their lengths."""

    among: str = ANY_TEXT
    min_length: int = 0
    max_length: int | None = None


ANY_TEXTS = Texts()


class AddedToken(NamedTuple):
    id: int
    is_special: bool


class Lark:
    """Collects the rules of one grammar. Each method returns an expression that further rules can use.

    To a guide, a special token is never text: it must be named by its id. Any other tag is text, whether the model
    writes it as one token or spells it. llguidance's lexer never goes back, so a text and the tag that ends it are
    one terminal.
    """

    def __init__(self, added_tokens: Mapping[str, AddedToken]) -> None:
        self._added = added_tokens
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # by body
        self._parts: dict[str, dict[str, Any]] = {}
        self._size = 0

    def rule(self, *alternatives: str) -> str:
        """Returns the name of a rule that matches any of the alternatives."""
        return self._define("r", " | ".join(alternatives))

    def reserve(self) -> str:
        """Returns the name of a rule that `define` will give a body, so that it can refer to itself."""
        return self._define("r", f"reserved {len(self._names)}", is_written=False)

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._add_to_size(body)

    def terminal(self, body: str) -> str:
        """Returns the name of a terminal, which the lexer matches as one piece."""
        return self._define("T", body)

    def is_special(self, tag: str) -> bool:
        return tag in self._added and self._added[tag].is_special

    def literal(self, markup: str) -> str:
        """Returns the expression for exactly this markup, in which tags may be special tokens."""
        text, items = "", []
        for piece in TAG.split(markup):
            if self.is_special(piece):
                items += [lark_string(text)] if text else []
                items.append(f"<[{self._added[piece].id}]>")
                text = ""
            else:
                text += piece
        return " ".join([*items, lark_string(text)] if text else items)

    def text_without(self, markup: str, among: str = ANY_TEXT) -> str:
        """Returns a terminal for the texts `among` some that do not hold the markup. No text holds a special token."""
        if self.is_special(first_tag(markup)):
            return self.terminal(among)
        return self.terminal(f"{among} & ~({ANY_TEXT} {lark_string(markup)} {ANY_TEXT})")

    def text_until(self, end: str, texts: Texts = ANY_TEXTS, before_end: str = "") -> str:
        """Returns the expression for one of the texts, then `before_end` and `end`. The text does not hold `end`."""
        if texts.min_length or texts.max_length is not None:
            return self._counted_until(end, texts, before_end)
        text = self.text_without(end, among=texts.among)
        if not self.is_special(first_tag(end)):
            return self.terminal(f"{text} {lark_string(before_end + end)}")
        return f"{self.terminal(f'{text} {lark_string(before_end)}') if before_end else text} {self.literal(end)}"

    def _counted_until(self, end: str, texts: Texts, before_end: str) -> str:
        """Does what `text_until` does, for any text of some length, and a tag that begins with `<`.

        A count together with a negation is more work than llguidance allows for a mask. So the terminal is lazy, which
        ends it at the first `end`, and the characters that it must have cannot begin that.
        """
        least, most = texts.min_length, texts.max_length

        def up_to(num_before: int) -> str:
            return f"[^{SENTINELS}]{{0,{'' if most is None else most - num_before}}}"

        patterns = [up_to(0)]
        if least:
            patterns = [f"[^<{SENTINELS}]{{{least - 1}}}[^<\\n{SENTINELS}]{up_to(least)}"]
            if most is None or most > least:
                patterns.append(f"<[^<\\/|\\n{SENTINELS}]{{{least}}}{up_to(least + 1)}")
        text = f"/{'|'.join(patterns)}/" + (f" {lark_string(before_end)}?" if before_end else "")
        if self.is_special(first_tag(end)):
            return f"{self.terminal(text)} {self.literal(end)}"
        return self._define("r", f"{text} {lark_string(end)}", "[lazy]")

    def in_any_order(self, required: list[str], optional: list[str], separator: str = "") -> str:
        """Returns the expression for all required items and any optional ones, each once, with separators between."""
        items = [self.rule(item) for item in (*required, *optional)]
        if len(items) <= 1:
            return "".join(items) + ("?" if optional else "")
        # A rule's parameter has a bit for each item that has come. Further items come in order, after the others.
        items, further = items[:MAX_PARAMETER_BITS], items[MAX_PARAMETER_BITS:]
        num_required, rest = min(len(required), len(items)), self.reserve()
        last = " ".join(
            f"({separator} {x}){'?' if i >= len(required) else ''}" for i, x in enumerate(further, len(items))
        )
        ending = f"{last or EMPTY} %if is_ones([0:{num_required}])" if required else last or EMPTY
        nexts = (f"{separator} {x} {rest}::set_bit({i}) %if bit_clear({i})" for i, x in enumerate(items))
        self.define(f"{rest}::_", " | ".join([ending, *nexts]))
        first = self.rule(*(f"{x} {rest}::{1 << i:#x}" for i, x in enumerate(items)))
        return first if required else f"{first}?"

    def tokens_until(self, end: str, max_tokens: int) -> str:
        """Returns the expression for a text of at most this many tokens, and then `end`."""
        if not max_tokens:
            return self.literal(end)
        # The limit may cut the text anywhere, so `end` cannot share its terminal, and must be known from its start.
        tag, name = first_tag(end), self.reserve()
        self.define(f"{name}[max_tokens={max_tokens}]", self.text_without(end if tag in self._added else end[0]))
        if tag in self._added:
            return f"{name} <[{self._added[tag].id}]> {self.literal(end.removeprefix(tag))}"
        return f"{name} {self.literal(end)}"

    def any_special(self, tags: Iterable[str]) -> str:
        """Returns the expression for any of the tags that are special tokens, or "" if none is."""
        ids = sorted({self._added[tag].id for tag in tags if self.is_special(tag)})
        return f"<[{','.join(map(str, ids))}]>" if ids else ""

    def part(
        self,
        label: str,
        guide: GuidedDecodingParams,
        json_style: dict[str, Any] | None = None,
        fallback: str | None = None,
    ) -> str:
        """Returns the expression for a text that matches another guide, or the fallback if that one is invalid.

        Without a fallback, an invalid guide is an error that begins with the label.
        """
        part = {
            "form": FORMS[guide.guide_type],
            "text": guide.guide,
            "json_style": json_style or {},
            "fallback": fallback,
        }
        if (name := self._define("p", repr(part), is_written=False)) not in self._parts:
            self._parts[name] = part | {"label": label}
            self._add_to_size(guide.guide or "")
        return f"@{name}"

    def to_guide(self, start: str) -> GuidedDecodingParams:
        """Returns the guide in the composed form that `sampling/grammar_trial.py` reads."""
        composed = {"frame": "\n".join([f"start: {start}", *self._lines]), "parts": self._parts}
        text, self._size = json.dumps(composed, ensure_ascii=False), 0
        self._add_to_size(text)
        return GuidedDecodingParams(GuideType.EBNF_GRAMMAR, text)

    def _add_to_size(self, text: str) -> None:
        """Stops a grammar as soon as it is too large, since a small schema can make a huge one."""
        self._size += len(text)
        if self._size > MAX_COMPOSED_GUIDE_BYTES:
            raise InvalidArgumentError(
                "tools and the reply's format make a guide that is too large; "
                f"the limit is {MAX_COMPOSED_GUIDE_BYTES} bytes"
            )

    def _define(self, prefix: str, body: str, options: str = "", *, is_written: bool = True) -> str:
        """Returns the name for a body, which is the same each time. A new body is written, if `is_written`."""
        if (key := prefix + body) not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            if is_written:
                self.define(self._names[key] + options, body)
        return self._names[key]


def first_tag(markup: str) -> str:
    """Returns the tag with which some markup begins, or "" if it begins with none."""
    return match[0] if (match := TAG.match(markup)) else ""
