"""The three ways in which models write a call's arguments: as JSON, between tags, and as Gemma does.

Each has a `rule` that guides a tool's arguments, and `is_text`, which says whether a tag that comes after some of a
call's body lies within a value.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from tokenloom.text.chat.lark import ANY_TEXT, Lark
from tokenloom.text.chat.schemas import Schema, ToolSchema, bare_texts
from tokenloom.text.guides import lark_string

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates print these values
NO_SENTINELS = r" & /[^\x01\x02]*/"  # transformers' parser of Gemma's strings keeps these two for itself


class JsonArguments:
    """One JSON object."""

    def rule(self, lark: Lark, tool: ToolSchema) -> str:
        return tool.as_json(lark, tool.root)

    def is_text(self, tag: str, body: str, tool: ToolSchema | None) -> bool:
        return _is_in_string(body)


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
        before, between, opener, closer = map(
            re.escape, (self.before_key, self.after_key, self.before_value, self.after_value)
        )
        padding = f"(?:{self.padding})?"
        return rf"{before}(?P<key>.*?){between}\s*?{opener}{padding}(?P<value>.*?){padding}{closer}"

    def rule(self, lark: Lark, tool: ToolSchema) -> str:
        root = tool.plain_root()
        between = f'{lark.literal(self.after_key)} "\\n"? ' if self.before_value else lark.literal(self.after_key)
        opener = f"{between} {lark.literal(self.before_value + self.padding)}"

        def argument(key: str, schema: Any) -> str:
            return f'({lark.literal(self.before_key)} {key} {opener} {self._value(lark, tool, schema)} "\\n"?)'

        declared = tool.properties(root)
        items = [
            argument(lark_string(key), x) + "?" * (key not in root.get("required", ())) for key, x in declared.items()
        ]
        if others := root.get("additionalProperties", True):
            key = lark.terminal(" & ".join(["/[a-zA-Z0-9_.-]+/", *(f"~{lark_string(key)}" for key in declared)]))
            items.append(argument(key, others) + "*")
        return " ".join(items)

    def is_text(self, tag: str, body: str, tool: ToolSchema | None) -> bool:
        _, has_begun, argument = body.rpartition(self.after_value)[2].partition(self.before_key)
        if tag != self.after_value:
            return bool(has_begun) and tag not in (self.before_key, self.after_key, self.before_value)
        key, _, value = argument.partition(self.after_key)
        return tool is not None and not _has_bare_text(tool.alternatives_of(key)) and _is_in_string(value)

    def typed(self, tool: ToolSchema, texts: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments that these texts stand for. It undoes what `rule` makes of them."""
        return {key: _typed(tool.alternatives_of(key), text) for key, text in texts.items()}

    def _value(self, lark: Lark, tool: ToolSchema, schema: Any) -> str:
        alternatives, end = tool.alternatives(schema), lark.literal(self.padding + self.after_value)
        is_bare, rules = _has_bare_text(alternatives), []
        for each in alternatives:
            if texts := is_bare and (bare_texts(each) if each else ANY_TEXT):
                rules.append(lark.text_until(self.after_value, texts, self.padding))
            else:
                words = {"boolean": ' | "True" | "False"', "null": ' | "None"'}.get(str(each.get("type")), "")
                rules.append(f"({tool.as_json(lark, each)}{words if each.keys() == {'type'} else ''}) {end}")
        return lark.rule(*rules)


def _has_bare_text(alternatives: list[Schema]) -> bool:
    """Whether a value's strings go without quotes. Beside any type but null, they could not be told apart."""
    return alternatives == [{}] or all(each.get("type") == "null" or bare_texts(each) for each in alternatives)


def _typed(alternatives: list[Schema], text: Any) -> Any:
    is_bare, may_be_null = _has_bare_text(alternatives), any(each.get("type") == "null" for each in alternatives)
    if not isinstance(text, str):  # a checkpoint's own description has decoded it, perhaps a string too
        return json.dumps(text) if is_bare and alternatives != [{}] and not (may_be_null and text is None) else text
    if is_bare and alternatives != [{}]:
        return None if may_be_null and text in ("null", "None") else text
    try:
        return json.loads(PYTHON_WORDS.get(text, text), parse_constant=int)  # which refuses NaN
    except (ValueError, RecursionError):
        return text


@dataclass(frozen=True)
class GemmaArguments:
    """An object with bare keys in alphabetical order, whose strings lie between two of one token.

    Its parser takes ordinary JSON too, so that is used for a value whose schema needs it.
    """

    quote: str

    def rule(self, lark: Lark, tool: ToolSchema) -> str:
        return _GemmaRules(lark, tool, self.quote).value(tool.root)

    def is_text(self, tag: str, body: str, tool: ToolSchema | None) -> bool:
        return tag != self.quote and body.count(self.quote) % 2 == 1


class _GemmaRules:
    """Writes the rules for one tool's values."""

    def __init__(self, lark: Lark, tool: ToolSchema, quote: str) -> None:
        self._lark, self._tool, self._quote = lark, tool, quote
        self._names: dict[str, str] = {}  # by schema, since one may hold itself

    def value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = self._lark.reserve()
            self._lark.define(self._names[key], " | ".join(map(self._one_of, self._tool.alternatives(schema))))
        return self._names[key]

    def _one_of(self, schema: Schema) -> str:
        if texts := bare_texts(schema):
            return f"{self._lark.literal(self._quote)} {self._lark.text_until(self._quote, texts + NO_SENTINELS)}"
        if not schema:
            return self.value({"type": ["string", "number", "boolean", "null", "array", "object"]})
        if schema.get("type") == "array" and schema.keys() <= {"type", "items"}:
            item = self.value(schema.get("items", {}))
            return f'"[" ({item} ("," {item})*)? "]"'
        if self._tool.is_plain_object(schema) and (body := self._members(schema)) is not None:
            return f'"{{" {body} "}}"'
        return self._tool.as_json(self._lark, schema)

    def _members(self, schema: Schema) -> str | None:
        """Returns the expression for what lies between a plain object's braces, or None if its keys need quotes."""
        declared, others = self._tool.properties(schema), schema.get("additionalProperties", "properties" not in schema)
        if not declared:
            member = f"/[a-zA-Z0-9_]+:/ {self.value(others)}" if others else ""
            return member and f'({member} ("," {member})*)?'
        if others or not all(re.fullmatch(r"\w+", key) for key in declared):
            return None
        # From the last key to the first: what may follow a member, and what may come first.
        following, first, may_be_empty = "", "", True
        for key in sorted(declared, key=str.lower, reverse=True):
            member = f"{lark_string(key + ':')} {self.value(declared[key])}"
            is_required = key in schema.get("required", ())
            first = self._lark.rule(f"{member} {following}", *[first] * bool(first and not is_required))
            following = self._lark.rule(f'("," {member}){"" if is_required else "?"} {following}')
            may_be_empty &= not is_required
        return first + "?" * may_be_empty


Arguments = JsonArguments | TaggedArguments | GemmaArguments
