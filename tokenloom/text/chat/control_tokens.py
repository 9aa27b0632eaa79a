"""Tells the added tokens that give a chat its structure from those that are ordinary text, and masks them in a chat."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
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
LONGEST_MASK = len("~1114111^")
SLICE = 8192  # characters that one call into C is given, since it holds the GIL throughout


class Finder:
    """Finds any of some words in a text, a slice at a time. It takes the longest at each place, as a tokenizer does."""

    def __init__(self, words: Iterable[str]) -> None:
        self._words_by_head: dict[str, list[str]] = {}  # one search for a head rules out thousands of reserved tokens
        self._longest = 0
        for word in words:
            self._words_by_head.setdefault(word[:3], []).append(word)
            self._longest = max(self._longest, len(word))

    def split(self, text: str) -> list[str]:
        """Returns the text in pieces, of which those at odd places are the words."""
        if not self._words_by_head:
            return [text]
        pieces, done = [], 0
        for start in range(0, len(text), SLICE):
            window = text[start : start + SLICE + self._longest]
            for match in self._pattern_for(window).finditer(window, max(0, done - start)):
                if match.start() < SLICE:
                    pieces += [text[done : start + match.start()], match[0]]
                    done = start + match.end()
        return [*pieces, text[done:]]

    def replace(self, text: str, replacement: Callable[[str], str]) -> str:
        """Returns the text with each word's replacement in its place."""
        pieces = self.split(text)
        pieces[1::2] = [replacement(word) for word in pieces[1::2]]
        return "".join(pieces)

    def _pattern_for(self, window: str) -> re.Pattern[str]:
        """Returns a pattern of only the words that the window holds, since each alternative costs time."""
        groups = (words for head, words in self._words_by_head.items() if head in window)
        held = sorted((word for words in groups for word in words if word in window), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, held)) or "(?!)")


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
        self.finder = Finder(self.texts.values())

        ends = {end for text in self.texts.values() for end in (text.strip()[0], text.strip()[-1])}
        brackets = {end for end in ends if not re.match(r"\w", end)} | {"~"}
        words = {text for text in self.texts.values() if brackets.isdisjoint(text)}  # the rare token without brackets
        self._words = Finder(words)
        self._masks = {ord(bracket): _mask_of(bracket) for bracket in brackets}
        # The masks' own "~" is restored last, so that nothing is unmasked twice.
        self._masked_characters = [*(brackets - {"~"}), *{word[0] for word in words}, "~"]

        plain = set(self.texts.values()) - special
        pairs = {tag for text in plain if (closing := f"</{text[1:]}") in plain for tag in (text, closing)}
        self.tags = ANSWER_TAGS | pairs
        self._tag_finder = Finder(self.tags)

        self._names = set(map(_name_of, self.texts.values())) - {""}
        # A role may name a token of its own, but not one that the template or the tokenizer has another use for.
        named = [text for text in tokenizer.special_tokens_map.values() if isinstance(text, str)]
        self._reserved_names = set(map(_name_of, [*named, *self.finder.split(template)[1::2]]))
        self._longest = max(map(len, self.texts.values()), default=0)
        self._template_words = ROLES | KEYS | set(LOOKED_UP.findall(template))

    def mask_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a masked copy of a message. Tags such as `<think>` stay in what the system or the assistant says."""
        keeps_tags = (role := message["role"]) in ROLES_WITH_TAGS
        masked = {self.mask(key): self.mask(value, keeps_tags and key == "content") for key, value in message.items()}
        return masked | {"role": role} if self._is_plain_role(role) else masked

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
        pieces, start = [], 0
        while start < len(text):
            stop = start + SLICE
            if (last_mask := text.find("~", stop - LONGEST_MASK, stop)) != -1:
                stop = last_mask  # so that no mask is cut in two
            piece = text[start:stop].replace(EMPTY_MASK, "")
            for character in self._masked_characters:
                piece = piece.replace(_mask_of(character), character)
            pieces.append(piece)
            start = stop
        return "".join(pieces)

    def _is_plain_role(self, role: Any) -> bool:
        """Whether the template may build a token from a role, as in `'<|' + role + '|>'`."""
        if not (isinstance(role, str) and len(role) <= self._longest and role.isidentifier()):
            return False
        return _name_of(role) not in self._reserved_names and self._mask_characters(role) == role

    def _mask_text(self, text: str, keeps_tags: bool) -> str:
        if text in self._template_words:
            return text
        if keeps_tags and len(pieces := self._tag_finder.split(text)) > 1:
            pieces[::2] = [self._mask_characters(piece) for piece in pieces[::2]]
            return "".join(pieces)
        if (masked := self._mask_characters(text)) != text:
            return masked
        # The template may still supply the brackets, as in `'<' + key + '>'`.
        is_name = len(bare := text.strip()) <= self._longest and _name_of(bare) in self._names
        return text.replace(bare, EMPTY_MASK + bare, 1) if is_name else text

    def _mask_characters(self, text: str) -> str:
        """Masks every bracket, and the first character of each control token that has none."""
        slices = (text[start : start + SLICE].translate(self._masks) for start in range(0, len(text), SLICE))
        return self._words.replace("".join(slices), lambda word: _mask_of(word[0]) + word[1:])


def _is_markup(text: str, template: str) -> bool:
    """Whether an added token that is not special still gives a chat its structure."""
    return bool(text in ANSWER_TAGS or BARRED.fullmatch(text) or (BRACKETED.fullmatch(text) and text in template))


def _name_of(text: str) -> str:
    """Returns a token without its punctuation: "im_end" for `<|im_end|>`."""
    return re.sub(r"\W", "", text).lower()


def _mask_of(character: str) -> str:
    return f"~{ord(character)}^"
