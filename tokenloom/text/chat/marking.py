"""Prepares a reply's text for transformers' response parser, which sees only text and takes every tag for markup.

Special tokens, which decoding may have left out, are put back at their places. A tag that is no markup where it stands
is broken by a mark that no text has: a special token that the model has only spelled, or any tag within an argument's
value or a guided answer.
"""

import re
from collections import deque
from collections.abc import Callable

MARK = "\udfff"  # half of a surrogate pair
NUM_RECENT = 256  # characters, which hold any tag, and any opener with its tool's name

Parse = Callable[[str], None]
IsText = Callable[[str], bool]  # says whether a tag that comes next is only text


class TagMarker:
    """Turns one reply's decoded text and its special tokens into the pieces that the parser is given."""

    def __init__(self, tag_pattern: re.Pattern[str], *, shows_special_tokens: bool) -> None:
        self._tag_pattern, self._shows_special_tokens = tag_pattern, shows_special_tokens
        self._special_tags = deque[tuple[int, str]]()  # each with its offset, until the text has got there
        self._length = 0  # of the text so far
        self._num_to_skip = 0  # characters to come that spell a special token, which the parser has already had
        self._recent = ""  # the end of the text since the last special token, in which a tag may have begun

    def add_special_tag(self, offset: int, tag: str) -> None:
        """Notes a special token that begins at this offset, which the text may not have reached yet."""
        self._special_tags.append((offset, tag))

    def feed(self, text: str, parse: Parse, is_text: IsText) -> None:
        """Takes the next text, and gives it to `parse` in pieces, so that `is_text` knows all before each tag."""
        while self._special_tags and (end := max(0, self._special_tags[0][0] - self._length)) <= len(text):
            self._feed_marked(text[:end], parse, is_text)
            text, tag = text[end:], self._special_tags.popleft()[1]
            parse(tag)
            self._recent, self._num_to_skip = "", len(tag) if self._shows_special_tokens else 0
        self._feed_marked(text, parse, is_text)

    def _feed_marked(self, text: str, parse: Parse, is_text: IsText) -> None:
        """Passes on ordinary text, with a mark before the last character of each tag that is only text."""
        self._length += len(text)
        text, self._num_to_skip = text[self._num_to_skip :], max(0, self._num_to_skip - len(text))
        window, done = self._recent + text, len(self._recent)
        for tag in self._tag_pattern.finditer(window):
            if tag.end() > len(self._recent):
                parse(window[done : tag.end() - 1])
                if is_text(tag[0]):
                    parse(MARK)
                done = tag.end() - 1
        parse(window[done:])
        self._recent = window[-NUM_RECENT:]
