"""Every CPU kernel against its torch twin (to a tolerance), and against itself in another batch (exactly)."""

from itertools import cycle, product

import pytest
import torch
from torch.nn import functional

from tokenloom.kernels.cpu.backend import CpuKernels
from tokenloom.kernels.cpu.integer_tile import GROUP
from tokenloom.kernels.cpu.simd import LANES
from tokenloom.kernels.formats import INT8
from tokenloom.kernels.interface import Activation, Norm, Router, SamplingRow

import twin_cases
import twins
from selection import slow_except
from twins import FEATURES, REFERENCE, SAMPLING_ROWS, ints, run_add_norm, run_linear, run_sample, stored

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(scope="module")
def cpu():
    """The CPU kernels with 16-bit activations for int8 weights, which come nearest to the reference."""
    kernels = CpuKernels(num_threads=3)
    kernels.in_quads = False
    return kernels


@pytest.fixture(scope="module")
def quads():
    kernels = CpuKernels(num_threads=3)
    kernels.in_quads = True
    return kernels


@pytest.fixture(params=["cpu", "reference"])
def kernels(request, cpu):
    return cpu if request.param == "cpu" else REFERENCE


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", twin_cases.RECURRENT_TRIALS | twin_cases.REAL_RECURRENT_TRIALS)
def test_recurrent_layers(cpu, name):
    twin_cases.CHECKS[name](cpu)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (101, 37), (2101, 37), (192, 1600)])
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


def rotated(x):
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for i in range(LANES)] for j in range(LANES)])
    vectors = functional.pad(x, (0, -x.shape[1] % GROUP)).unflatten(1, (-1, LANES))
    return (vectors.double() @ signs.double()).flatten(1).float()


@pytest.mark.parametrize(("outputs", "inputs", "gated"), [(2, 1, False), (2101, 37, False), (70, 1600, True)])
def test_8_bit_activations_at_every_tile_height(quads, outputs, inputs, gated):
    x = ((torch.randn(200, inputs) * 512).floor() + 0.5) / 512  # rotates exactly, so the twin rounds the same values
    weight, rest = torch.randn(outputs, inputs) * inputs**-0.5, (torch.randn(outputs), Activation.SILU, gated)
    groups = rotated(x).unflatten(1, (-1, GROUP))
    peaks = groups.abs().amax(2, keepdim=True)
    rounded_x = ((groups * (torch.tensor(127) / peaks)).round() * peaks / 127).flatten(1)
    rounded_weight = INT8.dequantize(INT8.quantize(rotated(weight) / LANES, GROUP))

    whole = run_linear(quads, x, weight, *rest, int8=True)
    torch.testing.assert_close(whole, run_linear(REFERENCE, rounded_x, rounded_weight, *rest), atol=2e-5, rtol=2e-5)
    assert (whole - run_linear(REFERENCE, x, weight, *rest)).abs().mean() < 0.01
    for height in range(1, 14):
        assert torch.equal(run_linear(quads, x[40 : 40 + height], weight, *rest, int8=True), whole[40 : 40 + height])

    rows = torch.full((3, inputs), 7.0)
    quads.embed(ints([outputs - 1, 0, outputs]), quads.pack(stored(weight, int8=True)), range(outputs), rows, 2.0)
    torch.testing.assert_close(rows[:2], 2 * rotated(rounded_weight)[[-1, 0], :inputs], atol=1e-6, rtol=1e-6)
    assert not rows[2].any()


def test_with_8_bit_activations_an_expert_has_the_bits_of_plain_linear_layers(quads):
    x, logits, out = torch.randn(90, 200), torch.randn(90, 3), torch.empty(90, 200)
    ups, downs = torch.randn(3, 140, 200), torch.randn(3, 200, 70)
    up = quads.make_set([quads.pack(stored(each, int8=True), None, Activation.SILU, True) for each in ups])
    down = quads.make_set([quads.pack(stored(each, int8=True)) for each in downs])
    quads.mix_experts(x, twins.run_route(quads, logits, Router(1, range(3))), up, down, out, False)
    for expert in range(3):
        own = logits.argmax(1) == expert
        inner = run_linear(quads, x[own], ups[expert], None, Activation.SILU, True, int8=True)
        assert torch.equal(out[own], run_linear(quads, inner, downs[expert], int8=True))


def test_an_outlier_does_not_drown_the_8_bit_activations_beside_it(quads):
    x, weight = torch.randn(50, GROUP), torch.eye(GROUP)
    x[:, 5] = 500
    errors = (run_linear(quads, x, weight, int8=True) - x)[:, LANES:]
    unrotated = 500 / 127 / 12**0.5  # the mean error of rounding to steps that the outlier sets
    assert errors.square().mean().sqrt() < 1.1 * unrotated / LANES**0.5


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("outputs", "inputs", "gated"), [(101, 37, False), (70, 200, True)])
def test_lora_updates(cpu, outputs, inputs, gated, int8):
    twins.check_lora(cpu, 110, outputs, inputs, gated, int8)


