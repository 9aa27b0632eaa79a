"""Decodes tokens one at a time into whole characters, in time that is linear however long a character is awaited."""

import codecs

from tokenloom.text.tokenizer import Tokenizer

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
NUM_CONTEXT_TOKENS = 4  # a character has at most this many bytes, and a token has at least one


class Detokenizer:
    """Decodes one sequence. While its text ends in U+FFFD, that end is held back, since it may become a character."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer, self._skips_special = tokenizer, skip_special_tokens
        self._pending: list[int] = []
        self._num_taken = 0  # characters of the pending tokens that have been returned, or counted below
        self._num_invalid = 0  # U+FFFD that can no longer change, and go before the next character
        self._byte_run = _ByteRun()

    def add(self, token: int) -> str:
        """Takes the next token, and returns the characters that it completes."""
        if self._pending and not self._decode([token]):  # skipped, or past the vocabulary
            return ""
        self._pending.append(token)
        if (byte := self._tokenizer.byte_of(token)) is not None and not self._byte_run.add(byte):
            return ""
        self._byte_run.reset()

        text = self._decode(self._pending)
        new_text = text[self._num_taken :].rstrip(INCOMPLETE)
        self._num_taken += len(new_text)
        if new_text:
            new_text, self._num_invalid = INCOMPLETE * self._num_invalid + new_text, 0
        if not text.endswith(INCOMPLETE):
            self._pending, self._num_taken = [], 0
        elif len(self._pending) > 2 * NUM_CONTEXT_TOKENS:
            # Only the last U+FFFD can still change, and the last few tokens are enough to decide it.
            self._num_invalid += len(text) - 1 - self._num_taken
            del self._pending[:-NUM_CONTEXT_TOKENS]
            self._num_taken = len(self._decode(self._pending)) - 1
        return new_text

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._skips_special)


class _ByteRun:
    """Follows a run of SentencePiece's byte tokens, to tell when it is worth decoding.

    Such a run cannot be cut short like other tokens, because one invalid byte turns all of it into U+FFFD.
    """

    def __init__(self) -> None:
        self._decoder, self._is_valid = codecs.getincrementaldecoder("utf-8")(), True

    def add(self, byte: int) -> bool:
        """Takes the next byte, and returns whether it completes a character other than U+FFFD."""
        try:
            return self._is_valid and self._decoder.decode(bytes([byte])) not in ("", INCOMPLETE)
        except UnicodeDecodeError:
            self._is_valid = False
            return False

    def reset(self) -> None:
        self._decoder.reset()
        self._is_valid = True
