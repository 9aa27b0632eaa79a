"""Weight formats: stored matrices, their cuts, and each back end's `pack`."""

from dataclasses import replace
from functools import partial
from typing import get_args

import pytest
import torch

import tokenloom as tl
from tokenloom.kernels.cpu import formats as cpu_formats
from tokenloom.kernels.cpu.backend import CpuKernels
from tokenloom.kernels.cpu.quantized import ROTATED_INT8
from tokenloom.kernels.cuda import formats as cuda_formats
from tokenloom.kernels.cuda.backend import CudaKernels
from tokenloom.kernels.formats import (
    BFLOAT16,
    FLOAT_FORMATS,
    INT8,
    StoredMatrix,
    WeightFormat,
    in_groups,
)
from tokenloom.kernels.interface import Activation
from tokenloom.kernels.quantizations import QUANTIZATIONS
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.kernels.reference import formats as reference_formats

import twins

CPU = torch.device("cpu")
# Packing launches no Triton kernel, so the CUDA back end can do it on the host.
BACKENDS = {
    "cpu": partial(CpuKernels, 2),
    "cuda": partial(CudaKernels, CPU, torch.bfloat16),
    "reference": partial(ReferenceKernels, CPU, torch.bfloat16),
}


class Int4(WeightFormat):
    """A format that the package does not have: 0 to 15, with a zero point and a scale for each group."""

    def quantize(self, weight, group):
        groups = in_groups(weight.float(), group)
        zeros, scales = groups.amin(2), (groups.amax(2) - groups.amin(2)).clamp(min=1e-9) / 15
        values = ((groups - zeros[..., None]) / scales[..., None]).round().to(torch.uint8)
        return StoredMatrix(self, values.flatten(1)[:, : weight.shape[1]], scales, zeros, group)

    def dequantize(self, stored):
        groups = in_groups(stored.values, stored.group) * stored.scales[..., None] + stored.zeros[..., None]
        return groups.flatten(1)[:, : stored.shape[1]]

    def takes(self, scaling):
        return bool(scaling.zeros)


INT4 = Int4("int4", torch.uint8, default_group=32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", params=BACKENDS)
def kernels(request):
    return BACKENDS[request.param]()


def test_every_back_end_has_every_format_that_a_config_can_ask_for():
    for table in cpu_formats.FORMATS, cuda_formats.FORMATS, reference_formats.FORMATS:
        assert {*FLOAT_FORMATS.values(), *QUANTIZATIONS.values()} <= table.keys()
    assert set(QUANTIZATIONS) == set(get_args(get_args(tl.ExecutorConfig.__annotations__["quantization"])[0]))


@pytest.mark.parametrize("group", [16, 64, 128])
def test_int8_is_within_half_a_step_at_any_group_size(group):
    weight = torch.randn(5, 200)
    matrix = INT8.quantize(weight, group)
    assert (matrix.shape, matrix.scales.shape) == ((5, 200), (5, -(-200 // group)))
    assert (in_groups(INT8.dequantize(matrix) - weight, group).abs().amax(2) <= 0.501 * matrix.scales.float()).all()


def test_rotated_int8_stands_for_the_weights_that_it_was_given():
    weight = torch.randn(5, 128)
    torch.testing.assert_close(ROTATED_INT8.dequantize(ROTATED_INT8.quantize(weight, 64)), weight, atol=0.05, rtol=0)


@pytest.mark.parametrize("format", [INT8, INT4], ids=lambda each: each.name)
def test_a_stored_matrix_is_cut_at_group_borders_only(format):
    matrix = format.quantize(torch.randn(10, 200), 64)
    for inputs in slice(0, 64), slice(64, 192), slice(128, 200):
        shard = matrix.cut(slice(2, 7), inputs)
        assert torch.equal(format.dequantize(shard), format.dequantize(matrix)[2:7, inputs])
    for inputs in slice(0, 100), slice(100, 200):
        with pytest.raises(tl.ModelError, match=f"groups of 64 cannot be cut at inputs {inputs.start} to"):
            matrix.cut(slice(None), inputs)
    assert StoredMatrix.from_floats(torch.randn(10, 200), format).cut(slice(3), slice(100, 200)).shape == (3, 100)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": None}, r"need scales of shape \(4, 2\), not None"),
        ({"group": 32}, r"need scales of shape \(4, 4\), not \(4, 2\)"),
        ({"group": 0}, "positive group size, not 0"),
        ({"scales": torch.ones(4, 2)}, "cannot have group=64, scales=torch.float32"),
        ({"zeros": torch.ones(4, 2)}, "cannot have group=64, scales=torch.bfloat16, zeros=torch.float32"),
        ({"values": torch.ones(4, 128)}, "given as torch.float32 need scales of shape None"),
        ({"values": torch.ones(4, 128).int()}, "must be torch.int8 or floats, not torch.int32"),
    ],
)
def test_a_stored_matrix_whose_parts_disagree_is_refused(changes, message):
    with pytest.raises(tl.ModelError, match=message):
        replace(INT8.quantize(torch.randn(4, 128), 64), **changes)


def test_a_format_or_a_group_size_that_a_back_end_lacks_is_refused(kernels):
    with pytest.raises(tl.ModelError, match="do not have the weight format int4, only float32, float16"):
        kernels.pack(StoredMatrix.from_floats(torch.randn(4, 128), INT4))
    if isinstance(kernels, ReferenceKernels):
        twins.check_stored_int8(kernels, group=32)
    else:
        with pytest.raises(tl.ModelError, match="take int8 weights in groups of 64, not 32"):
            kernels.pack(INT8.quantize(torch.randn(4, 128), 32))


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_integers_that_are_stored_already_keep_their_values(name):
    twins.check_stored_int8(BACKENDS[name]())


def test_a_new_format_takes_one_entry_in_a_table(monkeypatch):
    def pack(stored, device, dtype):
        stored = stored.encoded(device)
        return stored.format, stored.values, torch.stack([stored.scales, stored.zeros], 1)

    def read_rows(matrix, rows, depth, dtype):
        return INT4.dequantize(StoredMatrix(INT4, matrix.weights[rows], *matrix.scales[rows].unbind(1), 32)).to(dtype)

    monkeypatch.setitem(reference_formats.FORMATS, INT4, reference_formats.Support(pack, read_rows, groups=(32,)))
    x, weight, out = torch.randn(3, 100), torch.randn(20, 100), torch.empty(3, 20)
    twins.REFERENCE.linear(x, twins.REFERENCE.pack(StoredMatrix.from_floats(weight, INT4)), out)
    torch.testing.assert_close(out, x @ INT4.dequantize(INT4.quantize(weight, 32)).T)


@pytest.mark.parametrize("format", [None, BFLOAT16, INT8], ids=["float32", "bfloat16", "int8"])
def test_a_gated_matrix_gives_the_same_bits_whatever_the_slabs_that_it_is_packed_in(monkeypatch, format):
    kernels, x, weight = CpuKernels(1), torch.randn(3, 100), torch.randn(2 * 150, 100)
    outs = [torch.empty(3, 150), torch.empty(3, 150)]
    for out, num_rows in zip(outs, (2048, 64), strict=True):
        monkeypatch.setattr("tokenloom.kernels.cpu.linear.ROWS_PACKED_AT_ONCE", num_rows)
        kernels.linear(x, kernels.pack(StoredMatrix.from_floats(weight, format), None, Activation.SILU, True), out)
    assert torch.equal(*outs)
