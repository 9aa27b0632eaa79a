"""The self-check at start: what it catches, what follows from a failure, and what it remembers."""

import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tokenloom as tl
from tokenloom.kernels.cuda.backend import CudaKernels
from tokenloom.kernels.cuda.graphs import CaptureError
from tokenloom.kernels.formats import INT8
from tokenloom.kernels.interface import Activation, MatrixSet
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.models.checkpoint.runs import Encoding
from tokenloom.models.router import RouterSpec
from tokenloom.workers.startup import backends
from tokenloom.workers.startup.rank_device import CPU, RankDevice
from tokenloom.workers.startup.self_check import graph_check, kernel_check, pass_record
from tokenloom.workers.startup.self_check.cache_trials import AttentionTrial, CopyTrial
from tokenloom.workers.startup.self_check.harness import Harness
from tokenloom.workers.startup.self_check.kernel_check import check_kernels, run_trials
from tokenloom.workers.startup.self_check.logit_trials import LogSoftmaxTrial, SampleTrial, TopKTrial
from tokenloom.workers.startup.self_check.row_trials import EmbedTrial, LinearTrial, NormKind, NormTrial, ScaleTrial
from tokenloom.workers.startup.self_check.set_trials import ByHeadTrial, ExpertsTrial, RouteTrial

import planted_rank
import ptxsim
from helpers import Engine, assert_matches_reference, prompt_of, request, run, spread, tiny_model, warnings_in
from pooled_models import pooled, save_decoder, save_pooled, tiny_encoder, vectors_of
from random_grids import LAYOUTS
from selection import slow_except
from variants import VARIANTS, sample_request

DEVICE = "cuda" if torch.cuda.is_initialized() else "cpu"
LEAN = {"max_num_tokens": 8, "max_batch_size": 2, "kv_cache_config": tl.KvCacheConfig(max_tokens=256)}
PROMPT = prompt_of(11)
QUANTIZED = Path(__file__).parents[1] / "models" / "quantized"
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


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    tiny_model(**sizes, max_position_embeddings=64).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def records(tmp_path, monkeypatch):
    """The folder of passed checks, which starts empty. Other caches stay as they are."""
    monkeypatch.setattr(pass_record, "cache_folder", lambda *_: tmp_path / "records")
    return tmp_path / "records"


@pytest.fixture
def in_process(monkeypatch):
    planted_rank.simulate_by_default(monkeypatch.setattr)
    return lambda model, **fields: Engine(model, device=DEVICE, **LEAN | fields)


@pytest.fixture
def planted(monkeypatch, tmp_path):
    """Plants a fault in a spawned rank. That changes no source, so an earlier pass must not be found."""

    def plant(name, rank=0):
        monkeypatch.setattr("tokenloom.executor.launch.spawn.RANK_MODULE", "planted_rank")
        for variable, value in {"PLANTED": name, "PLANTED_ON": rank, "TOKENLOOM_CACHE": tmp_path / "cache"}.items():
            monkeypatch.setenv(variable, str(value))

    return plant


def assert_serves_right(executor, model):
    result = run(executor, request(PROMPT, 4))
    assert_matches_reference(model, PROMPT, result.output_token_ids[0], result.log_probs[0])


# The trials themselves, with 16-bit torch kernels in place of the CUDA ones.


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
def test_only_a_pass_is_remembered_and_only_for_the_same_check(records, monkeypatch):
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


def encodings_of(matrix):
    return [(part.format.is_quantized and part.format, part.scaling, part.shape) for part, _ in matrix.runs()]


