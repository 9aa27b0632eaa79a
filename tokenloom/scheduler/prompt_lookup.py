"""Guesses that a sequence goes on as it did when its last tokens came before."""

from collections import defaultdict

NUM_CANDIDATES = 8
LONGEST_MATCH = 32


class PromptLookup:
    """Drafts tokens for one sequence, by finding where its last tokens came before.

    A longer match earns a longer draft. After wrong drafts it takes a longer match to earn any.
    """

    def __init__(self) -> None:
        self._followers = defaultdict[tuple[int, int], list[int]](list)  # by two tokens: the positions after them
        self._num_indexed = 2
        self._lag = 0  # how far back the last match was
        self._doubt = 1  # a draft is this much shorter than its match
        self._guess: tuple[int, int] | None = None  # the last draft's first position and token

    def draft(self, tokens: list[int], limit: int) -> list[int]:
        """Returns up to `limit` tokens that may follow these, which extend those of the last call."""
        end = len(tokens)
        if self._guess and self._guess[0] < end:
            was_right = tokens[self._guess[0]] == self._guess[1]
            self._doubt = max(1, self._doubt - 1) if was_right else min(LONGEST_MATCH // 2, self._doubt + 1)
        for position in range(self._num_indexed, end):
            self._followers[tokens[position - 2], tokens[position - 1]].append(position)
        self._num_indexed, self._guess = max(2, end), None
        if end < 3 or not (candidates := self._followers.get((tokens[-2], tokens[-1]))):
            return []

        starts = [end - self._lag] * bool(self._lag) + candidates[: -NUM_CANDIDATES - 1 : -1]
        length, start = max(((_match_length(tokens, start), start) for start in starts), key=lambda each: each[0])
        self._lag = end - start
        # A match that runs into the end of the sequence repeats itself.
        draft = [tokens[start + i % self._lag] for i in range(min(limit, length - self._doubt))]
        if draft:
            self._guess = end, draft[0]
        return draft


def _match_length(tokens: list[int], start: int) -> int:
    """Returns how many of the tokens before `start` equal the sequence's last ones."""
    longest = min(start, LONGEST_MATCH)
    return next((i for i in range(longest) if tokens[start - 1 - i] != tokens[-1 - i]), longest)
