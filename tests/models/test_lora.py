"""Adapters against PEFT, mixed in one batch."""

import json
import os
import shutil
import signal

import pytest
import safetensors.torch
import torch

import tokenloom as tl

from adapters import as_tensorrt_llm, save_adapter
from helpers import (
    Engine,
    Gate,
    assert_matches_reference,
    bits,
    bits_alone,
    bits_together,
    error_of,
    prompt_of,
    request,
    results_of,
    run,
    tiny_model,
)

PROMPT = prompt_of(37)
MODULE_IDS = {
    "query_key_value": 0,
    "qkv_proj": 0,
    "q_proj": 1,
    "k_proj": 2,
    "v_proj": 3,
    "o_proj": 4,
    "dense": 4,
    "gate_proj": 5,
    "dense_h_to_4h": 5,
    "down_proj": 6,
    "dense_4h_to_h": 6,
    "up_proj": 7,
}


def assert_matches(result, model):
    assert_matches_reference(model, PROMPT, result.output_token_ids[0], result.log_probs[0])


def test_four_adapters_and_the_base_model_share_a_batch_and_no_prefix(executor, solo, tiny, tiny_adapters):
    configs, models = zip((None, tiny), *tiny_adapters, strict=True)
    requests = [request(PROMPT, 12, lora_config=config, return_perf_metrics=True) for config in configs]
    for reused in 0, 3:
        results = [results_of(executor, each)[-1] for each in executor.enqueue_requests(requests)]
        assert [each.request_perf_metrics.kv_cache_metrics.num_reused_blocks for each in results[1:]] == [reused] * 4
        assert [bits([each]) for each in results] == bits_alone(solo, requests)
    assert max(each.inflight_batching_stats.num_gen_requests for each in executor.get_latest_iteration_stats()) == 5
    for result, model in zip(results, models, strict=True):
        assert_matches(result, model)
    assert len({each.cum_log_probs[0] for each in results}) == 5


@pytest.mark.parametrize("family", ["gpt2", "gptj", "gpt_neox", "opt", "bloom", "phi3", "qwen3", "gemma2"])
def test_every_layout_of_matrices(tmp_path, family):
    (model := tiny_model(family)).save_pretrained(tmp_path)
    config, adapted = save_adapter(model, tmp_path / "adapter", 1, r=3, target_modules="all-linear")
    engine = Engine(tmp_path, kernels="reference" if family == "opt" else "cpu")
    assert_matches_reference(adapted, PROMPT, *engine.run(request(PROMPT, lora_config=config)))
    if family in ("gpt_neox", "qwen3"):
        tensors = as_tensorrt_llm(2, adapted, MODULE_IDS)
        assert_matches_reference(adapted, PROMPT, *engine.run(request(PROMPT, lora_config=tensors)))


def test_tensors_for_part_of_a_merged_module_and_for_several_modules(tmp_path):
    """Phi 3 stores queries, keys and values as one module, and Llama as three. Their arithmetic is the same."""
    llama, phi = tiny_model(), tiny_model("phi3", rms_norm_eps=1e-6)
    weights = llama.state_dict()
    for name, parameter in phi.named_parameters():
        merged = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
        module = name.split(".")[-2]
        parameter.data = torch.cat([weights[name.replace(module, part)] for part in merged.get(module, [module])])
    for name, model in ("llama", llama), ("phi", phi):
        model.save_pretrained(tmp_path / name)
    for model, targets, other in (llama, ["k_proj", "up_proj"], "phi"), (phi, ["qkv_proj"], "llama"):
        _, adapted = save_adapter(model, tmp_path / "adapter", 1, target_modules=targets)
        asked = request(PROMPT, lora_config=as_tensorrt_llm(1, adapted, MODULE_IDS))
        assert_matches_reference(adapted, PROMPT, *Engine(tmp_path / other).run(asked))


