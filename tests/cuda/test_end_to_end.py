"""The CUDA back end end to end: in the simulator, which faults on any race or bad address, and on a GPU."""

import copy
import re
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch

import tokenloom as tl
from tokenloom.cli.checkup import examine

from gpu_shapes import SHAPES, write_checkpoint
from helpers import (
    DISTILGPT2,
    SMOL,
    Engine,
    assert_blocks_come_back,
    assert_matches_reference,
    assert_within_twice_the_error_of_transformers,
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
    warnings_in,
)
from selection import exhaustive_except
from toys import EOS, byte_tokenizer
from variants import TAKING_ALL_EXPERTS

ON_HOST = {"device": "cpu", "kernels": "cuda"}
TRITON_DEVICE = "cuda" if torch.cuda.is_initialized() else "cpu"
PROMPT = prompt_of(19)
SMALL_POOL = tl.KvCacheConfig(max_tokens=4096)  # several tests share a GPU
HUB_TIMEOUT_S = 3


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    tiny_model(num_hidden_layers=2, num_key_value_heads=1, max_position_embeddings=512).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def simulated_ranks(monkeypatch):
    monkeypatch.setattr("tokenloom.executor.launch.spawn.RANK_MODULE", "simulated_rank")


def few_requests():
    """Returns requests that overlap steps, that stop while a spare step is queued, and that make the host wait."""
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


@pytest.fixture(scope="module")
def in_bfloat16(tmp_path_factory):
    """A model with a real one's heads and strides, so that its loads are vectorised and pipelined."""
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = tiny_model(**sizes, head_dim=64, num_hidden_layers=2, max_position_embeddings=512)
    model.bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("bfloat16"))
    return str(folder)


def long_and_short_requests(**options):
    """Returns four requests, of which the first is longer than one split of attention."""
    samplings = {}, {"top_p": 0.9, "seed": 7}
    return [request(prompt_of(length), 6, **samplings[i % 2], **options) for i, length in enumerate((300, 1, 17, 64))]


def run_together(engine, requests):
    return list(map(engine.finish, list(map(engine.add, requests))))


def assert_right_in_bfloat16(folder, engine, requests):
    assert engine.runner.limits.model.dtype == "bfloat16"
    assert_within_twice_the_error_of_transformers(folder, torch.bfloat16, requests, run_together(engine, requests))


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize("is_invariant", [False, True])
def test_bfloat16_is_within_twice_the_error_of_transformers(in_bfloat16, is_invariant):
    engine = Engine(in_bfloat16, **ON_HOST, batch_invariant=is_invariant)
    assert_right_in_bfloat16(in_bfloat16, engine, long_and_short_requests())


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize("family", exhaustive_except(["gpt_oss", "deepseek_v3", "gemma4_text"], "gpt_oss"))
def test_mixtures_in_bfloat16(tmp_path, family):
    tiny_model(family, num_hidden_layers=2, **TAKING_ALL_EXPERTS[family]).bfloat16().save_pretrained(tmp_path)
    engine = Engine(tmp_path, **ON_HOST, max_seq_len=64, max_num_tokens=32)
    assert_right_in_bfloat16(tmp_path, engine, [request(prompt_of(n), 4) for n in (1, 9, 18)])


@pytest.mark.slow
@pytest.mark.simulated
def test_bfloat16_has_the_same_bits_alone_crowded_chunked_and_reused(in_bfloat16):
    engine = Engine(in_bfloat16, **ON_HOST, batch_invariant=True)
    alone = list(map(engine.run, long_and_short_requests()))
    assert run_together(engine, long_and_short_requests(cache_salt_id=1)) == alone
    assert engine.scheduler.cache.stats().reused_blocks == 0
    assert run_together(engine, long_and_short_requests()) == alone
    assert engine.scheduler.cache.stats().reused_blocks > 300 // 16
    chunking = Engine(in_bfloat16, **ON_HOST, batch_invariant=True, max_num_tokens=70)
    assert run_together(chunking, long_and_short_requests()[::-1]) == alone[::-1]


