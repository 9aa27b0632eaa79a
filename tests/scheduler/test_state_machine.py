"""Random lives of requests on a nearly full pool. Every move is audited, for its blocks and its use of room."""

from collections import Counter
from datetime import timedelta

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tokenloom as tl
from tokenloom.kvcache.cache import KvCache
from tokenloom.kvcache.table import Owner
from tokenloom.messages.job import Retention
from tokenloom.scheduler import recurrent_states

from helpers import request
from simulation import Simulation

# Shrinking a run of this length takes minutes.
SEEDED = settings(stateful_step_count=60, derandomize=True, deadline=None, phases=[Phase.generate])
tokens = st.lists(st.integers(0, 1), min_size=1, max_size=11)
cache_switches = st.fixed_dictionaries(
    {"enable_partial_reuse": st.booleans(), "copy_on_partial_reuse": st.booleans(), "event_buffer_max_size": st.just(1)}
)
draft_models = st.fixed_dictionaries(
    {
        "num_blocks": st.sampled_from([5, 9, 64]),
        "max_seq_len": st.sampled_from([9, 1000]),
        "max_num_tokens": st.sampled_from([3, 16]),
        "is_recurrent": st.booleans(),
    }
)


class Batching(RuleBasedStateMachine):
    @initialize(
        num_blocks=st.sampled_from([*range(6, 13), 40, 200]),
        block=st.sampled_from([2, 3]),
        windows=st.sampled_from([(None,), (None,), (3,), (5,), (None, 3), (None, None, 5, 2), (5, 2, 2)]),
        policy=st.sampled_from([*tl.CapacitySchedulerPolicy, tl.CapacitySchedulerPolicy.MAX_UTILIZATION]),
        chunking=st.sampled_from(tl.ContextChunkingPolicy),
        cache=cache_switches,
        stages=st.sampled_from([1, 1, 3]),
        ahead=st.booleans(),
        kind=st.sampled_from([None, "longrope", "encoder"]),
        num_adapters=st.sampled_from([1, 1, 2]),
        spare_states=st.sampled_from([None, None, None, 0, 2, 30]),
        max_batch_size=st.sampled_from([2, 6, 32]),
        prompt_lookup_tokens=st.sampled_from([0, 4]),
        max_num_tokens=st.sampled_from([1, 3, 7, 16, 40]),
        draft=st.none() | draft_models,
    )
    def start(self, **config):
        if config["kind"] == "encoder":
            config |= {"windows": (None,), "num_blocks": 2 * config["num_blocks"], "spare_states": None, "draft": None}
        self.sim, self.kind, self.requests = Simulation(**config), config["kind"], {}
        self.call_id, self.has_suspects = 1, False
        if self.sim.draft_model:
            self.sim.draft_model.nan_rate = 0.05

    @rule(
        prompt=tokens,
        max_tokens=st.integers(1, 12),
        shape=st.sampled_from([{}, {}, {"num_return_sequences": 3}, {"beam_width": 2}, {"beam_width": 3}]),
        end_id=st.sampled_from([None, None, 2]),
        priority=st.sampled_from([0.5, 0.9]),
        cache_salt_id=st.sampled_from([None, None, 7]),
        keep=st.booleans(),
        draft=st.lists(st.integers(0, 2), max_size=6),
        source=st.sampled_from([[1], [1, 0, 1, 1, 0, 0], [1, 0, 1, 1, 0, 0, 1]]),
        adapter=st.sampled_from([None, None, None, "a", "b", "c"]),
        has_callback=st.sampled_from([False, False, False, True]),
        nan_from=st.sampled_from([None] * 6 + [0, 3, 9]),
        alone_until=st.sampled_from([0] * 10 + [1, 3]),
        joins_last_call=st.sampled_from([False, False, False, True]),
    )
    def enqueue(self, prompt, max_tokens, shape, keep, draft, source, adapter, joins_last_call, **options):
        self.call_id = self.call_id if joins_last_call else len(self.requests) + 1
        extras = {name: options.pop(name) for name in ("has_callback", "nan_from", "alone_until")}
        extras |= {"call_id": self.call_id, "adapter": None if self.kind == "encoder" else adapter}
        options["encoder_input_token_ids"] = source if self.kind == "encoder" else None
        if draft and "beam_width" not in shape:
            options["external_draft_tokens_config"] = tl.ExternalDraftTokensConfig(draft)
        if keep:
            options["kv_cache_retention_config"] = tl.KvCacheRetentionConfig([], 80, timedelta(seconds=2))
        max_tokens = min(max_tokens, self.sim.limits.model.max_seq_len - len(prompt))
        new = request(prompt, max_tokens, **shape, **options)
        self.requests[self.sim.add(new, **extras)] = new
        self.has_suspects |= extras["alone_until"] > 0

    @precondition(lambda self: self.kind != "encoder")
    @rule(prompt=tokens, names=st.permutations(["a", "b", None]))
    def contend_for_adapters(self, prompt, names):
        for name in names:
            new = request(prompt, min(3, self.sim.limits.model.max_seq_len - len(prompt)))
            self.requests[self.sim.add(new, adapter=name)] = new

    @precondition(lambda self: self.kind != "encoder")
    @rule(prompt=tokens)
    def follow_a_request_with_nan(self, prompt):
        """With a callback, the first one's blocks are cached before its NaN is seen."""
        new = request(prompt, 1)
        self.requests[self.sim.add(new, has_callback=True, nan_from=0)] = new
        self.advance(2)
        self.requests[self.sim.add(new)] = new

    @rule(request_id=st.integers(1, 12), sequence_index=st.sampled_from([None, None, 0, 1]))
    def cancel(self, request_id, sequence_index):
        self.sim.cancel(request_id, sequence_index)

    @precondition(lambda self: len(self.sim.in_flight) < 3)
    @rule()
    def launch(self):
        self.sim.launch()

    @precondition(lambda self: self.sim.with_callback)
    @rule(count=st.integers(1, 6))
    def answer_callbacks(self, count):
        for _ in range(min(count, len(self.sim.with_callback))):
            self.sim.answer_callback()

    @rule(num_steps=st.integers(1, 4))
    def advance(self, num_steps):
        self.sim.now_s += 1
        for _ in range(num_steps):
            self.sim.launch()
            if self.sim.in_flight:
                self.sim.land()
            self.sim.audit()

    @invariant()
    def blocks_add_up(self):
        self.sim.audit()

    def teardown(self):
        if not hasattr(self, "sim"):
            return
        self.sim.drain()
        if self.sim.config.scheduler_config.policy != tl.CapacitySchedulerPolicy.MAX_UTILIZATION:
            assert self.sim.num_paused_to_grow == 0
            assert self.has_suspects or not self.sim.paused_calls
        for request_id, message in self.sim.errors.items():
            assert "beam_width" in message or ("NaN" in message and request_id in self.sim.model.nan_from)
        for request_id, sent in self.requests.items():
            alone = Simulation(cache={"enable_block_reuse": False}, kind=self.kind)
            alone.add(sent)
            alone.drain()
            expected = {result.sequence_index: result for result in alone.results[1]}
            results = self.sim.results[request_id]
            assert request_id in self.sim.errors or sorted(r.sequence_index for r in results) == sorted(expected)
            for result in results:
                whole = expected[result.sequence_index]
                if result.finish_reasons[0] != tl.FinishReason.CANCELLED:
                    assert (result.output_token_ids, result.log_probs) == (whole.output_token_ids, whole.log_probs)
                elif sent.sampling_config.beam_width == 1:
                    assert result.log_probs[0] == whole.log_probs[0][: len(result.log_probs[0])]


