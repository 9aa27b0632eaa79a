"""What sampling remembers of a sequence."""

from collections import defaultdict
from copy import copy
from typing import Self

from tokenloom.messages.decoding import Decoding, ends_with

# An n-gram's start is known by a rolling hash, so that its size costs nothing. With 127 bits, none collide.
BASE, MODULUS = 0x9E3779B97F4A7C15F39CC0605CEDC835, 2**127 - 1


class History:
    """Follows a sequence's tokens for its bans and the decay of its top-p, in constant time a token.

    It is a function of the tokens alone, so a resumed sequence gets it back by appending them again.
    """

    def __init__(self, decoding: Decoding, tokens: list[int]) -> None:
        self._decoding, sampling = decoding, decoding.sampling
        # Only the ban on repeated n-grams needs the prompt's tokens to go through `append`.
        self.tokens = [] if sampling.no_repeat_ngram_size else tokens[: decoding.prompt_len]
        self.top_p = sampling.top_p
        self._followers: dict[int, tuple[int, ...]] = {}  # by the hash of n - 1 tokens: those that have come next
        self._hash, self._weight_of_dropped = 0, pow(BASE, max(0, sampling.no_repeat_ngram_size - 1), MODULUS)
        self._always_banned = [word[0] for word in sampling.bad_words if len(word) == 1]
        # The longer bad words, by their last token but one.
        self._banned_after = defaultdict[int, list[list[int]]](list)
        for word in sampling.bad_words:
            if len(word) > 1:
                self._banned_after[word[-2]].append(word)
        for token in tokens[len(self.tokens) :]:
            self.append(token)

    @staticmethod
    def is_needed(decoding: Decoding) -> bool:
        sampling = decoding.sampling
        bans = sampling.min_tokens or sampling.bad_words or sampling.no_repeat_ngram_size
        return bool(bans or sampling.has_penalties or sampling.top_p_decay != 1)

    def append(self, token: int) -> None:
        sampling = self._decoding.sampling
        if len(self.tokens) >= self._decoding.prompt_len and sampling.top_p_decay != 1:
            decayed = max(self.top_p * sampling.top_p_decay, sampling.top_p_min)
            self.top_p = sampling.top_p if token == sampling.top_p_reset_id else decayed
        self.tokens.append(token)
        if size := sampling.no_repeat_ngram_size:
            self._count_ngram(size)

    def banned(self) -> list[int]:
        """Returns the tokens that may not come next."""
        decoding, tokens = self._decoding, self.tokens
        banned = [word[-1] for word in self._banned_after.get(tokens[-1], ()) if ends_with(tokens, word[:-1])]
        if len(tokens) - decoding.prompt_len < decoding.sampling.min_tokens:
            banned += decoding.stops.end_ids
        return [*banned, *self._always_banned, *self._followers.get(self._hash, ())]

    def fork(self) -> Self:
        twin = copy(self)
        twin.tokens, twin._followers = self.tokens.copy(), self._followers.copy()
        return twin

    def _count_ngram(self, size: int) -> None:
        """Notes the n-gram that the last token ends, and moves the hash on to the last `size - 1` tokens."""
        token, is_whole = self.tokens[-1], len(self.tokens) >= size
        if is_whole and token not in (followers := self._followers.get(self._hash, ())):
            self._followers[self._hash] = (*followers, token)
        dropped = self.tokens[-size] * self._weight_of_dropped if is_whole else 0
        self._hash = (self._hash * BASE + token - dropped) % MODULUS
