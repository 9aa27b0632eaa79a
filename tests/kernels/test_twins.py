"""Every CPU kernel against its torch twin (to a tolerance), and against itself in another batch (exactly)."""

import os
import platform
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tokenloom.kernels.cpu.backend import CpuKernels
from tokenloom.kernels.interface import (
    SEEN,
    Activation,
    Attention,
    Batch,
    Knobs,
    LayerCache,
    Norm,
    SamplingTable,
)
from tokenloom.kernels.outcomes import ALL_BANNED, NOT_A_NUMBER
from tokenloom.kernels.reference import ReferenceKernels

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
REFERENCE = ReferenceKernels()


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(num_threads=3)


@pytest.fixture(params=["cpu", "reference"])
def kernels(request, cpu):
    return cpu if request.param == "cpu" else REFERENCE


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32)


def run_linear(kernels, x, weight, bias=None, activation=Activation.NONE, gated=False):
    guarded = torch.full((len(x), len(weight) // (1 + gated) + 1), 7.0)
    kernels.linear(x, kernels.pack(weight, bias, activation, gated), guarded[:, :-1])
    assert (guarded[:, -1] == 7).all(), "wrote past the end of a row"
    return guarded[:, :-1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (101, 37), (192, 1600)])
def test_linear_at_every_tile_height(cpu, dtype, outputs, inputs):
    x, weight = torch.randn(150, inputs), (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    whole = run_linear(cpu, x, weight)
    torch.testing.assert_close(whole, run_linear(REFERENCE, x, weight), atol=2e-5, rtol=0)
    for height in range(1, 27):
        assert torch.equal(run_linear(cpu, x[40 : 40 + height], weight), whole[40 : 40 + height])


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
    update, residual = torch.randn(3, 19, width) if has_update else None, torch.randn(19, width) + 3
    results = [(residual.clone(), torch.empty(19, width)) for _ in range(2)]
    for kernels, (summed, out) in zip((cpu, REFERENCE), results, strict=True):
        kernels.add_norm(update, summed, norm, out)
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


def run_attention(kernels, attention, sequences, tokens_per_block, chunk):
    """Feeds all sequences `chunk` tokens a step, over shuffled blocks of a pool full of NaN."""
    width = -(-max(map(len, sequences)) // tokens_per_block)
    table = ints(torch.randperm(len(sequences) * width)).view(-1, width)
    table[0] = table[0].sort().values  # so that some blocks are neighbours
    shapes = kernels.kv_block_shapes(attention.head_size, tokens_per_block)
    pool = [torch.full((attention.num_kv_heads, table.numel(), *shape), torch.nan) for shape in shapes]
    cache, outputs = LayerCache(*pool, tokens_per_block), {}
    for start in range(0, max(map(len, sequences)), chunk):
        step = [(row, p) for row, s in enumerate(sequences) for p in range(start, min(len(s), start + chunk))]
        rows, positions = (ints(column) for column in zip(*step, strict=True))
        qkv = torch.stack([sequences[row][position] for row, position in step])
        batch, out = (
            Batch(rows, positions, rows, table),
            torch.empty(len(step), attention.num_heads * attention.head_size),
        )
        kernels.write_kv(qkv, batch, attention, cache)
        kernels.attend(qkv, batch, attention, cache, out)
        outputs.update(zip(step, out, strict=True))
    return torch.stack([outputs[key] for key in sorted(outputs)])


FEATURES = {
    "plain": lambda heads, size: {},
    "rope": lambda heads, size: {"rope": torch.rand(70, 2, size // 2)},
    "partial rope": lambda heads, size: {"rope": torch.rand(70, 2, 3)},
    "window": lambda heads, size: {"window": 21},
    "soft cap": lambda heads, size: {"soft_cap": 1.5},
    "alibi": lambda heads, size: {"alibi_slopes": torch.rand(heads)},
    "distance bias": lambda heads, size: {"distance_bias": torch.randn(heads, 9)},
}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "tokens_per_block"), [(9, 3, 64, 16), (2, 2, 20, 5), (14, 1, 8, 24), (4, 2, 80, 64)]
)
def test_attention(cpu, feature, heads, kv_heads, size, tokens_per_block):
    attention = replace(Attention(heads, kv_heads, size, size**-0.5), **FEATURES[feature](heads, size))
    sequences = [torch.randn(length, (heads + 2 * kv_heads) * size) for length in (70, 1, 16, 33)]
    whole = run_attention(cpu, attention, sequences, tokens_per_block, 70)
    expected = run_attention(REFERENCE, attention, sequences, tokens_per_block, 30)
    torch.testing.assert_close(whole, expected, atol=1e-5, rtol=1e-5)
    assert torch.equal(run_attention(cpu, attention, sequences, tokens_per_block, 1), whole)
    assert torch.equal(run_attention(cpu, attention, sequences[:1], 16, 7), whole[:70])


def run_sample(kernels, logits, knobs, counts=None, bias=None, seed=-5):
    """Row i of the logits is drawn at position i."""
    logits, zeros = logits.clone(), torch.zeros(logits.shape[1])
    state = [torch.stack([zeros, zeros if x is None else x]) for x in (counts, bias)]
    table = SamplingTable(torch.tensor([Knobs(), knobs]), torch.tensor([0, seed]), *state)
    return kernels.sample(logits, ints([1] * len(logits)), ints(range(len(logits))), table), logits


@pytest.mark.parametrize(
    "knobs",
    [
        Knobs(),
        Knobs(top_k=1),
        Knobs(top_k=7, temperature=3),
        Knobs(top_k=5000),
        Knobs(top_p=0.8, temperature=0.7),
        Knobs(top_p=1e-9),
        Knobs(min_p=0.05),
        Knobs(top_k=40, top_p=0.9, min_p=0.01),
        Knobs(0.8, 20, 1, 0, 1.3, 0.5, -0.25, has_counts=True, has_bias=True),
    ],
)
def test_sample(cpu, knobs):
    logits = torch.randn(60, 1003) * 2
    logits[:, ::5] = -torch.inf
    counts = torch.randint(3, (1003,)) + SEEN * torch.randint(2, (1003,))
    case = logits, knobs, counts, torch.randn(1003)
    torch.testing.assert_close(run_sample(cpu, *case), run_sample(REFERENCE, *case), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("knobs", "kept"), [(Knobs(), 5), (Knobs(top_k=3), 3), (Knobs(top_p=0.6), 2), (Knobs(min_p=0.15), 4)]
)
def test_draws_follow_the_filtered_distribution(cpu, knobs, kept):
    probs = torch.tensor([0.5, 0.2, 0.15, 0.1, 0.05])
    draws, _ = run_sample(cpu, probs.log().repeat(20_000, 1), knobs)
    shares = draws.tokens.bincount() / 20_000
    torch.testing.assert_close(shares, probs[:kept] / probs[:kept].sum(), atol=0.012, rtol=0)


@pytest.mark.parametrize("top_k", [0, 1])
def test_logits_without_a_softmax(kernels, top_k):
    logits = torch.randn(4, 37)
    logits[0, 36], logits[1], logits[2, 9], logits[3] = torch.nan, -torch.inf, torch.inf, torch.nan
    draws, _ = run_sample(kernels, logits, Knobs(temperature=0.5, top_k=top_k))
    assert draws.tokens.tolist() == [NOT_A_NUMBER, ALL_BANNED, 9, NOT_A_NUMBER]
    assert draws.log_probs[2] == 0


@pytest.mark.parametrize("k", [1, 8, 300])
def test_log_softmax_and_top_k(cpu, k):
    logits = torch.randn(5, 203).mul(4).round()  # many ties
    logits[0, 3:] = -torch.inf
    expected = logits.log_softmax(1)
    cpu.log_softmax(logits)
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(cpu.top_k(logits, k), REFERENCE.top_k(logits, k), atol=0, rtol=0)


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
@pytest.mark.parametrize(("lanes", "features"), [(8, "+avx,+avx2,+fma,+f16c"), (4, "+avx,-avx2,+fma,+f16c")])
def test_narrower_instruction_sets(lanes, features):
    """AVX2, and the four lanes that NEON has."""
    check = f"from tokenloom.kernels.cpu.simd import LANES; assert LANES == {lanes}"
    command = [sys.executable, "-c", f"{check}; import pytest; raise SystemExit(pytest.main(['-qx', {__file__!r}]))"]
    narrowed = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    run = subprocess.run(command, env=os.environ | narrowed, capture_output=True, text=True, timeout=280)
    assert run.returncode == 0, run.stdout + run.stderr
