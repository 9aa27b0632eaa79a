"""The ways in which models write a call's arguments: as JSON, as Gemma's kind of it, and between tags.

Each has a `rule` that guides a tool's arguments, and `is_text`, which says whether a tag that comes after some of a
call's body lies within a value. llguidance's own JSON takes an object's keys only in the schema's order, and a model
that begins with another would lose those before it. So objects have rules of ours.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from tokenloom.text.chat.lark import SENTINELS, Lark, Texts
from tokenloom.text.chat.schemas import Schema, ToolSchema, bare_texts, is_plain_array, is_plain_object, members_of
from tokenloom.text.guides import lark_string

PYTHON_WORDS = {"boolean": {"True": "true", "False": "false"}, "null": {"None": "null"}}  # as some templates print them
SCALARS = {"null": type(None), "boolean": bool, "integer": int, "number": int | float}
COMMA, COLON = "/, ?/", "/: ?/"


@dataclass(frozen=True)
class JsonArguments:
    """One JSON object. With a `quote` it is Gemma's, whose keys are bare and whose strings lie between two of those.

    Gemma's parser takes ordinary JSON too, so that is used for a value whose schema needs it.
    """

    quote: str = ""

    def rule(self, lark: Lark, tool: ToolSchema) -> str:
        return _JsonRules(lark, tool, self.quote).one_of(tool.root)

    def is_text(self, tag: str, body: str, tool: ToolSchema | None) -> bool:
        if self.quote:
            return tag != self.quote and body.count(self.quote) % 2 == 1
        return _is_in_string(body)


class _JsonRules:
    """Writes the rules for one tool's values."""

    def __init__(self, lark: Lark, tool: ToolSchema, quote: str = "") -> None:
        self._lark, self._tool, self._quote = lark, tool, quote
        self._names: dict[str, str] = {}  # by schema, since one may hold itself

    def value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = self._lark.reserve()
            self._lark.define(self._names[key], " | ".join(map(self.one_of, self._tool.alternatives(schema))))
        return self._names[key]

    def one_of(self, schema: Schema) -> str:
        """Returns the expression for the values of one alternative."""
        lark = self._lark
        if self._quote and (texts := bare_texts(schema)):
            texts = texts._replace(among=f"{texts.among} & /[^{SENTINELS}]*/")
            return f"{lark.literal(self._quote)} {lark.text_until(self._quote, texts)}"
        if self._quote and not schema:
            return self.value({"type": ["string", "number", "boolean", "null", "array", "object"]})
        if is_plain_array(schema):
            item, least, most = self.value(schema.get("items", {})), schema.get("minItems", 0), schema.get("maxItems")
            items = f"{item} ({COMMA} {item}){{{max(0, least - 1)},{most - 1 if most else ''}}}"
            return f'"[" {items} "]"' if least else f'"[" ({items})? "]"'
        if is_plain_object(schema) and (members := self._members(schema)) is not None:
            return f'"{{" {members} "}}"'
        return self._tool.as_json(lark, schema)

    def _members(self, schema: Schema) -> str | None:
        """Returns the expression for what lies between a plain object's braces, or None to leave it to llguidance."""
        required, optional, others = members_of(schema)
        if others and self._quote and not (required or optional):
            member = f"/[a-zA-Z0-9_]+:/ {self.value(others)}"
            return f"({member} ({COMMA} {member})*)?"
        if others:
            return None

        def members(schemas: Schema) -> list[str]:
            return [f"{self._key(key)} {self.value(each)}" for key, each in schemas.items()]

        return self._lark.in_any_order(members(required), members(optional), COMMA)

    def _key(self, key: str) -> str:
        is_bare = self._quote and re.fullmatch(r"\w+", key)
        return lark_string(f"{key}:") if is_bare else f"{lark_string(lark_string(key))} {COLON}"


def _is_in_string(json_start: str) -> bool:
    return json_start.replace("\\\\", "").replace('\\"', "").count('"') % 2 == 1


