"""What each policy schedules and evicts, step by step."""

import math
from datetime import timedelta

import pytest

import tokenloom as tl

from helpers import request
from simulation import Simulation

Policy, Chunking = tl.CapacitySchedulerPolicy, tl.ContextChunkingPolicy
Range = tl.KvCacheRetentionConfig.TokenRangeRetentionConfig
NO_REUSE = {"enable_block_reuse": False}


def steps(sim, count):
    return [dict(sim.step()) for _ in range(count)]


def reused(sim, prompt, **options):
    """Runs a prompt, and returns how many of its tokens came from the cache."""
    request_id = sim.add(request(prompt, 1, **options))
    num_computed = sim.step()[request_id]
    sim.drain()
    return len(prompt) - num_computed


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [{1: 16}, {1: 4, 2: 12}, {1: 1, 2: 2}]),
        ({"chunking": Chunking.EQUAL_PROGRESS}, [{1: 8, 2: 8}, {1: 8, 2: 6}, {2: 1, 1: 4}]),
        ({"max_num_tokens": 3}, [{1: 3}, {1: 3}, {1: 3}]),
        ({"max_num_tokens": 30, "enable_chunked_context": False}, [{1: 20}, {1: 1, 2: 14}, {1: 1, 2: 1}]),
    ],
)
def test_chunking(options, expected):
    sim = Simulation(**{"max_num_tokens": 16, "cache": NO_REUSE} | options)
    sim.add(request([0] * 20))
    sim.add(request([1] * 14))
    assert steps(sim, 3) == expected


def test_requests_join_and_leave_at_any_step():
    sim = Simulation(max_batch_size=2)
    sim.add(request([0], 5))
    assert steps(sim, 1) == [{1: 1}]
    sim.add(request([1, 1], 2))
    sim.add(request([2, 2, 2], 1))
    assert steps(sim, 5) == [{1: 1, 2: 2}, {1: 1, 2: 1}, {1: 1, 3: 3}, {1: 1}, {}]


def test_a_pipeline_gets_a_micro_batch_for_each_stage():
    sim = Simulation(stages=2)
    for token in 0, 1, 2, 0:
        sim.add(request([token]))
    sim.step()
    assert [[sequence.request.job.id for sequence in sim.launch().sequences] for _ in range(2)] == [[1, 2], [3, 4]]
    assert sim.launch() is None
    sim.drain()


def test_a_static_batch_admits_only_when_it_is_empty():
    sim = Simulation(policy=Policy.STATIC_BATCH, max_batch_size=2)
    for token, max_tokens in enumerate([3, 1, 1]):
        sim.add(request([token], max_tokens))
    assert steps(sim, 4) == [{1: 1, 2: 1}, {1: 1}, {1: 1}, {3: 1}]


def test_priority_then_arrival():
    sim = Simulation(max_batch_size=1)
    for priority in 0.5, 0.1, 0.9, 0.5:
        sim.add(request([0], 1, priority=priority))
    assert steps(sim, 4) == [{3: 1}, {1: 1}, {4: 1}, {2: 1}]


def test_no_evict_reserves_the_full_length_and_stops_at_the_first_misfit():
    sim = Simulation(num_blocks=4)
    for token, max_tokens in enumerate([12, 8, 1]):
        sim.add(request([token], max_tokens))
    assert steps(sim, 13) == [{1: 1}] * 12 + [{2: 1, 3: 1}]


def test_no_evict_counts_a_shared_prefix_once():
    sim = Simulation(num_blocks=24)
    for num_running in range(1, 5):  # each may grow to 10 blocks, of which 8 are common
        sim.add(request([0] * 33, 8))
        assert len(sim.step()) == num_running


def test_max_utilization_pauses_the_last_started_and_resumes_it_from_its_tokens():
    sim = Simulation(num_blocks=4, policy=Policy.MAX_UTILIZATION, cache=NO_REUSE)
    sim.add(request([0] * 6, 6))
    sim.add(request([1] * 6, 6))
    assert steps(sim, 7) == [{1: 6, 2: 6}, {1: 1, 2: 1}, {1: 1, 2: 1}, {1: 1}, {1: 1}, {1: 1}, {2: 9}]
    assert sim.scheduler.tally.num_paused == 1


