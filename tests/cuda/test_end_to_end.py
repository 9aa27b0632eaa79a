"""The CUDA back end end to end: in Triton's interpreter, and on a GPU where there is one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tokenloom as tl
from tokenloom.bindings.checkup import examine
from tokenloom.workers.loading import rehearse

from adapters import save_adapter
from gpu_shapes import SHAPES, write_checkpoint
from helpers import (
    DISTILGPT2,
    SMOL,
    Engine,
    assert_blocks_come_back,
    assert_matches_reference,
    bits_alone,
    bits_together,
    mixed_requests,
    prompt_of,
    reference_logits,
    request,
    run,
    spread,
    tiny_model,
    wait_until,
)

INTERPRETED = {"device": "cpu", "kernels": "cuda"}
PROMPT = prompt_of(19)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Every program costs the interpreter milliseconds, and each KV head has its own."""
    folder = tmp_path_factory.mktemp("small")
    tiny_model(num_hidden_layers=2, num_key_value_heads=1, max_position_embeddings=512).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def few_requests():
    """Some run ahead, some stop while their spare step is queued, and some make the host wait."""
    return [
        request(PROMPT, 7, top_k=9, seed=1, repetition_penalty=1.5, frequency_penalty=1, return_generation_logits=True),
        request(prompt_of(2), 9, top_p=0.9, seed=2, end_id=list(range(50)), min_tokens=3, top_log_probs=2),
        request(prompt_of(3), 3, top_k=4, seed=3, num_return_sequences=2, bad_words=[[5]]),
        request(prompt_of(4), 2, no_repeat_ngram_size=1, return_prompt_log_probs=True),
        request(prompt_of(5), 2, beam_width=2),
        request(prompt_of(1), 3, logits_post_processor=lambda _, logits, *__: logits[..., 50:].fill_(-torch.inf)),
    ]


def assert_like(actual, expected):
    for (tokens, log_probs), (expected_tokens, expected_log_probs) in zip(actual, expected, strict=True):
        assert tokens == expected_tokens
        torch.testing.assert_close(log_probs, expected_log_probs, atol=1e-3, rtol=0)


def test_the_interpreter_runs_a_model_end_to_end(interpreter, small):
    with tl.Executor(small, tl.ExecutorConfig(max_beam_width=2)) as executor:
        expected = bits_alone(executor, few_requests())
    with tl.Executor(small, tl.ExecutorConfig(**INTERPRETED, max_beam_width=2)) as executor:
        result = run(executor, request(PROMPT, 6, return_context_logits=True))
        assert_matches_reference(small, PROMPT, result.output_token_ids[0], result.log_probs[0])
        torch.testing.assert_close(result.context_logits, reference_logits(small, PROMPT), atol=1e-3, rtol=0)
        assert_like(bits_together(executor, few_requests()), expected)
        assert_blocks_come_back(executor)

        # Only a step that was queued before the end token was read can have scheduled this request again.
        run(executor, request(PROMPT, 6, end_id=result.output_token_ids[0][0]))
        wait_until(
            lambda: any(s.inflight_batching_stats.num_gen_requests for s in executor.get_latest_iteration_stats())
        )


@pytest.mark.parametrize(
    ("tensor", "pipeline", "device_ids"),
    [(2, 2, None), (2, 2, [0, 1, 2, 3]), (2, 1, None), (3, 1, [0, 1, 2])],
    ids=[
        "staged pipeline",
        "distributed pipeline",
        "staged, running ahead",
        "distributed in rank order, running ahead",
    ],
)
def test_interpreted_ranks(interpreter, small, tensor, pipeline, device_ids):
    config = spread(tensor, pipeline, **INTERPRETED, batch_invariant=tensor == 3)
    config.parallel_config.device_ids = device_ids
    with tl.Executor(small, config) as executor:
        result = run(executor, request(PROMPT[:3], 4))
    assert_matches_reference(small, PROMPT[:3], result.output_token_ids[0], result.log_probs[0])


@pytest.mark.skipif(torch.cuda.is_initialized(), reason="this process has the GPU's kernels, not the interpreter's")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_interpreted_bits_are_the_same_alone_crowded_chunked_and_reused(small, dtype):
    options = INTERPRETED | {"dtype": dtype, "batch_invariant": True, "max_num_tokens": 20}
    engine, sent = Engine(small, **options), request(PROMPT, 4, top_p=0.9, seed=5)
    rehearse(engine.runner, 20)
    alone = engine.run(sent)
    assert engine.run(sent) == alone
    engine.add(request(prompt_of(3), 2))
    sent.cache_salt_id = 1
    assert engine.run(sent) == alone
    assert engine.scheduler.cache.stats().reused_blocks == 2
    expected = reference_logits(small, PROMPT + alone[0]).log_softmax(1)[range(18, 22), alone[0]]
    assert alone[1] == pytest.approx(expected.tolist(), abs=1e-3 if dtype == "float32" else 2e-2)


