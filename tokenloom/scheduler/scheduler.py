"""The in-flight batcher's decisions: `schedule` plans a step, `commit` takes its result.

Several plans may be in flight at once, as long as they are committed in order. With a draft model, a plan may first
ask for steps of that, whose results `commit_draft` takes.
"""

from itertools import accumulate

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.enums import ContextChunkingPolicy
from tokenloom.kvcache.cache import KvCache
from tokenloom.kvcache.scope import Scope
from tokenloom.kvcache.table import Owner
from tokenloom.messages.decoding import SampleExtras
from tokenloom.messages.events import BeamStep, Blocks, Drafted, Encoded, Event, Failed, Pooled, Scores, Started, Token
from tokenloom.messages.job import Job
from tokenloom.messages.limits import Limits
from tokenloom.messages.sentinels import ALL_BANNED, NOT_A_NUMBER, NOT_YET_READ
from tokenloom.messages.step import Guess, Step, StepResult
from tokenloom.scheduler.beams import BeamSearch
from tokenloom.scheduler.capacity import Capacity
from tokenloom.scheduler.chunking import divide
from tokenloom.scheduler.drafts import Drafts
from tokenloom.scheduler.encoder_inputs import EncoderInputs
from tokenloom.scheduler.long_rope import LongRope
from tokenloom.scheduler.plan import Plan, Tally
from tokenloom.scheduler.pooling import PooledEntries, config_in_effect
from tokenloom.scheduler.recurrent_states import RecurrentStates, state_pool
from tokenloom.scheduler.rows import Rows
from tokenloom.scheduler.state import CLOSED, RequestState, Sequence

NO_CHOICE = (
    "No token can be chosen: the bias, bad words, min_tokens, no_repeat_ngram_size, a guide or a callback ban them "
    "all, or the guide is too complex to follow here"
)