@dataclass(frozen=True)
class TaggedArguments:
    """Each key and value between tags. A string has no quotes, so only the schema tells it from other values."""

    before_key: str
    after_key: str
    before_value: str
    after_value: str
    padding: str = ""  # around a value

    @property
    def pattern(self) -> str:
        """Returns the pattern of one argument, for transformers' parser."""
        key = f"{re.escape(self.before_key)}(?P<key>.*?){re.escape(self.after_key)}"
        padding = f"(?:{self.padding})?"
        return rf"{key}\s*?{re.escape(self.before_value)}{padding}(?P<value>.*?){padding}{re.escape(self.after_value)}"

    def rule(self, lark: Lark, tool: ToolSchema) -> str:
        values, newline = _JsonRules(lark, tool), r'"\n"?' if self.before_value else ""
        between = f"{lark.literal(self.after_key)} {newline} {lark.literal(self.before_value + self.padding)}"

        def argument(key: str, schema: Any) -> str:
            value = self._value(lark, values, tool.alternatives(schema))
            return rf'{lark.literal(self.before_key)} {key} {between} {value} "\n"?'

        required, optional, others = members_of(tool.plain_root())
        rule = lark.in_any_order(
            [argument(lark_string(key), each) for key, each in required.items()],
            [argument(lark_string(key), each) for key, each in optional.items()],
        )
        if not others:
            return rule
        other_key = lark.terminal(
            " & ".join(["/[a-zA-Z0-9_.-]+/", *(f"~{lark_string(x)}" for x in required | optional)])
        )
        return f"{rule} ({argument(other_key, others)})*"

    def is_text(self, tag: str, body: str, tool: ToolSchema | None) -> bool:
        _, has_begun, argument = body.rpartition(self.after_value)[2].partition(self.before_key)
        if tag != self.after_value:
            return bool(has_begun) and tag not in (self.before_key, self.after_key, self.before_value)
        key, _, value = argument.partition(self.after_key)
        return tool is not None and not _has_bare_text(tool.alternatives_of(key)) and _is_in_string(value)

    def typed(self, tool: ToolSchema, texts: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments that these texts stand for. It undoes what `rule` makes of them."""
        return {key: _typed(tool.alternatives_of(key), text) for key, text in texts.items()}

    def _value(self, lark: Lark, values: _JsonRules, alternatives: list[Schema]) -> str:
        """Returns the expression for a value and the tag after it."""
        is_bare, rules = _has_bare_text(alternatives), []
        for each in alternatives:
            if texts := is_bare and (bare_texts(each) if each else Texts()):
                rules.append(lark.text_until(self.after_value, texts, self.padding))
            else:
                words = map(lark_string, PYTHON_WORDS.get(_scalar_type(each), ()))
                rules.append(
                    f"({' | '.join([values.one_of(each), *words])}) {lark.literal(self.padding + self.after_value)}"
                )
        return lark.rule(*rules)


def _scalar_type(schema: Schema) -> str:
    """Returns the type of a schema that allows all values of one type other than strings and containers, or else ""."""
    return kind if schema.keys() == {"type"} and (kind := str(schema["type"])) in SCALARS else ""


def _has_bare_text(alternatives: list[Schema]) -> bool:
    """Whether a value's strings go without quotes. They do unless a text could then pass for an invalid value."""
    is_each_simple = all(bare_texts(each) or _scalar_type(each) for each in alternatives)
    return alternatives == [{}] or (is_each_simple and any(map(bare_texts, alternatives)))


def _typed(alternatives: list[Schema], text: str) -> Any:
    as_json = next((words[text] for words in PYTHON_WORDS.values() if text in words), text)
    try:
        value = json.loads(as_json, parse_constant=int)  # which refuses NaN
    except (ValueError, RecursionError):
        return text
    if alternatives == [{}] or not _has_bare_text(alternatives):
        return value
    kinds = set(map(_scalar_type, alternatives)) - {""}
    fits = "boolean" in kinds if isinstance(value, bool) else any(isinstance(value, SCALARS[kind]) for kind in kinds)
    return value if fits else text


Arguments = JsonArguments | TaggedArguments
