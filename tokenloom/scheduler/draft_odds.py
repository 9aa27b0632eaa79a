"""Weighs a draft model's guesses: how likely each is to be right, against the time that it takes.

Time is counted in plain steps of the target, and is a rule of thumb. It decides when tokens come, never what they are.
"""

from tokenloom.messages.limits import Limits

FIRST_RATE, FIRST_CONFIDENCE = 0.75, 0.65  # what is assumed of a new sequence
FIRST_MEMORY, LONGEST_MEMORY = 3, 24  # the means are over this many guesses
CONFIDENCE_SLOPE = 0.8
RECOVERY = 1 / 1024  # in each step without guesses, so that a sequence which has given up tries again

DRAFT_STEP_TIME = 0.12
FREE_TOKEN_TIME, FURTHER_TOKEN_TIME = 0.02, 0.15  # of a guess in the target's step: within `num_free_tokens`, and past


class Odds:
    """Follows how often the guesses for one sequence are right, and how confident the draft model is of them."""

    def __init__(self) -> None:
        self.rate, self._mean_confidence, self._memory = FIRST_RATE, FIRST_CONFIDENCE, FIRST_MEMORY

    def chance_of(self, confidence: float) -> float:
        """Returns how likely a guess is to be right, given the probability that the draft model gives it."""
        return min(max(self.rate + CONFIDENCE_SLOPE * (confidence - self._mean_confidence), 0.0), 1.0)

    def learn(self, confidence: float, was_right: bool) -> None:
        self._memory = min(self._memory + 1, LONGEST_MEMORY)
        self.rate += (was_right - self.rate) / self._memory
        self._mean_confidence += (confidence - self._mean_confidence) / self._memory

    def recover(self) -> None:
        self.rate += max(0.0, FIRST_RATE - self.rate) * RECOVERY


class Budget:
    """Decides which guesses one step takes. A guess must promise more tokens than its time would otherwise yield."""

    def __init__(self, limits: Limits, num_tokens: int, max_guesses: int, rates: list[float]) -> None:
        """Takes the size of the planned step, its room for guesses, and the rates of the sequences that may guess."""
        self._num_free = limits.num_free_tokens
        self._num_tokens, self._max_tokens = num_tokens, num_tokens + max_guesses
        # The tokens that a unit of time yields, if all drafts have the one length that is best.
        expected, self._speed = float(num_tokens), num_tokens / self._time_of(num_tokens)
        for length in range(1, max_guesses // len(rates) + 1):
            expected += sum(rate**length for rate in rates)
            time = self._time_of(num_tokens + length * len(rates)) + length * DRAFT_STEP_TIME
            self._speed = max(self._speed, expected / time)

    def take(self, chance: float) -> bool:
        """Counts a guess into the step if its chance of being accepted is worth that, and returns whether it is."""
        is_taken = self._num_tokens < self._max_tokens and chance > self._price_at(self._num_tokens)
        self._num_tokens += is_taken
        return is_taken

    def is_worth_guessing(self, chances: list[float]) -> bool:
        """Whether a step of the draft model pays, if its guesses would have these chances."""
        places = zip(range(self._num_tokens, self._max_tokens), sorted(chances, reverse=True), strict=False)
        return sum(max(0.0, chance - self._price_at(place)) for place, chance in places) > self._speed * DRAFT_STEP_TIME

    def _price_at(self, num_tokens: int) -> float:
        """Returns how many tokens it costs to add one to a step of this size."""
        return self._speed * (self._time_of(num_tokens + 1) - self._time_of(num_tokens))

    def _time_of(self, num_tokens: int) -> float:
        num_free = min(num_tokens, self._num_free)
        return 1 + (num_free - 1) * FREE_TOKEN_TIME + (num_tokens - num_free) * FURTHER_TOKEN_TIME
