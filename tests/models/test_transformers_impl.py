"""Models that run through transformers' modelling code, with each feature of the executor."""

import argparse
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from transformers.models.gemma import modeling_gemma as gemma

import tokenloom as tl
from tokenloom.cli import check
from tokenloom.kernels.cpu.backend import CpuKernels
from tokenloom.kernels.formats import BFLOAT16, FLOAT16, INT8
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.transformers_impl.architecture import Architecture
from tokenloom.models.transformers_impl.reading import read_model

from adapters import as_tensorrt_llm, save_adapter
from any_tiny_model import VOCAB, any_tiny_model
from helpers import (
    DEADLINE_S,
    SMOL,
    Engine,
    assert_blocks_come_back,
    assert_matches_reference,
    assert_within_twice_the_error_of_transformers,
    bits,
    mixed_requests,
    prompt_of,
    reference_logits,
    reference_model,
    request,
    results_of,
    run,
    spread,
    tiny_model,
    warnings_in,
)
from toys import byte_tokenizer

# It has no family here. Some of its layers have a window, and it scales its logits after the head.
COHERE = {"model_type": "cohere2", "logit_scale": 0.7}
PROMPT = prompt_of(60)


def saved(folder, model_type, dtype=torch.float32, **changes):
    any_tiny_model(model_type, **changes).to(dtype).save_pretrained(folder)
    return str(folder)


def matrices_of(engine):
    return engine.runner.worker._decoder.weights.blocks[0].matrices


@pytest.fixture(scope="module")
def cohere(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("cohere"), **COHERE)


@pytest.fixture(scope="module")
def served(cohere):
    with tl.Executor(cohere, tl.ExecutorConfig(max_num_tokens=40)) as executor:
        yield executor


def test_a_model_without_a_family_says_how_it_runs_once(cohere, caplog):
    with tl.Executor(cohere) as executor:
        assert (executor.model_info.model_impl, executor.model_info.is_reproducible) == ("transformers", False)
        request_id = executor.enqueue_request(request(PROMPT, 150, streaming=True))
        first = executor.await_responses(request_id, DEADLINE_S)
        os.kill(pid := executor.worker_pids[0], signal.SIGKILL)
        ((tokens,),), ((log_probs, _),) = (
            each.values() for each in bits([response.result for response in first] + results_of(executor, request_id))
        )
        assert executor.worker_pids != [pid]
    assert_matches_reference(cohere, PROMPT, tokens, log_probs[0])
    said = [text for text in warnings_in(caplog) if "through transformers" in text]
    assert said == [
        f"{cohere} runs through transformers' modelling code, so the same bits in any batch are not promised"
    ]


@pytest.mark.slow
def test_a_model_with_a_family_is_native_unless_asked(tiny, executor, caplog):
    assert (executor.model_info.model_impl, executor.model_info.is_reproducible) == ("native", True)
    with caplog.at_level(logging.INFO), tl.Executor(tiny, tl.ExecutorConfig(model_impl="transformers")) as other:
        assert other.model_info.model_impl == "transformers"
    assert [level for _, level, text in caplog.record_tuples if "not promised" in text] == [logging.INFO]


def test_every_kind_of_request_agrees_with_the_native_family(tiny):
    """The pool is so small that requests are paused, and drafts are on."""
    small = {"max_num_tokens": 24, "max_beam_width": 3, "prompt_lookup_tokens": 3}
    small["kv_cache_config"] = tl.KvCacheConfig(max_tokens=256, max_attention_window=[40, 1000, 9])
    small["scheduler_config"] = tl.SchedulerConfig(tl.CapacitySchedulerPolicy.MAX_UTILIZATION)
    outcomes = []
    for model_impl in "native", "transformers":
        engine = Engine(tiny, model_impl=model_impl, **small)
        *sequences, beams = map(engine.finish, [engine.add(each) for each in mixed_requests()])
        outcomes.append(sequences + beams)
    for (tokens, log_probs), (found, found_log_probs) in zip(*outcomes, strict=True):
        assert found == tokens and found_log_probs == pytest.approx(log_probs, abs=1e-3)


