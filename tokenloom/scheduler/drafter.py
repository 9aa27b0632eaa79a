"""Plans the steps of the draft model, which run between the planning of a step and its launch.

The draft model computes nothing of a sequence until guesses for it are worth their time. It then catches up, by one
chunk for each step of the target.
"""

import math
from dataclasses import dataclass, field

from tokenloom.api.config import KvCacheConfig
from tokenloom.messages.limits import Limits
from tokenloom.messages.step import DraftStep, Guess, Step
from tokenloom.scheduler.draft_cache import DraftCache
from tokenloom.scheduler.draft_odds import Budget, Odds
from tokenloom.scheduler.plan import Plan
from tokenloom.scheduler.state import Sequence


@dataclass(slots=True)
class Draft:
    """The draft model's latest guesses for one sequence."""

    sequence: Sequence
    odds: Odds = field(default_factory=Odds)
    start: int = 0  # the position of the first
    guesses: list[Guess] = field(default_factory=list)
    chance: float = 1.0  # that all are right
    room: int = 0  # how many the step could take
    has_failed: bool = False  # the draft model could draw no token, as after a NaN, and has left the sequence

    def restart(self, room: int) -> None:
        """Learns from how the last guesses have fared, and begins anew at the sequence's end."""
        for guess, token in zip(self.guesses, self.sequence.tokens[self.start :], strict=False):
            self.odds.learn(math.exp(guess.log_prob), guess.token == token)
            if guess.token != token:
                break
        self.start, self.guesses, self.chance, self.room = len(self.sequence.tokens), [], 1.0, room

    def add(self, guess: Guess) -> None:
        self.guesses.append(guess)
        self.chance *= self.odds.chance_of(math.exp(guess.log_prob))


class Drafter:
    """Fills a plan's `guesses`, by one `draft_step` after another, for as long as the next one pays."""

    def __init__(self, limits: Limits, config: KvCacheConfig) -> None:
        assert limits.draft is not None
        self.limits, self._target = limits.draft, limits
        self.cache = DraftCache(limits.draft, config)
        self._drafts: dict[Sequence, Draft] = {}
        self._guessing: dict[int, Draft] = {}  # by the target's row: those that the plan's draft steps are for
        self._budget: Budget

    def begin(self, plan: Plan, rooms: dict[Sequence, int], max_guesses: int) -> None:
        """Gives a plan its first draft step, if that pays. `rooms` has the sequences that could take guesses."""
        drafts = [draft for sequence, room in rooms.items() if (draft := self._restart(sequence, room))]
        if not drafts:
            return
        rates = [draft.odds.rate for draft in drafts]
        self._budget = Budget(self._target, len(plan.step.tokens), max_guesses, rates)
        if not self._budget.is_worth_guessing(rates):
            for draft in drafts:
                draft.odds.recover()
            return
        drafts = [draft for draft in drafts if self._make_room(draft)]
        plan.is_drafting = bool(drafts)
        # Where steps overlap, a sequence's last token may still be on the device. The next step will wait for it.
        sequences = [draft.sequence for draft in drafts if draft.sequence.num_scheduled == draft.start]
        self._guessing = {sequence.row: self._drafts[sequence] for sequence in sequences}
        plan.draft_step = self._catch_up(sequences) if sequences else None

    def advance(self, plan: Plan, guesses: list[Guess]) -> None:
        """Takes the results of the plan's draft step, and gives it the next one or none."""
        assert plan.draft_step is not None
        drafts = [self._guessing[row] for row in plan.draft_step.target_rows]
        for draft, guess in zip(drafts, guesses, strict=True):
            draft.add(guess)
        likeliest_first = sorted(drafts, key=lambda draft: -draft.chance)
        going_on = []
        for draft in likeliest_first:
            if self._offer(plan, draft) and len(draft.guesses) < draft.room:
                going_on.append(draft)
        plan.draft_step = None
        if self._budget.is_worth_guessing([draft.chance * draft.odds.rate for draft in going_on]):
            plan.draft_step = _blank_step()
            for draft in going_on:
                self.cache.add_guess(plan.draft_step, draft.sequence, draft.guesses[-1].token)

    def close(self, sequence: Sequence) -> None:
        """Forgets a sequence that has ended or been paused."""
        if self._drafts.pop(sequence, None):
            self.cache.close(sequence)

    def _restart(self, sequence: Sequence, room: int) -> Draft | None:
        """Returns a sequence's draft, emptied, or None if the draft model cannot go on with it."""
        room = min(room, self.limits.model.max_seq_len - len(sequence.tokens))
        if room <= 0:
            self.close(sequence)
            return None
        draft = self._drafts[sequence] = self._drafts.get(sequence) or Draft(sequence)
        draft.restart(room)
        return None if draft.has_failed else draft

    def _make_room(self, draft: Draft) -> bool:
        """Takes a row for a draft, and blocks if catching up pays. Returns whether it has both."""
        sequence, room = draft.sequence, draft.room
        return self.cache.follow(sequence, room) and self._repays(draft) and self.cache.reserve(sequence, room)

    def _repays(self, draft: Draft) -> bool:
        """Whether enough tokens may yet come to make up for the time of catching up.

        Drafts save about a third of a step on each, in which the draft model computes some `num_cheap_tokens` or more.
        """
        sequence = draft.sequence
        num_left = min(sequence.request.job.decoding.stops.max_len - 1, self.limits.model.max_seq_len) - draft.start
        return self.cache.num_behind(sequence) <= num_left * self._target.num_cheap_tokens

    def _catch_up(self, sequences: list[Sequence]) -> DraftStep:
        """Returns a step over as much as it can take of what the sequences lack, the nearest to their ends first."""
        draft_step = _blank_step()
        for sequence in sorted(sequences, key=self.cache.num_behind):
            if spare := self.limits.max_num_tokens - len(draft_step.step.tokens):
                self.cache.add_tokens(draft_step, sequence, min(spare, self.cache.num_behind(sequence)))
        return draft_step

    def _offer(self, plan: Plan, draft: Draft) -> bool:
        """Adds a draft's latest guess to the plan if it is worth checking, and returns whether it is."""
        sequence, token = draft.sequence, draft.guesses[-1].token
        if token < 0:
            draft.has_failed = True
            self.cache.close(sequence, is_sound=False)
            return False
        # Nothing follows an end, so checking one would gain no token.
        if token in sequence.request.job.decoding.stops.end_ids or not self._budget.take(draft.chance):
            return False
        plan.guesses.setdefault(sequence, []).append(token)
        return True


def _blank_step() -> DraftStep:
    return DraftStep(Step([], [], [], [], []), [])
