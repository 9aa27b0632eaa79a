"""Finds the request that crashes the ranks, from which requests were running each time."""

from dataclasses import dataclass

CRASHES_TO_SUSPECT = 2
# So many new tokens show that a request does not crash the ranks. One would not: a replay gets that without decoding.
TOKENS_TO_CLEAR = 8
# A request must make so many times more tokens alone each time that it is a suspect again. So requests that crash the
# ranks only together soon run alone to their ends.
TRIAL_GROWTH = 8


@dataclass(slots=True)
class Suspicion:
    """Counts the crashes in a row that one request has run in, with hardly a token between them.

    After two it is a suspect, and runs alone until it has made some tokens. A crash before that is its own doing.
    """

    num_crashes: int = 0
    trial_tokens: int = 0  # how many it had to make alone when it was last a suspect
    lengths: dict[int, int] | None = None  # of its unfinished outputs at the last crash, by sequence

    @property
    def tokens_to_make_alone(self) -> int:
        return self.trial_tokens if self.num_crashes >= CRASHES_TO_SUSPECT else 0

    def note_crash(self, lengths: dict[int, int]) -> bool:
        """Counts a crash in which the request was running. Returns whether that shows it to be the culprit."""
        if self._has_progressed(lengths):
            self.num_crashes = 0
        self.num_crashes, self.lengths = self.num_crashes + 1, lengths
        if self.num_crashes == CRASHES_TO_SUSPECT:
            self.trial_tokens = min(TRIAL_GROWTH * self.trial_tokens, 2**31) or TOKENS_TO_CLEAR
        return self.num_crashes > CRASHES_TO_SUSPECT

    def _has_progressed(self, lengths: dict[int, int]) -> bool:
        """Whether one of its sequences has ended since the last crash, or has grown enough to clear it."""
        before = (self.lengths or {}).items()
        return any(index not in lengths or lengths[index] >= length + TOKENS_TO_CLEAR for index, length in before)
