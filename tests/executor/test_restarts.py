"""What counts against `max_restarts`, how a culprit is found, and what becomes of requests when an actor fails."""

import asyncio
import os
import signal
import tempfile
from collections import Counter
from contextlib import suppress

import pytest

import tokenloom as tl
from tokenloom.executor.delivery import Delivery
from tokenloom.executor.launch import supervisor
from tokenloom.executor.suspicion import Suspicion

from helpers import (
    DEADLINE_S,
    ENDLESS,
    bits,
    error_of,
    is_gone,
    prompt_of,
    request,
    responses_of,
    results_of,
    run,
    wait_until,
)


def kill_worker(executor):
    with suppress(ProcessLookupError):  # another request's callback has come first
        os.kill(pid := executor.worker_pids[0], signal.SIGKILL)
    wait_until(lambda: is_gone(pid))


def crashing(executor):
    return request(prompt_of(6), logits_post_processor=lambda *_: kill_worker(executor))


@pytest.mark.slow
def test_each_request_that_crashes_the_worker_fails_alone(tiny):
    with tl.Executor(tiny, tl.ExecutorConfig(max_restarts=2)) as executor:
        for _ in range(2):
            assert "while it ran this request alone" in error_of(executor, crashing(executor))
        assert run(executor, request(prompt_of(5))).is_final


@pytest.mark.slow
def test_two_requests_that_crash_the_worker_side_by_side_both_fail(tiny, solo):
    with tl.Executor(tiny) as executor:
        bystander = request(prompt_of(5), 300, beam_width=1, top_k=9, seed=1)
        *culprits, innocent = executor.enqueue_requests([crashing(executor), crashing(executor), bystander])
        assert all("ran this request alone" in responses_of(executor, each)[-1].error_msg for each in culprits)
        assert bits(results_of(executor, innocent)) == bits([run(solo, bystander)])


def test_delivered_tokens_are_progress_though_no_request_finishes(tiny):
    with tl.Executor(tiny, tl.ExecutorConfig(max_restarts=1)) as executor:
        for _ in range(3):
            stream = executor.stream(request(prompt_of(5), ENDLESS))
            next(stream)
            stream.close()
            kill_worker(executor)
        assert run(executor, request(prompt_of(5))).is_final


@pytest.mark.slow
def test_a_stream_that_gets_tokens_between_kills_is_never_blamed(tiny):
    with tl.Executor(tiny) as executor:
        request_id = executor.enqueue_request(request(prompt_of(5), ENDLESS, streaming=True))
        for _ in range(5):
            pids = executor.worker_pids
            kill_worker(executor)
            wait_until(lambda: executor.worker_pids != pids)  # noqa: B023
            executor.await_responses(request_id, 0.0)
            wait_until(lambda: executor.get_num_responses_ready(request_id) >= 20)
        assert not executor.await_responses(request_id)[-1].has_error()


@pytest.mark.slow
def test_bystanders_batch_again_once_the_culprit_is_known(tiny, solo):
    streams = [request(prompt_of(5, seed), 200, streaming=True) for seed in range(6)]
    with tl.Executor(tiny, tl.ExecutorConfig(iter_stats_max_iterations=-1)) as executor:
        # Their callbacks queue behind the culprit's, so they get no token between its crashes, and are suspects too.
        for each in streams:
            each.logits_post_processor = lambda *_: None
        culprit, *ids = executor.enqueue_requests([crashing(executor), *streams])
        assert "ran this request alone" in responses_of(executor, culprit)[-1].error_msg
        outputs = [bits(results_of(executor, each)) for each in ids]
        num_active = [stats.num_active_requests for stats in executor.get_latest_iteration_stats()]
    assert outputs == [bits(results_of(solo, solo.enqueue_request(each))) for each in streams]
    assert num_active.count(6) >= 180


