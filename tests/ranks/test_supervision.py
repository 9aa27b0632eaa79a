"""Ranks that die or freeze: streams go on unchanged, or end with the cause."""

import asyncio
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file

import tokenloom as tl
from tokenloom.executor.launch import spawn

from helpers import (
    DEADLINE_S,
    ENDLESS,
    Gate,
    assert_blocks_come_back,
    bits,
    bits_together,
    error_of,
    is_gone,
    mixed_requests,
    prompt_of,
    request,
    responses_of,
    results_of,
    run,
    spread,
    stuck_ranks,
    wait_until,
)


@pytest.fixture(scope="module")
def pair(tiny):
    with tl.Executor(tiny, spread(2, 1, max_beam_width=4, max_num_tokens=64, stall_timeout_s=8)) as executor:
        yield executor


def workload(salt):
    """A salt of its own keeps a run from finding its prompts cached."""
    requests = [
        *mixed_requests(),
        request(prompt_of(9), 400, top_k=30, seed=5, streaming=True),
        request(prompt_of(10), 400, top_p=0.9, seed=6, repetition_penalty=1.1),
        request(prompt_of(11), 300, beam_width=3, streaming=True),
        request(prompt_of(12), 300, beam_width=2),
        request(prompt_of(4000), 100, return_prompt_log_probs=True),
    ]
    for each in requests:
        each.cache_salt_id = salt
    return requests


@pytest.fixture(scope="module")
def undisturbed(pair):
    return [results_of(pair, request_id) for request_id in pair.enqueue_requests(workload(0))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "phase", "how"),
    [
        (0, "prompt", "KILL"),
        (0, "decoding", "KILL"),
        (1, "prompt", "KILL"),
        (1, "decoding", "KILL"),
        (1, "decoding", "STOP"),
    ],
)
def test_streams_go_on_unchanged(pair, undisturbed, caplog, rank, phase, how):
    def is_in_phase():
        steps = [stats.inflight_batching_stats for stats in pair.get_latest_iteration_stats()]
        is_prompt = phase == "prompt"
        return any(step.num_gen_requests >= 5 and bool(step.num_ctx_tokens) == is_prompt for step in steps)

    pids = pair.worker_pids
    pair.get_latest_iteration_stats()
    unseeded, *ids = pair.enqueue_requests([request(prompt_of(8), 400, top_p=1, streaming=True), *workload(pids[0])])
    wait_until(is_in_phase)
    os.kill(pids[rank], signal.Signals[f"SIG{how}"])

    for request_id, expected in zip(ids, undisturbed, strict=True):
        results = results_of(pair, request_id)
        assert (bits(results), len(results)) == (bits(expected), len(expected))
        assert results[-1].prompt_log_probs == expected[-1].prompt_log_probs
    assert [result.decoding_iter for result in results_of(pair, unseeded)] == list(range(1, 401))
    assert f"Rank {rank} {'was killed' if how == 'KILL' else 'has not answered'}" in caplog.text
    assert all(map(is_gone, pids)) and not any(map(is_gone, pair.worker_pids))
    assert_blocks_come_back(pair)


@pytest.mark.parametrize(("layout", "how"), [((2, 1), "KILL"), pytest.param((1, 2), "STOP", marks=pytest.mark.slow)])
def test_every_kind_of_request_goes_on_unchanged(tiny, caplog, layout, how):
    """A callback holds the first request, so the signal finds it open however fast the machine is."""
    with tl.Executor(tiny, spread(*layout, max_beam_width=4, max_num_tokens=64, stall_timeout_s=3)) as executor:
        pids = executor.worker_pids
        with Gate(3) as gate:
            held = request(prompt_of(9), 20, top_k=30, seed=5, streaming=True, logits_post_processor=gate)
            ids = executor.enqueue_requests([held, *mixed_requests()])
            gate.wait()
            os.kill(pids[1], signal.Signals[f"SIG{how}"])
        disturbed = [bits(results_of(executor, request_id)) for request_id in ids]
        assert f"Rank 1 {'was killed' if how == 'KILL' else 'has not answered'}" in caplog.text
        assert all(map(is_gone, pids))
        assert disturbed == bits_together(executor, [held, *mixed_requests()])
        assert_blocks_come_back(executor)