class Noting(ReferenceKernels):
    """Notes what a compiler would be told of each call."""

    def __init__(self, uses):
        super().__init__(CPU, torch.float16)
        self.uses = uses

    def note(self, kernel, *facts):
        self.uses.add((kernel, *((x.dtype, x.shape[-1]) if torch.is_tensor(x) else x for x in facts)))

    def embed(self, ids, table, held, out, scale=1.0):
        self.note("embed", table.weights.shape, *encodings_of(table), out)
        super().embed(ids, table, held, out, scale)

    def linear(self, x, matrix, out, lora_slots=None):
        max_lora_rank = lora_slots is not None and matrix.lora_table and matrix.lora_table.max_lora_rank
        epilogue = matrix.bias, matrix.activation, matrix.gated, matrix.gate_clamp, matrix.soft_cap
        self.note("linear", x, out, *encodings_of(matrix), *epilogue, max_lora_rank or 0)
        super().linear(x, matrix, out, lora_slots)

    def route(self, logits, router, positions):
        self.note("route", logits, *vars(router).values())
        return super().route(logits, router, positions)

    def mix_experts(self, x, routing, up, down, out, adds):
        self.note("mix_experts", x, routing.experts, len(up.members), adds)
        super().mix_experts(x, routing, up, down, out, adds)

    def scale(self, x, factors):
        self.note("scale", x, factors)
        super().scale(x, factors)

    def add_norm(self, updates, residual, norm, out, update_norm=None):
        fields = [field for each in (norm, update_norm) for field in (vars(each).values() if each else [None])]
        self.note("add_norm", updates is not None and len(updates), residual, out, *fields)
        super().add_norm(updates, residual, norm, out, update_norm)

    def convolve(self, x, batch, convolution, states, out):
        self.note("convolve", x, states, out, len(convolution.weights), *vars(convolution).values(), batch.is_decoding)
        super().convolve(x, batch, convolution, states, out)

    def recur(self, qkv, gates, batch, recurrence, states, out):
        self.note("recur", qkv, gates, states, out, *vars(recurrence).values())
        super().recur(qkv, gates, batch, recurrence, states, out)

    def gated_norm(self, x, gate, norm):
        self.note("gated_norm", x, gate, *vars(norm).values())
        super().gated_norm(x, gate, norm)

    def attend(self, qkv, batch, attention, cache, out):
        heads = attention.num_heads, attention.num_kv_heads, attention.head_size, attention.head_gains, attention.rope
        scores = bool(attention.window), attention.soft_cap, attention.alibi_slopes, attention.distance_bias
        scores += attention.sinks, attention.norms_values, attention.is_read_only, attention.latent_size
        step = batch.lengths is None, batch.rope_positions is None, batch.is_decoding
        self.note("attend", qkv, cache.keys.stride(1), *step, *heads, *scores)
        super().attend(qkv, batch, attention, cache, out)


VARIANT_NAMES = [f"{family} {i}" for family, each in VARIANTS.items() for i in range(len(each))]


@pytest.mark.parametrize("name", slow_except(VARIANT_NAMES, "gemma3_text 0", "gptj 0", "t5 0"))
def test_the_trials_use_the_kernels_just_as_the_model_does(name, tmp_path, monkeypatch):
    """A missing use would leave a kernel unchecked, and an extra one would be compiled in vain."""
    family, index = name.split()
    tiny_model(family, **VARIANTS[family][int(index)]).save_pretrained(tmp_path)
    assert_same_uses(monkeypatch, tmp_path, sample_request(name, max_tokens=2))


@pytest.mark.parametrize("name", slow_except(["encoder", "int8 encoder", "decoder without a head"], "encoder"))
def test_the_trials_of_a_model_that_only_pools(name, tmp_path, monkeypatch):
    folder = save_pooled(tmp_path, tiny_encoder()) if "encoder" in name else save_decoder(tmp_path, has_head=False)[0]
    assert_same_uses(monkeypatch, folder, pooled(prompt_of(5)), quantization="int8" if "int8" in name else None)


@pytest.mark.parametrize(
    "name", slow_except(["gptq-4-32-dynamic", "ct-groups", "fp8-experts", "mxfp4", "modelopt-nvfp4"], "ct-groups")
)
def test_the_trials_have_the_encodings_of_a_quantized_checkpoint(name, monkeypatch):
    assert_same_uses(monkeypatch, QUANTIZED / name, request(PROMPT, 2))


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_trials_have_the_encodings_of_weights_rounded_at_load(is_tied, tmp_path, monkeypatch):
    tiny_model(num_hidden_layers=1, tie_word_embeddings=is_tied).save_pretrained(tmp_path)
    assert_same_uses(monkeypatch, tmp_path, request(PROMPT, 2), quantization="int4")


