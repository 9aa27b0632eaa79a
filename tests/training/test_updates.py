"""`update_weights`, `sleep` and `wake_up` on running executors."""

import asyncio
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

import tokenloom as tl
from tokenloom import kv_cache
from tokenloom.bindings.ipc.frames import FromClient
from tokenloom.executor import updates
from tokenloom.messages.control import Sleep, WakeUp

from helpers import (
    DEADLINE_S,
    ENDLESS,
    Engine,
    Gate,
    bits_together,
    error_of,
    mixed_requests,
    prompt_of,
    request,
    results_of,
    run,
    spread,
    tiny_model,
    wait_until,
)
from retrained import retrained, saved

PROBE = request(prompt_of(40), 6, top_k=20, seed=3, return_perf_metrics=True)
UP = "model.layers.1.mlp.up_proj.weight"


def probe(executor):
    result = run(executor, PROBE)
    return result.output_token_ids[0], result.log_probs[0]


async def probe_async(executor):
    result = (await executor.await_responses(await executor.enqueue_request(PROBE)))[0].result
    return result.output_token_ids[0], result.log_probs[0]


def blocks_reused(executor):
    return run(executor, PROBE).request_perf_metrics.kv_cache_metrics.num_reused_blocks


def kill_rank(executor, rank=0):
    """Kills a rank, and waits until another has taken its place."""
    os.kill(pid := executor.worker_pids[rank], signal.SIGKILL)
    wait_until(lambda: executor.worker_pids[rank] != pid)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return saved(retrained(), tmp_path_factory.mktemp("retrained"))


@pytest.fixture(scope="module")
def before(tiny):
    return Engine(tiny).run(PROBE)


@pytest.fixture(scope="module")
def after(new, before):
    result = Engine(new).run(PROBE)
    assert result != before
    return result


@pytest.fixture(scope="module")
def own_executor(tiny):
    cache = tl.KvCacheConfig(event_buffer_max_size=10_000)
    with tl.Executor(tiny, tl.ExecutorConfig(max_beam_width=3, kv_cache_config=cache)) as executor:
        yield executor


@pytest.fixture
def executor(own_executor, tiny):
    """Lends a test an executor that is awake, with the tiny model's weights."""
    own_executor.update_weights(tiny)
    own_executor.wake_up()
    return own_executor


@pytest.fixture
def linking(monkeypatch):
    """Has the tiny model's weights treated as a large file, which is linked and not copied."""
    monkeypatch.setattr(updates, "MAX_COPIED_BYTES", 10_000)


def through_one_buffer(tensors):
    buffer = torch.empty(10_000)
    for name, tensor in tensors.items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


SOURCES = {
    "folder": lambda folder, _: folder,
    "shards": lambda _, tmp_path: Path(saved(retrained(), tmp_path, max_shard_size="50KB")),
    "no config": lambda _, tmp_path: weights_alone(retrained(), tmp_path),
    "state_dict": lambda *_: retrained().state_dict(),
    "named_parameters": lambda *_: retrained().named_parameters(),
    "wrapped": lambda *_: {f"_orig_mod.module.{name}": x for name, x in retrained().state_dict().items()},
    "one buffer": lambda *_: through_one_buffer(retrained().state_dict()),
    "arrays": lambda *_: [(name, x.numpy()) for name, x in retrained().state_dict().items()],
}


@pytest.mark.parametrize("source", SOURCES)
def test_an_update_gives_the_bits_of_a_new_executor(executor, new, before, after, source, tmp_path):
    pids = executor.worker_pids
    assert probe(executor) == before
    executor.update_weights(SOURCES[source](new, tmp_path))
    assert (probe(executor), executor.worker_pids) == (after, pids)


def test_an_update_empties_the_prefix_cache_and_says_so(executor, new):
    events = executor.get_kv_cache_event_manager()
    events.get_latest_events(0)
    assert [blocks_reused(executor) for _ in range(2)] == [0, 3]
    executor.update_weights(new)
    told = [event.data for event in events.get_latest_events(0)]
    stored = {x.block_hash for each in told if isinstance(each, kv_cache.KVCacheStoredData) for x in each.blocks}
    removed = {x for each in told if isinstance(each, kv_cache.KVCacheRemovedData) for x in each.block_hashes}
    assert stored and stored == removed
    assert [blocks_reused(executor) for _ in range(2)] == [0, 3]


def test_adapters_go_on_over_new_weights(executor, new, tiny_adapters):
    sent = request(prompt_of(20), lora_config=tiny_adapters[0][0])
    run(executor, sent)
    executor.update_weights(new)
    result = run(executor, sent)
    assert (result.output_token_ids[0], result.log_probs[0]) == Engine(new).run(sent)