def test_sequences_share_their_prompts_blocks():
    sim = Simulation()
    sim.add(request([0] * 17, 3, num_return_sequences=4))
    assert steps(sim, 2) == [{1: 17}, {1: 4}]
    assert sim.scheduler.cache.pool.num_used == 4 + 4


def test_more_sequences_than_the_batch_holds_run_in_waves():
    sim = Simulation(max_batch_size=2)
    sim.add(request([0], 3, num_return_sequences=5))
    sim.drain()
    assert [result.sequence_index for result in sim.results[1]] == [0, 1, 2, 3, 4]


def test_a_window_lets_a_sequence_outgrow_the_pool():
    sim = Simulation(num_blocks=5, windows=(8,))
    sim.add(request([0, 1] * 50, 100))
    sim.drain()
    assert len(sim.results[1][0].output_token_ids[0]) == 100


@pytest.mark.parametrize(
    ("cache", "expected"),
    [({}, 6), ({"enable_partial_reuse": False}, 4), ({"copy_on_partial_reuse": False}, 6), (NO_REUSE, 0)],
)
def test_partial_reuse(cache, expected):
    sim = Simulation(cache=cache)
    assert reused(sim, [0] * 7) == 0
    assert reused(sim, [0] * 6 + [1, 1]) == expected


def test_without_copies_a_partial_match_takes_the_block_itself():
    for copies, still_there in (True, 7), (False, 6):
        sim = Simulation(cache={"copy_on_partial_reuse": copies})
        reused(sim, [0] * 7)
        reused(sim, [0] * 6 + [1, 1])
        assert reused(sim, [0] * 8) == still_there


@pytest.mark.parametrize("window", range(2, 12))
def test_a_sliding_sequence_fits_its_smallest_pool_from_any_cached_prefix(window):
    for length in range(1, 20):
        sim = Simulation(num_blocks=math.ceil((2 * window - 1) / 4) + 1, windows=(window,))
        for prompt in [0] * length, [0] * length + [1] * 30:
            sim.add(request(prompt, 1))
            sim.drain()


def test_salts_share_nothing():
    sim = Simulation()
    assert [reused(sim, [0] * 9, cache_salt_id=salt) for salt in (1, 2, None, 0, 1)] == [0, 0, 0, 0, 8]


def test_eviction_is_least_recently_used_and_tail_first():
    sim = Simulation(num_blocks=5)
    for prompt in [0] * 8, [1] * 8, [0] * 8, [2] * 8:  # the last needs one block more than is blank
        reused(sim, prompt)
    assert reused(sim, [1] * 8) == 4


@pytest.mark.parametrize(("elapsed_s", "expected"), [(9, 7), (11, 0)])
def test_priority_outlasts_recency_until_it_lapses(elapsed_s, expected):
    sim = Simulation(num_blocks=5)
    keep = tl.KvCacheRetentionConfig([Range(0, None, 80, timedelta(seconds=10))])
    reused(sim, [0] * 8, kv_cache_retention_config=keep)
    reused(sim, [1] * 8)
    sim.now_s = elapsed_s
    reused(sim, [2] * 12)
    assert reused(sim, [0] * 8) == expected


def test_freed_blocks_are_taken_before_untouched_ones():
    sim = Simulation(cache=NO_REUSE)
    for _ in range(10):
        reused(sim, [0] * 8)
    assert set(sim.model.slots) == {0, 1}


def test_a_rewind_pauses_nobody_under_guaranteed_no_evict():
    sim, start = Simulation(num_blocks=13, block=2, kind="longrope"), [1, 2, 0, 1]
    for rest, max_tokens, num_steps in ([2, 0, 1], 2, 1), ([0], 6, 1), ([2], 5, 0), ([2, 0, 2], 4, 1):
        sim.add(request(start + rest, max_tokens))
        for _ in range(num_steps):
            sim.step()
    sim.drain()
    assert sim.scheduler.tally.num_paused == 0
