"""The CPU kernels on weights that lie on a grid, and with each `activation_dtype`."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.nn import functional

import tokenloom as tl
from tokenloom.kernels.cpu.backend import CpuKernels
from tokenloom.kernels.cpu.grid_tile import span_of
from tokenloom.kernels.formats import INT8, WHOLE_ROW, Scaling, StoredMatrix, in_groups
from tokenloom.kernels.grids import FP4, FP8, UINT4, UINT5, UINT6, UINT8
from tokenloom.kernels.interface import Activation, Matrix, Router
from tokenloom.kernels.lora_table import WIDTH, LoraTable

import twins
from random_grids import LAYOUTS, random_matrix
from selection import slow_except
from twins import REFERENCE, ints

# Each layout has operators of its own to compile.
NAMES = slow_except(list(LAYOUTS), "Q4_K", "Q6_K", "Q8_0", "NVFP4", "FP8 blocks")
HEIGHTS = [*range(1, 14), 97]


@cache
def cpu(activation_dtype=None):
    return CpuKernels(3, activation_dtype=activation_dtype)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def multiply(kernels, x, matrix, lora_slots=None):
    guarded = torch.full((len(x), matrix.shape[0] // (1 + matrix.gated) + 1), 7.0)
    kernels.linear(functional.pad(x, (0, 40), value=torch.nan)[:, :-40], matrix, guarded[:, :-1], lora_slots)
    assert (guarded[:, -1] == 7).all(), "wrote past the end of a row"
    return guarded[:, :-1]


def as_multiplied(x, stored, activation_dtype):
    """Returns x as it is once the kernels have rounded it."""
    if activation_dtype or stored.format == FP8:
        return x.to(getattr(torch, activation_dtype or "float32")).float()
    spans = in_groups(x, span_of(stored.format, stored.scaling))
    peaks = spans.abs().amax(2, keepdim=True).clamp(min=1e-30)
    return ((spans * (torch.tensor(127) / peaks)).round() * peaks / 127).flatten(1)[:, : x.shape[1]]


@pytest.mark.parametrize("activation_dtype", [None, "float32", "bfloat16"])
@pytest.mark.parametrize("name", NAMES)
def test_a_product_is_right_and_has_the_same_bits_in_any_batch(name, activation_dtype):
    kernels = cpu(activation_dtype)
    for outputs, inputs, gated in (2, 1, False), (301, 592, False), (70, 300, True), (4200, 70, True):
        stored, x = random_matrix(*LAYOUTS[name], outputs, inputs), torch.randn(230, inputs) / inputs**0.5
        options = torch.randn(outputs), Activation.SILU, gated
        matrix = kernels.pack(stored, *options)
        whole, rounded = multiply(kernels, x, matrix), as_multiplied(x, stored, activation_dtype)
        expected = multiply(REFERENCE, rounded, REFERENCE.pack(stored, *options))
        torch.testing.assert_close(whole, expected, atol=2e-5, rtol=2e-5)
        for height in HEIGHTS:
            assert torch.equal(multiply(kernels, x[41 : 41 + height], matrix), whole[41 : 41 + height])


@pytest.mark.parametrize("name", NAMES)
def test_rows_are_looked_up_as_stored_and_take_no_more_memory(name):
    (grid, scaling), out = LAYOUTS[name], torch.full((70, 512), 7.0)
    stored = random_matrix(grid, scaling, 64, 512)
    table = cpu().pack(stored)
    cpu().embed(ints(range(70)), table, range(3, 67), out, 2.0)
    torch.testing.assert_close(out, functional.pad(2 * grid.dequantize(stored), (0, 0, 3, 3)), atol=1e-6, rtol=1e-6)
    fields = stored.scales, stored.zeros, stored.mins, stored.block_scales, stored.block_mins
    assert table.weights.nbytes == 64 * 512 * grid.bits // 8
    assert table.scales.nbytes == sum(each.nbytes for each in fields if each is not None)


@pytest.mark.parametrize("name", slow_except(["Q4_0", "Q5_0", "int4 head", "Q6_K", "Q8_0", "MXFP4"], "Q6_K", "Q8_0"))
def test_the_largest_integer_sums_fit_and_what_is_not_a_number_is_passed_on(name):
    grid, scaling = LAYOUTS[name]
    extremes = torch.tensor([7, 15] if grid == FP4 else [0, (1 << grid.bits) - 1], dtype=torch.uint8)
    stored = replace(random_matrix(grid, scaling, 2, 512), values=extremes[:, None].repeat(1, 512))
    x = torch.tensor([1e20, -1e-20, 0, torch.nan, torch.inf])[:, None].repeat(1, 512)
    sums, weights = multiply(cpu(), x, cpu().pack(stored)), grid.dequantize(stored)
    assert ((sums[:3] - x[:3] @ weights.T).abs() <= 1e-5 * x[:3].abs() @ weights.abs().T).all()
    assert sums[3:].isnan().all()


def test_fp8_weights_that_are_not_a_number_are_refused():
    stored = random_matrix(*LAYOUTS["FP8 blocks"], 4, 128)
    stored.values[2, 77] = 0xFF
    with pytest.raises(tl.ModelError, match="fp8 weights are not a number"):
        cpu().pack(stored)


@pytest.mark.parametrize("activation_dtype", [None, "float32", "bfloat16"])
@pytest.mark.parametrize("name", ["Q4_K", "floats"])
def test_an_expert_has_the_bits_of_plain_linear_layers(name, activation_dtype):
    kernels, x, logits, out = cpu(activation_dtype), torch.randn(90, 200), torch.randn(90, 3), torch.empty(90, 200)

    def matrices(*shape, **options):
        stored = (
            random_matrix(*LAYOUTS[name], *shape) if name in LAYOUTS else twins.stored(torch.randn(shape))
            for _ in range(3)
        )
        return kernels.make_set([kernels.pack(each, **options) for each in stored])

    up, down = matrices(140, 200, activation=Activation.SILU, gated=True), matrices(200, 70)
    kernels.mix_experts(x, twins.run_route(kernels, logits, Router(1, range(3))), up, down, out, False)
    for expert in range(3):
        own = logits.argmax(1) == expert
        inner = multiply(kernels, x[own], up.members[expert])
        assert torch.equal(out[own], multiply(kernels, inner, down.members[expert]))


def test_a_matrix_of_several_formats_takes_biases_and_adapters():
    parts = [
        (random_matrix(*LAYOUTS[name], rows, 256), torch.randn(rows)) for name, rows in [("Q4_K", 37), ("Q6_K", 21)]
    ]
    x, down, up, slots = torch.randn(9, 256) / 16, torch.randn(4, 256), torch.randn(58, 4), ints([0, -1, 0] * 3)
    expected = torch.cat([x @ part.format.dequantize(part).T + bias for part, bias in parts], 1)
    expected += (slots == 0)[:, None] * (x @ down.T @ up.T)
    for kernels in cpu("float32"), REFERENCE:
        table = LoraTable(torch.zeros(1, WIDTH, dtype=torch.int64), 4)
        table.put(0, 4, kernels.pack_lora(down, up))
        matrix = replace(Matrix.stacked([kernels.pack(*part) for part in parts]), lora_table=table)
        torch.testing.assert_close(multiply(kernels, x, matrix, slots), expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (2101, 37), (192, 1600)])
def test_bfloat16_activations_meet_bfloat16_weights_with_the_same_bits_in_any_batch(outputs, inputs, dtype):
    kernels, x, weight = cpu("bfloat16"), torch.randn(150, inputs), torch.randn(outputs, inputs) / inputs**0.5
    matrix, rounded = kernels.pack(twins.stored(weight.to(dtype))), weight.bfloat16().float()
    whole = multiply(kernels, x, matrix)
    torch.testing.assert_close(whole, x.bfloat16().float() @ rounded.T, atol=2e-5, rtol=0)
    for height in HEIGHTS:
        assert torch.equal(multiply(kernels, x[40 : 40 + height], matrix), whole[40 : 40 + height])
    kernels.embed(ints(range(outputs)), matrix, range(outputs), rows := torch.empty(outputs, inputs))
    assert torch.equal(rows, rounded)


def test_bfloat16_activations_pass_on_every_nan():
    x = torch.tensor([[0x7FFFFFFF], [0x7F800001], [-1]], dtype=torch.int32).view(torch.float32)
    assert multiply(cpu("bfloat16"), x, cpu("bfloat16").pack(twins.stored(torch.ones(2, 1)))).isnan().all()


def test_float32_activations_are_not_rounded_beside_int8_either():
    x, weight = torch.randn(20, 200), torch.randn(70, 200) / 14
    product = multiply(cpu("float32"), x, cpu("float32").pack(StoredMatrix.from_floats(weight, INT8)))
    torch.testing.assert_close(product, x @ INT8.dequantize(INT8.quantize(weight, 64)).T, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("grid", "most"), [(UINT4, 0.08), (UINT5, 0.039), (UINT6, 0.02), (UINT8, 0.005), (FP8, 0.027)])
@pytest.mark.parametrize("size", [1e-3, 1.0, 1e3])
def test_rounding_at_load_is_near_what_its_bits_allow(grid, most, size):
    weight = torch.randn(40, 600) * size
    rounded = grid.dequantize(grid.quantize(weight, grid.default_group))
    assert (rounded - weight).norm() < most * weight.norm()


@pytest.mark.parametrize("value", [0.0, 0.37, -0.37])
def test_rounding_at_load_keeps_a_constant_row(value):
    weight = torch.full((2, 256), value)
    torch.testing.assert_close(UINT4.dequantize(UINT4.quantize(weight, 32)), weight, atol=0, rtol=2e-3)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_cut_within_a_group_or_a_block_keeps_every_weight(name):
    grid = (stored := random_matrix(*LAYOUTS[name], 9, 600)).format
    for inputs in slice(0, 96), slice(96, 600), slice(256, 544):
        assert torch.equal(grid.dequantize(stored.cut(slice(2, 7), inputs)), grid.dequantize(stored)[2:7, inputs])


@pytest.mark.parametrize(
    ("grid", "scaling"),
    [
        (UINT4, Scaling(24, scales=torch.float16)),
        (UINT4, Scaling(32, 48, scales=torch.uint8, block_scales=torch.float16)),
        (UINT4, Scaling(32, scales=torch.float64)),
        (UINT4, Scaling(32, scales=torch.float16, zeros=torch.uint8, mins=torch.float16)),
        (FP8, Scaling(WHOLE_ROW, scales=torch.float32, zeros=torch.uint8)),
    ],
)
def test_scales_that_no_kernel_reads_are_refused(grid, scaling):
    with pytest.raises(tl.ModelError, match="cannot have group="):
        random_matrix(grid, scaling, 4, 96)
