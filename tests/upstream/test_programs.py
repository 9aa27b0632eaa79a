"""Programs written for TensorRT-LLM give transformers' tokens under `tokenloom run`, alone and under mpirun."""

import json
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from helpers import DISTILGPT2, reference_logits, reference_model, tiny_model
from jobs import BIN, MPICH, OPEN_MPI, job, needs_open_mpi

PROGRAMS = Path(__file__).parent / "programs"
TEXTS = "Born in north-east France, Soyer trained as", "The sea is"
ALONE, TWO_RANKS = pytest.param([], id="alone"), pytest.param([*MPICH, "-n", 2], id="mpich")


def run_program(launcher, name, *arguments):
    status, out, err = job(*launcher, BIN / "tokenloom", "run", PROGRAMS / name, *arguments)
    assert (status, "Traceback" in err) == (0, False), err
    shown = [json.loads(line).popitem() for line in out.splitlines() if line.startswith("{")]
    assert len(shown) == len(dict(shown)), "more than one rank has printed"
    return dict(shown), out


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(DISTILGPT2)


def by_transformers(**options):
    prompts = [torch.tensor([tokenizer().encode(text)]) for text in TEXTS]
    options = {"max_new_tokens": 8, "do_sample": False, "early_stopping": "num_beams" in options} | options
    return [reference_model(DISTILGPT2).generate(each, **options)[:, each.shape[1] :].tolist() for each in prompts]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [ALONE, TWO_RANKS])
def test_the_calls_of_run_py(launcher, tmp_path):
    (t5 := tiny_model("t5")).save_pretrained(tmp_path)
    shown, out = run_program(launcher, "run_batch.py", DISTILGPT2, tmp_path, *TEXTS)
    greedy, beams = by_transformers(), by_transformers(num_beams=3, num_return_sequences=3)
    banned = by_transformers(bad_words_ids=[tokenizer().encode(word) for word in (" the", " a")])
    sources = [torch.tensor([tokenizer().encode(text)]) % 100 for text in TEXTS]
    options = {"max_new_tokens": 8, "eos_token_id": None, "decoder_start_token_id": 0}
    assert banned != greedy
    assert shown == {
        **dict.fromkeys(["greedy", "streamed", "python session"], greedy),
        **dict.fromkeys(["beams", "streamed beams"], beams),
        "banned": banned,
        "seq2seq": [t5.generate(each, attention_mask=each >= 0, **options)[:, 1:].tolist() for each in sources],
    }
    assert "[TRT-LLM] [I] greedy took" in out


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [ALONE, pytest.param([*OPEN_MPI, "-n", 2], id="open mpi", marks=needs_open_mpi)])
def test_the_calls_of_summarize_py(launcher):
    shown, out = run_program(launcher, "summarize.py", DISTILGPT2, *TEXTS)
    for text, (tokens,) in zip(TEXTS, by_transformers(), strict=True):
        whole = tokenizer().encode(text) + tokens
        log_probs = reference_logits(DISTILGPT2, whole).log_softmax(1)[range(len(whole) - 1), whole[1:]]
        assert shown[text] == [tokenizer().decode(tokens), pytest.approx((-log_probs.mean()).exp().item(), rel=1e-3)]
    assert "It took" not in out


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [ALONE, TWO_RANKS])
def test_the_calls_of_the_llm_examples(launcher):
    shown, _ = run_program(launcher, "llm_examples.py", DISTILGPT2, *TEXTS)
    greedy, beams = by_transformers(), by_transformers(num_beams=3, num_return_sequences=3)
    assert shown == {"streamed": greedy, "greedy": greedy, "beams": beams, "guided": {"ok": True}, "runner": 50257}


def test_a_name_that_is_not_mirrored_points_to_the_porting_guide(tmp_path):
    statements = [
        "import tensorrt_llm.quantization",
        "from tensorrt_llm import Builder",
        "from tensorrt_llm.runtime import Session",
        "from tensorrt_llm.models.llama.model import LLaMAModel",
        "from tensorrt_llm.bindings.executor import NoSuchConfig",
        "tensorrt_llm.llmapi.QuantConfig",
    ]
    (tmp_path / "app.py").write_text(
        "import sys, tensorrt_llm, tensorrt_llm.bindings.executor as trtllm\n"
        "assert trtllm.__version__ == tensorrt_llm.version.__version__ == tensorrt_llm.__version__\n"
        "assert not hasattr(tensorrt_llm, 'Builder') and 'torch' not in sys.modules\n"
        "assert (tensorrt_llm.mpi_rank(), tensorrt_llm.mpi_world_size()) == (0, 1)\n"
        "tensorrt_llm.logger.set_level('error')\n"
        "tensorrt_llm.logger.warning('hidden')\n"
        "for statement in sys.argv[1:]:\n"
        "    try:\n"
        "        exec(statement)\n"
        "    except (ImportError, AttributeError) as error:\n"
        "        [tensorrt_llm.logger.error_once(error, key=statement) for _ in range(2)]\n"
    )
    status, out, err = job(BIN / "tokenloom", "run", tmp_path / "app.py", *statements)
    names = "quantization Builder runtime.Session models.llama bindings.executor.NoSuchConfig llmapi.QuantConfig"
    assert status == 0, err
    assert [line.partition("[E] ")[2] for line in out.splitlines()] == [
        f"Tokenloom does not mirror tensorrt_llm.{name}. See Tokenloom's porting guide, docs/porting.md"
        for name in names.split()
    ]
