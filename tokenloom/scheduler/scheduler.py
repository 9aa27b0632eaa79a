"""The in-flight batcher's decisions: `schedule` plans a step, `commit` takes its result.

`planner.py` chooses a step's tokens, and `lifecycle.py` starts, pauses and ends sequences. Several plans may be in
flight at once, as long as they are committed in order. With a draft model, a plan may first ask for steps of that,
whose results `commit_draft` takes.
"""

from typing import Protocol

from tokenloom.api.config import ExecutorConfig
from tokenloom.kvcache.cache import KvCache
from tokenloom.kvcache.scope import Scope
from tokenloom.kvcache.table import Owner
from tokenloom.messages.decoding import SampleExtras
from tokenloom.messages.events import BeamStep, Blocks, Drafted, Encoded, Event, Pooled, Scores, Token
from tokenloom.messages.job import Job
from tokenloom.messages.limits import Limits
from tokenloom.messages.sentinels import ALL_BANNED, NOT_A_NUMBER
from tokenloom.messages.step import Guess, Step, StepResult
from tokenloom.scheduler.beams import BeamSearch
from tokenloom.scheduler.capacity import Capacity
from tokenloom.scheduler.drafts import Drafts
from tokenloom.scheduler.encoder_inputs import EncoderInputs
from tokenloom.scheduler.lifecycle import Lifecycle
from tokenloom.scheduler.long_rope import LongRope
from tokenloom.scheduler.plan import Plan, Tally
from tokenloom.scheduler.planner import Planner
from tokenloom.scheduler.pooling import PooledEntries, config_in_effect
from tokenloom.scheduler.recurrent_states import RecurrentStates, state_pool
from tokenloom.scheduler.rows import Rows
from tokenloom.scheduler.state import CLOSED, RequestState, Sequence

NO_CHOICE = (
    "No token can be chosen: the bias, bad words, min_tokens, no_repeat_ngram_size, a guide or a callback ban them "
    "all, or the guide is too complex to follow here"
)


class Feature(Protocol):
    """Something that only some models or requests have, and that adds its own metadata to a planned step."""

    def add_to(self, step: Step, sequences: list[Sequence]) -> None: ...


