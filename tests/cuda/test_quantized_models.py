"""Quantised models, FP8 activations and the FP8 KV cache through whole requests, and the settings that are refused."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from quantized_twins import RoundingTwin
from safetensors.torch import load_file

import tokenloom as tl
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.workers.startup.rank_device import RankDevice

import ptxsim
from helpers import (
    Engine,
    assert_within_twice_the_error_of_transformers,
    prompt_of,
    reference_logits,
    request,
    tiny_model,
)
from variants import VARIANTS, sample_request

IS_GPU = torch.cuda.is_initialized()
LEAN = {"max_num_tokens": 16, "max_batch_size": 4, "kv_cache_config": tl.KvCacheConfig(max_tokens=512)}
OURS = LEAN | {"device": "cuda" if IS_GPU else "cpu", "kernels": "cuda"}
TORCH = LEAN | {"kernels": "reference", "max_num_tokens": 64}
STORED = Path(__file__).parents[1] / "models" / "quantized"


@pytest.fixture
def fp8_units():
    if IS_GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8 units")


def error_of(name, **fields):
    """Returns the largest error in a stored checkpoint's log probs of a prompt."""
    expected = load_file(STORED / name / "expected.safetensors")
    prompt, engine = expected["prompt"].tolist(), Engine(STORED / name, **OURS, **fields)
    tokens, log_probs = engine.run(request(prompt, 1, end_id=[]))
    return abs(log_probs[0] - expected["log_probs"][len(prompt) - 1, tokens[0]])


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
def test_float32_activations_are_never_rounded():
    assert error_of("fp8-blocks", activation_dtype="float32") < 1e-3


@pytest.mark.parametrize(
    ("capability", "fields", "dtype", "rounds"),
    [
        (90, {}, torch.bfloat16, True),
        (89, {"dtype": "float16"}, torch.float16, True),
        (80, {}, torch.bfloat16, False),
        (90, {"activation_dtype": "bfloat16"}, torch.bfloat16, False),
        (90, {"activation_dtype": "float32"}, torch.float32, False),
        (90, {"dtype": "float32"}, torch.float32, False),
    ],
)
@pytest.mark.simulated
def test_fp8_weights_meet_fp8_activations_unless_told_otherwise(monkeypatch, capability, fields, dtype, rounds):
    launched = set()
    monkeypatch.setattr("triton.JITFunction.run", lambda kernel, *_, **__: launched.add(kernel.fn.__name__))
    monkeypatch.setattr("tokenloom.workers.startup.loading.confirm_kernels", lambda *_: "cuda")
    monkeypatch.setattr("tokenloom.workers.startup.loading.warm_up", lambda *_, **__: None)
    with ptxsim.switched_to(capability):
        worker = Engine(STORED / "ct-fp8-channel", **OURS, **fields).runner.worker
        next(iter(worker._passes.values())).run(1)
    assert (worker.kernels.dtype, "_multiply" in launched, "_round_inputs" in launched) == (dtype, True, rounds)