@pytest.mark.slow
def test_a_request_that_crashes_the_worker_whenever_it_decodes_fails(tiny):
    calls = Counter()

    def crash_at_second_step(*_):
        calls[executor.worker_pids[0]] += 1
        if calls[executor.worker_pids[0]] == 2:
            kill_worker(executor)

    with tl.Executor(tiny) as executor:
        message = error_of(executor, request(prompt_of(5), 100, logits_post_processor=crash_at_second_step))
        assert "ran this request alone" in message and len(calls) == 3


def test_a_request_that_is_suspected_again_runs_alone_for_longer():
    suspicion, trials = Suspicion(), []
    for length in 0, 1, 9, 9, 80, 87:
        assert not suspicion.note_crash({0: length})
        trials.append(suspicion.tokens_to_make_alone)
    assert trials == [0, 8, 0, 64, 0, 512]
    assert suspicion.note_crash({0: 88})


async def test_restarts_that_fail_back_off_and_the_stream_goes_on(tiny, tmp_path_factory, monkeypatch):
    naps, sleep = [], asyncio.sleep

    async def nap(seconds):
        if seconds in supervisor.BACK_OFF_S[1:]:
            naps.append(seconds)
            if len(naps) == 2:
                monkeypatch.undo()
            seconds = 0
        await sleep(seconds)

    async with tl.AsyncExecutor(tiny) as executor, asyncio.timeout(DEADLINE_S):
        stream = executor.stream(request(prompt_of(5), ENDLESS))
        await anext(stream)
        monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
        monkeypatch.setattr(asyncio, "sleep", nap)
        os.kill(pid := executor.worker_pids[0], signal.SIGKILL)
        while executor.worker_pids == [pid] or executor.last_iteration_stats.iter > 20:
            await anext(stream)
        assert (naps, executor.num_restarts) == ([2, 8], 3)
        await stream.aclose()


@pytest.mark.parametrize("fault", ["supervisor raises", "delivery raises", "supervisor", "delivery"])
async def test_when_an_actor_dies_every_open_request_gets_an_error(tiny, monkeypatch, fault):
    def fail(*_):
        raise ZeroDivisionError("a bug")

    async with tl.AsyncExecutor(tiny, tl.ExecutorConfig(max_batch_size=1)) as executor, asyncio.timeout(DEADLINE_S):
        ids = await executor.enqueue_requests([request(prompt_of(5), ENDLESS, streaming=True)] * 2)
        await executor.await_responses(ids[0])
        if fault == "supervisor raises":
            monkeypatch.setattr(supervisor.RankRun, "__init__", fail)
            os.kill(executor.worker_pids[0], signal.SIGKILL)
        elif fault == "delivery raises":
            monkeypatch.setattr(Delivery, "_deliver", fail)
        else:
            next(task for task in asyncio.all_tasks() if task.get_name() == f"tokenloom-{fault}").cancel()
        with pytest.raises(tl.WorkerError, match="a bug" if "raises" in fault else fault):
            await executor.wait_stopped()
        assert all(responses[-1].has_error() for responses in await executor.await_responses(ids))
        assert not await executor.can_enqueue_requests() and all(map(is_gone, executor.worker_pids))
        for call in executor.enqueue_request(request([1])), executor.reset_prefix_cache():
            with pytest.raises(tl.TokenloomError):
                await call


def test_a_respond_function_that_raises_ends_its_own_request_alone(executor):
    seen = []

    def respond(response):
        seen.append(response)
        raise KeyError("oops")

    async def enqueue(core):
        await core.enqueue_requests([request(prompt_of(5), ENDLESS, streaming=True)], respond=respond)

    bystander = executor.enqueue_request(request(prompt_of(6), 50))
    executor.run_task(enqueue).result(DEADLINE_S)
    wait_until(lambda: len(seen) == 2)
    assert "KeyError('oops')" in seen[1].error_msg
    assert len(results_of(executor, bystander)[-1].output_token_ids[0]) == 50