@pytest.mark.parametrize("in_quads", [False, True])
def test_int8_holds_the_largest_sums_and_passes_on_what_is_not_a_number(cpu, quads, in_quads):
    x = torch.tensor([1e20, -1e-20, 0, torch.nan, torch.inf])[:, None].repeat(1, 4096)
    sums = run_linear(quads if in_quads else cpu, x, torch.full((3, 4096), -127.0), int8=True)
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
    kernels.embed(ints(ids), kernels.pack(stored(weight[30:80])), range(30, 80), out)
    weight[:30] = weight[80:] = 0
    assert torch.equal(out, weight[ids].float())


@pytest.mark.parametrize("width", [5, 64, 100])
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("has_update", [False, True])
def test_add_norm(cpu, width, centered, has_update):
    norm = Norm(torch.randn(width), torch.randn(width) if centered else None, 1e-5, centered)
    case = torch.randn(3, 19, width) if has_update else None, torch.randn(19, width) + 3, norm
    torch.testing.assert_close(run_add_norm(cpu, *case), run_add_norm(REFERENCE, *case), atol=1e-5, rtol=1e-5)


# Heads, KV heads, head size and tokens per block. The quick suite has each feature and shape, but not each pair.
ATTENTION_SHAPES = [(9, 3, 64, 16), (2, 2, 20, 5), (14, 1, 8, 24), (4, 2, 80, 64)]
ATTENTION_CASES = slow_except(list(product(FEATURES, ATTENTION_SHAPES)), *zip(FEATURES, cycle(ATTENTION_SHAPES)))


@pytest.mark.parametrize("case", ATTENTION_CASES, ids=str)
def test_attention(cpu, case):
    feature, shape = case
    for cuts in range(1, 70), range(7, 70, 7):
        twins.check_attention(cpu, feature, *shape, (70, 1, 16, 33), cuts)


@pytest.mark.parametrize("kind", twin_cases.ATTENTION_KINDS)
def test_other_kinds_of_attention(cpu, kind):
    for tokens_per_block, cuts in (5, range(1, 70)), (16, range(7, 70, 7)):
        twins.check_attention(
            cpu, tokens_per_block=tokens_per_block, lengths=(70, 1, 33), cuts=cuts, **twin_cases.ATTENTION_KINDS[kind]
        )


@pytest.mark.parametrize("kind", twins.ROUTERS)
def test_a_router_breaks_ties_in_the_same_way_in_any_batch(cpu, kind):
    twins.check_route(cpu, kind)
    twins.check_route(cpu, kind, num_experts=160, top_k=8)


def test_a_router_chooses_real_experts_from_any_logits(kernels):
    twins.check_route_of_odd_logits(kernels)


@pytest.mark.parametrize("case", twin_cases.EXPERTS)
def test_experts(cpu, case):
    twins.check_experts(cpu, **twin_cases.EXPERTS[case])


@pytest.mark.parametrize("int8", [False, True])
def test_linear_by_head(cpu, int8):
    twins.check_linear_by_head(cpu, 30, 3, 37, 70, int8)


def test_scale(kernels):
    twins.check_scale(kernels)


def test_attention_that_sees_both_ways(cpu):
    twins.check_encoder_attention(cpu, (33, 1, 16, 70))


@pytest.mark.parametrize("settings", SAMPLING_ROWS)
def test_sample(cpu, settings):
    twins.check_sample(cpu, settings, 60, 1003)


def test_ties_at_the_boundary_stay_in_the_draw(kernels):
    twins.check_ties_at_the_boundary(kernels)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [(SamplingRow(), 5), (SamplingRow(top_k=3), 3), (SamplingRow(top_p=0.6), 2), (SamplingRow(min_p=0.15), 4)],
)
def test_draws_follow_the_filtered_distribution(cpu, settings, kept):
    probs = torch.tensor([0.5, 0.2, 0.15, 0.1, 0.05])
    shares = run_sample(cpu, probs.log().repeat(20_000, 1), settings)[0].bincount() / 20_000
    torch.testing.assert_close(shares, probs[:kept] / probs[:kept].sum(), atol=0.012, rtol=0)


@pytest.mark.parametrize("top_k", [0, 1])
def test_logits_without_a_softmax(kernels, top_k):
    twins.check_logits_without_a_softmax(kernels, top_k)


@pytest.mark.parametrize("k", [1, 8, 300])
def test_log_softmax_and_top_k(cpu, k):
    twins.check_log_softmax_and_top_k(cpu, k)


def test_a_capture_reads_its_tensors_when_it_is_replayed(kernels):
    weight, x, middle, out = torch.randn(64, 64), torch.zeros(30, 64), torch.empty(30, 64), torch.empty(30, 64)
    matrix = kernels.pack(stored(weight))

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