class Caching(RuleBasedStateMachine):
    """The cache alone, with forks at any position and a pool that often refuses."""

    @initialize(switches=cache_switches, num_blocks=st.integers(3, 9), windows=st.sampled_from([(None,), (None, 4, 2)]))
    def start(self, switches, num_blocks, windows):
        self.cache = KvCache(tl.KvCacheConfig(tokens_per_block=3, **switches), num_blocks * len(windows), windows)
        self.live, self.slots, self.announced = [], {}, set()

    @rule(prompt=tokens, priority=st.sampled_from([10, 35, 90]))
    def open(self, prompt, priority):
        owner = Owner(retention=[Retention(0, 6, priority, None)])
        table, num_reused = self.cache.open(owner, prompt, len(prompt))
        self.live.append((table, prompt[:num_reused]))
        self._copy()

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0, 9), more=st.lists(st.integers(0, 1), min_size=1, max_size=5))
    def extend(self, pick, more):
        table, held = self.live[pick % len(self.live)]
        if self.cache.reserve(table, len(held), len(held) + len(more)):
            self._copy()
            for token in more:
                for number, group in enumerate(table.groups):
                    self.slots.setdefault(group.blocks[len(held) // 3], {})[len(held) % 3] = (number, *held, token)
                held.append(token)
            self.cache.publish(table, held, len(held))
            self.cache.slide(table, len(held))

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0, 9), length=st.integers(0, 12))
    def fork(self, pick, length):
        table, held = self.live[pick % len(self.live)]
        if any(group.num_dropped for group in table.groups):  # what has left a window cannot be gone back to
            length = len(held)
        self.live.append((self.cache.fork(table, min(length, len(held))), held[:length]))

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0, 9), is_sound=st.sampled_from([True, True, True, False]))
    def free(self, pick, is_sound):
        table, held = self.live.pop(pick % len(self.live))
        self.cache.free(table, held, len(held), is_sound=is_sound)

    @invariant()
    def every_table_reads_its_own_tokens(self):
        self.cache.pool.audit(Counter(block for table, _ in self.live for block in table.held))
        for table, held in self.live:
            for number, group in enumerate(table.groups):
                for p in range(3 * group.num_dropped, len(held)):
                    assert self.slots[group.blocks[p // 3]][p % 3] == (number, *held[: p + 1])

    @invariant()
    def events_describe_the_tree(self):
        pool = self.cache.pool
        for event in pool.events:
            if isinstance(event, tl.kv_cache.KVCacheStoredData):
                assert event.parent_hash is None or event.parent_hash in self.announced
                self.announced |= {block.block_hash for block in event.blocks}
            elif isinstance(event, tl.kv_cache.KVCacheRemovedData):
                self.announced -= set(event.block_hashes)
        pool.events.clear()
        assert self.announced == {n.hash for root in pool.tree.roots.values() for n in root.subtree() if n is not root}

    def _copy(self):
        while self.cache.copies:
            source, target = self.cache.copies.pop(0)
            self.slots[target] = dict(self.slots[source])


@pytest.mark.parametrize("machine", [Batching, Caching])
@pytest.mark.parametrize("num_lives", [50, pytest.param(1000, marks=pytest.mark.slow)])
def test_random_lives(machine, num_lives, monkeypatch):
    monkeypatch.setattr(recurrent_states, "OUTPUT_INTERVAL", 2)  # so that short sequences save states too
    monkeypatch.setattr(recurrent_states, "MIN_INTERVAL", 5)
    run_state_machine_as_test(machine, settings=settings(SEEDED, max_examples=num_lives))
