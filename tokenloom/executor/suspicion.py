"""Finds the request that crashes the ranks, from which requests were running each time."""

from dataclasses import dataclass

CRASHES_TO_SUSPECT = 2
TRIAL_GROWTH = 8  # so that requests which only crash the ranks together soon run alone to their ends


@dataclass(slots=True)
class Suspicion:
    """Counts the crashes that one request has run in since it last got a token.

    After two it is a suspect, and runs alone until it gets a token. A crash before that is its own doing.
    """

    is_running: bool = False
    num_crashes: int = 0
    trial_tokens: int = 0  # how many it had to make alone when it was last a suspect

    @property
    def tokens_to_make_alone(self) -> int:
        return self.trial_tokens if self.num_crashes >= CRASHES_TO_SUSPECT else 0

    def note_crash(self) -> bool:
        """Counts a crash if the request was running. Returns whether that shows it to be the culprit."""
        if self.is_running:
            self.is_running, self.num_crashes = False, self.num_crashes + 1
            if self.num_crashes == CRASHES_TO_SUSPECT:
                self.trial_tokens = min(TRIAL_GROWTH * self.trial_tokens, 2**31) or 1
        return self.num_crashes > CRASHES_TO_SUSPECT
