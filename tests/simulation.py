"""The real scheduler over a fake model, whose cache holds for each position the prefix that it was computed from.

Each of its recurrent states holds the prefix that it has taken in.
"""

import math
import random
from collections import Counter, deque

from msgspec.structs import replace

import tokenloom as tl
from tokenloom.api.model_info import ModelInfo
from tokenloom.executor.intake import Intake
from tokenloom.executor.transcript import Transcript
from tokenloom.kvcache.groups import longest_chunk, longest_sequence
from tokenloom.messages.adapter import Adapter
from tokenloom.messages.decoding import SampleExtras
from tokenloom.messages.events import BeamStep, Failed, Token
from tokenloom.messages.limits import STATES_PER_DRAFT_ROW, CacheGroup, Limits
from tokenloom.messages.sentinels import NOT_A_NUMBER, NOT_YET_READ
from tokenloom.messages.step import Guess, RowFork, StepResult
from tokenloom.scheduler.scheduler import Scheduler
from tokenloom.scheduler.state import CLOSED

from use_of_room import check_use

VOCAB = 3  # so few that prefixes are shared all the time


def choice_after(sequence_index, tokens):
    """Returns the fake model's ranking of the next token."""
    rng = random.Random(hash((sequence_index, tuple(tokens))))
    return SampleExtras(rng.sample(range(VOCAB), VOCAB), [-rng.random(), -1.5, -2.5])


