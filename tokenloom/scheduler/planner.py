"""Chooses the tokens of the next step: one for each sequence that is decoding, and then chunks of contexts."""

from itertools import accumulate

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.enums import ContextChunkingPolicy
from tokenloom.messages.limits import Limits
from tokenloom.messages.sentinels import NOT_YET_READ
from tokenloom.messages.step import Step
from tokenloom.scheduler.capacity import Capacity
from tokenloom.scheduler.chunking import divide
from tokenloom.scheduler.lifecycle import Lifecycle
from tokenloom.scheduler.plan import Plan
from tokenloom.scheduler.rows import Rows
from tokenloom.scheduler.state import CLOSED, RequestState, Sequence


class Planner:
    """Divides a step's tokens among the sequences. It starts waiting ones and pauses running ones as it goes."""

    def __init__(
        self, config: ExecutorConfig, limits: Limits, capacity: Capacity, rows: Rows, lifecycle: Lifecycle
    ) -> None:
        self._limits, self._capacity, self._rows, self._lifecycle = limits, capacity, rows, lifecycle
        self._tokens_per_block = config.kv_cache_config.tokens_per_block
        self._chunking = config.scheduler_config.context_chunking_policy
        self._may_chunk = config.enable_chunked_context

    def plan(self, now_s: float) -> Plan | None:
        """Returns a step without its drafts and metadata, or None if no sequence can run."""
        decoding, contexts = self._schedule_decoding()
        self._admit(decoding, contexts, now_s)
        plan = Plan(self._step_of(decoding), decoding, len(decoding))
        counts = self._divide(contexts, self._limits.max_num_tokens - len(decoding))
        for sequence, count in zip(contexts, counts, strict=True):
            if count and sequence.row != CLOSED and self._make_room(sequence, count):
                _add_chunk(plan, sequence, count)
        return plan if plan.sequences else None

    def _schedule_decoding(self) -> tuple[list[Sequence], list[Sequence]]:
        """Schedules one token for each sequence that is decoding. Returns those, and the contexts that want more."""
        decoding: list[Sequence] = []
        contexts: list[Sequence] = []
        # A pipeline gets a micro-batch for each stage: those left out now go in the next, while this is in flight.
        budget = min(self._limits.max_num_tokens, -(-self._capacity.num_rows // self._limits.pp_size))
        for request in list(self._capacity.running):
            if request.search:
                if not decoding:  # a search may be wider than a micro-batch
                    budget = max(budget, request.rows_per_place)
                if not self._make_room_for_beams(request, budget):
                    continue
            for sequence in request.sequences:
                position = sequence.num_scheduled
                if position < sequence.context_len:
                    contexts.append(sequence)
                    continue
                if not budget:
                    continue
                if position < len(sequence.tokens):
                    has_room = position < sequence.table.num_writable or self._make_room(sequence, 1)
                else:  # its next token is still being sampled
                    has_room = request.can_overlap and self._reserve_for_unread_token(sequence)
                if has_room:
                    sequence.num_scheduled, budget = position + 1, budget - 1
                    decoding.append(sequence)
        return decoding, contexts

    def _reserve_for_unread_token(self, sequence: Sequence) -> bool:
        """Takes room for the token that a step in flight is sampling. Returns whether that token can be scheduled.

        The token may end the sequence and waste the step, so no other request is paused for it.
        """
        position = sequence.num_scheduled
        is_next = position == len(sequence.tokens) < sequence.max_cached
        return is_next and (position < sequence.table.num_writable or self._rows.reserve(sequence, 1))

    def _make_room_for_beams(self, request: RequestState, budget: int) -> bool:
        """Takes room for the next token of every beam. Returns whether all got it, since they only step together."""
        ready = [s for s in request.sequences if s.context_len <= s.num_scheduled < len(s.tokens)]
        return len(ready) <= budget and all(self._make_room(beam, 1) for beam in ready)

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """Takes blocks for a sequence's next tokens, preempting later requests if need be. Returns whether it could."""
        request = sequence.request
        while not self._rows.reserve(sequence, count):
            if (preempted := self._capacity.next_to_preempt(sequence)) is None:
                has_company = len(self._capacity.running) > 1 or request.batch_size > 1
                assert has_company or request.is_in_flight, "it would wait for ever"
                return False
            self._lifecycle.pause_newest(preempted)
        return True

    def _admit(self, decoding: list[Sequence], contexts: list[Sequence], now_s: float) -> None:
        """Starts waiting sequences, and adds them to `contexts`. Those paused to make room leave both lists.

        It starts only those that could get tokens in this step, so a later one of higher priority can still go first.
        """
        capacity = self._capacity
        capacity.acquit_suspect()
        if capacity.is_static and capacity.running:
            return
        spare = self._limits.max_num_tokens - self._num_claimed(contexts)
        while (spare > 0 or capacity.is_static) and (request := capacity.first_in_line()):
            if wave := capacity.next_wave(request):
                if spare <= len(decoding) and not capacity.is_static:
                    return
                num_older = len(request.sequences)
                self._lifecycle.start(request, wave, now_s)
                contexts += (new := request.sequences[num_older:])
                spare -= self._num_claimed(new) + (0 if num_older else len(request.job.encoder_input))
            elif lender := capacity.next_to_give_way(request):
                self._lifecycle.pause_newest(lender)
                for sequences in decoding, contexts:
                    sequences[:] = [sequence for sequence in sequences if sequence.row != CLOSED]
            else:
                return

    def _num_claimed(self, contexts: list[Sequence]) -> int:
        """Returns how many of the step's tokens these contexts get before any that starts after them."""
        if self._chunking == ContextChunkingPolicy.EQUAL_PROGRESS and self._may_chunk:
            return sum(min(self._tokens_per_block, self._num_pending(sequence)) for sequence in contexts)
        return sum(map(self._num_pending, contexts))

    def _num_pending(self, sequence: Sequence) -> int:
        """Returns how many of a context's tokens the next step could take."""
        return min(len(sequence.tokens) - sequence.num_scheduled, self._limits.max_chunk or len(sequence.tokens))

    def _divide(self, contexts: list[Sequence], budget: int) -> list[int]:
        """Returns how many of the step's spare tokens each context gets."""
        # Without chunking a context waits for a step that has room for it, unless a pause has let it outgrow all steps.
        pending = [self._num_pending(sequence) for sequence in contexts]
        if self._may_chunk or max(pending, default=0) > self._limits.max_num_tokens:
            return divide(pending, budget, self._tokens_per_block, self._chunking)
        return [count if total <= budget else 0 for count, total in zip(pending, accumulate(pending), strict=True)]

    def _step_of(self, decoding: list[Sequence]) -> Step:
        """Returns a step that runs the last scheduled token of each of these sequences."""
        step = Step(
            rows=[sequence.row for sequence in decoding],
            starts=[sequence.num_scheduled - 1 for sequence in decoding],
            counts=[1] * len(decoding),
            tokens=[s.tokens[-1] if s.num_scheduled == len(s.tokens) else NOT_YET_READ for s in decoding],
            sampled=list(range(len(decoding))),
        )
        step.has_unread_tokens = self._limits.can_overlap and NOT_YET_READ in step.tokens
        return step


def _add_chunk(plan: Plan, sequence: Sequence, count: int) -> None:
    """Adds an entry for the next `count` tokens of a context."""
    step, start, entry = plan.step, sequence.num_scheduled, len(plan.sequences)
    sequence.num_scheduled = end = start + count
    plan.sequences.append(sequence)
    step.rows.append(sequence.row)
    step.starts.append(start)
    step.counts.append(count)
    step.tokens += sequence.tokens[start:end]
    if end == len(sequence.tokens):
        step.sampled.append(entry)
    if sequence.request.needs_scores:
        step.scored.append((entry, sequence.tokens[start + 1 : end + 1]))
