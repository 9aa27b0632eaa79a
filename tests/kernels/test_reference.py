"""The plain-torch kernels as a back end of their own: in 16 bits, in bounded memory, and on a GPU."""

import argparse

import pytest
import torch

import tokenloom as tl
from tokenloom.cli import check
from tokenloom.kernels.formats import FLOAT_FORMATS
from tokenloom.kernels.interface import Attention, Batch, LayerCache, SamplingRow
from tokenloom.kernels.reference import ReferenceKernels, attention, formats, sampling
from tokenloom.workers.startup.backends import Precision

import twin_cases
import twins
from helpers import (
    Engine,
    assert_within_twice_the_error_of_transformers,
    bits_together,
    mixed_requests,
    spread,
    tiny_model,
)
from selection import slow_except
from twins import REFERENCE, ints
from variants import TAKING_ALL_EXPERTS, VARIANTS, sample_request

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SMALL_POOL = tl.KvCacheConfig(max_tokens=2048)
LLAMA_8B = Attention(32, 8, 128, 128**-0.5)
LARGE_STEPS = {
    "a long context among short streams": [range(32_767, 32_768), *(range(n, n + 1) for n in range(100, 355))],
    "many long streams": [range(4000, 4001)] * 256,
    "a long prompt": [range(24_576, 32_768)],
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def kernels_on(device, dtype):
    kernels = ReferenceKernels(torch.device(device), dtype)
    kernels.is_invariant = False
    return kernels


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", twin_cases.IN_ANY_TYPE)
def test_bfloat16_agrees_with_float32(name, device):
    twin_cases.IN_ANY_TYPE[name](kernels_on(device, torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("name", twin_cases.IN_FLOAT32)
def test_a_gpu_samples_as_the_host_does(name):
    twin_cases.IN_FLOAT32[name](kernels_on("cuda", torch.float32))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", slow_except(VARIANTS, "llama"))
def test_16_bits_are_within_twice_the_error_of_transformers(family, device, tmp_path, monkeypatch):
    dtype = torch.float16 if family in ("gpt2", "opt", "bloom") else torch.bfloat16
    tiny_model(family, **VARIANTS[family][0] | TAKING_ALL_EXPERTS.get(family, {})).to(dtype).save_pretrained(tmp_path)
    if device == "cpu":  # which would compute in float32
        monkeypatch.setattr(
            "tokenloom.workers.startup.inspection.choose_precision", lambda *_: Precision(dtype, FLOAT_FORMATS[dtype])
        )
    engine = Engine(tmp_path, device=device, kernels="reference", max_num_tokens=32, kv_cache_config=SMALL_POOL)
    worker = engine.runner.worker
    keys = worker.pool.keys
    assert (keys.dtype, keys.device.type, worker.residual.dtype) == (
        dtype,
        device,
        torch.float32,
    )
    worker.pool.keys.fill_(torch.nan), worker.pool.values.fill_(torch.nan)
    requests = [sample_request(family, length, 16, top_p=0.9, seed=length) for length in (50, 9, 17, 30)]
    outcomes = list(map(engine.finish, list(map(engine.add, requests))))
    assert_within_twice_the_error_of_transformers(tmp_path, dtype, requests, outcomes)


@pytest.mark.parametrize("feature", ["plain", "window", "alibi"])
def test_tight_bounds_on_memory_change_no_attention(feature, monkeypatch):
    settings = Attention(4, 2, 16, 0.25, **twins.FEATURES[feature](4, 16))
    case = settings, [torch.randn(length, 8 * 16) for length in (90, 1, 33, 60, 35)], 5, [31, 32, 33]
    expected = twins.run_attention(REFERENCE, *case)
    for name, bound in {"MAX_SCORES": 1500, "MAX_GATHERED": 3200, "FEW_KEYS": 16}.items():
        monkeypatch.setattr(attention, name, bound)
    torch.testing.assert_close(twins.run_attention(REFERENCE, *case), expected)


def test_tight_bounds_on_memory_change_no_product_and_no_draw(monkeypatch):
    kernels, x, weight = kernels_on("cpu", torch.bfloat16), torch.randn(7, 100), torch.randn(50, 100) / 10

    def results():
        draws = twins.run_sample(kernels, weight, SamplingRow(top_k=9, top_p=0.9))
        return twins.run_linear(kernels, x, weight, dtype=torch.float32, int8=True), draws, kernels.top_k(x, 3)

    expected = results()
    monkeypatch.setattr(formats, "MAX_CONVERTED", 700)
    monkeypatch.setattr(sampling, "MAX_LOGITS", 300)
    torch.testing.assert_close(results(), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_int8_keeps_its_size(device):
    matrix = kernels_on(device, torch.bfloat16).pack(twins.stored(torch.randn(32, 256), int8=True))
    assert matrix.weights.nbytes + matrix.scales.nbytes < 1.1 * 32 * 256


def batch_of(sequences, device):
    """Returns a batch with these positions, in which all sequences share their blocks."""
    rows = ints([row for row, positions in enumerate(sequences) for _ in positions], device)
    positions = ints([position for each in sequences for position in each], device)
    return Batch(rows, positions, rows, ints(range(2048), device).repeat(len(sequences), 1))


@pytest.mark.parametrize(("name", "most_groups"), list(zip(LARGE_STEPS, (3, 16, 32), strict=True)))
def test_a_large_step_is_a_few_groups_of_bounded_size(name, most_groups):
    batch = REFERENCE.plan(batch_of(LARGE_STEPS[name], "cpu"), LLAMA_8B)
    groups = batch.plan.groups(LLAMA_8B, 16, batch.block_table)
    assert len(groups) <= most_groups and batch.plan.groups(LLAMA_8B, 16, batch.block_table) is groups
    assert torch.cat([group.tokens.unique() for group in groups]).sort().values.tolist() == [*range(len(batch.rows))]
    assert max(group.blocks.numel() * 8 * 128 for group in groups) <= attention.MAX_GATHERED
    assert max(group.positions.numel() * group.blocks.shape[1] for group in groups) <= attention.MAX_SCORES


@pytest.mark.gpu
@pytest.mark.parametrize("soft_cap", [None, 50.0])
@pytest.mark.parametrize("name", LARGE_STEPS)
def test_a_large_step_fits_beside_the_pool(name, soft_cap):
    kernels, settings = kernels_on("cuda", torch.bfloat16), Attention(32, 8, 128, 128**-0.5, soft_cap=soft_cap)
    batch, cache = (
        batch_of(LARGE_STEPS[name], "cuda"),
        LayerCache(*kernels.zeros((2, 8, 2048, 16, 128), kernels.dtype), 16),
    )
    qkv, out = (kernels.activations(len(batch.rows), heads * 128).normal_() for heads in (48, 32))
    cache.keys.normal_(), cache.values.fill_(3)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kernels.attend(qkv, kernels.plan(batch, settings), settings, cache, out)
    assert torch.cuda.max_memory_allocated() - before < 2**30
    assert (out - 3).abs().max() < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "quantization"), [((1, 1), "int8"), ((2, 1), None)], ids=str)
def test_every_kind_of_request_on_a_gpu(tiny, layout, quantization):
    outcomes, fields = {}, {"kernels": "reference", "quantization": quantization, "kv_cache_config": SMALL_POOL}
    for device, sizes in (None, (1, 1)), ("cuda", layout):
        with tl.Executor(tiny, spread(*sizes, device=device, max_beam_width=3, **fields)) as executor:
            outcomes[executor.model_info.device] = bits_together(executor, mixed_requests())
    for (tokens, log_probs), (expected, expected_log_probs) in zip(outcomes["cuda:0"], outcomes["cpu"], strict=True):
        assert tokens == expected
        torch.testing.assert_close(log_probs, expected_log_probs, atol=1e-3, rtol=0)


def test_the_reference_kernels_may_be_asked_for_on_a_gpu_and_mean_the_cpu_otherwise(tiny):
    assert Engine(tiny, device=None, kernels="reference").runner.limits.model == tl.ModelInfo(
        101, 32768, [2], "cpu", "float32", tiny, kernels="reference"
    )
    with pytest.raises(tl.InvalidArgumentError, match=r"device='cuda:99': (torch|this process sees)"):
        tl.Executor(tiny, tl.ExecutorConfig(device="cuda:99", kernels="reference"))


@pytest.mark.slow
def test_the_check_command_names_the_kernels_and_measures_what_they_do_not_promise(tiny, monkeypatch, capsys):
    monkeypatch.setattr(check, "config_fields", lambda _: {"kernels": "reference"})
    assert check.main(argparse.Namespace(model=tiny, quantization=None)) == 0
    title, right, reproducible, _, verdict = capsys.readouterr().out.splitlines()
    assert title == f"{tiny} on cpu, computing in float32 with the reference kernels"
    assert right.split()[:2] == ["Right", "ok"] and verdict.split() == ["Verdict", "PASSED"]
    assert reproducible.split()[:2] in (["Reproducible", "no"], ["Reproducible", "ok"])