def test_reuse_prompt_log_probs_and_logits(served, cohere):
    result = run(served, request(PROMPT, 5, return_prompt_log_probs=True, return_generation_logits=True))
    logits = reference_logits(cohere, PROMPT + result.output_token_ids[0])
    expected = logits.log_softmax(1)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert result.prompt_log_probs[1:] == pytest.approx(expected.tolist(), abs=1e-3)
    assert torch.allclose(result.generation_logits[0], logits[len(PROMPT) - 1 : -1], atol=1e-3)

    longer = PROMPT + prompt_of(9)
    again = run(served, request(longer, 5, return_perf_metrics=True))
    assert again.request_perf_metrics.kv_cache_metrics.num_reused_blocks >= 3
    assert_matches_reference(cohere, longer, again.output_token_ids[0], again.log_probs[0])
    assert_blocks_come_back(served)


@pytest.mark.slow
async def test_an_ipc_client_learns_the_way(cohere):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are too long for a socket
        path = Path(folder) / "socket"
        async with tl.AsyncExecutor(cohere) as executor, tl.IpcServer(executor, path), tl.IpcClient(path) as client:
            assert client.model_info == executor.model_info and client.model_info.model_impl == "transformers"


@pytest.mark.slow
def test_llm_with_a_guide(tmp_path):
    byte_tokenizer().save_pretrained(saved(tmp_path, "arcee", vocab_size=300))
    with tl.LLM(tmp_path, model_impl="transformers") as llm:
        output = llm.generate("Hello", tl.SamplingParams(max_tokens=20, guided_regex="[a-c]{3}-[0-9]{2}"))
    assert re.fullmatch("[a-c]{3}-[0-9]{2}", output.outputs[0].text)


@pytest.mark.slow
def test_check_passes_without_the_promise_of_bits(cohere, capsys):
    check.add_arguments(parser := argparse.ArgumentParser())
    assert check.main(parser.parse_args([cohere, "--model-impl", "transformers"])) == 0
    assert re.search(r"through transformers on cpu.*\nRight +ok.*\n.*\n.*\nVerdict +PASSED", capsys.readouterr().out)


@pytest.mark.slow
def test_the_caller_imports_no_torch(cohere):
    program = (
        "import sys, tokenloom as tl\n"
        f"with tl.Executor({cohere!r}) as executor: print(len(list(executor.stream(tl.Request([5], 3)))))\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=DEADLINE_S)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [("cohere2", "all-linear"), ("gpt2", ["c_attn", "c_proj"]), ("deepseek_v2", ["kv_b_proj", "o_proj"])],
)
def test_adapters_share_a_batch_with_plain_requests(tmp_path, model_type, targets):
    folder = saved(tmp_path / "model", model_type)
    adapter = save_adapter(any_tiny_model(model_type), tmp_path / "adapter", 1, r=3, target_modules=targets)
    engine = Engine(folder, model_impl="transformers", max_num_tokens=50)
    plain, adapted = (engine.add(request(PROMPT, lora_config=each)) for each in (None, adapter.config))
    assert_matches_reference(folder, PROMPT, *engine.finish(plain))
    assert_matches_reference(adapter.model, PROMPT, *engine.finish(adapted))


def test_an_adapter_in_the_form_of_tensorrt_llm(cohere, tmp_path):
    adapter = save_adapter(any_tiny_model(**COHERE), tmp_path, 1, r=3, target_modules="all-linear")
    ids = {"q_proj": 1, "k_proj": 2, "v_proj": 3, "o_proj": 4, "gate_proj": 5, "down_proj": 6, "up_proj": 7}
    outcome = Engine(cohere).run(request(PROMPT, lora_config=as_tensorrt_llm(1, adapter.model, ids)))
    assert_matches_reference(adapter.model, PROMPT, *outcome)


def test_an_adapter_on_a_router_is_refused(tmp_path):
    folder = saved(tmp_path / "model", "hunyuan_v1_moe")
    adapter = save_adapter(any_tiny_model("hunyuan_v1_moe"), tmp_path / "adapter", 1, r=2, target_modules=["wg"])
    with pytest.raises(tl.ModelError, match=r"the adapter changes model\.layers\.0\.mlp\.gate\.wg"):
        Engine(folder).add(request(PROMPT, lora_config=adapter.config))


