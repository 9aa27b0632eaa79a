"""Models that run through transformers' modelling code, on the CUDA kernels: in the simulator, and on a GPU."""

import pytest
import torch

import tokenloom as tl

from adapters import save_adapter
from any_tiny_model import any_tiny_model
from helpers import (
    Engine,
    assert_matches_reference,
    assert_within_twice_the_error_of_transformers,
    prompt_of,
    request,
    results_of,
    warnings_in,
)

SMALL_POOL = tl.KvCacheConfig(max_tokens=4096)  # several tests share a GPU
PROMPTS = [prompt_of(length) for length in (150, 1, 37)]


def run_together(folder, requests, **config):
    """Returns each request's tokens and log probs from a GPU, in steps that cut the longest prompt."""
    config = tl.ExecutorConfig(device="cuda", max_num_tokens=64, kv_cache_config=SMALL_POOL, **config)
    with tl.Executor(folder, config) as executor:
        info = executor.model_info
        assert (info.model_impl, info.kernels) == ("transformers", config.kernels or "cuda")
        finals = [results_of(executor, each)[-1] for each in executor.enqueue_requests(requests)]
    return [(final.output_token_ids[0], final.log_probs[0]) for final in finals]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "kernels"),
    [
        ("cohere2", None),
        ("llama4_text", None),
        ("granite_swa", None),
        ("deepseek_v2", None),
        ("gpt_bigcode", None),
        ("olmoe", "reference"),
    ],
)
def test_float32_on_a_gpu(tmp_path, caplog, model_type, kernels):
    (model := any_tiny_model(model_type)).save_pretrained(tmp_path)
    outcomes = run_together(tmp_path, list(map(request, PROMPTS)), kernels=kernels)
    for prompt, outcome in zip(PROMPTS, outcomes, strict=True):
        assert_matches_reference(model, prompt, *outcome)
    assert len(warnings_in(caplog)) == 1


@pytest.mark.gpu
def test_bfloat16_on_a_gpu(tmp_path):
    any_tiny_model("arcee").bfloat16().save_pretrained(tmp_path)
    requests = list(map(request, PROMPTS))
    assert_within_twice_the_error_of_transformers(tmp_path, torch.bfloat16, requests, run_together(tmp_path, requests))


@pytest.mark.gpu
def test_an_adapter_on_a_gpu(tmp_path):
    (model := any_tiny_model("arcee")).save_pretrained(folder := tmp_path / "model")
    adapter = save_adapter(any_tiny_model("arcee"), tmp_path / "adapter", 1, r=3, target_modules="all-linear")
    plain, adapted = run_together(folder, [request(PROMPTS[2], lora_config=each) for each in (None, adapter.config)])
    assert_matches_reference(model, PROMPTS[2], *plain)
    assert_matches_reference(adapter.model, PROMPTS[2], *adapted)


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize(("model_type", "dtype"), [("deepseek_v2", "float32"), ("cohere2", "float16")])
def test_in_the_simulator(tmp_path, model_type, dtype):
    (model := any_tiny_model(model_type, num_hidden_layers=2)).save_pretrained(tmp_path)
    engine = Engine(tmp_path, kernels="cuda", dtype=dtype, max_num_tokens=24)
    requests = [request(prompt, 3) for prompt in PROMPTS[1:]]
    outcomes = list(map(engine.finish, [engine.add(each) for each in requests]))
    assert engine.runner.limits.model.kernels == "cuda"
    if dtype == "float16":
        assert_within_twice_the_error_of_transformers(tmp_path, torch.float16, requests, outcomes)
    else:
        for prompt, outcome in zip(PROMPTS[1:], outcomes, strict=True):
            assert_matches_reference(model, prompt, *outcome)