@pytest.mark.slow
def test_a_pipeline_restarts_too(tiny):
    with tl.Executor(tiny, spread(1, 2, max_beam_width=4)) as executor:
        ids = executor.enqueue_requests(workload(1))
        wait_until(executor.get_num_responses_ready)
        pids = executor.worker_pids
        os.kill(pids[1], signal.SIGKILL)
        assert [bits(results_of(executor, request_id)) for request_id in ids] == bits_together(executor, workload(2))
        assert executor.worker_pids != pids


def test_with_no_restarts_left_everything_says_which_rank(tiny):
    with tl.Executor(tiny, spread(2, 1, max_restarts=0, max_batch_size=1)) as executor:
        mapped = {each.path for pid in executor.worker_pids for each in psutil.Process(pid).memory_maps()}
        shared_memory = [Path(path) for path in mapped if path.startswith("/dev/shm/")]  # other jobs have their own
        running, queued = executor.enqueue_requests([request(prompt_of(5), ENDLESS, streaming=True)] * 2)
        assert executor.await_responses(running, DEADLINE_S)
        os.kill(executor.worker_pids[1], signal.SIGKILL)
        for request_id in running, queued:
            message = responses_of(executor, request_id)[-1].error_msg
            assert message.startswith("Rank 1 was killed") and "max_restarts=0" in message
        assert not executor.can_enqueue_requests()
        for call in lambda: executor.enqueue_request(request([1])), executor.await_responses:
            with pytest.raises(tl.WorkerError, match="Rank 1"):
                call()
    assert all(map(is_gone, executor.worker_pids))
    assert shared_memory and not any(map(Path.exists, shared_memory))


def test_only_the_request_that_keeps_crashing_its_worker_fails(tiny, solo):
    """The bystander is in the first two crashes as well. A cancel needs no worker."""
    with tl.Executor(tiny) as executor:

        def crash(*_):
            pid = executor.worker_pids[0]
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: is_gone(pid))

        bystander = request(prompt_of(5), 600, top_k=9, seed=1, return_log_probs=False)
        bystander_id = executor.enqueue_request(bystander)
        message = error_of(executor, request(prompt_of(6), logits_post_processor=crash))
        assert message.startswith("Rank 0 was killed by SIGKILL while it ran this request alone")
        cancelled = executor.enqueue_request(request(prompt_of(7)))
        executor.cancel_request(cancelled)
        assert executor.get_num_responses_ready(cancelled) == 1
        assert bits(results_of(executor, bystander_id)) == bits([run(solo, bystander)])
        assert run(executor, request(prompt_of(5))).is_final


def test_a_rank_that_fails_to_load_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.0.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(tl.ModelError, match=r"no tensor layers\.0\.mlp\.up_proj\.weight \(on rank 1\)"):
        tl.Executor(folder, spread(1, 2))


@pytest.mark.parametrize("module", ["stuck_rank", "slow_to_die_rank"])
async def test_a_rank_killed_while_it_loads_is_named(tmp_path, monkeypatch, module):
    monkeypatch.setattr(spawn, "RANK_MODULE", module)
    executor = tl.AsyncExecutor(tmp_path, spread(2, 1))
    starting = asyncio.create_task(executor.start())
    await asyncio.to_thread(stuck_ranks, tmp_path, 2)
    pids = executor.worker_pids
    os.kill(pids[1], signal.SIGKILL)
    with pytest.raises(tl.WorkerError, match="Rank 1 was killed"):
        await asyncio.wait_for(starting, DEADLINE_S)
    await executor.shutdown()
    assert all(map(is_gone, pids))