def test_open_requests_end_on_the_old_weights_and_later_ones_wait_for_the_new(executor, new, before, after):
    async def enqueue_during_an_update(core):
        updating = asyncio.create_task(core.update_weights(new))
        await asyncio.sleep(0)
        held, cancelled = await core.enqueue_requests([PROBE, PROBE])
        await core.cancel_request(cancelled)
        assert (await core.await_responses(cancelled))[0].result.finish_reasons == [tl.FinishReason.CANCELLED]
        assert await core.await_responses(held, 0.2) == [] and not updating.done()
        gate.opened.set()
        await updating
        return held

    with Gate(3) as gate:
        first = executor.enqueue_request(request(prompt_of(40), 6, top_k=20, seed=3, logits_post_processor=gate))
        gate.wait()
        held = executor.run_task(enqueue_during_an_update).result(DEADLINE_S)
    results = [results_of(executor, each)[-1] for each in (first, held)]
    assert [(each.output_token_ids[0], each.log_probs[0]) for each in results] == [before, after]


def changed(**tensors):
    return {name: x for name, x in (retrained().state_dict() | tensors).items() if x is not None}


def folder_with(tensors, tmp_path):
    retrained().config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


def truncated(tmp_path):
    os.truncate(Path(saved(retrained(), tmp_path), "model.safetensors"), 50_000)
    return tmp_path


def weights_alone(model, tmp_path):
    Path(saved(model, tmp_path), "config.json").unlink()
    return tmp_path


def with_a_float_for_an_end_token(tmp_path):
    Path(saved(retrained(), tmp_path), "generation_config.json").write_text('{"eos_token_id": 2.0}')
    return tmp_path


def without_a_shard(tmp_path):
    max(Path(saved(retrained(), tmp_path, max_shard_size="50KB")).glob("*.safetensors")).unlink()
    return tmp_path


FAULTS = {
    f"the update has no tensor {UP[6:]}": lambda _: changed(**{UP: None}),
    "has no tensor norm.weight": lambda path: folder_with(changed(**{"model.norm.weight": None}), path),
    rf"{UP} in the update has the shape \[48, 70\]": lambda _: changed(**{UP: torch.ones(48, 70)}),
    r"lm_head.weight in /.* \[102, 48\]": lambda x: folder_with(changed(**{"lm_head.weight": torch.ones(102, 48)}), x),
    f"{UP} is quantised": lambda _: changed(**{UP: torch.ones(70, 48, dtype=torch.int8)}),
    "has the tensor model.layers.3.*no place": lambda _: tiny_model(num_hidden_layers=4).state_dict(),
    r"up_proj is \[160, 48\], not \[140, 48\]": lambda path: saved(tiny_model(intermediate_size=80), path),
    "the number of layers is 4, not 3": lambda path: saved(tiny_model(num_hidden_layers=4), path),
    "has the tensor lm_head.bias": lambda _: changed(**{"lm_head.bias": torch.ones(101)}),
    "[0-9] has the tensor model.layers.3": lambda path: weights_alone(tiny_model(num_hidden_layers=4), path),
    "cannot be read: TypeError": with_a_float_for_an_end_token,
    "truncated or damaged": truncated,
    "has no model-0000.*safetensors": without_a_shard,
    "has no model.safetensors or": lambda path: path,
    "is not a folder": lambda path: path / "absent",
    "source has no tensors": lambda _: [],
    f"source has the tensor {UP} twice": lambda _: [(UP, torch.ones(1))] * 2,
    f"source's {UP} is not a tensor": lambda _: changed(**{UP: torch.ones(70, 48, device="meta")}),
    "source holds Parameter": lambda _: retrained().parameters(),
    "source=LlamaForCa": lambda _: retrained(),
}


def test_bad_weights_are_named_and_change_nothing(executor, before, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    assert probe(executor) == before
    for i, (message, source) in enumerate(FAULTS.items()):
        (folder := tmp_path / str(i)).mkdir()
        with pytest.raises(tl.TokenloomError, match=message):
            executor.update_weights(source(folder))
    assert blocks_reused(executor) == 3 and probe(executor) == before
    assert list(temporary.iterdir()) == []


def test_pairs_get_the_config_of_the_last_update(executor, before, tmp_path):
    executor.update_weights(saved(model := tiny_model(rms_norm_eps=0.1), tmp_path))
    expected = probe(executor)
    executor.update_weights(model.state_dict())
    assert probe(executor) == expected != before


def test_two_threads_may_ask_for_a_removed_folder_at_once(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(data := os.urandom(2 * updates.MAX_COPIED_BYTES))
    update = updates.WeightUpdate(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: update.identity(), range(4), timeout=DEADLINE_S))) == 1
    assert (update.folder / "model.safetensors").read_bytes() == data