@pytest.mark.slow
@pytest.mark.simulated
def test_every_kind_of_request_in_a_worker(simulated_ranks, small):
    with tl.Executor(small, tl.ExecutorConfig(max_beam_width=2)) as executor:
        expected = bits_alone(executor, few_requests())
    with tl.Executor(small, tl.ExecutorConfig(**ON_HOST, max_beam_width=2)) as executor:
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


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("tensor", "pipeline", "device_ids"),
    [
        pytest.param(2, 2, None, marks=pytest.mark.exhaustive),
        (2, 2, [0, 1, 2, 3]),
        (2, 1, None),
        pytest.param(3, 1, [0, 1, 2], marks=pytest.mark.exhaustive),
    ],
    ids=[
        "staged pipeline",
        "distributed pipeline",
        "staged, running ahead",
        "distributed in rank order, running ahead",
    ],
)
def test_simulated_ranks(simulated_ranks, small, tensor, pipeline, device_ids):
    config = spread(tensor, pipeline, **ON_HOST, batch_invariant=tensor == 3)
    config.parallel_config.device_ids = device_ids
    with tl.Executor(small, config) as executor:
        result = run(executor, request(PROMPT[:3], 4))
    assert_matches_reference(small, PROMPT[:3], result.output_token_ids[0], result.log_probs[0])


@pytest.mark.slow
@pytest.mark.simulated
def test_an_adapter_a_draft_and_int8(small, tmp_path):
    from adapters import save_adapter  # `pytest -m gpu` does without PEFT

    model = tiny_model(num_hidden_layers=2, num_key_value_heads=1)
    adapter, _ = save_adapter(model, tmp_path, 1, r=1, target_modules=["q_proj", "up_proj"])
    requests = [request(PROMPT[:2], 3, lora_config=adapter), request(PROMPT[:1], 2)]
    expected = list(map(Engine(small, kernels="reference", quantization="int8").run, requests))
    requests[0].external_draft_tokens_config = tl.ExternalDraftTokensConfig(expected[0][0])
    engine = Engine(small, **ON_HOST, quantization="int8", max_num_tokens=8)
    torch.testing.assert_close(run_together(engine, requests), expected, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.simulated
def test_a_draft_model_takes_over_from_overlapped_steps(simulated_ranks, small):
    requests = [request(PROMPT[:1], 7, top_k=9, seed=1), *(request(PROMPT[i : i + 1], 2) for i in range(4))]
    with tl.Executor(small) as executor:
        expected = bits_alone(executor, requests)
    with tl.Executor(small, tl.ExecutorConfig(**ON_HOST, draft_model=small)) as executor:
        assert_like(bits_together(executor, requests), expected)
        drafts = [each.specdec_stats for each in executor.get_latest_iteration_stats() if each.specdec_stats]
        assert drafts and all(each.num_accepted_tokens == each.num_draft_tokens for each in drafts)


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
def test_a_guide_gives_the_tokens_of_the_cpu_kernels(tmp_path):
    model = tiny_model(num_hidden_layers=1, num_key_value_heads=1, vocab_size=EOS + 1, eos_token_id=EOS)
    model.save_pretrained(tmp_path)
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path)
    guide = tl.GuidedDecodingParams(tl.GuidedDecodingParams.GuideType.REGEX, "[a-m]{2}[0-9]")
    requests = [request(PROMPT[:2], guided_decoding_params=guide, **x) for x in ({}, {"top_p": 0.9, "seed": 1})]
    engine = Engine(tmp_path, device=TRITON_DEVICE, kernels="cuda", kv_cache_config=SMALL_POOL)
    assert_like(outcomes := run_together(engine, requests), run_together(Engine(tmp_path), requests))
    assert all(re.fullmatch(f"{guide.guide}</s>", tokenizer.decode(tokens)) for tokens, _ in outcomes)


