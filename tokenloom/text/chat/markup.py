"""Decides which markup one reply may have, from the checkpoint's response template or from our descriptions."""

import json
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from tokenloom.text.chat.formats import JSON_EXAMPLE, QWEN_CALLS, THINK_TAGS, CallFormat, Field, ReasoningFormat
from tokenloom.text.chat.lark import TAG, first_tag
from tokenloom.text.chat.messages import REASONING_KEYS
from tokenloom.text.chat.template import Template

CALLS, CONTENT = "tool_calls", "content"
NO_ANCHOR = "\ud800"  # which no text has, so the parser takes all of the prefix that it is given


@dataclass(frozen=True)
class Markup:
    """Holds the fields of a response template, and what a guide needs to know of the same markup."""

    fields: dict[str, Field] = field(default_factory=dict)
    reasoning: ReasoningFormat | None = None
    calls: CallFormat | None = None  # None also for calls that can be parsed, but not guided
    before_content: str = ""  # the markup with which an answer begins, as in gpt-oss
    anchor: Field = field(default_factory=dict)  # the checkpoint's start anchor: the prompt's text after it is `begun`
    begun: str = ""  # the markup with which the prompt has begun the reply
    is_in_reasoning: bool = False  # the prompt ends within the reasoning

    @classmethod
    def of_model(cls, template: Template, response_template: Any) -> "Markup":
        """Returns the markup of a model's replies. Where the checkpoint describes them, its description counts."""
        known = template.format
        has_think_tags = THINK_TAGS.closer in template.source or THINK_TAGS.opener in template.source
        has_think_tags |= THINK_TAGS.closer in template.added_tokens
        ours = cls(known.fields if known else {}, before_content=known.before_content if known else "")
        if reasoning := (known and known.reasoning) or (THINK_TAGS if has_think_tags else None):
            ours = ours.with_reasoning(reasoning, template)
        if known:
            ours = ours.with_calls(known.calls)
        try:
            return ours._as_checkpoint_says(response_template) if response_template else ours
        except ValueError as error:  # it may be written for a later transformers
            _warn_once(f"The tokenizer's response_template is not used: {error}")
            return ours

    def with_reasoning(self, reasoning: ReasoningFormat, template: Template) -> "Markup":
        """Returns this markup with reasoning. Unless a special token opens it, it opens only at the start."""
        token = template.added_tokens.get(first_tag(reasoning.opener))
        anchor = "" if token and token.is_special else r"\A\s{0,8}"
        own = {"open_pattern": anchor + re.escape(reasoning.opener), "close": reasoning.closer}
        return replace(self, fields={REASONING_KEYS[0]: own} | self.fields, reasoning=reasoning)

    def with_calls(self, calls: CallFormat) -> "Markup":
        return replace(self, fields=self.fields | {CALLS: calls.to_field()}, calls=calls)

    def for_tools(self, names: Iterable[str]) -> "Markup":
        """Returns this markup for a chat with these tools, whose names may be all that tells a call from an answer."""
        if "TOOL_NAMES" not in (pattern := self.fields.get(CALLS, {}).get("open_pattern", "")):
            return self
        pattern = pattern.replace("TOOL_NAMES", "|".join(map(re.escape, names)))
        return replace(self, fields=self.fields | {CALLS: self.fields[CALLS] | {"open_pattern": pattern}})

    def without_calls(self) -> "Markup":
        return replace(self, fields={name: x for name, x in self.fields.items() if name != CALLS}, calls=None)

    def after(self, prompt: str) -> "Markup":
        """Returns the markup that is left after a prompt, whose template may have opened or closed the reasoning."""
        end = prompt[-256:].rstrip()
        if self.reasoning and end.endswith(self.reasoning.opener.rstrip()):
            return replace(self, begun=self.reasoning.opener, is_in_reasoning=True)
        if self.reasoning and end.endswith(self.reasoning.closer) and not self.before_content:
            return self._without_reasoning()  # gpt-oss, which has a head before its content, closes any message so
        return replace(self, begun=self._after_anchor(prompt))

    def continuing(self, message: str) -> "Markup":
        """Returns the markup that is left for a reply that goes on with a message."""
        reasoning = self.reasoning
        if reasoning and message.lstrip().startswith(reasoning.opener) and first_tag(reasoning.closer) not in message:
            return replace(self, begun=reasoning.opener, is_in_reasoning=True)
        return replace(self._without_reasoning(), begun=self.before_content, before_content="")

    def _without_reasoning(self) -> "Markup":
        return replace(
            self, fields={x: each for x, each in self.fields.items() if x not in REASONING_KEYS}, reasoning=None
        )

    @cached_property
    def response_template(self) -> Any:
        """Returns the fields in the form that transformers' parser takes."""
        has_rest = any(not each.keys() & {"open", "open_pattern"} for each in self.fields.values())
        return _load({"start_anchor": NO_ANCHOR, "fields": ({} if has_rest else {CONTENT: {}}) | self.fields})

    @cached_property
    def tags(self) -> set[str]:
        """Returns the tags and other delimiters that mean something to the parser."""
        # Every tag occurs somewhere in the descriptions, perhaps within a pattern, so their JSON is searched.
        described = json.dumps(
            [self.fields, self.calls and [self.calls.example, self.calls.json_head]], ensure_ascii=False
        )
        literals = [x for each in self.fields.values() for key in ("open", "close") for x in _listed(each.get(key))]
        return {*TAG.findall(described.replace("\\", "")), *(x for x in literals if not TAG.search(x))}

    def _after_anchor(self, prompt: str) -> str:
        if not self.anchor:
            return ""
        rest: str = _load(self.anchor | {"fields": {CONTENT: {}}}).truncate_past_last_anchor(prompt)
        return "" if rest == prompt else rest

    def _as_checkpoint_says(self, described: Any) -> "Markup":
        """Returns the markup of a response template. For what that has in common with ours, our fields stay.

        They agree with the guide, and they stream: some templates know their reasoning only once it has been closed.
        """
        loaded = _load(described)
        # A reply may be cut short anywhere, so it need have no field.
        fields = {name: each | {"optional": True} for name, each in described["fields"].items()}
        anchor = {key: value for key, value in described.items() if key.startswith("start_anchor")}
        fields, reasoning = self._merged_reasoning(fields, loaded)
        before_content = next(iter(_listed(fields.get(CONTENT, {}).get("open"))), self.before_content)
        theirs = Markup(fields, reasoning, None, before_content, anchor)

        opener = loaded.fields[CALLS].open_re if CALLS in fields else None
        if self.calls and (opener is None or opener.search(self.calls.example)):
            return theirs.with_calls(self.calls)
        if CALLS in fields and (tags := _literal_tags(fields[CALLS])) and _holds_name_and_arguments(fields[CALLS]):
            example = f"{tags[0]}{JSON_EXAMPLE}{tags[1]}"
            return theirs.with_calls(replace(QWEN_CALLS, opener=tags[0], closer=tags[1], example=example))
        return theirs

    def _merged_reasoning(
        self, fields: dict[str, Field], loaded: Any
    ) -> tuple[dict[str, Field], ReasoningFormat | None]:
        """Returns a response template's fields and reasoning, with our reasoning unless the two close differently."""
        key = next((name for name in REASONING_KEYS if name in fields), None)
        closer = loaded.fields[key].close_re if key else None
        if self.reasoning and (key is None or (closer and closer.search(self.reasoning.closer))):
            others = {name: each for name, each in fields.items() if name != key}
            return others | {name: each for name, each in self.fields.items() if name in REASONING_KEYS}, self.reasoning
        tags = _literal_tags(fields[key]) if key else None
        return fields, ReasoningFormat(*tags) if tags else None


def _load(response_template: Any) -> Any:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    return load_response_template(response_template)


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("tokenloom").warning("%s", message)


def _listed(literals: str | list[str] | None) -> list[str]:
    return [literals] if isinstance(literals, str) else literals or []


def _literal_tags(described: Field) -> tuple[str, str] | None:
    """Returns the opener and the closer of a field, if both are fixed texts, but for blanks around them."""

    def literal(key: str) -> str | None:
        pattern = described.get(f"{key}_pattern", "").removeprefix(r"\s*").removesuffix(r"\s*")
        is_fixed = re.fullmatch(r"(?:\\[^\w]|[^\\.^$*+?{}\[\]|()])+", pattern)
        return re.sub(r"\\(.)", r"\1", pattern) if is_fixed else next(iter(_listed(described.get(key))), None)

    opener, closer = literal("open"), literal("close")
    return (opener, closer) if opener and closer else None


def _holds_name_and_arguments(described: Field) -> bool:
    """Whether a field's content is one call, as JSON with a `name` and `arguments`."""
    usual = {"type": "function", "function": "{content}"}
    is_plain_json = described.get("content") == "json" and not described.get("content_args", {}).get("string_delims")
    return is_plain_json and described.get("transform", usual) in (usual, {"function": "{content}"})