@pytest.mark.parametrize("model_type", ["gemma", "olmoe"])
def test_a_16_bit_checkpoint_keeps_its_width_and_computes_in_float32(tmp_path, model_type):
    folder = saved(tmp_path, model_type, torch.bfloat16, hidden_size=72)  # Gemma scales by its root, which is not exact
    checkpoint = Checkpoint(folder)
    model = read_model(checkpoint, Architecture.of(checkpoint.config))
    assert {each.dtype for name, each in model.named_parameters() if "proj" in name} == {torch.bfloat16}
    engine = Engine(folder, model_impl="transformers")
    assert {matrix.format for matrix in matrices_of(engine).values()} == {BFLOAT16}
    assert_matches_reference(folder, PROMPT, *engine.run(request(PROMPT)))


def test_a_tied_head_is_held_once_and_no_file_stays_mapped(tmp_path):
    engine = Engine(folder := saved(tmp_path, **COHERE))
    assert [name for name in matrices_of(engine) if ".layers." not in name] == ["model.embed_tokens"]
    assert folder not in Path("/proc/self/maps").read_text()


def test_dtype_narrows_the_matrices(tmp_path):
    engine, requests = Engine(folder := saved(tmp_path, "arcee"), dtype="float16"), [request(PROMPT), request([7])]
    assert {matrix.format for matrix in matrices_of(engine).values()} == {FLOAT16}
    assert_within_twice_the_error_of_transformers(folder, torch.float16, requests, list(map(engine.run, requests)))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_int8_rounds_as_the_native_family_does(tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path)
    native, general = (Engine(tmp_path, quantization="int8", model_impl=way) for way in ("native", "transformers"))
    assert all(matrix.format.is_quantized for matrix in matrices_of(general).values())
    (tokens, log_probs), (found, found_log_probs) = (each.run(request(PROMPT, 4)) for each in (native, general))
    assert found == tokens and found_log_probs == pytest.approx(log_probs, abs=0.05)


@pytest.mark.parametrize("model_type", ["gemma", "jetmoe", "minimax_m3_vl_text", "phi4_multimodal"])
def test_int8_changes_little_in_weights_that_it_holds_exactly(tmp_path, model_type):
    """Every token takes all experts, so that rounding cannot change its choice."""
    model = any_tiny_model(model_type, num_local_experts=2)
    for weight in (each for each in model.parameters() if each.ndim in (2, 3)):
        rows = weight.data.flatten(0, -2)
        rows.copy_(INT8.dequantize(INT8.quantize(rows, INT8.default_group)))
    model.save_pretrained(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuKernels, "in_quads", False)  # those round a rotation of the weights
        engine = Engine(tmp_path, quantization="int8", model_impl="transformers")
    assert all(matrix.format == INT8 for matrix in matrices_of(engine).values())
    tokens, log_probs = engine.run(request(PROMPT))
    expected = reference_logits(model, PROMPT + tokens).log_softmax(1)[len(PROMPT) - 1 : -1]
    assert log_probs == pytest.approx(expected[range(len(tokens)), tokens].tolist(), abs=0.02)


def test_only_a_module_that_computes_the_same_gets_a_shortcut(tmp_path, monkeypatch):
    def modules_with_shortcuts():
        model = Engine(saved(tmp_path, "gemma"), model_impl="transformers").runner.worker._decoder._network.model
        return {type(module).__name__ for module in model.modules() if "forward" in vars(module)}

    assert modules_with_shortcuts() == {"GemmaRMSNorm", "GemmaMLP", "Linear"}
    # Neither twist would show in the comparison at load.
    norm = gemma.GemmaRMSNorm.forward
    monkeypatch.setattr(gemma.GemmaRMSNorm, "forward", lambda module, x: norm(module, x.clamp(-1000, 1000)))
    monkeypatch.setattr(
        gemma.GemmaMLP, "forward", lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x).clamp(max=1000))
    )
    assert modules_with_shortcuts() == {"Linear"}


