"""The self-check at start: what follows from a failed trial or graph."""

import pickle
import subprocess
import sys

import pytest
import torch

import tokenloom as tl
from tokenloom.kernels.cuda.backend import CudaKernels
from tokenloom.kernels.cuda.graphs import CaptureError
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.workers.startup import backends
from tokenloom.workers.startup.self_check import graph_check, kernel_check, pass_record

import planted_rank
import ptxsim
from helpers import Engine, assert_matches_reference, prompt_of, request, run, spread, tiny_model, warnings_in
from variants import sample_request

DEVICE = "cuda" if torch.cuda.is_initialized() else "cpu"
LEAN = {"max_num_tokens": 8, "max_batch_size": 2, "kv_cache_config": tl.KvCacheConfig(max_tokens=256)}
PROMPT = prompt_of(11)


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