SLOW_RANK = """
import time
from tokenloom.workers import spawned_rank
from tokenloom.workers.startup.loading import RankLoader

RankLoader.check = lambda *_: time.sleep(4)
spawned_rank.main()
"""


@pytest.mark.slow
def test_a_long_load_is_no_stall_but_a_frozen_one_is(tiny, new, after, tmp_path, monkeypatch):
    (tmp_path / "slow_rank.py").write_text(SLOW_RANK)
    monkeypatch.setattr("tokenloom.executor.launch.spawn.RANK_MODULE", "slow_rank")
    monkeypatch.syspath_prepend(tmp_path)
    with tl.Executor(tiny, tl.ExecutorConfig(stall_timeout_s=2)) as executor:
        pids = executor.worker_pids
        executor.sleep()
        assert executor.worker_pids == pids
        os.kill(pids[0], signal.SIGSTOP)
        executor.update_weights(new)
        executor.wake_up()
        assert probe(executor) == after


def test_a_sleeping_executor_turns_requests_away_and_wakes_up_with_the_last_update(executor, new, before, after):
    running = executor.enqueue_request(PROBE)
    for _ in range(2):
        executor.sleep()
    assert executor.get_num_responses_ready(running) == 1 and results_of(executor, running)[0].log_probs == [before[1]]
    assert executor.is_sleeping and error_of(executor, PROBE) == "The executor is asleep: call wake_up() first"
    executor.reset_prefix_cache()
    for _ in range(2):
        executor.wake_up()
    assert not executor.is_sleeping and probe(executor) == before

    executor.sleep()
    executor.update_weights(new)
    with pytest.raises(tl.ModelError, match="has no tensor"):
        executor.update_weights(changed(**{UP: None}))
    assert executor.is_sleeping
    executor.wake_up()
    assert probe(executor) == after


@pytest.mark.parametrize("fate", ["removed", pytest.param("saved over", marks=pytest.mark.slow)])
def test_an_update_outlives_a_restart_whatever_becomes_of_its_folder(tiny, after, linking, fate, tmp_path):
    with tl.Executor(start := shutil.copytree(tiny, tmp_path / "start")) as executor:
        executor.update_weights(folder := saved(retrained(), tmp_path / "step"))
        shutil.rmtree(start)
        shutil.rmtree(folder) if fate == "removed" else saved(retrained(seed=2), folder)
        kill_rank(executor)
        assert probe(executor) == after
        executor.sleep()
        kill_rank(executor)
        assert "asleep" in error_of(executor, PROBE)
        executor.wake_up()
        assert probe(executor) == after


def test_weights_that_were_written_over_in_place_are_never_taken_for_the_update(executor, tiny, new, linking, tmp_path):
    executor.update_weights(folder := shutil.copytree(new, tmp_path / "step"))
    expected = probe(executor)
    shutil.copyfile(Path(tiny, "model.safetensors"), folder / "model.safetensors")
    with pytest.raises(tl.ModelError, match=r"step/model\.safetensors has been written over"):
        executor.sleep()
    assert probe(executor) == expected


@pytest.mark.slow
def test_a_trainer_may_save_over_the_folder_that_the_executor_started_from(tiny, before, after, tmp_path):
    with tl.Executor(folder := shutil.copytree(tiny, tmp_path / "model")) as executor:
        executor.sleep()
        saved(retrained(), folder)
        with pytest.raises(tl.ModelError, match="has changed"):
            executor.wake_up()
        executor.update_weights(folder)
        executor.wake_up()
        assert probe(executor) == after
        executor.update_weights(saved(tiny_model(), folder))
        kill_rank(executor)
        assert probe(executor) == before


def before_each(executor, kind, action):
    """Has `action()` run just before each control request of this kind goes to the ranks."""
    control = executor._delivery.control

    async def hooked(request):
        if isinstance(request, kind):
            action()
        await control(request)

    executor._delivery.control = hooked


@pytest.mark.slow
async def test_a_load_that_fails_after_the_check_brings_the_old_weights_back(tiny, before, linking, tmp_path):
    folder = saved(retrained(), tmp_path / "step")
    async with asyncio.timeout(DEADLINE_S), tl.AsyncExecutor(tiny) as executor:
        before_each(executor, WakeUp, lambda: shutil.rmtree(folder, ignore_errors=True))
        with pytest.raises(tl.ModelError, match=r"step/model\.safetensors has changed"):
            await executor.update_weights(folder)
        assert await probe_async(executor) == before and executor.num_restarts == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Sleep, WakeUp])
