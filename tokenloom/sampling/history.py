"""What sampling remembers of a sequence."""

from copy import copy
from typing import Self

from tokenloom.messages.decoding import Decoding, ends_with
from tokenloom.sampling.grammars import Cursor


class History:
    """Follows a sequence's tokens for its bans, its guide and the decay of its top-p, in constant time a token.

    It is a function of the tokens alone, so a resumed sequence gets it back by appending them again.
    """

    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding
        self.tokens: list[int] = []
        self.top_p = decoding.sampling.top_p
        self._followers: dict[tuple[int, ...], frozenset[int]] = {}  # n - 1 tokens: those that have come next
        self.cursor: Cursor | None = decoding.grammar and decoding.grammar.fork()

    @staticmethod
    def is_needed(decoding: Decoding) -> bool:
        sampling = decoding.sampling
        bans = sampling.min_tokens or sampling.bad_words or sampling.no_repeat_ngram_size
        return bool(bans or decoding.guide or sampling.has_penalties or sampling.top_p_decay != 1)

    def append(self, token: int) -> None:
        sampling = self._decoding.sampling
        if (context := self._ngram_context()) is not None and token not in self._followers.get(context, ()):
            self._followers[context] = self._followers.get(context, frozenset()) | {token}
        if len(self.tokens) >= self._decoding.prompt_len and sampling.top_p_decay != 1:
            decayed = max(self.top_p * sampling.top_p_decay, sampling.top_p_min)
            self.top_p = sampling.top_p if token == sampling.top_p_reset_id else decayed
        if self.cursor and len(self.tokens) >= self._decoding.prompt_len:
            self.cursor.advance(token)
        self.tokens.append(token)

    def banned(self) -> list[int]:
        """Returns the tokens that may not come next."""
        decoding = self._decoding
        banned = [word[-1] for word in decoding.sampling.bad_words if ends_with(self.tokens, word[:-1])]
        if len(self.tokens) - decoding.prompt_len < decoding.sampling.min_tokens:
            banned += decoding.stops.end_ids
        if (context := self._ngram_context()) is not None:
            banned += self._followers.get(context, ())
        return banned

    def fork(self) -> Self:
        twin = copy(self)
        twin.tokens, twin._followers = self.tokens.copy(), self._followers.copy()
        return twin

    def _ngram_context(self) -> tuple[int, ...] | None:
        size = self._decoding.sampling.no_repeat_ngram_size
        return tuple(self.tokens[len(self.tokens) - size + 1 :]) if 0 < size <= len(self.tokens) + 1 else None
