"""The kernels for grids and FP8 against plain torch: on the GPU where there is one, and else in the simulator."""

import itertools

import pytest
import torch
from quantized_twins import E4M3, ON_FP8_UNITS, WIDENED, WITH_FP8, matrix_of

from tokenloom.kernels.cuda import grid_layout, target
from tokenloom.kernels.cuda.backend import CudaKernels
from tokenloom.kernels.formats import BY_BLOCK, BY_GROUP
from tokenloom.kernels.reference import ReferenceKernels

import ptxsim
from random_grids import LAYOUTS
from selection import exhaustive_unless

CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_initialized() else CPU
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
CHECKS = WIDENED | ON_FP8_UNITS
# Compiling takes most of the time. The simulator runs every check in bfloat16 and invariant mode, and these too.
ALSO_SIMULATED = {
    (BF16, False): [name for name in CHECKS if "many rows" in name or "by tensor" in name] + ["product, gated"],
    (F16, False): ["weights of Q5_K", "weights of NVFP4", "weights of Q8_0", "product, FP8 blocks", "FP8 cache"],
    (F32, True): ["weights of Q6_K", "weights of FP8 blocks", "weights of groups of 48", "attention, FP8"],
    (F32, False): ["product, FP8 by row"],
}


def cases():
    for name, dtype, is_invariant in itertools.product(CHECKS, [BF16, F16, F32], [False, True]):
        is_simulated = (dtype, is_invariant) == (BF16, True) or name in ALSO_SIMULATED.get((dtype, is_invariant), ())
        where = pytest.mark.gpu_or_simulated if is_simulated else pytest.mark.gpu
        yield pytest.param(name, dtype, is_invariant, marks=[where, *exhaustive_unless(dtype == BF16 and is_invariant)])


def run_check(name, dtype, is_invariant):
    if name in ON_FP8_UNITS and target.target().capability < 89:
        pytest.skip("needs a GPU with FP8 units")
    torch.manual_seed(0)
    CHECKS[name](CudaKernels(DEVICE, dtype, batch_invariant=is_invariant, **WITH_FP8 if name in ON_FP8_UNITS else {}))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype", "is_invariant"), list(cases()), ids=str)
def test_quantized_kernels(name, dtype, is_invariant):
    run_check(name, dtype, is_invariant)


@pytest.mark.exhaustive
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("capability", "name"),
    [
        *((80, name) for name in ("product, gated", "weights of NVFP4", "weights of FP8 by row", "weights of Q5_0")),
        *((89, name) for name in ("product, FP8 by row", "product, FP8 blocks", "FP8 cache", "attention, FP8")),
    ],
)
def test_on_older_gpus(capability, name):
    with ptxsim.switched_to(capability):
        run_check(name, BF16, is_invariant=True)
        assert target.target().capability == capability


@pytest.mark.parametrize("name", ["FP8 cache", "attention, FP8", "attention, FP8 latent"])
def test_the_torch_kernels_have_an_fp8_cache_too(name):
    torch.manual_seed(0)
    kernels = ReferenceKernels(CPU, BF16, kv_dtype=E4M3)
    kernels.is_invariant = False
    ON_FP8_UNITS[name](kernels)


@pytest.mark.parametrize("inputs", [576, 2880, 4096])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_packed_matrix_keeps_its_size(layout, inputs):
    """The checkpoint's size is taken with zero points of the codes' width, and a K type's scales at six bits."""
    stored = matrix_of(layout, 2, inputs)
    sizes = {name: each.nbytes for name in (*BY_GROUP, *BY_BLOCK) if (each := getattr(stored, name)) is not None}
    shares = {"zeros": stored.format.bits / 8} | (
        dict.fromkeys(["scales", "mins"], 0.75) if "block_mins" in sizes else {}
    )
    in_checkpoint = 2 * inputs * stored.format.bits / 8 + sum(
        size * shares.get(name, 1) for name, size in sizes.items()
    )
    matrix = CudaKernels(CPU, BF16).pack(stored)
    assert matrix.weights.nbytes + matrix.scales.nbytes <= 1.1 * in_checkpoint


def test_packing_in_slabs_changes_nothing(monkeypatch):
    stored, kernels = matrix_of("Q5_K", 11, 512), CudaKernels(CPU, BF16)
    whole = kernels.pack(stored)
    monkeypatch.setattr(grid_layout, "PACKED_AT_ONCE", 3 * 512)
    in_slabs = kernels.pack(stored)
    assert torch.equal(in_slabs.weights, whole.weights) and torch.equal(in_slabs.scales, whole.scales)