async def test_an_update_goes_on_after_a_crash_in_its_middle(tiny, new, after, kind):
    async with asyncio.timeout(DEADLINE_S), tl.AsyncExecutor(tiny) as executor:
        before_each(executor, kind, lambda: os.kill(executor.worker_pids[0], signal.SIGKILL))
        _, result = await asyncio.gather(executor.update_weights(new), probe_async(executor))
        assert (result, executor.num_restarts) == (after, 1)


@pytest.mark.slow
async def test_weights_that_crash_the_ranks_twice_are_given_up(tiny, new, before):
    async with asyncio.timeout(DEADLINE_S), tl.AsyncExecutor(tiny) as executor:
        send = executor._delivery._send

        def crash_on_the_update(message):
            if isinstance(asked := getattr(message, "request", None), WakeUp) and asked.model.update:
                os.kill(executor.worker_pids[0], signal.SIGKILL)
            send(message)

        executor._delivery._send = crash_on_the_update
        with pytest.raises(tl.WorkerError, match="for the second time"):
            await executor.update_weights(new)
        assert await probe_async(executor) == before


async def test_a_cancelled_update_is_whole_or_nothing_and_a_shutdown_ends_a_waiting_one(tiny, new, before, after):
    async with asyncio.timeout(DEADLINE_S), tl.AsyncExecutor(tiny) as executor:
        endless = await executor.enqueue_request(request([3], ENDLESS))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(executor.update_weights(new), 0.05)
        assert await probe_async(executor) == before
        await executor.cancel_request(endless)

        updating = asyncio.create_task(executor.update_weights(new))
        before_each(executor, WakeUp, updating.cancel)
        await asyncio.wait([updating])
        assert updating.cancelled() and await probe_async(executor) == after

        await executor.enqueue_request(request([3], ENDLESS))
        sleeping = asyncio.create_task(executor.sleep())
        await asyncio.sleep(0)
        await executor.shutdown()
        with pytest.raises(tl.ShutdownError):
            await sleeping


@pytest.mark.slow
def test_every_request_among_many_updates_sees_one_version(executor, tiny, new, before, after):
    with ThreadPoolExecutor(4) as pool:
        updating = [pool.submit(lambda x=x: [executor.update_weights(x) for _ in range(8)]) for x in (tiny, new)]
        seen = list(pool.map(probe, [executor] * 60, timeout=DEADLINE_S))
        for each in updating:
            each.result(DEADLINE_S)
    assert all(each in (before, after) for each in seen)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "fields"),
    [((2, 1), {}), ((1, 2), {"quantization": "int8"}), ((2, 2), {}), ((1, 1), {"model_impl": "transformers"})],
    ids=str,
)
def test_all_ranks_take_an_update(tiny, new, layout, fields):
    is_native = "model_impl" not in fields
    config = spread(*layout, max_beam_width=3, draft_model=tiny if is_native else None, **fields)
    sent = mixed_requests() if is_native else [PROBE]
    with tl.Executor(new, config) as executor:
        expected = bits_together(executor, sent)
    with tl.Executor(tiny, config) as executor:
        first = bits_together(executor, sent)
        with pytest.raises(tl.ModelError, match="has no tensor"):
            executor.update_weights(changed(**{UP: None}))
        assert bits_together(executor, sent) == first != expected
        executor.update_weights(load_file(Path(new, "model.safetensors")))
        assert bits_together(executor, sent) == expected
        executor.sleep()
        executor.wake_up()
        kill_rank(executor, -1)
        assert bits_together(executor, sent) == expected


@pytest.mark.slow
def test_the_llm_takes_updates_and_keeps_its_guides(wordy, tmp_path):
    model = retrained(tiny_model(vocab_size=50304, eos_token_id=50256))
    params = tl.SamplingParams(max_tokens=6, seed=1, guided_regex="[a-z ]{40}")
    with tl.LLM(saved(model, tmp_path), tokenizer=wordy) as llm:
        expected = llm.generate("Hello", params).outputs[0].text
    with tl.LLM(wordy) as llm:
        assert llm.generate("Hello", params).outputs[0].text != expected
        llm.sleep()
        with pytest.raises(tl.RequestError, match="asleep"):
            llm.generate("Hello", params)
        llm.update_weights(model.named_parameters())
        assert llm.is_sleeping
        llm.wake_up()
        assert llm.generate("Hello", params).outputs[0].text == expected


@pytest.mark.slow
def test_no_network_client_can_ask_for_any_of_it(actor_server, new):
    for route in "update_weights", "update_weights_from_disk", "sleep", "wake_up", "v1/load_lora_adapter":
        assert actor_server.post(f"/{route}", {"model_path": new}).status_code == 404
    for kind in "update_weights", "sleep", "Sleep", "WakeUp", "Control":
        with pytest.raises(msgspec.ValidationError, match=kind):
            msgspec.convert({"type": kind, "id": 1}, FromClient)
