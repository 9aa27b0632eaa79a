"""An adapter is known by its content, which is read away from the event loop and only when it may have changed."""

import os
import shutil
import threading

import numpy as np
import pytest

import tokenloom as tl
from tokenloom.executor import lora_registry
from tokenloom.executor.lora_registry import LoraRegistry
from tokenloom.storage import fingerprints

from helpers import DEADLINE_S, prompt_of, request, run
from versions import change_a_byte, stream_across_a_kill

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def folder(tiny_adapters, tmp_path):
    return shutil.copytree(tiny_adapters[0].config.path, tmp_path / "adapter")


def test_an_adapter_outlives_a_touch_and_a_kill_but_a_changed_one_fails_alone(tiny, folder):
    by_id = {"lora_config": tl.LoraConfig(1)}
    with tl.Executor(tiny) as executor:
        expected = stream_across_a_kill(executor, lora_config=tl.LoraConfig(1, path=folder))
        assert stream_across_a_kill(executor, lambda: os.utime(folder / WEIGHTS, (1, 1)), **by_id) == expected
        error = stream_across_a_kill(executor, lambda: change_a_byte(folder / WEIGHTS), **by_id)
        assert f"{folder / WEIGHTS} has changed" in error
        assert len(stream_across_a_kill(executor)) == 40


def test_cached_prefixes_outlive_a_touch_but_not_a_change_that_keeps_size_and_time(executor, folder):
    def num_reused():
        asked = request(prompt_of(70), 1, lora_config=tl.LoraConfig(1, path=folder), return_perf_metrics=True)
        return run(executor, asked).request_perf_metrics.kv_cache_metrics.num_reused_blocks

    assert num_reused() == 0
    os.utime(folder / WEIGHTS, (1, 1))
    assert num_reused() > 0
    change_a_byte(folder / WEIGHTS)
    assert num_reused() == 0


def test_an_adapter_is_hashed_once_however_often_it_is_given(folder, monkeypatch):
    registry, tensors = LoraRegistry(2**20), tl.LoraConfig(9, np.ones((1, 96)), np.array([[1, 0, 1]]))
    first, stored = registry.register(tl.LoraConfig(1, path=folder)), registry.register(tensors)
    with monkeypatch.context() as patch:
        patch.delattr(fingerprints, "_checksum")
        patch.delattr(lora_registry, "hashlib")
        assert [registry.register(tl.LoraConfig(task_id, path=folder)) for task_id in (1, 2)] == [first, first]
        assert registry.register(tensors) is stored
    tensors.weights[0, 5] = 2
    assert registry.register(tensors).file.identity != stored.file.identity


def test_other_requests_are_served_while_an_adapter_is_hashed(executor, folder, monkeypatch):
    has_begun, may_end = threading.Event(), threading.Event()

    def checksum(*arguments, real=fingerprints._checksum):
        has_begun.set()
        assert may_end.wait(DEADLINE_S)
        return real(*arguments)

    async def generate(core, adapter):
        return [result async for result in core.stream(request([1], 1, lora_config=adapter))]

    monkeypatch.setattr(fingerprints, "_checksum", checksum)
    by_path = executor.run_task(lambda core: generate(core, tl.LoraConfig(123, path=folder)))
    by_id = executor.run_task(lambda core: generate(core, tl.LoraConfig(123)))
    assert has_begun.wait(DEADLINE_S) and run(executor, request([1], 1)).is_final and not by_path.done()
    may_end.set()
    assert by_path.result(DEADLINE_S)[0].log_probs == by_id.result(DEADLINE_S)[0].log_probs