class Scheduler:
    """Takes jobs, plans the steps that run them, and turns the steps' results into events for the caller."""

    def __init__(self, config: ExecutorConfig, limits: Limits) -> None:
        config = config_in_effect(config, limits)
        states = state_pool(limits, config.kv_cache_config.tokens_per_block)
        self.limits = limits
        self.cache = KvCache(config.kv_cache_config, limits.num_blocks, limits.windows, states)
        self.capacity = Capacity(limits, self.cache, config.scheduler_config.capacity_scheduler_policy)
        self._rows = Rows(limits, self.cache)
        self._drafts = Drafts(config, limits, self._rows)
        self.drafter = self._drafts.drafter
        encoder_inputs = EncoderInputs(limits, self.cache)
        self._lifecycle = Lifecycle(self.cache, self.capacity, self._rows, encoder_inputs, self.drafter)
        self._planner = Planner(config, limits, self.capacity, self._rows, self._lifecycle)
        self._features: list[Feature] = [
            self.capacity.lora_slots,
            LongRope(limits.long_rope_after),
            encoder_inputs,
            RecurrentStates(self.cache, saves=config.kv_cache_config.enable_block_reuse),
            PooledEntries(limits),
        ]

    @property
    def requests(self) -> dict[int, RequestState]:
        """The open requests, by id."""
        return self._lifecycle.requests

    @property
    def events(self) -> list[Event]:
        """The events since the last call of `take_events`."""
        return self._lifecycle.events

    @property
    def tally(self) -> Tally:
        """The counts since the last call of `reset_tally`."""
        return self._lifecycle.tally

    def take_events(self) -> list[Event]:
        events, self._lifecycle.events = self._lifecycle.events, []
        return events

    def reset_tally(self) -> None:
        self._lifecycle.tally = Tally()

    def add(self, job: Job) -> None:
        """Queues a job, or fails it at once if it could never run."""
        decoding = job.decoding
        request = RequestState(job, Owner(Scope.of(job), job.retention), dict(job.outputs), decoding.stops.last_tokens)
        request.needs_scores = decoding.output.prompt_scores and not job.has_scores
        needs_host = decoding.beams or decoding.guide or decoding.output.callback or decoding.sampling.reads_tokens
        request.may_draft = self._drafts.may_draft(job)
        request.can_overlap = self.limits.can_overlap and not (needs_host or request.may_draft)
        request.is_suspect = job.alone_until > 0
        self._lifecycle.add(request)

    def cancel(self, request_id: int, sequence_index: int | None = None) -> None:
        """Ends a request, or one of its sequences. It makes no event, since the caller has answered already."""
        if request := self.requests.get(request_id):
            self._lifecycle.cancel(request, sequence_index)

    def reset_prefix_cache(self) -> None:
        """Makes sure that nothing computed so far is reused, by the target or by a draft model."""
        self.cache.reset()
        if self.drafter:
            self.drafter.cache.reset()

    def schedule(self, now_s: float) -> Plan | None:
        """Returns the next step, or None if nothing can run until a result or a request arrives."""
        self.cache.pool.set_time(now_s)
        if plan := self._planner.plan(now_s):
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
        self._count_computed(plan)
        self._accept_scores(plan, result)
        self._accept_encoder_outputs(result)
        self._accept_pooled(plan, result)
        self.accept(plan, result)
        for entry in plan.step.drafts:
            self._rows.drop_guesses(plan.sequences[entry])

    def accept(self, plan: Plan, result: StepResult) -> None:
        """Takes the samples of a committed step. Those that wait for a callback or a mask come in a later call."""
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
                    self._lifecycle.finish(sequence)
                elif is_full:
                    self._rows.rewind(sequence)

    def _complete(self, plan: Plan) -> None:
        """Adds the drafts to a step, and all else that the ranks must know, unless it waits for the draft model."""
        if plan.draft_step:
            return
        self._drafts.add_to(plan)
        self._rows.add_to(plan.step)
        for feature in self._features:
            feature.add_to(plan.step, plan.sequences)
        self._emit_metrics(plan)

    def _emit_metrics(self, plan: Plan) -> None:
        """Tells the requests that want perf metrics of their drafts and their blocks."""
        for entry, count in plan.step.drafts.items():
            if (job := plan.sequences[entry].request.job).wants_metrics:
                self.events.append(Drafted(job.id, count))
        for request in self._lifecycle.wanting_metrics:
            self.events.append(Blocks(request.job.id, request.owner.metrics))

    def _count_computed(self, plan: Plan) -> None:
        """Moves each sequence on by its tokens in the step, and offers the blocks that they have filled for reuse."""
        interval = 1 if plan.step.states else self.cache.tokens_per_block  # a state may be saved after any step
        for sequence, count in zip(plan.sequences, plan.step.sure_counts, strict=True):
            sequence.num_computed = num_computed = sequence.num_computed + count
            if (num_computed <= sequence.context_len or not num_computed % interval) and sequence.row != CLOSED:
                if sequence.followers and num_computed >= len(sequence.request.job.prompt):
                    self._rows.open_followers(sequence)
                self._rows.settle(sequence)

    def _accept_scores(self, plan: Plan, result: StepResult) -> None:
        for entry, scores in result.prompt_scores:
            if (sequence := plan.sequences[entry]).row != CLOSED:
                sequence.request.needs_scores = sequence.num_computed < len(sequence.request.job.prompt)
                self.events.append(Scores(sequence.request.job.id, scores))

    def _accept_encoder_outputs(self, result: StepResult) -> None:
        for request_id, output in result.encoder_outputs.items():
            if request_id in self.requests:
                self.events.append(Encoded(request_id, output))

    def _accept_pooled(self, plan: Plan, result: StepResult) -> None:
        """Ends each pooled request with its vector."""
        for entry, output in result.pooled.items():
            if (sequence := plan.sequences[entry]).row == CLOSED:
                continue
            if output is None:
                self._reject_logits(sequence.request, NOT_A_NUMBER)
                continue
            if hidden_states := result.hidden_states.get(entry):
                self.events.append(Encoded(sequence.request.job.id, hidden_states))
            self.events.append(Pooled(sequence.request.job.id, output))
            self._lifecycle.finish(sequence)

    def _keep_draft_token(self, sequence: Sequence) -> None:
        self._rows.keep_guess(sequence)
        sequence.request.num_accepted += 1
        self.tally.num_accepted += 1

    def _advance_beams(self, request: RequestState, search: BeamSearch) -> None:
        """Takes the search one step on, once every beam has its candidates."""
        parents = request.sequences
        candidates = [parent.candidates for parent in parents if parent.candidates is not None]
        if len(candidates) < len(parents):
            return
        nodes = search.advance([parent.tokens for parent in parents], candidates)
        if not search.leaves:
            self._lifecycle.fail(request, NO_CHOICE)
            return
        self.events.append(BeamStep(request.job.id, search.num_steps, nodes, search.leaves, not search.beams))
        if search.beams:
            self._rows.branch(request, search)
        else:
            request.longest_finished = search.num_steps
            self._lifecycle.end(request)

    def _reject_logits(self, request: RequestState, sentinel: int) -> None:
        """Fails a request for which no token could be drawn.

        A NaN may have come from a cached block, so a request that has read any first gets a second try without them.
        """
        if sentinel == ALL_BANNED:
            self._lifecycle.fail(request, NO_CHOICE)
        elif request.has_reused and request.may_reuse:
            request.may_reuse = False
            self._lifecycle.pause(request, request.sequences, is_sound=False)
        else:
            what = "hidden states" if request.job.decoding.output.pooling else "logits"
            self._lifecycle.fail(request, f"The {what} are not a number (NaN)", is_sound=False)