@pytest.mark.skipif(torch.cuda.is_initialized(), reason="this process has the GPU's kernels, not the interpreter's")
def test_an_adapter_a_draft_and_int8_in_the_interpreter(small, tmp_path):
    model = tiny_model(num_hidden_layers=2, num_key_value_heads=1)
    adapter, _ = save_adapter(model, tmp_path, 1, r=1, target_modules=["q_proj", "up_proj"])
    requests = [request(PROMPT[:2], 3, lora_config=adapter), request(PROMPT[:1], 2)]
    expected = list(map(Engine(small, kernels="reference", quantization="int8").run, requests))
    requests[0].external_draft_tokens_config = tl.ExternalDraftTokensConfig(expected[0][0])
    engine = Engine(small, **INTERPRETED, quantization="int8", max_num_tokens=8)
    actual = list(map(engine.finish, list(map(engine.add, requests))))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"device": "cuda"}, "device='cuda': torch (finds no GPU|.* was built without CUDA)"),
        ({"kernels": "cuda"}, "kernels='cuda': torch"),
        ({"device": "cuda:0", "kernels": "cpu"}, "kernels='cpu': they do not run on device='cuda:0'"),
        (INTERPRETED, "TRITON_INTERPRET=1"),
    ],
)
def test_a_back_end_that_cannot_run_is_refused(small, monkeypatch, fields, message):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(tl.InvalidArgumentError, match=message):
        tl.Executor(small, tl.ExecutorConfig(**fields))


def test_the_gpu_benchmark_runs_in_its_cpu_mode(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    stages = ["machine", "kernels", "promises:1B", "replays:1B", "speed:8B", "profile:1B", "tiles"]
    command = [sys.executable, script, "--cpu", "--out", tmp_path / "out.json", "--stages", *stages]
    done = subprocess.run(command, capture_output=True, text=True, timeout=290)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "out.json").read_text())
    assert list(results) == stages
    assert results["replays:1B"]["graphs and overlap"] and results["speed:8B"]["2 streams, transformers"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_promises_1_and_2_on_a_gpu(tmp_path, dtype):
    write_checkpoint(SHAPES["1B"], tmp_path, "cuda")
    findings = examine(str(tmp_path), tl.ExecutorConfig(dtype=dtype))
    assert (findings.device, findings.dtype, findings.has_passed) == ("cuda:0", dtype, True), findings


@pytest.mark.gpu
@pytest.mark.parametrize("model", [SMOL, DISTILGPT2])
def test_real_models_on_a_gpu(model):
    findings = examine(model, tl.ExecutorConfig(device="cuda"))
    assert findings.has_passed, findings


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [(1, 1), (2, 1), (3, 1), (1, 2)], ids=str)
def test_every_feature_on_gpus(tiny, solo, layout):
    """With a GPU each the ranks use NCCL, and with fewer they stage through MPI."""
    cache = tl.KvCacheConfig(max_tokens=4096)
    with tl.Executor(tiny, spread(*layout, max_beam_width=4, batch_invariant=True, kv_cache_config=cache)) as executor:
        alone = bits_alone(executor, mixed_requests())
        assert bits_together(executor, mixed_requests()) == alone
        assert executor.get_latest_iteration_stats()[-1].gpu_mem_usage > 0
    assert_like(alone, bits_alone(solo, mixed_requests()))


@pytest.mark.gpu
def test_too_little_memory_on_a_gpu(tiny):
    with pytest.raises(tl.ModelError, match="lower max_num_tokens"):
        tl.Executor(tiny, tl.ExecutorConfig(max_num_tokens=2**30))


@pytest.mark.gpu
def test_a_callback_in_leader_mode_gets_the_device_tensor_and_its_stream(tiny):
    code = """
import sys, torch, tokenloom as tl
def only_nine(request_id, logits, ids, stream):
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
        logits += torch.full((101,), -torch.inf, device="cuda").index_fill_(0, torch.tensor([9]).cuda(), 0)
with tl.Executor(sys.argv[1], tl.ExecutorConfig(kv_cache_config=tl.KvCacheConfig(max_tokens=256))) as executor:
    if executor.can_enqueue_requests():
        print([each.output_token_ids for each in executor.stream(tl.Request([1], 2, logits_post_processor=only_nine))])
"""
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, "-c", code, tiny]
    assert subprocess.run(command, capture_output=True, text=True, timeout=280).stdout == "[[[9]], [[9]]]\n"


FAULTY_RANK = """
import os, torch
from tokenloom.executor import spawned_rank
from tokenloom.workers.stage import Stage

def forward(stage, step, drawn, forward=Stage.forward):
    if step.starts == [5] and not os.path.exists(mark := __file__ + ".crashed"):
        open(mark, "x").close()
        if not stage.keys.is_cuda:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
        stage.keys.view(-1)[torch.tensor([2**40], device="cuda")] = 0
        torch.cuda.synchronize()
    return forward(stage, step, drawn)

Stage.forward = forward
spawned_rank.main()
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cuda_fault_restarts_the_worker(small, tmp_path, monkeypatch, caplog, device):
    (tmp_path / "faulty_rank.py").write_text(FAULTY_RANK)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("tokenloom.executor.spawn.RANK_MODULE", "faulty_rank")
    monkeypatch.setitem(os.environ, "TRITON_INTERPRET", str(int(device == "cpu")))
    with tl.Executor(small, tl.ExecutorConfig(device=device, kernels="cuda")) as executor:
        pids, result = executor.worker_pids, run(executor, request(PROMPT[:3], 6))
        assert executor.worker_pids != pids and "CUDA error" in caplog.text
    assert_matches_reference(small, PROMPT[:3], result.output_token_ids[0], result.log_probs[0])
