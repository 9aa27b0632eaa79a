"""Every Triton kernel against its torch twin: on the GPU where there is one, and else in the simulator."""

import pytest
import torch

from tokenloom.kernels.cuda.backend import CudaKernels

import twins

pytestmark = pytest.mark.gpu_or_simulated
DEVICE = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", twins.IN_ANY_TYPE)
def test_model_kernels(name, dtype):
    for is_invariant in (False, True) if name.startswith("linear") else (False,):
        twins.IN_ANY_TYPE[name](CudaKernels(DEVICE, dtype, batch_invariant=is_invariant))


@pytest.mark.parametrize("name", twins.IN_FLOAT32)
def test_sampling_kernels(name):
    twins.IN_FLOAT32[name](CudaKernels(DEVICE, torch.float32))


@pytest.mark.parametrize("name", twins.AT_FULL_SIZE)
def test_at_full_size(name):
    twins.AT_FULL_SIZE[name](CudaKernels(DEVICE, torch.bfloat16, batch_invariant=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_invariant_product_has_the_same_bits_in_both_tiles(dtype):
    kernels = CudaKernels(DEVICE, dtype, batch_invariant=True)
    x, weight = twins.random_for(kernels, 150, 300), twins.random_for(kernels, 70, 300)
    whole = twins.run_linear(kernels, x, weight, dtype=torch.float32)
    for rows in slice(149, 150), slice(3, 80):
        assert torch.equal(twins.run_linear(kernels, x[rows], weight, dtype=torch.float32), whole[rows])