@pytest.mark.slow
def test_the_trials_have_the_encodings_of_a_mixed_gguf_file(tmp_path, monkeypatch):
    from gguf_files import write_gguf  # `pytest -m gpu` does without the gguf package

    write_gguf(path := tmp_path / "model.gguf", "qwen 2")
    assert_same_uses(monkeypatch, path, request(PROMPT, 2))


def assert_same_uses(monkeypatch, model, sent, **fields):
    in_trials, in_model = set(), set()

    def confirm_kernels(config, rank_device, world, dtype, trials, report):
        assert run_trials(Harness(Noting(in_trials), is_invariant=False), trials, rank_device) is None
        return "reference"

    monkeypatch.setattr("tokenloom.workers.startup.loading.confirm_kernels", confirm_kernels)
    monkeypatch.setattr(backends, "ReferenceKernels", lambda *_: Noting(in_model))
    engine = Engine(model, kernels="reference", **LEAN, **fields)
    vectors_of(engine, [sent]) if sent.pooling_config else engine.run(sent)
    assert in_trials == in_model


# What follows from a failure, with torch kernels in place of the CUDA ones, so that nothing is compiled.


@pytest.mark.gpu_or_simulated
def test_a_failed_trial_means_the_torch_kernels_unless_the_cuda_ones_were_asked_for(
    in_process, small, records, monkeypatch, caplog
):
    def wrong_kernels(config, rank_device, dtype, use_graphs):
        kernels = ReferenceKernels(rank_device.device, dtype)
        kernels.log_softmax = lambda logits: None
        return kernels

    monkeypatch.setattr(backends, "_cuda_kernels", wrong_kernels)
    engine = in_process(small)
    assert engine.runner.limits.model.kernels == "reference" and "log_softmax differs" in warnings_in(caplog)[0]
    with pytest.raises(tl.WorkerError, match=r'kernels="cuda" needs .* log_softmax differs'):
        in_process(small, kernels="cuda")
    monkeypatch.setenv("CC", "/no/such/cc")
    with pytest.raises(tl.WorkerError, match="needs a C compiler"):
        in_process(small, kernels="cuda")


def fail_to_capture(launch):
    raise CaptureError("a capture raised RuntimeError: planted")


@pytest.mark.parametrize(
    ("capture", "cause"),
    [
        (lambda launch: lambda: launch(), None),
        (lambda launch: lambda: None, "a replayed graph differs"),
        (fail_to_capture, "a capture raised"),
    ],
    ids=["right", "stale", "failed"],
)
def test_graphs_are_kept_only_if_they_are_right(small, monkeypatch, caplog, capture, cause):
    monkeypatch.setattr(ReferenceKernels, "buckets", tuple(range(1, LEAN["max_num_tokens"] + 1)))
    monkeypatch.setattr(ReferenceKernels, "capture", staticmethod(capture))
    engine = Engine(small, kernels="reference", **LEAN)
    assert any(passes.has_graphs for passes in engine.runner.worker.graph_runners) == (cause is None)
    assert [cause in warning for warning in warnings_in(caplog)] == [True] * bool(cause)
    assert_matches_reference(small, PROMPT, *engine.run(request(PROMPT, 3)))


def test_a_start_on_the_cpu_spends_no_passes_on_checking_graphs(small, monkeypatch):
    monkeypatch.setattr(graph_check, "_run", lambda *_: pytest.fail("a CPU has no graphs to check"))
    engine = Engine(small, device="cpu", kernels="cpu", **LEAN)
    assert_matches_reference(small, PROMPT, *engine.run(request(PROMPT, 3)))


# The CUDA kernels, at start.


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
def test_the_real_kernels_pass_once_and_are_not_tried_again(in_process, small, records, monkeypatch, caplog):
    assert in_process(small, batch_invariant=True).runner.limits.model.kernels == "cuda"
    assert len(list(records.iterdir())) == 1
    monkeypatch.setattr(kernel_check, "run_trials", lambda *_: "the check ran again")
    engine = in_process(small, batch_invariant=True)
    assert_matches_reference(small, PROMPT, *engine.run(request(PROMPT, 3)))
    assert warnings_in(caplog) == []


