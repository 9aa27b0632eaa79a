"""Tells the added tokens that give a chat its structure from those that are ordinary text, and masks them in a chat."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

# A model writes these in its own answers, whether or not its tokenizer calls them special.
ANSWER_TAGS = frozenset({"<think>", "</think>", "<tool_call>", "</tool_call>"})
ROLES_WITH_TAGS = ("system", "developer", "assistant")

# Templates look these up, compare them, or build tokens from them, as in `'<|' + role + '|>'`.
ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython", "observation", "model"}
KEYS = {"role", "content", "name", "type", "text", "id", "tool_calls", "arguments", "parameters", "description"}

BARRED = re.compile(r"<[|\N{FULLWIDTH VERTICAL LINE}].+[|\N{FULLWIDTH VERTICAL LINE}]>")  # <|fim_prefix|>
BRACKETED = re.compile(r"[^\w\s].*\w.*[^\w\s]")  # <tool_response>, [INST]
LOOKED_UP = re.compile(r"""(?<=["'])\w+(?=["'])|(?<=\.)\w+""")  # in a template: 'thinking', or message.thinking
EMPTY_MASK = "~^"


class ControlTokens:
    """Holds the control tokens of a tokenizer under one chat template.

    Those are the special tokens, and the other added tokens that look like markup of the chat. Runs of spaces and
    Gemma's HTML tags are added tokens too, but ordinary text.

    Every control token needs its first and last character, its brackets. So once `mask` has replaced those in a
    client's strings, no way of joining, trimming or quoting them can spell one. A mask is ASCII without letters, which
    `tojson` and changes of case leave alone. It is no secret, since it can only ever turn back into text.
    """

    def __init__(self, tokenizer: Any, template: str) -> None:
        added, declared = tokenizer.added_tokens_decoder, getattr(tokenizer, "chat_control_tokens", None) or ()
        special = {*tokenizer.all_special_tokens, *(each.content for each in added.values() if each.special)}
        self.texts: dict[int, str] = {
            token: text
            for token, each in added.items()
            if (text := each.content).strip() and (text in special or text in declared or _is_markup(text, template))
        }
        self.pattern = _any_of(set(self.texts.values()))

        ends = {end for text in self.texts.values() for end in (text.strip()[0], text.strip()[-1])}
        brackets = {end for end in ends if not re.match(r"\w", end)} | {"~"}
        words = {text for text in self.texts.values() if brackets.isdisjoint(text)}  # the rare token without brackets
        self._words = _any_of(words)
        self._masks = {ord(bracket): _mask_of(bracket) for bracket in brackets}
        # The masks' own "~" is restored last, so that nothing is unmasked twice.
        self._masked_characters = [*(brackets - {"~"}), *{word[0] for word in words}, "~"]

        plain = set(self.texts.values()) - special
        pairs = {tag for text in plain if (closing := f"</{text[1:]}") in plain for tag in (text, closing)}
        self._tags = {tag.translate(self._masks): tag for tag in ANSWER_TAGS | pairs}

        self._names = set(map(_name_of, self.texts.values())) - {""}
        self._longest = max(map(len, self.texts.values()), default=0)
        self._template_words = ROLES | KEYS | set(LOOKED_UP.findall(template))

    def mask_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a masked copy of a message. Tags such as `<think>` stay in what the system or the assistant says."""
        keeps_tags = message["role"] in ROLES_WITH_TAGS
        return {self.mask(key): self.mask(value, keeps_tags and key == "content") for key, value in message.items()}

    def mask(self, value: Any, keeps_tags: bool = False) -> Any:
        """Returns a copy of a value in which no string, not even a key, can be or become a control token."""
        if isinstance(value, str):
            return self._mask_text(value, keeps_tags)
        if isinstance(value, Mapping):
            return {self.mask(key): self.mask(item, keeps_tags) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self.mask(item, keeps_tags) for item in value]
            return items if isinstance(value, list) else tuple(items)
        # transformers shows the template these two kinds of object as dicts.
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self.mask(dataclasses.asdict(value), keeps_tags)
        return self.mask(value.model_dump(), keeps_tags) if hasattr(value, "model_dump") else value

    def unmask(self, text: str) -> str:
        """Returns a text with the characters that its masks stand for."""
        text = text.replace(EMPTY_MASK, "")
        for character in self._masked_characters:
            text = text.replace(_mask_of(character), character)
        return text

    def _mask_text(self, text: str, keeps_tags: bool) -> str:
        if text in self._template_words:
            return text
        masked = self._words.sub(lambda word: _mask_of(word[0][0]) + word[0][1:], text.translate(self._masks))
        if masked == text:  # the template may still supply the brackets, as in `'<' + key + '>'`
            is_name = len(bare := text.strip()) <= self._longest and _name_of(bare) in self._names
            return EMPTY_MASK + text if is_name else text
        for masked_tag, tag in self._tags.items() if keeps_tags else ():
            masked = masked.replace(masked_tag, tag)
        return masked


def _is_markup(text: str, template: str) -> bool:
    """Whether an added token that is not special still gives a chat its structure."""
    return bool(text in ANSWER_TAGS or BARRED.fullmatch(text) or (BRACKETED.fullmatch(text) and text in template))


def _name_of(text: str) -> str:
    """Returns a token without its punctuation: "im_end" for `<|im_end|>`."""
    return re.sub(r"\W", "", text).lower()


def _mask_of(character: str) -> str:
    return f"~{ord(character)}^"


def _any_of(texts: set[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the longest of the texts, as the tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
