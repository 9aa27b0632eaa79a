"""Every Triton kernel against its torch twin: on the GPU where there is one, and else in the simulator."""

import bisect
import importlib.util
import inspect
import itertools
from pathlib import Path

import psutil
import pytest
import torch

from tokenloom.kernels.cuda import attention, backend, linear_tiles, norm, target
from tokenloom.kernels.cuda.backend import CudaKernels
from tokenloom.workers.startup.self_check.inventory import ROW_COUNTS

import ptxsim
import twin_cases
import twins
from selection import exhaustive_except, exhaustive_unless

DEVICE = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
MODES = {"default": False, "invariant": True}
HAVE_TWO_MODES = ("linear", "int8", "LoRA", "attention", "long contexts", "experts")
# Compiling takes most of the time. So the simulator runs every check in bfloat16, and these, which reach every kernel,
# in the other types and on an Ampere too. The slow suite has each check once, and these in both modes.
FEW = [
    "linear, few rows",
    "linear, several bands",
    "int8, gated",
    "LoRA",
    "embedding",
    "block copies",
    "norm of 100, 3 updates",
    "long contexts, mixed",
    "attention, head norms",
    "attention, latent",
    "experts, added",
    "scale",
    "convolution",
    "recurrence, DeltaNet",
    "gated norm, by head",
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def model_cases():
    for name in twin_cases.IN_ANY_TYPE:
        modes = list(MODES) if name.startswith(HAVE_TWO_MODES) else ["default"]
        simulated = [(torch.bfloat16, mode) for mode in modes]
        if name in FEW:
            simulated += [(torch.float16, modes[0]), (torch.float32, modes[-1])]
        for dtype, mode in itertools.product(DTYPES, modes):
            where = pytest.mark.gpu_or_simulated if (dtype, mode) in simulated else pytest.mark.gpu
            is_kept = dtype == torch.bfloat16 and (mode == "default" or name in FEW)
            yield pytest.param(name, dtype, mode, marks=[where, *exhaustive_unless(is_kept)])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype", "mode"), list(model_cases()), ids=str)
def test_model_kernels(name, dtype, mode):
    twin_cases.IN_ANY_TYPE[name](CudaKernels(DEVICE, dtype, batch_invariant=MODES[mode]))


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
@pytest.mark.parametrize("name", twin_cases.IN_FLOAT32)
def test_sampling_and_routing_kernels(name):
    twin_cases.IN_FLOAT32[name](CudaKernels(DEVICE, torch.float32))


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
@pytest.mark.parametrize("name", exhaustive_except(twin_cases.AT_FULL_SIZE, "experts, 30B-A3B", "sample 7, 8B"))
def test_at_full_size(name):
    if name == "attention, 8B heads" and DEVICE.type == "cpu" and psutil.virtual_memory().available < 12 * 2**30:
        pytest.skip("its pool takes 9 GB")
    twin_cases.AT_FULL_SIZE[name](CudaKernels(DEVICE, torch.bfloat16, batch_invariant=True))


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
@pytest.mark.parametrize(("dtype", "int8"), [*((dtype, False) for dtype in DTYPES), (torch.bfloat16, True)], ids=str)
def test_an_invariant_product_has_the_same_bits_in_every_tile(dtype, int8):
    kernels = CudaKernels(DEVICE, dtype, batch_invariant=True)
    x, weight = twins.random_for(kernels, 600, 200), twins.random_for(kernels, 101, 200)
    whole = twins.run_linear(kernels, x, weight, dtype=torch.float32, int8=int8)
    for rows in slice(599, 600), slice(3, 60), slice(100, 400):
        assert torch.equal(twins.run_linear(kernels, x[rows], weight, dtype=torch.float32, int8=int8), whole[rows])


def test_the_self_check_tries_every_class_of_tile():
    borders = [linear_tiles.FEW, linear_tiles.SOME, linear_tiles.MANY]
    assert [bisect.bisect_left(borders, count) for count in ROW_COUNTS] == [0, 1, 2, 3]


@pytest.fixture
def ampere():
    with ptxsim.switched_to(80):
        yield


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize(
    "name",
    exhaustive_except([*FEW, "route, groups", "sample 7", "top 1 of 9"], "linear, few rows", "long contexts, mixed"),
)
def test_on_an_ampere(ampere, name):
    twin_cases.CHECKS[name](CudaKernels(DEVICE, torch.bfloat16, batch_invariant=True))
    assert target.target().capability == 80


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("launcher", "sound", "planted", "name", "message"),
    [
        (
            norm.add_norm,
            "not is_wide:\n        gains = tl.load(weight + i, i < width, 0.0)",
            "not is_wide:\n        gains = tl.load(weight + i)",
            "norm of 100, 3 updates",
            "_add_norm: a read out of bounds: byte 400 of `weight`",
        ),
        (
            attention.attend,
            'sem="acq_rel"',
            'sem="relaxed"',
            "long contexts, decoding",
            "_attend: a race between programs",
        ),
        (norm.add_norm, "    await_inputs(", "    # (", "norm of 100, 3 updates", "before griddepcontrol.wait"),
    ],
    ids=["unmasked load", "race", "no wait"],
)
def test_a_planted_bug_is_caught(tmp_path, monkeypatch, launcher, sound, planted, name, message):
    """None of these changes a result here, and on a GPU each would do so only now and then."""
    source = Path(inspect.getsourcefile(launcher)).read_text()
    assert source.count(sound) == 1
    (path := tmp_path / "planted.py").write_text(source.replace(sound, planted))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(backend, launcher.__name__, getattr(module, launcher.__name__))
    with pytest.raises(ptxsim.Fault, match=message):
        twin_cases.IN_ANY_TYPE[name](CudaKernels(DEVICE, torch.bfloat16))
