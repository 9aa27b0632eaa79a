"""A request gives the same tokens and the same log-prob bits, however it comes to be run."""

import random

import pytest

import tokenloom as tl

from helpers import (
    DEADLINE_S,
    Gate,
    assert_blocks_come_back,
    bits,
    bits_alone,
    bits_together,
    error_of,
    mixed_requests,
    prompt_of,
    request,
    results_of,
    run,
    wait_until,
)


@pytest.fixture(scope="module")
def expected(solo):
    return bits_alone(solo, mixed_requests())


@pytest.fixture(scope="module")
def cramped(tiny):
    """A pool of 64 tokens that pauses what it cannot hold."""
    config = tl.ExecutorConfig(
        max_beam_width=4,
        max_seq_len=256,
        scheduler_config=tl.SchedulerConfig(tl.CapacitySchedulerPolicy.MAX_UTILIZATION),
        kv_cache_config=tl.KvCacheConfig(max_tokens=64),
        request_stats_max_iterations=1000,
    )
    with tl.Executor(tiny, config) as executor:
        yield executor


def num_pauses(executor):
    return sum(stats.inflight_batching_stats.num_paused_requests for stats in executor.get_latest_iteration_stats())


def test_crowded_in_any_order_and_from_reused_prefixes(executor, expected):
    requests, rng = mixed_requests(), random.Random(0)
    for _ in range(6):
        order = rng.sample(range(len(requests)), len(requests))
        assert bits_together(executor, [requests[i] for i in order]) == [expected[i] for i in order]
    assert executor.get_latest_iteration_stats()[-1].kv_cache_stats.reused_blocks > 0


@pytest.mark.parametrize(
    "fields",
    [
        {"num_threads": 1, "enable_chunked_context": False},
        {"num_threads": 5, "max_num_tokens": 7},
        {
            "max_num_tokens": 24,
            "max_batch_size": 2,
            "scheduler_config": tl.SchedulerConfig(context_chunking_policy=tl.ContextChunkingPolicy.EQUAL_PROGRESS),
            "kv_cache_config": tl.KvCacheConfig(tokens_per_block=5),
        },
    ],
    ids=["one thread", "chunked", "equal progress"],
)
def test_chunked_and_with_any_thread_count(tiny, expected, fields):
    with tl.Executor(tiny, tl.ExecutorConfig(max_beam_width=4, **fields)) as executor:
        assert bits_together(executor, mixed_requests()) == expected


def test_paused(tiny, expected):
    config = tl.ExecutorConfig(
        4, tl.SchedulerConfig(tl.CapacitySchedulerPolicy.MAX_UTILIZATION), tl.KvCacheConfig(max_tokens=256)
    )
    with tl.Executor(tiny, config) as executor:
        assert bits_together(executor, mixed_requests() * 2) == expected * 2
        assert num_pauses(executor) > 2


def test_paused_streams_resume_where_they_were(cramped, solo):
    requests = [request(prompt_of(8, seed), 40, top_k=30, seed=seed, streaming=True) for seed in range(4)]
    num_pauses(cramped)
    assert bits_together(cramped, requests) == bits_alone(solo, requests)
    assert 0 < num_pauses(cramped) <= 12


def test_cancel_while_paused(cramped, solo):
    cramped.get_latest_request_stats()
    second = request(prompt_of(8, seed=9), 50)
    with Gate(num_free=45) as gate:
        first = request(prompt_of(8, seed=8), 50, logits_post_processor=gate)
        first_id, second_id = cramped.enqueue_requests([first, second])
        gate.wait()
        wait_until(lambda: any(s.paused for each in cramped.get_latest_request_stats() for s in each.request_stats))
        cramped.cancel_request(second_id)
        (result,) = results_of(cramped, second_id)
    made = result.output_token_ids[0]
    assert result.finish_reasons == [tl.FinishReason.CANCELLED]
    assert made and made == run(solo, second).output_token_ids[0][: len(made)]
    assert bits(results_of(cramped, first_id)) == bits([run(solo, request(prompt_of(8, seed=8), 50))])
    assert_blocks_come_back(cramped)


def test_what_can_never_fit_is_refused_and_holds_nobody_up(cramped):
    too_long, short = cramped.enqueue_requests([request(prompt_of(100)), request(prompt_of(5), 200)])
    assert "Prompt length (100)" in cramped.await_responses(too_long, DEADLINE_S)[0].error_msg
    assert len(results_of(cramped, short)[0].output_token_ids[0]) == 64 - 5
    assert "KV cache blocks" in error_of(cramped, request(prompt_of(5), 40, beam_width=4))