class Scheduler:
    """Takes jobs, plans the steps that run them, and turns the steps' results into events for the caller."""

    def __init__(self, config: ExecutorConfig, limits: Limits) -> None:
        self.limits, config = limits, config_in_effect(config, limits)
        states = state_pool(limits, config.kv_cache_config.tokens_per_block)
        self.cache = KvCache(config.kv_cache_config, limits.num_blocks, limits.windows, states)
        self.capacity = Capacity(limits, self.cache, config.scheduler_config.capacity_scheduler_policy)
        self.requests: dict[int, RequestState] = {}
        self.events: list[Event] = []
        self.tally = Tally()
        self._rows = Rows(limits, self.cache)
        self._drafts = Drafts(config, limits, self._rows)
        self.drafter = self._drafts.drafter
        self._encoder_inputs = EncoderInputs(limits, self.cache)
        self._long_rope = LongRope(limits.long_rope_after)
        self._states = RecurrentStates(self.cache, saves=config.kv_cache_config.enable_block_reuse)
        self._pooled = PooledEntries(limits)
        self._chunking = config.scheduler_config.context_chunking_policy
        self._may_chunk = config.enable_chunked_context
        self._measured: set[RequestState] = set()  # the running requests that want perf metrics

    def add(self, job: Job) -> None:
        """Queues a job, or fails it at once if it could never run."""
        decoding = job.decoding
        request = RequestState(job, Owner(Scope.of(job), job.retention), dict(job.outputs), decoding.stops.last_tokens)
        request.needs_scores = decoding.output.prompt_scores and not job.has_scores
        needs_host = decoding.beams or decoding.guide or decoding.output.callback or decoding.sampling.reads_tokens
        request.may_draft = self._drafts.may_draft(job)
        request.can_overlap = self.limits.can_overlap and not (needs_host or request.may_draft)
        request.is_suspect = job.alone_until > 0
        if refusal := self.capacity.refusal(request):
            self.events.append(Failed(job.id, refusal))
        else:
            self.requests[job.id] = request
            self.capacity.update(request)

    def cancel(self, request_id: int, sequence_index: int | None = None) -> None:
        """Ends a request, or one of its sequences. It makes no event, since the caller has answered already."""
        if (request := self.requests.get(request_id)) is None:
            return
        if sequence_index is None or (request.job.decoding.beams and sequence_index == 0):
            self._end(request)
        elif running := [sequence for sequence in request.sequences if sequence.index == sequence_index]:
            self._finish(running[0])
        else:
            request.dormant.pop(sequence_index, None)
            for sequence in request.sequences:
                self._rows.set_followers(sequence, [index for index in sequence.followers if index != sequence_index])
            self._take_stock(request)

    def reset_prefix_cache(self) -> None:
        """Makes sure that nothing computed so far is reused, by the target or by a draft model."""
        self.cache.reset()
        if self.drafter:
            self.drafter.cache.reset()

    def schedule(self, now_s: float) -> Plan | None:
        """Returns the next step, or None if nothing can run until a result or a request arrives."""
        self.cache.pool.set_time(now_s)
        decoding, contexts = self._schedule_decoding()
        self._admit(decoding, contexts, now_s)
        budget = self.limits.max_num_tokens - len(decoding)

        step = Step(
            rows=[sequence.row for sequence in decoding],
            starts=[sequence.num_scheduled - 1 for sequence in decoding],
            counts=[1] * len(decoding),
            tokens=[s.tokens[-1] if s.num_scheduled == len(s.tokens) else NOT_YET_READ for s in decoding],
            sampled=list(range(len(decoding))),
        )
        step.has_unread_tokens = self.limits.can_overlap and NOT_YET_READ in step.tokens
        plan = Plan(step, decoding, len(decoding))
        for sequence, count in zip(contexts, self._divide(contexts, budget), strict=True):
            if count and sequence.row != CLOSED and self._make_room(sequence, count):
                self._add_chunk(plan, sequence, count)
        if not plan.sequences:
            return None
        self._drafts.ask_draft_model(plan)
        self._complete(plan)
        return plan

    def commit_draft(self, plan: Plan, guesses: list[Guess]) -> None:
        """Takes the results of a plan's `draft_step`. No other call may come before the plan is complete."""
        assert self.drafter is not None
        self.drafter.advance(plan, guesses)
        self._complete(plan)

    def commit(self, plan: Plan, result: StepResult) -> None:
        """Counts a step's tokens as computed, and takes its results."""
        interval = 1 if plan.step.states else self.cache.tokens_per_block  # a state may be saved after any step
        for sequence, count in zip(plan.sequences, plan.step.sure_counts, strict=True):
            sequence.num_computed = num_computed = sequence.num_computed + count
            if (num_computed <= sequence.context_len or not num_computed % interval) and sequence.row != CLOSED:
                if sequence.followers and num_computed >= len(sequence.request.job.prompt):
                    self._rows.open_followers(sequence)
                self._rows.settle(sequence)
        for entry, scores in result.prompt_scores:
            if (sequence := plan.sequences[entry]).row != CLOSED:
                sequence.request.needs_scores = sequence.num_computed < len(sequence.request.job.prompt)
                self.events.append(Scores(sequence.request.job.id, scores))
        self.events += [
            Encoded(each, output) for each, output in result.encoder_outputs.items() if each in self.requests
        ]
        for entry, output in result.pooled.items():
            self._accept_pooled(plan.sequences[entry], output, result.hidden_states.get(entry))
        self.accept(plan, result)
        for entry in plan.step.drafts:
            self._rows.drop_guesses(plan.sequences[entry])

    def accept(self, plan: Plan, result: StepResult) -> None:
        """Takes the samples of a committed step. Those that wait for a callback come in a later call."""
        emit, extras_of, sequences = self.events.append, result.extras.get, plan.sequences
        first_extra = len(result.entries) - result.num_extra
        for i, (entry, token, log_prob) in enumerate(zip(result.entries, result.tokens, result.log_probs, strict=True)):
            sequence = sequences[entry]
            if sequence.row == CLOSED:
                continue
            request = sequence.request
            if token < 0 and not (request.search and token == ALL_BANNED):
                self._reject_logits(request, token)
            elif request.search:
                sequence.candidates = extras_of(i) if token >= 0 else SampleExtras()
                self._advance_beams(request, request.search)
            else:
                job, is_extra = request.job, i >= first_extra
                if is_extra:
                    self._keep_draft_token(sequence)
                is_full = len(sequence.tokens) >= sequence.max_cached
                may_end = is_full or token in request.stop_tokens
                reason = job.decoding.stops.reason(sequence.tokens, token) if may_end else None
                sequence.tokens.append(token)
                emit(Token(job.id, sequence.index, token, log_prob, reason, extras_of(i), is_extra))
                if reason:
                    self._finish(sequence)
                elif is_full:
                    self._rows.rewind(sequence)

    def _complete(self, plan: Plan) -> None:
        """Adds a step's drafts and metadata, unless it still waits for the draft model."""
        if plan.draft_step is None:
            self._drafts.add_to(plan)
            self._add_metadata(plan.step, plan.sequences)

    def _add_metadata(self, step: Step, sequences: list[Sequence]) -> None:
        """Adds all that the ranks must know besides the tokens, and tells the requests that want metrics."""
        self._rows.add_to(step)
        for feature in self.capacity.lora_slots, self._long_rope, self._encoder_inputs, self._states, self._pooled:
            feature.add_to(step, sequences)
        drafted = ((sequences[entry].request.job, count) for entry, count in step.drafts.items())
        self.events += [Drafted(job.id, count) for job, count in drafted if job.wants_metrics]
        self.events += [Blocks(request.job.id, request.owner.metrics) for request in self._measured]

    def _accept_pooled(self, sequence: Sequence, output: bytes | None, hidden_states: bytes | None) -> None:
        if sequence.row == CLOSED:
            return
        if output is None:
            self._reject_logits(sequence.request, NOT_A_NUMBER)
            return
        if hidden_states:
            self.events.append(Encoded(sequence.request.job.id, hidden_states))
        self.events.append(Pooled(sequence.request.job.id, output))
        self._finish(sequence)

    def _keep_draft_token(self, sequence: Sequence) -> None:
        self._rows.keep_guess(sequence)
        sequence.request.num_accepted += 1
        self.tally.num_accepted += 1

    def _schedule_decoding(self) -> tuple[list[Sequence], list[Sequence]]:
        """Schedules one token for each sequence that is decoding. Returns those, and the contexts that want more."""
        decoding: list[Sequence] = []
        contexts: list[Sequence] = []
        # A pipeline gets a micro-batch for each stage: those left out now go in the next, while this is in flight.
        budget = min(self.limits.max_num_tokens, -(-self.capacity.num_rows // self.limits.pp_size))
        for request in list(self.capacity.running):
            if request.search:
                if not decoding:  # a search may be wider than a micro-batch
                    budget = max(budget, request.rows_per_place)
                if not self._make_room_for_beams(request, budget):
                    continue
            for sequence in request.sequences:
                position = sequence.num_scheduled
                if position < sequence.context_len:
                    contexts.append(sequence)
                elif budget and (
                    (position < sequence.table.num_writable or self._make_room(sequence, 1))
                    if position < len(sequence.tokens)
                    else request.can_overlap and self._reserve_for_unread_token(sequence)
                ):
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

    def _admit(self, decoding: list[Sequence], contexts: list[Sequence], now_s: float) -> None:
        """Starts waiting sequences, and adds them to `contexts`. Those paused to make room leave both lists.

        It starts only those that could get tokens in this step, so a later one of higher priority can still go first.
        """
        capacity, oldest = self.capacity, next(iter(self.capacity.running), None)
        if oldest and oldest.is_suspect and oldest.num_generated >= oldest.job.alone_until:
            oldest.is_suspect = False
            capacity.update(oldest)
        if capacity.is_static and oldest:
            return
        spare = self.limits.max_num_tokens - self._claim(contexts)
        while (spare > 0 or capacity.is_static) and (request := capacity.first_in_line()):
            if wave := capacity.next_wave(request):
                if spare <= len(decoding) and not capacity.is_static:
                    return
                num_older = len(request.sequences)
                self._start(request, wave, now_s)
                contexts += (new := request.sequences[num_older:])
                spare -= self._claim(new) + (0 if num_older else len(request.job.encoder_input))
            elif lender := capacity.next_to_give_way(request):
                self._pause_newest(lender)
                for sequences in decoding, contexts:
                    sequences[:] = [sequence for sequence in sequences if sequence.row != CLOSED]
            else:
                return

    def _start(self, request: RequestState, wave: list[int], now_s: float) -> None:
        """Gives some of a request's dormant sequences their places in the batch."""
        job, was_running = request.job, bool(request.sequences)
        if job.decoding.beams:
            request.search = BeamSearch(job.decoding)
            self.events.append(BeamStep(job.id, 0, [], request.search.leaves, is_last=False))
        self._rows.wake(request, wave)
        if not was_running:
            self._encoder_inputs.open(request)
        self.capacity.update(request)
        if job.wants_metrics:
            self._measured.add(request)
        if not request.has_started:
            request.has_started = True
            self.events.append(Started(job.id, now_s, request.num_cached_at_start))
            self.tally.num_started += 1
            self.tally.queue_time_s += now_s - job.arrival_s

    def _claim(self, contexts: list[Sequence]) -> int:
        """Returns how many of the step's tokens these contexts get before any that starts after them."""
        if self._chunking == ContextChunkingPolicy.EQUAL_PROGRESS and self._may_chunk:
            return sum(min(self.cache.tokens_per_block, self._pending(sequence)) for sequence in contexts)
        return sum(map(self._pending, contexts))

    def _pending(self, sequence: Sequence) -> int:
        """Returns how many of a context's tokens the next step could take."""
        return min(len(sequence.tokens) - sequence.num_scheduled, self.limits.max_chunk or len(sequence.tokens))

    def _divide(self, contexts: list[Sequence], budget: int) -> list[int]:
        """Returns how many of the step's spare tokens each context gets."""
        # Without chunking a context waits for a step that has room for it, unless a pause has let it outgrow all steps.
        pending = [self._pending(sequence) for sequence in contexts]
        if self._may_chunk or max(pending, default=0) > self.limits.max_num_tokens:
            return divide(pending, budget, self.cache.tokens_per_block, self._chunking)
        return [count if total <= budget else 0 for count, total in zip(pending, accumulate(pending), strict=True)]

    def _add_chunk(self, plan: Plan, sequence: Sequence, count: int) -> None:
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

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """Takes blocks for a sequence's next tokens, preempting later requests if need be. Returns whether it could."""
        request = sequence.request
        while not self._rows.reserve(sequence, count):
            if (preempted := self.capacity.next_to_preempt(sequence)) is None:
                has_company = len(self.capacity.running) > 1 or request.batch_size > 1
                assert has_company or request.is_in_flight, "it would wait for ever"
                return False
            self._pause_newest(preempted)
        return True

    def _advance_beams(self, request: RequestState, search: BeamSearch) -> None:
        """Takes the search one step on, once every beam has its candidates."""
        parents = request.sequences
        candidates = [parent.candidates for parent in parents if parent.candidates is not None]
        if len(candidates) < len(parents):
            return None
        nodes = search.advance([parent.tokens for parent in parents], candidates)
        if not search.leaves:
            return self._fail(request, NO_CHOICE)
        self.events.append(BeamStep(request.job.id, search.num_steps, nodes, search.leaves, not search.beams))
        if not search.beams:
            request.longest_finished = search.num_steps
            return self._end(request)
        return self._rows.branch(request, search)

    def _reject_logits(self, request: RequestState, sentinel: int) -> None:
        """Fails a request for which no token could be drawn.

        A NaN may have come from a cached block, so a request that has read any first gets a second try without them.
        """
        if sentinel == ALL_BANNED:
            self._fail(request, NO_CHOICE)
        elif request.has_reused and request.may_reuse:
            request.may_reuse = False
            self._pause(request, request.sequences, is_sound=False)
        else:
            what = "hidden states" if request.job.decoding.output.pooling else "logits"
            self._fail(request, f"The {what} are not a number (NaN)", is_sound=False)

    def _finish(self, sequence: Sequence) -> None:
        request = sequence.request
        request.longest_finished = max(request.longest_finished, len(sequence.tokens) - len(request.job.prompt))
        self._close(sequence)
        self._take_stock(request)

    def _fail(self, request: RequestState, message: str, *, is_sound: bool = True) -> None:
        self.events.append(Failed(request.job.id, message, is_refusal=is_sound))
        self._end(request, is_sound=is_sound)

    def _end(self, request: RequestState, *, is_sound: bool = True) -> None:
        for sequence in request.sequences.copy():
            self._close(sequence, is_sound)
        request.dormant.clear()
        self._take_stock(request, is_sound)

    def _pause_newest(self, request: RequestState) -> None:
        """Frees one place of a request's: that of the sequence which has the least to lose, or of its beams."""
        if leader := next((sequence for sequence in request.sequences if sequence.followers), None):
            request.dormant[leader.followers[-1]] = []
            self._rows.set_followers(leader, leader.followers[:-1])
            self._take_stock(request)
        else:
            self._pause(request, request.sequences if request.search else request.sequences[-1:])
            self.tally.num_paused += not request.sequences

    def _pause(self, request: RequestState, sequences: list[Sequence], *, is_sound: bool = True) -> None:
        """Queues running sequences again, to resume from their tokens. Beams start over."""
        for sequence in sequences.copy():
            request.dormant[sequence.index] = [] if request.search else sequence.tokens[len(request.job.prompt) :]
            self._close(sequence, is_sound)
        self._take_stock(request, is_sound)

    def _close(self, sequence: Sequence, is_sound: bool = True) -> None:
        """Takes back a sequence's row and blocks. Any that were to fork off it are dormant again."""
        self._rows.close(sequence, is_sound=is_sound)
        if self.drafter:
            self.drafter.close(sequence)
        sequence.request.sequences.remove(sequence)
        sequence.request.dormant |= {index: [] for index in sequence.followers}

    def _take_stock(self, request: RequestState, is_sound: bool = True) -> None:
        """Frees the places of a request that has lost sequences, and all else that it no longer needs."""
        if not request.sequences:
            request.search = None
            self._measured.discard(request)
            self._encoder_inputs.close(request, is_sound)
            if not request.dormant:
                del self.requests[request.job.id]
                self.tally.num_completed += 1
                assert self.requests or self._is_all_free(), "the last request has left blocks or states held"
        self.capacity.update(request)

    def _is_all_free(self) -> bool:
        """Whether no block and no recurrent state is held, in the target's cache or the draft model's."""
        return self.cache.is_all_free and (self.drafter is None or self.drafter.cache.blocks.is_all_free)
