"""Adds guessed tokens to a planned step. They get only the tokens and blocks that nothing else wants."""

from itertools import accumulate

from tokenloom.messages.job import Job
from tokenloom.messages.limits import Limits
from tokenloom.messages.step import Step
from tokenloom.scheduler.prompt_lookup import PromptLookup
from tokenloom.scheduler.rows import Rows
from tokenloom.scheduler.state import Sequence


class Drafts:
    """Finds guesses for the sequences that may have them: from the caller's draft, or else by prompt lookup."""

    def __init__(self, limits: Limits, rows: Rows, max_looked_up: int) -> None:
        self._limits, self._rows, self._max_looked_up = limits, rows, max_looked_up

    def may_draft(self, job: Job) -> bool:
        beams, wanted = job.decoding.beams, job.decoding.output
        return bool(job.draft or self._max_looked_up) and not (beams or wanted.callback or wanted.generation_logits)

    def add_to(self, step: Step, sequences: list[Sequence]) -> None:
        """Puts each sampled entry's guesses behind its tokens, as far as the step and the pool have room."""
        if not (entries := [entry for entry in step.sampled if sequences[entry].request.may_draft]):
            return
        spare = min(self._rows.max_guesses, self._limits.max_num_tokens - len(step.tokens))
        share = min(self._max_looked_up, (self._limits.num_cheap_tokens - len(step.tokens)) // len(entries))
        ends, num_added = list(accumulate(step.counts)), 0
        for entry in entries:
            sequence = sequences[entry]
            if sequence.request.needs_scores:
                continue
            room = min(spare - num_added, self._room(sequence, step.counts[entry]))
            draft = _given(sequence)[:room] or _looked_up(sequence, min(room, share))
            if draft and self._rows.reserve(sequence, len(draft)):
                step.tokens[ends[entry] + num_added : ends[entry] + num_added] = draft
                step.counts[entry] += len(draft)
                step.drafts[entry] = len(draft)
                num_added += len(draft)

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


def _looked_up(sequence: Sequence, limit: int) -> list[int]:
    if limit <= 0:
        return []
    sequence.lookup = sequence.lookup or PromptLookup()
    return sequence.lookup.draft(sequence.tokens, limit)
