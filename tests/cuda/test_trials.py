"""What the self-check's trials catch and remember, with 16-bit torch kernels in place of the CUDA ones."""

from dataclasses import replace

import pytest
import torch

import tokenloom as tl
from tokenloom.kernels.formats import INT8
from tokenloom.kernels.interface import Activation, MatrixSet
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.models.checkpoint.runs import Encoding
from tokenloom.models.router import RouterSpec
from tokenloom.workers.startup.rank_device import CPU, RankDevice
from tokenloom.workers.startup.self_check import pass_record
from tokenloom.workers.startup.self_check.cache_trials import AttentionTrial, CopyTrial
from tokenloom.workers.startup.self_check.harness import Harness
from tokenloom.workers.startup.self_check.kernel_check import check_kernels, run_trials
from tokenloom.workers.startup.self_check.logit_trials import LogSoftmaxTrial, SampleTrial, TopKTrial
from tokenloom.workers.startup.self_check.row_trials import EmbedTrial, LinearTrial, NormKind, NormTrial, ScaleTrial
from tokenloom.workers.startup.self_check.set_trials import ByHeadTrial, ExpertsTrial, RouteTrial

from random_grids import LAYOUTS

RANK_DEVICE = RankDevice(CPU, "cuda", 1, 1, True, True)
COUNTS = (1, 17)
ROUTER = RouterSpec(8, 2)
EXPERT = LinearTrial(COUNTS, 24, 48, None, activation=Activation.SILU, gated=True), LinearTrial(COUNTS, 48, 24, None)
TRIALS = [
    EmbedTrial(COUNTS, range(5, 60), 48, None),
    NormTrial(COUNTS, 48, 2, NormKind(1e-5, centered=False, has_bias=False, replaces_residual=False)),
    LinearTrial(COUNTS, 70, 48, Encoding(INT8, None), has_bias=True),
    LinearTrial(COUNTS, 70, 48, None, max_lora_rank=24),
    AttentionTrial("decoder", 4, 2, 16, 16, window=300, num_rope_pairs=8),
    AttentionTrial("cross", 2, 2, 16, 16),
    AttentionTrial("decoder", 2, 1, 16, 16, has_sinks=True),
    CopyTrial(2, 16, 16),
    ScaleTrial(COUNTS, 48, 1),
    RouteTrial(COUNTS, ROUTER, range(8)),
    ExpertsTrial(*EXPERT, ROUTER, range(2, 8), adds=True),
    ByHeadTrial(LinearTrial(COUNTS, 16, 32, None), 3),
    LinearTrial(COUNTS, 50, 160, Encoding(*LAYOUTS["FP8 blocks"]), later_parts=((Encoding(*LAYOUTS["Q6_K"]), 20),)),
    *(kind(1000) for kind in (SampleTrial, LogSoftmaxTrial, TopKTrial)),
]


def harness_with(is_invariant=False, **wrappers):
    """Returns a harness with some kernels wrapped. A wrapper takes the real kernel, and then its arguments."""
    kernels = ReferenceKernels(CPU, torch.bfloat16)
    for name, wrapper in wrappers.items():
        setattr(kernels, name, lambda *args, real=getattr(kernels, name), wrapper=wrapper: wrapper(real, *args))  # noqa: B008
    return Harness(kernels, is_invariant=is_invariant)


def without_top_p(real, logits, rows, positions, table):
    return real(logits, rows, positions, table._replace(settings=table.settings.index_fill(1, torch.tensor(2), 1)))


def forgetting_what_it_decodes(real, qkv, batch, attention, cache, out):
    scratch = cache._replace(keys=cache.keys.clone()) if batch.is_decoding else cache
    real(qkv, batch, attention, scratch, out)