def test_a_small_cache_takes_turns_forgets_and_outlives_a_worker(tiny, solo, tiny_adapters):
    tensors = [as_tensorrt_llm(i, tiny_adapters[0].model, MODULE_IDS) for i in range(3)]
    for scale, each in enumerate(tensors, 1):
        each.weights = each.weights[None] / scale
    cache = tl.PeftCacheConfig(num_device_module_layer=12, host_cache_size=2 * tensors[0].weights.nbytes)
    requests = [request(PROMPT, 20, lora_config=each, streaming=True) for each in tensors * 2]
    with tl.Executor(tiny, tl.ExecutorConfig(peft_cache_config=cache)) as executor:
        assert bits_together(executor, requests) == (expected := bits_alone(solo, requests))
        assert max(each.num_active_requests for each in executor.get_latest_iteration_stats()) < 6
        assert "task_id=0 is not in the cache" in error_of(executor, request(PROMPT, lora_config=tl.LoraConfig(0)))
        assert "num_device_module_layer" in error_of(executor, request(PROMPT, lora_config=tiny_adapters[2].config))
        run(executor, requests[2])
        with Gate(num_free=5) as gate:
            held = request(PROMPT, 20, lora_config=tl.LoraConfig(2), streaming=True, logits_post_processor=gate)
            request_id = executor.enqueue_request(held)
            gate.wait()
            os.kill(executor.worker_pids[0], signal.SIGKILL)
        assert bits(results_of(executor, request_id)) == expected[2]


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes), encoding="utf-8-sig")


def edit_tensors(folder, edit):
    path = folder / "adapter_model.safetensors"
    safetensors.torch.save_file(edit(safetensors.torch.load(path.read_bytes())), path)


def saved(model=None, **options):
    return lambda folder: save_adapter(model or tiny_model(), folder, 1, **{"target_modules": ["q_proj"]} | options)


FAULTS = {
    "for another model: its model.layers.0.self_attn.q_proj is [24, 24]": saved(tiny_model(hidden_size=24)),
    "layers.3.self_attn.q_proj, which is not": saved(tiny_model(num_hidden_layers=4)),
    "use_dora=True": saved(use_dora=True),
    "modules_to_save=['lm_head']": saved(modules_to_save=["lm_head"]),
    "lm_head": saved(target_modules=["lm_head"]),
    "max_adapter_size=64": saved(r=65),
    "init_lora_weights='pissa'": lambda folder: edit_config(folder, init_lora_weights="pissa"),
    "peft_type='IA3'": lambda folder: edit_config(folder, peft_type="IA3"),
    "next_years_option=1": lambda folder: edit_config(folder, next_years_option=1),
    "NaN": lambda folder: edit_tensors(folder, lambda tensors: {name: x / 0 for name, x in tensors.items()}),
    "truncated or damaged": lambda folder: os.truncate(folder / "adapter_model.safetensors", 999),
    "not a folder with adapter_config.json": shutil.rmtree,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_bad_adapter_fails_alone_and_names_its_fault(executor, solo, tmp_path, tiny_adapters):
    bystander = request(PROMPT, 300, lora_config=tiny_adapters[0].config)
    bystander_id = executor.enqueue_request(bystander)
    for i, (message, spoil) in enumerate(FAULTS.items()):
        spoil(folder := shutil.copytree(tiny_adapters[0].config.path, tmp_path / str(i)))
        assert message in error_of(executor, request(PROMPT, lora_config=tl.LoraConfig(9, path=folder)))
    for message, width, rows in [
        ("for another model", 95, [[1, 0, 1]]),
        ("for another model", 97, [[1, 0, 1]]),
        ("module ids", 96, [[8, 0, 1]]),
        ("3 layers", 96, [[1, 3, 1]]),
        ("DoRA", 96, [[1, 0, 1, 1]]),
        ("an earlier one", 96, [[1, 0, 1], [0, 0, 1]]),
        ("expected [rows, numbers]", 96, [[1, 0]]),
    ]:
        tensors = tl.LoraConfig(9, torch.ones(len(rows), width), torch.tensor(rows))
        assert message in error_of(executor, request(PROMPT, lora_config=tensors))
    assert "task_id=77" in error_of(executor, request(PROMPT, lora_config=tl.LoraConfig(77)))
    assert [bits(results_of(executor, bystander_id))] == bits_alone(solo, [bystander])


def test_a_folder_that_is_saved_anew_is_read_anew(executor, tmp_path):
    for seed in 5, 6:
        _, adapted = save_adapter(tiny_model(), tmp_path, seed, target_modules=["v_proj"])
        edit_config(tmp_path)
        assert_matches(run(executor, request(PROMPT, lora_config=tl.LoraConfig(5, path=str(tmp_path)))), adapted)
        assert_matches(run(executor, request(PROMPT, lora_config=tl.LoraConfig(5))), adapted)