@pytest.mark.slow
@pytest.mark.simulated
def test_the_check_compiles_nothing_that_serving_does_not(small, records, monkeypatch):
    def confirm_kernels(*args):
        with ptxsim.record() as launches:
            name = backends.confirm_kernels(*args)
        checked.update(launch._kernel for launch in launches)
        return name

    checked, small_blocks = set(), tl.KvCacheConfig(max_tokens=256)
    monkeypatch.setattr("tokenloom.workers.startup.loading.confirm_kernels", confirm_kernels)
    options = LEAN | {"kernels": "cuda", "dtype": "bfloat16", "max_beam_width": 2, "kv_cache_config": small_blocks}
    Engine(small, **options)
    with ptxsim.record() as launches:
        Engine(small, **options).run(request(PROMPT, 3, beam_width=2))
    assert checked and checked == {launch._kernel for launch in launches}


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
@pytest.mark.parametrize("asked", [{"kernels": "cuda"}, {"batch_invariant": True}], ids=str)
def test_a_wrong_norm_is_an_error_where_the_cuda_kernels_were_asked_for(in_process, small, records, monkeypatch, asked):
    planted_rank.wrong_norm(monkeypatch.setattr)
    with pytest.raises(
        tl.WorkerError, match=rf"{next(iter(asked))}=.* the kernel add_norm differs from its torch twin"
    ):
        in_process(small, **asked)


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_a_wrong_norm_on_any_rank_leads_to_the_torch_kernels_and_a_warning(planted, small, caplog, num_ranks):
    planted("wrong_norm", rank=num_ranks - 1)
    with tl.Executor(small, spread(num_ranks, 1, device=DEVICE, **LEAN)) as executor:
        assert (executor.model_info.kernels, executor.model_info.device.partition(":")[0]) == ("reference", DEVICE)
        assert_serves_right(executor, small)
    (warning,) = warnings_in(caplog)
    assert "plain-torch kernels" in warning and "the kernel add_norm differs" in warning
    assert warning.endswith("(on rank 1)") == (num_ranks == 2)


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
def test_a_missing_compiler_is_noticed_even_after_a_pass(in_process, small, monkeypatch, caplog):
    assert in_process(small).runner.limits.model.kernels == "cuda"
    for compiler, cause in [
        ("/no/such/cc", "'/no/such/cc' does not run"),
        ("/bin/false", "'/bin/false' fails on that header"),
        (None, "neither gcc nor clang"),
    ]:
        with monkeypatch.context() as patch:
            patch.setenv("CC", compiler or "")
            if compiler is None:
                patch.delenv("CC")
                patch.setenv("PATH", "")
            engine = in_process(small)
            assert engine.runner.limits.model.kernels == "reference"
            assert "needs a C compiler" in warnings_in(caplog)[-1] and cause in warnings_in(caplog)[-1]
            with pytest.raises(tl.WorkerError, match=cause):
                in_process(small, kernels="cuda")
    assert_matches_reference(small, PROMPT, *engine.run(request(PROMPT, 3)))


