"""Control calls, through the first of them: `reset_prefix_cache`."""

import asyncio
import os
import signal

import pytest

import tokenloom as tl
from tokenloom import kv_cache

from helpers import DEADLINE_S, ENDLESS, Gate, bits, prompt_of, request, results_of, run, spread


def blocks_reused(executor, prompt):
    result = run(executor, request(prompt, return_perf_metrics=True))
    return result.request_perf_metrics.kv_cache_metrics.num_reused_blocks


def test_a_reset_ends_reuse_until_the_prompt_is_computed_again(executor):
    prompt = prompt_of(40, seed=16)
    assert [blocks_reused(executor, prompt) for _ in range(2)] == [0, 3]
    executor.reset_prefix_cache()
    assert [blocks_reused(executor, prompt) for _ in range(2)] == [0, 3]


@pytest.mark.parametrize("length", [5, 40])
def test_a_running_request_goes_on_unchanged_and_leaves_nothing_from_before_the_reset(executor, solo, length):
    prompt = prompt_of(length, seed=17)
    with Gate(3) as gate:
        request_id = executor.enqueue_request(request(prompt, 30, logits_post_processor=gate))
        gate.wait()
        executor.reset_prefix_cache()
    assert bits(results_of(executor, request_id)) == bits([run(solo, request(prompt, 30))])
    assert blocks_reused(executor, prompt) == 0


@pytest.mark.parametrize("layout", [pytest.param((2, 1), marks=pytest.mark.slow), (1, 2)])
def test_a_reset_reaches_all_ranks_between_the_steps_of_running_streams(tiny, layout):
    config = spread(*layout, kv_cache_config=tl.KvCacheConfig(event_buffer_max_size=10_000))
    with tl.Executor(tiny, config) as executor:
        sent = [request(prompt_of(20 + i), 60) for i in range(4)]
        expected = [bits([run(executor, each)]) for each in sent]
        ids = executor.enqueue_requests(sent)
        for _ in range(5):
            executor.reset_prefix_cache()
        assert [bits(results_of(executor, each)) for each in ids] == expected

        run(executor, sent[0])
        executor.reset_prefix_cache()
        stored = []
        for event in executor.get_kv_cache_event_manager().get_latest_events(0):
            if isinstance(event.data, kv_cache.KVCacheStoredData):
                stored += [block.block_hash for block in event.data.blocks]
            elif isinstance(event.data, kv_cache.KVCacheRemovedData):
                for block_hash in event.data.block_hashes:
                    stored.remove(block_hash)
        assert stored == []


async def test_a_control_call_is_answered_whatever_becomes_of_the_worker(tiny):
    async def reset_while_frozen(executor):
        os.kill(pid := executor.worker_pids[0], signal.SIGSTOP)
        resetting = asyncio.create_task(executor.reset_prefix_cache())
        await executor.enqueue_request(request([3], ENDLESS))  # by its end the control call has been sent
        assert not resetting.done()
        return pid, resetting

    async with asyncio.timeout(DEADLINE_S):
        async with tl.AsyncExecutor(tiny, tl.ExecutorConfig(max_restarts=1)) as executor:
            pid, resetting = await reset_while_frozen(executor)
            os.kill(pid, signal.SIGKILL)
            await resetting
            assert executor.num_restarts == 1

            pid, resetting = await reset_while_frozen(executor)
            os.kill(pid, signal.SIGKILL)
            for call in resetting, executor.reset_prefix_cache():
                with pytest.raises(tl.WorkerError, match="max_restarts=1"):
                    await call

        async with tl.AsyncExecutor(tiny) as executor:
            _, resetting = await reset_while_frozen(executor)
        for call in resetting, executor.reset_prefix_cache():
            with pytest.raises(tl.ShutdownError):
                await call