@pytest.mark.slow
@pytest.mark.simulated
def test_a_mixed_gguf_file_is_within_twice_the_error_of_transformers(tmp_path):
    from gguf_files import write_gguf  # `pytest -m gpu` does without the gguf package

    types, sizes = ("Q6_K", "Q4_K", "Q4_K", "Q6_K", "Q5_0", "Q4_K", "Q4_K", "Q5_K"), {"num_hidden_layers": 1}
    write_gguf(path := tmp_path / "model.gguf", "llama 3", types, **sizes).save_pretrained(tmp_path / "floats")
    engine, requests = Engine(path, **OURS, dtype="bfloat16"), [request(prompt_of(n), 6, end_id=[]) for n in (1, 9, 5)]
    outcomes = list(map(engine.finish, list(map(engine.add, requests))))
    assert_within_twice_the_error_of_transformers(tmp_path / "floats", torch.bfloat16, requests, outcomes)


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
def test_fp8_throughout_has_the_same_bits_in_any_batch_and_the_error_of_its_rounding(tmp_path, monkeypatch, fp8_units):
    """The error against transformers is at most twice that of plain torch, which rounds at the same places."""
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny_model(**sizes, head_dim=64, num_hidden_layers=1).requires_grad_(False)
    for matrix in (each for each in model.parameters() if each.ndim == 2):
        matrix /= 3  # or else each layer would magnify the rounding
    model.bfloat16().save_pretrained(tmp_path)
    in_fp8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    engine = Engine(tmp_path, **OURS, **in_fp8, batch_invariant=True)
    assert engine.runner.worker.pool.keys.dtype == torch.float8_e4m3fn

    def requests(**options):
        return [request(prompt_of(length), 3, end_id=[], **options) for length in (21, 1, 6)]

    alone = list(map(engine.run, requests()))
    for options in {"cache_salt_id": 1}, {}:  # chunked elsewhere, and then reused
        assert list(map(engine.finish, list(map(engine.add, requests(**options)[::-1])))) == alone[::-1]

    def error(outcomes):
        errors = []
        for sent, (tokens, log_probs) in zip(requests(), outcomes, strict=True):
            exact = reference_logits(model.float(), sent.input_token_ids + tokens)[-4:-1].log_softmax(1)
            errors.append(torch.tensor(log_probs) - exact[range(3), tokens])
        return torch.cat(errors).norm()

    monkeypatch.setattr(RankDevice, "has_fp8_units", True)
    monkeypatch.setattr("tokenloom.workers.startup.backends.ReferenceKernels", RoundingTwin)
    assert error(alone) <= 2 * error(map(Engine(tmp_path, **TORCH, **in_fp8).run, requests()))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        *(pytest.param(each, {}, marks=pytest.mark.slow) for each in ("t5", "deepseek_v3", "gemma4_text", "lfm2")),
        pytest.param("llama", {"model_impl": "transformers"}, marks=pytest.mark.slow),
        ("llama", {}),
    ],
)
def test_every_kind_of_cache_can_be_in_fp8(tmp_path, monkeypatch, family, fields):
    """The torch kernels stand in for a GPU. A float32 cache that is rounded after each write must give the same."""
    monkeypatch.setattr(RankDevice, "has_fp8_units", True)
    tiny_model(family, **VARIANTS[family][0]).save_pretrained(tmp_path)
    rounded, in_fp8 = (Engine(tmp_path, **TORCH, kv_cache_dtype=each, **fields) for each in (None, "fp8"))
    assert 4 * in_fp8.runner.worker.pool.bytes_per_block == rounded.runner.worker.pool.bytes_per_block
    actual = in_fp8.run(sent := sample_request(f"{family} 0", max_tokens=3))

    def write_and_round(kernels, qkv, batch, attention, cache, real=ReferenceKernels.write_kv):
        real(kernels, qkv, batch, attention, cache)
        for half in cache.keys, cache.values:
            half.copy_(half.clamp(-448, 448).to(torch.float8_e4m3fn))

    monkeypatch.setattr(ReferenceKernels, "write_kv", write_and_round)
    assert rounded.run(sent) == actual


@pytest.mark.parametrize(
    ("capability", "fields", "message"),
    [
        (None, {"quantization": "fp8"}, "quantization='fp8': it needs a GPU with FP8 units.* cpu has none"),
        (None, {"kv_cache_dtype": "fp8"}, "kv_cache_dtype='fp8': it needs a GPU with FP8 units"),
        (None, {"kernels": "reference", "activation_dtype": "bfloat16"}, "activation_dtype='bfloat16': on a CPU"),
        (80, {"quantization": "fp8"}, "quantization='fp8': it needs"),
        (80, {"kv_cache_dtype": "fp8"}, "kv_cache_dtype='fp8': it needs"),
        (90, {"activation_dtype": "float32", "dtype": "bfloat16"}, "activation_dtype='float32': .* is 'bfloat16'"),
        (90, {"activation_dtype": "bfloat16", "dtype": "float16"}, "activation_dtype='bfloat16': .* is 'float16'"),
    ],
)
@pytest.mark.simulated
def test_a_type_that_the_device_cannot_obey_is_refused_before_the_model_is_read(tmp_path, capability, fields, message):
    simulated = ptxsim.switched_to(capability) if capability else nullcontext()
    with simulated, pytest.raises(tl.InvalidArgumentError, match=message):
        Engine(tmp_path / "absent", **OURS if capability else {}, **fields)