def test_a_matrix_whose_input_was_changed_in_place_is_not_computed_ahead(tmp_path, monkeypatch):
    def forward(mlp, x):
        gate = mlp.gate_proj(x)
        return mlp.down_proj(mlp.act_fn(gate) * mlp.up_proj(x.mul_(2)))

    monkeypatch.setattr(gemma.GemmaMLP, "forward", forward)
    engine = Engine(saved(tmp_path, "gemma"), model_impl="transformers")
    assert_matches_reference(any_tiny_model("gemma"), PROMPT, *engine.run(request(PROMPT)))


@pytest.mark.parametrize(("model_type", "is_grouped"), [("olmoe", True), ("gpt_oss", False), ("llama4_text", False)])
def test_plain_experts_are_grouped_and_others_keep_their_loop(tmp_path, model_type, is_grouped):
    engine = Engine(folder := saved(tmp_path, model_type), model_impl="transformers")
    assert any(".experts." in name for name in matrices_of(engine)) != is_grouped
    assert_matches_reference(folder, PROMPT, *engine.run(request(PROMPT)))


def test_a_wrapper_runs_its_text_part_and_leaves_its_tower(tmp_path):
    engine = Engine(folder := saved(tmp_path, "qwen2_5_vl"))
    assert not any("visual" in name for name in matrices_of(engine))
    assert_matches_reference(any_tiny_model("qwen2_5_vl"), PROMPT, *engine.run(request(PROMPT)))
    assert engine.runner.limits.model.name == folder and engine.runner.limits.model.vocab_size == VOCAB


def test_a_wrapper_of_a_family_runs_through_transformers_if_its_decoder_has_none(tmp_path):
    model = any_tiny_model("llava", text_config={"model_type": "olmo"})
    model.save_pretrained(tmp_path)
    engine = Engine(tmp_path)
    assert engine.runner.limits.model.model_impl == "transformers"
    assert_matches_reference(model, PROMPT, *engine.run(request(PROMPT)))


def test_a_switch_that_a_family_refuses_needs_asking(tmp_path):
    (model := tiny_model(hidden_act="prelu")).save_pretrained(tmp_path)
    with pytest.raises(tl.ModelError, match=r"hidden_act='prelu'.*model_impl=\"transformers\""):
        Engine(tmp_path)
    assert_matches_reference(model, PROMPT, *Engine(tmp_path, model_impl="transformers").run(request(PROMPT)))


def test_native_refuses_a_model_without_a_family(cohere):
    with pytest.raises(tl.ModelError, match=r"model_type='cohere2'.*not supported.*llama"):
        Engine(cohere, model_impl="native")
    with pytest.raises(tl.InvalidArgumentError, match="model_impl='vllm'"):
        tl.ExecutorConfig(model_impl="vllm")


@pytest.mark.parametrize("model_impl", ["transformers", None])
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (tl.ExecutorConfig(batch_invariant=True), "batch_invariant=True"),
        pytest.param(spread(2, 1), "tensor_parallel_size=2", marks=pytest.mark.slow),
        pytest.param(spread(1, 2), "pipeline_parallel_size=2", marks=pytest.mark.slow),
    ],
)
def test_what_needs_a_native_model_is_refused_at_the_start(cohere, config, message, model_impl):
    config.model_impl = model_impl
    with pytest.raises(tl.InvalidArgumentError, match=f"{message}: it needs a native model"):
        tl.Executor(cohere, config).shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, "EleutherAI/pythia-70m"])
def test_a_trained_model(name):
    """Pythia magnifies rounding so much that it passes the comparison at load only by the measure of its own noise."""
    prompt = [504, 3575, 282, 4649, 314]
    tokens, log_probs = Engine(name, model_impl="transformers").run(request(prompt))
    # In float32, transformers' own ways of running Pythia differ by more than the limit on some CPUs.
    exact = reference_model.__wrapped__(name).double()
    expected = reference_logits(exact, prompt + tokens).log_softmax(1)[len(prompt) - 1 : -1]
    assert tokens == expected.argmax(1).tolist()
    assert log_probs == pytest.approx(expected.amax(1).tolist(), abs=1e-3)
