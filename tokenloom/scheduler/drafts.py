"""Adds guessed tokens to a planned step. They get only the tokens and blocks that nothing else wants."""

from itertools import accumulate

from tokenloom.api.config import ExecutorConfig
from tokenloom.messages.job import Job
from tokenloom.messages.limits import Limits
from tokenloom.scheduler.drafter import Drafter
from tokenloom.scheduler.plan import Plan
from tokenloom.scheduler.prompt_lookup import PromptLookup
from tokenloom.scheduler.rows import Rows
from tokenloom.scheduler.state import Sequence

LONG_LOOKUP = 4  # tokens. A copy of this length is likelier than the draft model's guesses, and takes no time


class Drafts:
    """Finds guesses for the sequences that may have them: the caller's, the draft model's or looked-up ones."""

    def __init__(self, config: ExecutorConfig, limits: Limits, rows: Rows) -> None:
        self._limits, self._rows, self._max_looked_up = limits, rows, config.prompt_lookup_tokens
        self.drafter = Drafter(limits, config.kv_cache_config) if limits.draft else None

    def may_draft(self, job: Job) -> bool:
        """Whether any of a job's steps may have guesses without the draft model, which decides step by step."""
        return bool(job.draft or self._max_looked_up) and job.decoding.allows_drafts

    def ask_draft_model(self, plan: Plan) -> None:
        """Gives a small step its first draft step, for the decoding sequences that have no better guesses."""
        limits, num_tokens = self._limits, len(plan.step.tokens)
        if self.drafter is None or num_tokens > self.drafter.limits.max_batch_size:
            return
        allowed = [each for each in plan.sequences[: plan.num_decoding] if each.request.job.decoding.allows_drafts]
        wanting = [sequence for sequence in allowed if not self._find_better_guesses(sequence)]
        spare = min(self._rows.max_guesses, min(limits.max_num_tokens, limits.num_cheap_tokens) - num_tokens)
        spare -= LONG_LOOKUP * (len(allowed) - len(wanting))  # for the better guesses
        rooms = {sequence: room for sequence in wanting if (room := min(spare, self._room(sequence, 1))) > 0}
        self.drafter.begin(plan, rooms, spare)

    def add_to(self, plan: Plan) -> None:
        """Puts each sampled entry's guesses behind its tokens, as far as the step and the pool have room."""
        step, sequences, guesses = plan.step, plan.sequences, plan.guesses
        if not (entries := [i for i in step.sampled if sequences[i].request.may_draft or sequences[i] in guesses]):
            return
        spare = min(self._rows.max_guesses, self._limits.max_num_tokens - len(step.tokens))
        num_cheap = self._limits.num_cheap_tokens - len(step.tokens) - sum(map(len, guesses.values()))
        share = min(self._max_looked_up, num_cheap // max(1, len(entries) - len(guesses)))
        ends, num_added = list(accumulate(step.counts)), 0
        for entry in entries:
            sequence = sequences[entry]
            if sequence.request.needs_scores:
                continue
            room = min(spare - num_added, self._room(sequence, step.counts[entry]))
            draft = (_given(sequence) or guesses.get(sequence, []))[:room] or _look_up(sequence, min(room, share))
            if draft and self._rows.reserve(sequence, len(draft)):
                end = ends[entry] + num_added
                step.tokens[end:end] = draft
                step.counts[entry] += len(draft)
                step.drafts[entry] = len(draft)
                num_added += len(draft)

    def _find_better_guesses(self, sequence: Sequence) -> list[int]:
        """Returns guesses that are likelier than the draft model's: the caller's own, or a long copy."""
        if given := _given(sequence):
            return given
        copy = _look_up(sequence, min(self._max_looked_up, LONG_LOOKUP))
        return copy if len(copy) == LONG_LOOKUP else []

    def _room(self, sequence: Sequence, count: int) -> int:
        """Returns how many guesses may follow `count` tokens, within the blocks that the sequence was promised."""
        room, max_chunk = sequence.max_cached - len(sequence.tokens), self._limits.max_chunk
        return min(room, max_chunk - count) if max_chunk else room


def _given(sequence: Sequence) -> list[int]:
    """Returns what is left of the caller's draft, for as long as it has been right."""
    job = sequence.request.job
    num_made = len(sequence.tokens) - len(job.prompt)
    is_right = num_made < len(job.draft) and sequence.tokens[len(job.prompt) :] == job.draft[:num_made]
    return job.draft[num_made:] if is_right else []


def _look_up(sequence: Sequence, limit: int) -> list[int]:
    """Brings the sequence's prompt lookup up to date, and returns up to `limit` guesses from it."""
    if limit <= 0:
        return []
    sequence.lookup = sequence.lookup or PromptLookup()
    return sequence.lookup.draft(sequence.tokens, limit)
