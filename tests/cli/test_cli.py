"""The `tokenloom` command and the examples. The quick suite calls `main`, and the slow one starts real processes."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tokenloom as tl
from tokenloom.cli import check

from commands import as_command
from helpers import DISTILGPT2, SMOL, run, tiny_model, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(params=["function", pytest.param("command", marks=pytest.mark.slow)])
def tokenloom(request, as_function):
    return as_function if request.param == "function" else as_command


def test_generate_answers_in_chat_and_stops_at_eos(tokenloom):
    done = tokenloom("generate", SMOL, "--max-tokens", 99, "What is the capital of France?")
    assert (done.returncode, done.stdout) == (0, "The capital of France is Paris.\n")
    assert "Loading" in done.stderr
    assert re.fullmatch(r"7 tokens in .*: [\d.]+ tokens/s", done.stderr.splitlines()[-1])


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["tiny", "real"])
def test_check_passes(is_real, tiny, as_function):
    model, tokenloom = (DISTILGPT2, as_command) if is_real else (tiny, as_function)
    done = tokenloom("check", model)
    assert done.returncode == 0, done.stdout + done.stderr
    title, right, reproducible, speed, verdict = done.stdout.splitlines()
    assert (title, verdict) == (f"{model} on cpu, computing in float32", "Verdict       PASSED")
    assert right.split()[:2] == ["Right", "ok"] and reproducible.split()[:2] == ["Reproducible", "ok"]
    assert re.fullmatch(r"Speed +[\d,]+ tokens/s for one stream, [\d,]+ for 16", speed)


@pytest.mark.parametrize("name", ["awq-64", "modelopt-fp8"])
def test_check_refuses_a_quantised_checkpoint(name, as_function):
    done = as_function("check", Path(__file__).parents[1] / "models" / "quantized" / name)
    assert done.returncode == 1 and "is quantised" in done.stderr and "Loading" not in done.stderr


def test_check_fails_where_the_log_probs_are_off(tiny, monkeypatch, capsys):
    other = tiny_model(rms_norm_eps=0.01)
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", lambda *_, **__: other)
    check.add_arguments(parser := argparse.ArgumentParser())
    assert check.main(parser.parse_args([tiny])) == 1
    assert re.search(r"Right +FAILED.*\nReproducible +ok.*\n.*\nVerdict +FAILED", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["/no/such/model", "hi"], 1, "File does not exist: /no/such/model"),
        ([SMOL, "hi", "--top-p", "0"], 1, "top_p=0.0"),
        ([SMOL, "--input", "missing.jsonl"], 1, "missing.jsonl"),
        ([SMOL, "--input", "prompts.jsonl", "--output", "./prompts.jsonl"], 2, "overwrite"),
        ([SMOL], 2, "PROMPT or --input"),
    ],
)
def test_generate_fails_in_one_line(tokenloom, tmp_path, arguments, status, message):
    (tmp_path / "prompts.jsonl").write_text('"hi"')
    done = tokenloom("generate", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_a_file_saved_on_windows_with_bad_lines(tokenloom, tmp_path):
    lines = [
        '{"prompt": "Café \u2028 one", "id": "a"}'.encode(),
        b"",
        b'{"prompt": "cut short',
        '{"prompt": "Café"}'.encode("cp1252"),
        b'"Caf\\u00e9 \\u2028 one"',
        b'{"prompt": "two", "max_tokens": 2, "n": 2, "top_p": 1, "seed": 1, "logprobs": 0}',
        b'{"prompt": "three", "top_p": 7}',
        b'{"text": "four"}',
        b'{"messages": [{"role": "user", "content": "five"}]}',
        json.dumps({"prompt": "long " * 2000}).encode(),
    ]
    (tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    done = tokenloom(
        "generate", DISTILGPT2, "--input", "in.jsonl", "--output", "out.jsonl", "--max-tokens", 5, cwd=tmp_path
    )
    records = {record["line"]: record for record in map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())}

    assert (done.returncode, list(records)) == (1, [1, *range(3, 11)])
    assert (records[1]["input"]["id"], records[1]["text"]) == ("a", records[5]["text"])
    assert [len(output["token_ids"]) for line in (1, 6) for output in records[line]["outputs"]] == [5, 2, 2]
    assert len({output["text"] for output in records[6]["outputs"]}) == 2
    causes = {3: "not JSON", 4: "not UTF-8", 7: "top_p=7", 8: '"prompt"', 9: "no chat template", 10: "Prompt length"}
    for line, cause in causes.items():
        assert cause in records[line]["error"]
        assert f"line {line}: {records[line]['error']}" in done.stderr


def test_serve_ends_cleanly_at_sigterm(as_function, tiny):
    def terminate_once_handled():
        wait_until(lambda: signal.getsignal(signal.SIGTERM) != previous)
        os.kill(os.getpid(), signal.SIGTERM)

    previous = signal.getsignal(signal.SIGTERM)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        thread.submit(terminate_once_handled)
        try:
            done = as_function("serve", tiny, "--ipc", path := Path(folder) / "socket")
        finally:
            signal.signal(signal.SIGTERM, previous)
        assert (done.returncode, path.exists()) == (0, False)
    lines = [re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z INFO (.*)", x) for x in done.stderr.splitlines()]
    assert [line[1] for line in lines[-2:]] == [f"Serving IPC on {path}", "Finishing the open requests"]


@pytest.mark.slow
def test_run_gives_a_tensorrt_llm_program_this_executor(tiny, executor, tmp_path):
    (tmp_path / "tensorrt_llm.py").write_text("raise SystemExit('the installed TensorRT-LLM was imported')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = as_command("run", EXAMPLES / "trtllm_program.py", tiny, "--beam_width", 2, env=environment)
    expected = run(executor, tl.Request([1, 2, 3, 4], 10, sampling_config=tl.SamplingConfig(2)))
    assert (done.returncode, done.stdout) == (0, f"{expected.output_token_ids}\n")


def test_run_is_like_python_and_keeps_the_alias_to_itself(tmp_path):
    (tmp_path / "sibling.py").write_text("from tensorrt_llm.bindings.executor.kv_cache import KVCacheEvent")
    (tmp_path / "app.py").write_text(
        "import subprocess, sys, sibling\n"
        "from tensorrt_llm.bindings import executor\n"
        "child = subprocess.run([sys.executable, '-c', 'import tensorrt_llm'], stderr=subprocess.DEVNULL)\n"
        "print(__name__, sys.argv[1:], child.returncode)\n"
        "sys.exit(5)"
    )
    done = as_command("run", tmp_path / "app.py", "--help", "a b")
    assert (done.returncode, done.stdout) == (5, "__main__ ['--help', 'a b'] 1\n")


@pytest.mark.slow
def test_the_async_example(tiny):
    done = subprocess.run([sys.executable, EXAMPLES / "async_streams.py", tiny], capture_output=True, timeout=240)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 24)


def test_bench_prints_a_table_and_writes_json(tokenloom, tiny, tmp_path):
    sizes = "--requests", 6, "--prompt-tokens", 5, "--max-tokens", 7
    done = tokenloom("bench", tiny, *sizes, "--concurrency", 2, "--quantization", "int8", "--json", tmp_path / "out")
    assert re.search(r"Time to first token, ms +[\d.]+ +[\d.]+\nTime per token, ms", done.stdout), done.stderr
    closed = json.loads((tmp_path / "out").read_text())
    arriving = json.loads(tokenloom("bench", tiny, *sizes, "--rate", 20, "--json", "-").stdout)
    for report in closed, arriving:
        assert report["output_tokens_per_second"] * report["seconds"] == pytest.approx(42)
        assert 0 < report["time_per_token_ms"]["median"] <= report["time_per_token_ms"]["p99"]
    assert (closed["load"]["concurrency"], arriving["load"]["rate"], closed["config"]["quantization"]) == (
        2,
        20,
        "int8",
    )
    assert "--rate" in tokenloom("bench", tiny, "--rate", "nan").stderr


def test_without_grpc_a_server_has_only_the_default_port_of_http(as_function, monkeypatch):
    ports = []

    async def note_ports(args, *_):
        ports.append((args.port, args.grpc_port))

    monkeypatch.setattr("tokenloom.cli.serve._serve", note_ports)
    assert as_function("serve", "model").stderr == ""
    monkeypatch.setitem(sys.modules, "grpc", None)
    assert 'gRPC needs the extra "serve": pip install "tokenloom[serve]"' in as_function("serve", "model").stderr
    assert ports == [(8000, 8001), (8000, None)]