class FakeModel:
    def __init__(self, tokens_per_block, windows):
        self.size, self.windows, self.encoder_group = tokens_per_block, windows, len(windows)
        self.slots, self.tables, self.rows, self.drawn = {}, {}, {}, {}
        self.adapters = {}  # by LoRA slot
        self.states = {}
        self.nan_from = {}  # by request: the position from which it writes NaN

    def run(self, plan):
        """Fails if any token reads a slot that does not hold its own prefix, as its own group computed it."""
        step = plan.step
        for source, target in step.copies:
            self.slots[target] = dict(self.slots.get(source, {}))
        for source, target in step.state_copies:
            self.states[target] = self.states[source]
        written = [*step.states, *step.kept_states.values()]
        assert len(set(written)) == len(written)
        for new in step.new_blocks:
            self.tables.setdefault((new.group, new.row), {}).update(enumerate(new.blocks, new.first))
        for change in step.row_changes:
            self.rows[change.row] = self.rows[change.parent] if isinstance(change, RowFork) else change

        self.adapters |= step.adapters

        for each in step.to_encode:
            for position in range(len(each.tokens)):
                self._write(self.encoder_group, each.row, position, (position, each.tokens))

        fed, spans, with_nan = iter(step.tokens), [], []
        for entry, (sequence, row, start, count) in enumerate(
            zip(plan.sequences, step.rows, step.starts, step.counts, strict=True)
        ):
            tokens, given = sequence.tokens, [next(fed) for _ in range(count)]
            if entry in step.drafts:
                tokens = tokens + given[-step.drafts[entry] :]
            if given == [NOT_YET_READ]:
                assert step.has_unread_tokens and start == len(tokens)
                tokens = [*tokens, self.drawn[row]]
            else:
                assert given == tokens[start : start + count]
            job, is_long = sequence.request.job, bool(step.long_rope and step.long_rope[entry])
            assert is_long == bool(step.long_rope and len(tokens) > 7)
            adapter = self.adapters.get(step.lora_slots[entry]) if step.lora_slots else None
            assert adapter == job.adapter
            scope = job.cache_salt, is_long, job.encoder_input, adapter
            prefixes = [(scope, *tokens[: p + 1]) for p in range(start + count)]
            spans.append((row, start, prefixes))
            is_nan = start + count > self.nan_from.get(job.id, math.inf)
            is_nan = is_nan or any(self._read(group, row, p)[1] for group, p in self._seen_from(start, start))
            if step.states:
                is_nan = self._advance_state(step, entry, prefixes, is_nan)
            with_nan += [entry] * is_nan
            for group in range(len(self.windows)):
                for position in range(start, start + count):
                    self._write(group, row, position, (prefixes[position], is_nan))
        for row, start, prefixes in spans:
            for group, position in self._seen_from(start, len(prefixes)):
                assert self._read(group, row, position)[0] == prefixes[position]

        for entry, sequence in enumerate(plan.sequences):
            if tokens := sequence.request.job.encoder_input:
                row, length = step.encoder_rows[entry], step.encoder_lengths[entry]
                seen = [self._read(self.encoder_group, row, position) for position in range(length)]
                assert seen == [(position, tokens) for position in range(len(tokens))]

        def draw(entry, num_unused):
            row, prefix = step.rows[entry], spans[entry][2][-1 - num_unused]
            best = choice_after(self.rows[row].sequence_index, prefix[1:])
            self.drawn[row] = NOT_A_NUMBER if entry in with_nan else best.top_tokens[0]
            return StepResult([entry], [self.drawn[row]], best.top_log_probs[:1], {0: best})

        result = StepResult([], [], [])
        for entry in step.sampled:
            sample = draw(entry, step.drafts.get(entry, 0))
            if plan.sequences[entry].request.job.decoding.output.callback:
                result.deferred[entry] = sample  # in place of its logits
            else:
                result.extend(sample)
        result.num_extra = 0
        for entry, count in step.drafts.items():
            for num_unused in range(count, 0, -1):
                if self.drawn[step.rows[entry]] != spans[entry][2][-1][-num_unused]:
                    break
                result.extend(draw(entry, num_unused - 1))
        return result

    def _advance_state(self, step, entry, prefixes, is_nan):
        """Fails unless the entry's state has taken in just the tokens before it. Returns whether it ends up NaN."""
        start, first = step.starts[entry], sum(step.counts[:entry])
        if start:
            prefix, was_nan = self.states[step.states[entry]]
            assert prefix == prefixes[start - 1]
            is_nan |= was_nan
        last_sure = first + step.sure_counts[entry] - 1
        assert last_sure not in step.kept_states
        targets = step.kept_states | {last_sure: step.states[entry]}
        for index, prefix in enumerate(prefixes[start:], first):
            if index in targets:
                self.states[targets[index]] = prefix, is_nan
        return is_nan

    def _seen_from(self, start, end):
        """Yields the group and position of all before `end` that the token at `start` can see."""
        for group, window in enumerate(self.windows):
            yield from ((group, position) for position in range(max(0, start + 1 - (window or start + 1)), end))

    def _write(self, group, row, position, content):
        block = self.tables[group, row][position // self.size]
        self.slots.setdefault(block, {})[position % self.size] = group, content

    def _read(self, group, row, position):
        writer, content = self.slots[self.tables[group, row][position // self.size]][position % self.size]
        assert writer == group
        return content


class FakeDraftModel:
    """Guesses what the fake model will draw, but for a share of the prefixes."""

    def __init__(self, drafter, tokens_per_block):
        self.drafter, self.size = drafter, tokens_per_block
        self.error_rate, self.nan_rate = 0.2, 0.0
        self.is_honest = False  # it has little confidence in its wrong guesses
        self.slots, self.tables, self.states = {}, {}, {}
        self.steps = []

    def run(self, draft_step, plan):
        """Fails if any token reads a slot or a state that does not hold its own prefix."""
        step, drafter = draft_step.step, self.drafter
        self.steps.append(step)
        assert 0 < len(step.tokens) <= drafter.limits.max_num_tokens and not step.copies
        for source, target in step.state_copies:
            self.states[target] = self.states[source]
        for new in step.new_blocks:
            self.tables.setdefault(new.row, {}).update(enumerate(new.blocks, new.first))
        sequences = {own.row: sequence for sequence, own in drafter.cache.rows.items()}
        fed, target_rows, guesses = iter(step.tokens), iter(draft_step.target_rows), []
        for entry, (row, start, count) in enumerate(zip(step.rows, step.starts, step.counts, strict=True)):
            sequence, end = sequences[row], start + count
            tokens = (sequence.tokens + plan.guesses.get(sequence, []))[:end]
            assert [next(fed) for _ in range(count)] == tokens[start:] and end <= drafter.limits.model.max_seq_len
            prefixes = [(sequence.request.job.cache_salt, *tokens[: p + 1]) for p in range(end)]
            places = [(self.tables[row][p // self.size], p % self.size) for p in range(end)]
            self.slots.update(zip(places[start:], prefixes[start:], strict=True))
            assert [self.slots[place] for place in places] == prefixes
            if step.states:
                assert not start or self.states[step.states[entry]] == prefixes[start - 1]
                self.states[step.states[entry]] = prefixes[-1]
            if entry in step.sampled:
                assert next(target_rows) == sequence.row
                guesses.append(self._guess(sequence.index, tokens))
        return guesses

    def _guess(self, sequence_index, tokens):
        rng = random.Random(hash(tuple(tokens)))
        is_wrong = rng.random() < self.error_rate
        token = choice_after(sequence_index, tokens).top_tokens[is_wrong]
        log_prob = (-4.0 if is_wrong else -0.1) if self.is_honest else -0.4
        return Guess(NOT_A_NUMBER if rng.random() < self.nan_rate else token, log_prob)


def draft_limits(block, num_blocks=64, max_seq_len=1000, max_num_tokens=16, is_recurrent=False):
    model = ModelInfo(VOCAB, min(max_seq_len, num_blocks * block), [])
    return Limits(model, 4, max_num_tokens, 4, num_blocks, num_states=4 * STATES_PER_DRAFT_ROW * is_recurrent)


class Simulation:
    def __init__(
        self,
        num_blocks=64,
        block=4,
        windows=(None,),
        policy=None,
        chunking=None,
        cache=None,
        stages=1,
        ahead=False,
        kind=None,
        num_adapters=2,
        spare_states=None,
        draft=None,
        **config,
    ):
        config = {"max_batch_size": 8, "max_num_tokens": 64, "max_beam_width": 3} | config
        self.config = tl.ExecutorConfig(
            scheduler_config=tl.SchedulerConfig(tl.SchedulerPolicy(1 if policy is None else policy), chunking),
            kv_cache_config=tl.KvCacheConfig(tokens_per_block=block, **cache or {}),
            **config,
        )
        model, groups = ModelInfo(VOCAB, 1000, []), tuple(map(CacheGroup, windows))
        if kind == "encoder":
            model, groups = replace(model, decoder_start_token_id=0), (*groups, CacheGroup(holds_encoder_input=True))
        sizes = config["max_batch_size"], config["max_num_tokens"], 3 * config["max_batch_size"]
        max_chunk, border = longest_chunk(groups, self.config.enable_chunked_context), 7 if kind == "longrope" else None
        limits = Limits(model, *sizes, num_blocks * len(windows), groups, stages, ahead, max_chunk, border)
        limits = replace(limits, adapter_device_bytes=num_adapters)
        if spare_states is not None:  # with as few rows as the ranks would leave, so that the states are all used
            num_rows = max(config["max_batch_size"], config["max_beam_width"])
            limits = replace(limits, num_rows=num_rows, num_states=num_rows + spare_states)
        if draft is not None:
            limits = replace(limits, draft=draft_limits(block, **draft), num_free_tokens=4, num_cheap_tokens=12)
        self.limits = replace(limits, model=replace(model, max_seq_len=longest_sequence(limits, block)))
        self.scheduler, self.model = Scheduler(self.config, self.limits), FakeModel(block, windows)
        self.draft_model = self.scheduler.drafter and FakeDraftModel(self.scheduler.drafter, block)
        self.in_flight, self.with_callback, self.now_s = deque(), deque(), 0.0
        self.transcripts, self.results, self.errors = {}, {}, {}
        self.num_paused_to_grow, self.paused_calls = 0, set()
        self._next_to_preempt = self.scheduler.capacity.next_to_preempt
        self.scheduler.capacity.next_to_preempt = self._count_pause

    def add(self, request, *, has_callback=False, adapter=None, nan_from=None, **job_fields):
        request_id = len(self.results) + 1
        job = replace(Intake(self.config, self.limits).make_job(request_id, request, has_callback), **job_fields)
        job.adapter = adapter and Adapter(adapter, {}, num_bytes=1)
        if nan_from is not None:
            self.model.nan_from[request_id] = nan_from
        self.transcripts[request_id], self.results[request_id] = Transcript(request, job, VOCAB), []
        self.scheduler.add(job)
        self._deliver()
        return request_id

    def cancel(self, request_id, sequence_index=None):
        if transcript := self.transcripts.get(request_id):
            for result in transcript.stop(tl.FinishReason.CANCELLED, sequence_index):
                self._record(request_id, result)
        self.scheduler.cancel(request_id, sequence_index)

    def launch(self):
        while self.limits.can_overlap and any(plan.step.drafts for plan, _ in self.in_flight):
            self.land()  # the batcher never overlaps a step that has drafts
        calls_before = self._running_calls()
        rows_before = [sequence for request in self.scheduler.capacity.running for sequence in request.sequences]
        if plan := self.scheduler.schedule(self.now_s):
            while plan.draft_step:
                self.scheduler.commit_draft(plan, self.draft_model.run(plan.draft_step, plan))
            assert not (plan.step.drafts and plan.can_be_overlapped)
            assert len(plan.step.tokens) <= self.limits.max_num_tokens
            self.in_flight.append((plan, self.model.run(plan)))
        self._deliver()
        self.paused_calls |= calls_before - self._running_calls()
        if all(sequence.row != CLOSED for sequence in rows_before):  # a pause may free room once admission is over
            check_use(self, plan)
        return plan

    def land(self):
        plan, result = self.in_flight.popleft()
        self.scheduler.commit(plan, result)
        self.with_callback += [(plan, entry, sample) for entry, sample in result.deferred.items()]
        self._deliver()

    def answer_callback(self):
        plan, entry, sample = self.with_callback.popleft()
        if plan.sequences[entry].row != CLOSED:
            self.scheduler.accept(plan, sample)
        self._deliver()

    def step(self):
        """Returns how many tokens each request ran."""
        counts = Counter()
        if plan := self.launch():
            for sequence, count in zip(plan.sequences, plan.step.counts, strict=True):
                counts[sequence.request.job.id] += count
            self.land()
        self.audit()
        return counts

    def drain(self):
        while self.in_flight:
            self.land()
        for _ in range(5000):
            while self.with_callback:
                self.answer_callback()
            if not self.step():
                break
        assert not self.scheduler.requests and not self.transcripts
        assert self.scheduler.cache.pool.num_free == self.limits.num_blocks

    def audit(self):
        scheduler = self.scheduler
        running = scheduler.capacity.running
        sequences = [sequence for request in running for sequence in request.sequences]
        tables = [each.table for each in (*sequences, *(request.encoder_row for request in running)) if each]
        scheduler.cache.pool.audit(Counter(block for table in tables for block in table.held))
        if states := scheduler.cache.states:
            states.audit([sequence.table.states for sequence in sequences], self.limits.num_rows)
        if drafter := scheduler.drafter:
            rows = drafter.cache.rows
            drafter.cache.blocks.pool.audit(Counter(block for own in rows.values() for block in own.table.held))
            assert rows.keys() <= set(sequences) and len({own.row for own in rows.values()}) == len(rows)
        assert len({sequence.row for sequence in sequences}) == len(sequences)
        assert sum(request.batch_size for request in running) <= self.limits.max_batch_size
        assert set(running) == {request for request in scheduler.requests.values() if request.sequences}
        waiting_calls = {request.job.call_id for request in scheduler.requests.values() if request.dormant}
        assert sorted(request.job.call_id for request in scheduler.capacity.queue) == sorted(waiting_calls)
        assert len(running) == 1 or not any(request.is_suspect for request in running)
        assert scheduler.requests.keys() == self.transcripts.keys()

    def _running_calls(self):
        return {request.job.call_id for request in self.scheduler.capacity.running}

    def _count_pause(self, sequence):
        self.num_paused_to_grow += (paused := self._next_to_preempt(sequence)) is not None
        return paused

    def _deliver(self):
        for event in self.scheduler.take_events():
            transcript = self.transcripts[event.request_id]
            if isinstance(event, Failed):
                self.errors[event.request_id] = event.message
                del self.transcripts[event.request_id]
            elif isinstance(event, Token | BeamStep):
                handle = transcript.on_token if isinstance(event, Token) else transcript.on_beams
                if result := handle(event, (0, 0.0)):
                    self._record(event.request_id, result)

    def _record(self, request_id, result):
        self.results[request_id].append(result)
        if result.is_final:
            del self.transcripts[request_id]