@pytest.mark.gpu_or_simulated
def test_a_missing_triton_leads_to_the_torch_kernels(in_process, small, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    engine = in_process(small)
    monkeypatch.undo()
    assert engine.runner.limits.model.kernels == "reference" and "Triton" in warnings_in(caplog)[0]
    assert_matches_reference(small, PROMPT, *engine.run(request(PROMPT, 3)))


@pytest.mark.slow
@pytest.mark.gpu
def test_a_gpu_without_a_compiler_serves_with_nothing_compiled(small, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CC", str(tmp_path / "no-such-cc"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    with tl.Executor(small, tl.ExecutorConfig(**LEAN)) as executor:
        assert (executor.model_info.kernels, executor.model_info.device) == ("reference", "cuda:0")
        assert_serves_right(executor, small)
    assert "needs a C compiler" in warnings_in(caplog)[0] and not list(tmp_path.glob("triton/*"))


@pytest.mark.slow
@pytest.mark.gpu
def test_a_cuda_fault_in_the_check_names_the_kernel(planted, small):
    planted("cuda_fault")
    with pytest.raises(tl.WorkerError, match=r'log_softmax caused a CUDA fault.*kernels="reference"'):
        tl.Executor(small, tl.ExecutorConfig(**LEAN))


# Graphs.


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
@pytest.mark.parametrize(("family", "max_tokens"), [("llama", 256), ("llama", 16), ("t5", 256)])
def test_right_graphs_are_kept_and_leave_no_trace(in_process, small, tmp_path, monkeypatch, caplog, family, max_tokens):
    if DEVICE == "cpu":
        monkeypatch.setattr(CudaKernels, "capture", lambda _, launch: lambda: launch())
    model = small if family == "llama" else str(tmp_path)
    tiny_model("t5", num_heads=1, d_kv=16, num_layers=1).save_pretrained(tmp_path)
    engine = in_process(model, max_seq_len=16, kv_cache_config=tl.KvCacheConfig(max_tokens=max_tokens))
    worker, sent = engine.runner.worker, sample_request(family, 5, 3)
    assert warnings_in(caplog) == [] and any(passes.has_graphs for passes in worker.graph_runners)
    assert not any(passes.is_eager for passes in worker.graph_runners)
    assert not (worker.pool.keys.any() or worker.pool.values.any() or worker._inputs.block_tables.any())
    assert_matches_reference(model, sent.input_token_ids, *engine.run(sent), encoder_input=sent.encoder_input_token_ids)


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
@pytest.mark.parametrize(
    ("plant", "cause"), [("stale_graph", "a replayed graph differs"), ("failed_capture", "a capture raised")]
)
def test_a_failed_graph_means_eager_steps_and_a_warning(planted, small, monkeypatch, caplog, plant, cause):
    planted(plant)
    monkeypatch.delenv("TOKENLOOM_CACHE")  # the kernels themselves are right
    with tl.Executor(small, tl.ExecutorConfig(device=DEVICE, kernels="cuda", **LEAN)) as executor:
        assert executor.model_info.kernels == "cuda"
        assert_serves_right(executor, small)
    (warning,) = warnings_in(caplog)
    assert "without CUDA graphs" in warning and cause in warning


@pytest.mark.slow
@pytest.mark.gpu
def test_a_spoilt_capture_leaves_torch_usable():
    code = """
import pytest, torch
from tokenloom.kernels.cuda.graphs import CaptureError, Graphs
torch.cuda.set_stream(torch.cuda.Stream())
with pytest.raises(CaptureError):
    Graphs().capture(torch.zeros(1, device="cuda").item)
assert torch.randn(99, device="cuda").std() > 0
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize("layout", [(2, 1), (1, 2)], ids=str)
def test_all_ranks_give_up_their_graphs_together(planted, small, monkeypatch, caplog, layout):
    planted("stale_graph" if layout == (1, 2) else "failed_capture", rank=1)
    monkeypatch.delenv("TOKENLOOM_CACHE")
    with tl.Executor(small, spread(*layout, device="cpu", kernels="cuda", **LEAN)) as executor:
        assert_serves_right(executor, small)
    (warning,) = warnings_in(caplog)
    assert "without CUDA graphs" in warning


@pytest.mark.slow
@pytest.mark.simulated
def test_a_capture_that_fails_while_serving_costs_no_request(planted, small, tmp_path, monkeypatch, caplog):
    from adapters import save_adapter  # `pytest -m gpu` does without PEFT

    planted("failed_late_capture")
    monkeypatch.delenv("TOKENLOOM_CACHE")
    model = type(tiny_model()).from_pretrained(small)
    adapter, adapted = save_adapter(model, tmp_path / "adapter", 1, r=2, target_modules=["q_proj"])
    with tl.Executor(small, tl.ExecutorConfig(device="cpu", kernels="cuda", **LEAN)) as executor:
        assert warnings_in(caplog) == []
        result = run(executor, request(PROMPT, 3, lora_config=adapter))
    assert_matches_reference(adapted, PROMPT, result.output_token_ids[0], result.log_probs[0])
    (warning,) = warnings_in(caplog)
    assert "without CUDA graphs" in warning


def test_a_model_info_that_was_pickled_without_its_kernels_still_opens():
    released = b"ctokenloom.api.model_info\nModelInfo\n(I101\nI64\n(lI2\naVcpu\nVfloat32\nVtiny\nI1\nNtR."
    assert pickle.loads(released) == tl.ModelInfo(101, 64, [2], name="tiny", kernels="cpu")