@pytest.mark.slow
def test_tritons_interpreter_runs_a_model(small, monkeypatch):
    """The worker has the installed Triton. The interpreter of the oldest does not work with the newest NumPy."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with tl.Executor(small, tl.ExecutorConfig(**ON_HOST)) as executor:
        result = run(executor, request(PROMPT[:5], 3))
    assert_matches_reference(small, PROMPT[:5], result.output_token_ids[0], result.log_probs[0])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"device": "cuda"}, "device='cuda': torch (finds no GPU|.* was built without CUDA)"),
        pytest.param({"kernels": "cuda"}, "kernels='cuda': torch", marks=pytest.mark.slow),
        ({"device": "cuda:0", "kernels": "cpu"}, "kernels='cpu': they do not run on device='cuda:0'"),
        pytest.param(ON_HOST, "TRITON_INTERPRET=1", marks=pytest.mark.slow),
    ],
)
def test_a_back_end_that_cannot_run_is_refused(small, monkeypatch, fields, message):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(tl.InvalidArgumentError, match=message):
        tl.Executor(small, tl.ExecutorConfig(**fields))


def lean_config(**fields):
    """Returns a config with few graphs to capture and a small pool."""
    return tl.ExecutorConfig(max_num_tokens=320, max_batch_size=16, kv_cache_config=SMALL_POOL, **fields)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_promises_1_and_2_on_a_gpu(tmp_path, dtype, caplog):
    shape = copy.deepcopy(SHAPES["1B"])
    shape.num_hidden_layers = 2
    write_checkpoint(shape, tmp_path, "cuda")
    findings = examine(str(tmp_path), lean_config(dtype=dtype))
    assert (findings.device, findings.dtype, findings.has_passed) == ("cuda:0", dtype, True), findings
    assert (findings.kernels, warnings_in(caplog)) == ("cuda", [])


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("model", [SMOL, DISTILGPT2])
def test_real_models_on_a_gpu(model, caplog):
    try:
        huggingface_hub.hf_hub_download(model, "model.safetensors", etag_timeout=HUB_TIMEOUT_S)
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"{model} is not in the cache, and the hub is out of reach")
    findings = examine(model, lean_config(device="cuda"))
    assert findings.has_passed, findings
    assert (findings.kernels, warnings_in(caplog)) == ("cuda", [])


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("layout", [(1, 1), (2, 1), (3, 1), (1, 2)], ids=str)
def test_every_feature_on_gpus(tiny, layout):
    """With a GPU each the ranks use NCCL, and with fewer they stage through MPI."""
    config = spread(*layout, max_beam_width=4, batch_invariant=True, max_num_tokens=128, kv_cache_config=SMALL_POOL)
    with tl.Executor(tiny, config) as executor:
        alone = bits_alone(executor, mixed_requests())
        assert bits_together(executor, mixed_requests()) == alone
        assert executor.get_latest_iteration_stats()[-1].gpu_mem_usage > 0
    with tl.Executor(tiny, tl.ExecutorConfig(device="cpu", kernels="reference", max_beam_width=4)) as executor:
        assert_like(alone, bits_alone(executor, mixed_requests()))


@pytest.mark.slow
@pytest.mark.gpu
def test_too_little_memory_on_a_gpu(tiny):
    with pytest.raises(tl.ModelError, match="lower max_num_tokens"):
        tl.Executor(tiny, tl.ExecutorConfig(max_num_tokens=2**30, kv_cache_config=SMALL_POOL))


@pytest.mark.slow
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
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    command = [mpiexec, "-n", "2", sys.executable, "-c", code, tiny]
    assert subprocess.run(command, capture_output=True, text=True, timeout=280).stdout == "[[[9]], [[9]]]\n"


FAULTY_RANK = """
import os, ptxsim, torch

if not torch.cuda.is_available():
    ptxsim.install()

from tokenloom.workers import spawned_rank
from tokenloom.workers.model_worker import ModelWorker

def forward(worker, step, drawn, forward=ModelWorker.forward):
    if step.starts == [5] and not os.path.exists(mark := __file__ + ".crashed"):
        open(mark, "x").close()
        if not worker.pool.keys.is_cuda:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
        worker.pool.keys.view(-1)[torch.tensor([2**40], device="cuda")] = 0
        torch.cuda.synchronize()
    return forward(worker, step, drawn)

ModelWorker.forward = forward
spawned_rank.main()
"""


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
def test_a_cuda_fault_restarts_the_worker(small, tmp_path, monkeypatch, caplog):
    (tmp_path / "faulty_rank.py").write_text(FAULTY_RANK)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("tokenloom.executor.launch.spawn.RANK_MODULE", "faulty_rank")
    with tl.Executor(small, lean_config(device=TRITON_DEVICE, kernels="cuda")) as executor:
        pids, result = executor.worker_pids, run(executor, request(PROMPT[:3], 6))
        assert executor.worker_pids != pids and "CUDA error" in caplog.text
    assert_matches_reference(small, PROMPT[:3], result.output_token_ids[0], result.log_probs[0])