WRONG = {
    "embed": ("embed", lambda real, ids, table, held, *rest: real(ids, table, range(held.start, held.stop - 1), *rest)),
    "add_norm": ("add_norm", lambda real, updates, *rest: real(updates[:1], *rest)),
    "linear (48 to 70)": ("linear", lambda real, x, matrix, out, lora_slots: real(x[:16], matrix, out[:16], None)),
    "linear (48 to 70, with LoRA updates)": ("linear", lambda real, x, matrix, out, _: real(x, matrix, out)),
    "write_and_attend differs from its torch twin in a prompt": (
        "write_and_attend",
        lambda real, qkv, batch, attention, *rest: real(qkv, batch, replace(attention, window=None), *rest),
    ),
    "write_and_attend differs from its torch twin after decoding": ("write_and_attend", forgetting_what_it_decodes),
    "write_kv or attend": (
        "plan",
        lambda real, batch, attention: real(batch._replace(lengths=None), attention),
    ),
    "write_and_attend differs": (
        "write_and_attend",
        lambda real, qkv, batch, attention, *rest: real(qkv, batch, replace(attention, sinks=None), *rest),
    ),
    "linear (160 to 50)": (
        "linear",
        lambda real, x, matrix, *rest: real(x, replace(matrix, parts=matrix.parts[::-1]), *rest),
    ),
    "scale": ("scale", lambda real, x, factors: real(x, factors[:1])),
    "route": ("route", lambda real, logits, *rest: real(logits + 2e-6 * torch.arange(8), *rest)),  # the last of equals
    "mix_experts": ("mix_experts", lambda real, *args: real(*args[:-1], False)),
    "linear_by_head": ("linear_by_head", lambda real, x, each, out: real(x, MatrixSet(each.members[::-1]), out)),
    "copy_blocks": ("copy_blocks", lambda real, pool, copies: real(pool, copies[::-1])),
    "sample differs from its torch twin with top-p": ("sample", without_top_p),
    "log_softmax": ("log_softmax", lambda real, logits: (real(logits), logits.add_(0.01))),
    "top_k": ("top_k", lambda real, values, k: (real(values, k)[0], 999 - real(values.flip(1), k)[1])),
}


def test_right_kernels_pass_and_leave_torchs_own_generator_alone():
    before = torch.get_rng_state()
    with torch.device("meta"):  # where a tensor would land that is made without naming its device
        assert run_trials(harness_with(), TRIALS, RANK_DEVICE) is None
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("named", WRONG)
def test_a_wrong_kernel_is_named(named):
    assert run_trials(harness_with(**dict([WRONG[named]])), TRIALS, RANK_DEVICE).startswith(f"the kernel {named}")


def test_a_last_bit_matters_only_in_invariant_mode():
    def add_norm(real, updates, residual, norm, out, update_norm):
        real(updates, residual, norm, out, update_norm)
        out.view(torch.int16)[:, 0] ^= len(out) == 1

    def write_and_attend(real, qkv, batch, attention, cache, out):
        real(qkv, batch, replace(attention, window=1), cache, out)  # whose result is exact
        out.view(torch.int16)[:, 0] ^= batch.is_decoding

    attention = AttentionTrial("decoder", 4, 2, 16, 16, window=1)
    for trial, wrapper, where in [
        (TRIALS[1], add_norm, "among 1 than among 17"),
        (attention, write_and_attend, "in a decoding batch than in a prompt"),
    ]:
        lenient, strict = (harness_with(each, **{trial.kernel: wrapper}) for each in (False, True))
        assert run_trials(lenient, [trial], RANK_DEVICE) is None
        assert run_trials(strict, [trial], RANK_DEVICE).endswith(
            f"is not batch invariant: a row has other bits {where}"
        )


def test_an_error_is_a_failure_unless_it_has_spoilt_the_gpu(monkeypatch):
    def fail(*_):
        raise RuntimeError("out of registers\nand much else")

    failure = run_trials(harness_with(add_norm=fail), TRIALS, RANK_DEVICE)
    assert failure == "the kernel add_norm does not compile or launch (RuntimeError: out of registers)"
    monkeypatch.setattr(RankDevice, "has_faulted", lambda _: True)
    with pytest.raises(tl.WorkerError, match=r'add_norm caused a CUDA fault.*kernels="reference"'):
        run_trials(harness_with(add_norm=fail), TRIALS, RANK_DEVICE)


@pytest.mark.gpu_or_simulated
def test_only_a_pass_is_remembered_and_only_for_the_same_check(tmp_path, monkeypatch):
    records = tmp_path / "records"
    monkeypatch.setattr(pass_record, "cache_folder", lambda *_: records)

    def is_run(trials=TRIALS[:2], harness=None):
        news = []
        check_kernels(harness or harness_with(), trials, RANK_DEVICE, news.append)
        return bool(news)

    assert is_run(harness=harness_with(**dict([WRONG["add_norm"]]))) and not records.exists()
    assert is_run() and not is_run()
    (record,) = records.iterdir()
    for damage in b"", b"\xff" * 99, record.read_bytes()[:-9]:
        record.write_bytes(damage)
        assert is_run() and not is_run()

    assert is_run([replace(TRIALS[0], width=64), TRIALS[1]]) and is_run(harness=harness_with(is_invariant=True))
    assert is_run(harness=Harness(ReferenceKernels(CPU, torch.float16), is_invariant=False))
    monkeypatch.setattr(pass_record, "_driver_versions", lambda: ["a newer one"])
    assert is_run() and not is_run()
    monkeypatch.setattr("triton.__version__", "3.6.99")
    assert is_run()

    monkeypatch.setattr(pass_record, "cache_folder", lambda *_: record / "below a file")
    assert is_run() and is_run()
