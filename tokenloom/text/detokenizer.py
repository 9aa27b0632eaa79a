"""Decodes tokens one at a time into whole characters, and says where in the text each token begins."""

import codecs

from tokenloom.text.tokenizer import Tokenizer


class Detokenizer:
    """Decodes one sequence from its tokens' bytes.

    The bytes of an unfinished character are held back, and those that can become none are U+FFFD.
    """

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, *, starts_text: bool = False) -> None:
        """Begins an empty text. With `starts_text` it continues no prompt, so a leading space is dropped."""
        self._tokenizer, self._skipped = tokenizer, tokenizer.special_ids if skip_special_tokens else set()
        self._decoder, self._starts_text = codecs.getincrementaldecoder("utf-8")("replace"), starts_text
        self.length = 0  # of the text so far
        self.offset = 0  # the index of the character that holds the last token's first byte

    def add(self, token: int) -> str:
        """Takes the next token, and returns the characters that it completes."""
        data = b"" if token in self._skipped else self._tokenizer.bytes_of(token)
        if data and self._starts_text:
            data, self._starts_text = data.removeprefix(b" "), False
        self.offset, (held, _) = self.length, self._decoder.getstate()
        if held and data:  # it either continues the held character, or comes after the U+FFFD that this becomes
            self.offset += len((held + data[:1]).decode(errors="replace")) - 1
        text = self._decoder.decode(data)
        self.length += len(text)
        return text


class EchoOffsets:
    """Finds where each of a prompt's tokens begins in the prompt's text.

    A tokenizer may have added to that text: a special token such as BOS, or a space before the first word.
    """

    def __init__(self, tokenizer: Tokenizer, text: str) -> None:
        self._detokenizer, self._special_ids = Detokenizer(tokenizer, False), tokenizer.special_ids
        self._text, self._num_added = text, 0

    def of_next(self, token: int) -> int:
        start = self._detokenizer.length - self._num_added
        piece = self._detokenizer.add(token)
        offset = self._detokenizer.offset - self._num_added
        if token in self._special_ids and not self._text.startswith(piece, start):
            self._num_added += len(piece)
        elif piece.startswith(" ") and not self._text.startswith(" ", start):
            self._num_added += 1
        return min(offset, len(self._text))
