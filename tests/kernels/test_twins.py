"""Every CPU kernel against its torch twin (to a tolerance), and against itself in another batch (exactly)."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tokenloom.kernels.cpu.backend import CpuKernels
from tokenloom.kernels.cpu.simd import LANES
from tokenloom.kernels.interface import Activation, Knobs, Norm

import twins
from twins import FEATURES, KNOBS, REFERENCE, ints, run_add_norm, run_linear, run_sample

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(num_threads=3)


@pytest.fixture(params=["cpu", "reference"])
def kernels(request, cpu):
    return cpu if request.param == "cpu" else REFERENCE


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (101, 37), (192, 1600)])
def test_linear_at_every_tile_height(cpu, dtype, outputs, inputs):
    x, weight = torch.randn(150, inputs), (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    whole = run_linear(cpu, x, weight)
    torch.testing.assert_close(whole, run_linear(REFERENCE, x, weight), atol=2e-5, rtol=0)
    for height in range(1, 27):
        assert torch.equal(run_linear(cpu, x[40 : 40 + height], weight), whole[40 : 40 + height])


@pytest.mark.parametrize(("outputs", "inputs", "gated"), [(2, 1, False), (2101, 37, False), (70, 1600, True)])
def test_int8_at_every_tile_height(cpu, outputs, inputs, gated):
    for height in *range(1, 14), 200:
        twins.check_int8(cpu, height, outputs, inputs, gated)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("outputs", "inputs", "gated"), [(101, 37, False), (70, 200, True)])
def test_low_rank_updates(cpu, outputs, inputs, gated, int8):
    twins.check_low_rank(cpu, 110, outputs, inputs, gated, int8)


def test_int8_holds_the_largest_sums_and_passes_on_what_is_not_a_number(cpu):
    x = torch.tensor([1e20, -1e-20, 0, torch.nan, torch.inf])[:, None].repeat(1, 4096)
    sums = run_linear(cpu, x, torch.full((3, 4096), -127.0), int8=True)
    torch.testing.assert_close(sums[:3], x[:3, :3] * -127 * 4096, atol=0, rtol=1e-5)
    assert sums[3:].isnan().all()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", Activation)
def test_bias_and_activation(cpu, activation, gated):
    x = torch.linspace(-1, 1, 301)[:, None] ** 3 * 120
    case = x, torch.randn(42, 1).bfloat16(), torch.randn(42), activation, gated
    torch.testing.assert_close(run_linear(cpu, *case), run_linear(REFERENCE, *case), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding_reads_packed_weights_exactly(kernels, dtype):
    weight, ids, out = torch.randn(101, 24).to(dtype), torch.randperm(101), torch.empty(101, 24)
    kernels.embed(ints(ids), kernels.pack(weight[30:80]), range(30, 80), out)
    weight[:30] = weight[80:] = 0
    assert torch.equal(out, weight[ids].float())


@pytest.mark.parametrize("width", [5, 64, 100])
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("has_update", [False, True])
def test_add_norm(cpu, width, centered, has_update):
    norm = Norm(torch.randn(width), torch.randn(width) if centered else None, 1e-5, centered)
    case = torch.randn(3, 19, width) if has_update else None, torch.randn(19, width) + 3, norm
    torch.testing.assert_close(run_add_norm(cpu, *case), run_add_norm(REFERENCE, *case), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "tokens_per_block"), [(9, 3, 64, 16), (2, 2, 20, 5), (14, 1, 8, 24), (4, 2, 80, 64)]
)
def test_attention(cpu, feature, heads, kv_heads, size, tokens_per_block):
    for cuts in range(1, 70), range(7, 70, 7):
        twins.check_attention(cpu, feature, heads, kv_heads, size, tokens_per_block, (70, 1, 16, 33), cuts)


def test_attention_that_sees_both_ways(cpu):
    twins.check_encoder_attention(cpu, (33, 1, 16, 70))


@pytest.mark.parametrize("knobs", KNOBS)
def test_sample(cpu, knobs):
    twins.check_sample(cpu, knobs, 60, 1003)


def test_ties_at_the_boundary_stay_in_the_draw(kernels):
    twins.check_ties_at_the_boundary(kernels)


@pytest.mark.parametrize(
    ("knobs", "kept"), [(Knobs(), 5), (Knobs(top_k=3), 3), (Knobs(top_p=0.6), 2), (Knobs(min_p=0.15), 4)]
)
def test_draws_follow_the_filtered_distribution(cpu, knobs, kept):
    probs = torch.tensor([0.5, 0.2, 0.15, 0.1, 0.05])
    shares = run_sample(cpu, probs.log().repeat(20_000, 1), knobs)[0].bincount() / 20_000
    torch.testing.assert_close(shares, probs[:kept] / probs[:kept].sum(), atol=0.012, rtol=0)


@pytest.mark.parametrize("top_k", [0, 1])
def test_logits_without_a_softmax(kernels, top_k):
    twins.check_logits_without_a_softmax(kernels, top_k)


@pytest.mark.parametrize("k", [1, 8, 300])
def test_log_softmax_and_top_k(cpu, k):
    twins.check_log_softmax_and_top_k(cpu, k)


def test_a_capture_reads_its_tensors_when_it_is_replayed(kernels):
    weight, x, middle, out = torch.randn(64, 64), torch.zeros(30, 64), torch.empty(30, 64), torch.empty(30, 64)
    matrix = kernels.pack(weight)

    def launch():
        kernels.linear(x, matrix, middle)
        kernels.linear(middle, matrix, out)
        kernels.call(out.neg_)
        kernels.linear(out, matrix, middle)

    replay = kernels.capture(launch)
    for _ in range(50):
        x.normal_()
        replay()
        torch.testing.assert_close(middle, -x @ weight.T @ weight.T @ weight.T, atol=1e-2, rtol=0)


@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ, reason="this is the narrowed run")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="narrows an x86 CPU")
@pytest.mark.parametrize("name", ["AVX2", "NEON"])
def test_other_instruction_sets(name, tmp_path):
    if name == "AVX2" and LANES <= 8:
        pytest.skip("this CPU has no more than that")
    program = [Path(__file__).with_name("as_neon.py")] if name == "NEON" else ["-m", "pytest", "-qx"]
    features = f"+avx,{'-' if name == 'NEON' else '+'}avx2,+fma,+f16c"
    env = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "TOKENLOOM_CACHE": str(tmp_path)}
    run = subprocess.run([sys.executable, *program, __file__], env=env, capture_output=True, text=True, timeout=280)
    assert run.returncode == 0, run.stdout + run.stderr
