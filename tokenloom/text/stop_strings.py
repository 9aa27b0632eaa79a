"""Finds stop strings in a text that grows, at the cost of two binary searches a character."""

from bisect import bisect_right
from functools import lru_cache


class StopStrings:
    """Holds a request's stop strings in sorted order, forwards and backwards. It keeps no state of any one text.

    Sorting takes the place of an automaton, which takes far longer to build for the longest lists, and whose libraries
    do not say how much of a text may still begin a match.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._sorted, self._longest = sorted(stops), max(map(len, stops), default=0)
        # A stop that ends in another is left out, so that a text's only candidate is its neighbour in this order.
        self._reversed: list[str] = []
        for backwards in sorted(stop[::-1] for stop in stops):
            if not (self._reversed and backwards.startswith(self._reversed[-1])):
                self._reversed.append(backwards)

    @staticmethod
    @lru_cache(maxsize=32)
    def of(stops: tuple[str, ...]) -> "StopStrings":
        """Returns the one object that all the sequences of a call share."""
        return StopStrings(stops)

    def first_match(self, text: str, num_searched: int) -> tuple[str, int] | None:
        """Returns the stop that ends first after `num_searched` characters, and its end. The longest wins a tie."""
        backwards = text[::-1]
        for end in range(num_searched + 1, len(text) + 1):
            ending = backwards[len(text) - end : len(text) - end + self._longest]
            if (after := bisect_right(self._reversed, ending)) and ending.startswith(self._reversed[after - 1]):
                return max((stop for stop in self._sorted if text.endswith(stop, 0, end)), key=len), end
        return None

    def first_unfinished(self, text: str) -> int:
        """Returns the first place from which the rest of the text may grow into a stop, or else the text's length."""
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            after = bisect_right(self._sorted, rest := text[start:])
            if after < len(self._sorted) and self._sorted[after].startswith(rest):
                return start
        return len(text)
