"""Finds that a text has too many tokens, at about the cost of a text that has not."""

import re

from tokenloom.text.tokenizer import Tokenizer

PIECE = 8192  # characters that are tokenized at a time
MIN_SLACK = 1024
WORD_END = re.compile(r"(?<=\S) ")


class LengthGauge:
    """Measures texts a piece at a time, and stops as soon as it has seen enough tokens.

    No number of characters is too many for every tokenizer: a token can be very long, and some drop blanks or make one
    token of any unknown word. So the tokenizer itself does the counting.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encode = tokenizer.encode_plainly
        # The most tokens that one cut can add to a text, by breaking a token or a word into its bytes.
        self._slack = max(MIN_SLACK, max(len(token.encode()) for token in tokenizer.tokenizer.get_vocab()))

    def exceeds(self, text: str, num_tokens: int) -> bool:
        """Whether the text surely has more than this many tokens. One that has only a few more may pass."""
        return self._span(text, num_tokens, from_end=False) is not None

    def tail(self, text: str, num_tokens: int) -> str:
        """Returns an end of the text that has its last `num_tokens` tokens, and not many more."""
        if (span := self._span(text, num_tokens, from_end=True)) is None:
            return text
        # Tokens are counted off from the start of a word, so the cut goes before one where it can.
        start = len(text) - span
        border = WORD_END.search(text, max(0, start - PIECE), start + 1)
        return text[border.start() if border else 0 if start < PIECE else start :]

    def _span(self, text: str, num_tokens: int, *, from_end: bool) -> int | None:
        """Returns how many characters at one end of the text surely make over `num_tokens`, or None if not found.

        Every cut can add tokens, so the sum over the pieces only says when to count all of them together.
        """

        def count(start: int, stop: int) -> int:
            return len(self._encode(text[-stop : -start or None] if from_end else text[start:stop]))

        enough, estimate, margin = num_tokens + self._slack, 0, num_tokens // 16 + 1
        for span in range(PIECE, len(text), PIECE):
            estimate += count(span - PIECE, span)
            if estimate > enough + margin:
                estimate, margin = count(0, span), 2 * margin
                if estimate > enough:
                    return span
        return None
