"""`benchmarks/gpu.py` in the simulator: its stages, its budget and its results file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import gpu

SCRIPT = Path(gpu.__file__)


def run_script(out, *options):
    command = [sys.executable, SCRIPT, "--cpu", "--out", out, "--wheels", out.parent, *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=290)


def assert_stages_pass(out, stages, figure):
    done = run_script(out, "--stages", *stages)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads(out.read_text())["stages"]
    assert {name: result["outcome"] for name, result in results.items()} == dict.fromkeys(stages, "passed")
    assert figure in results[stages[-1]]


@pytest.mark.slow
def test_the_first_stages_run_in_the_simulator(tmp_path):
    assert_stages_pass(tmp_path / "out.json", ["job:1B", "speed:8B"], "1 stream, batch_invariant")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("stages", "figure"),
    [
        (["features:8B"], "1 stream, int4"),
        (["quantized_tiles", "fp8:8B"], "share of the target of 12,000 tokens/s"),
        (["job:30B-A3B", "profile:30B-A3B", "speed:30B-A3B"], "1 stream, batch_invariant"),
        (["job:0.8B-hybrid", "promises:0.8B-hybrid", "speed:0.8B-hybrid"], "1 stream, batch_invariant"),
        (
            ["promises:1B", "replays:1B", "machine", "kernels", "profile:1B", "tiles", "peers:1B"],
            "1 stream, transformers",
        ),
    ],
    ids=["the features", "the quantised", "the mixture", "the hybrid", "the others"],
)
def test_every_other_stage_runs_in_the_simulator(tmp_path, stages, figure):
    assert_stages_pass(tmp_path / "out.json", stages, figure)


@pytest.mark.slow
def test_the_stages_and_a_rank_import_without_gguf():
    """`wheels.py` does not take it along."""
    code = "import sys; sys.modules['gguf'] = None; import gpu_stages, tokenloom.workers.spawned_rank"
    paths = os.pathsep.join(str(SCRIPT.parents[1] / folder) for folder in (".", "benchmarks", "tests", "tests/cuda"))
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": paths}, check=True, timeout=200)


@pytest.fixture
def main(tmp_path, monkeypatch):
    """Runs the script on a clock of its own, on which a stage takes 100 s. Returns its exit code and what it began."""
    clock, begun = [0.0], []

    def run_stage(name, models, is_cpu, env, deadline_s):
        begun.append((name, deadline_s))
        clock[0] += min(deadline_s, 100)
        return {"outcome": "out of time" if deadline_s < 100 else "passed"}

    def run(*options):
        begun.clear()
        monkeypatch.setattr(
            sys, "argv", ["gpu.py", "--out", f"{tmp_path}/out.json", "--wheels", str(tmp_path), *options]
        )
        return gpu.main(), list(begun)

    monkeypatch.setattr(gpu, "run_stage", run_stage)
    monkeypatch.setattr(gpu, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    return run


def test_a_run_stops_within_its_budget_and_the_next_goes_on(main):
    assert main("--budget-s", "153") == (0, [("job:1B", 120), ("speed:8B", 50)])
    assert main("--budget-s", "108") == (0, [("promises:1B", 105)])
    assert main("--stages", "job:1B") == (0, [("job:1B", 120)])
    code, begun = main()
    assert [name for name, _ in begun] == [*list(gpu.DEADLINES_S)[3:], "speed:8B"]
    assert code == 1  # a stage with a deadline of 60 s has passed that deadline, and not the budget


@pytest.mark.slow
def test_a_stage_that_runs_out_of_time_is_killed_and_keeps_its_figures(tmp_path, monkeypatch):
    (tmp_path / "gpu_stages.py").write_text(
        "import time; print('{\"first\": 1}\\n{\"sec', end='', flush=True); time.sleep(200)"
    )
    monkeypatch.setattr(gpu, "HERE", tmp_path)
    result = gpu.run_stage("machine", tmp_path, True, {"PYTHONPATH": ""}, 3)
    assert (result["outcome"], result["first"]) == ("out of time", 1)


def test_a_shorter_try_loses_no_figure(main, monkeypatch, tmp_path):
    tries = iter([{"outcome": "failed", "a": 1, "b": 2}, {"outcome": "out of time", "a": 3}, {"outcome": "passed"}])
    monkeypatch.setattr(gpu, "run_stage", lambda *_: next(tries))
    main("--stages", "machine", "machine")
    assert gpu.read_results(tmp_path / "out.json", False)["machine"] == {
        "outcome": "out of time",
        "a": 3,
        "b": 2,
        "tries": 2,
    }
    main("--stages", "machine")
    assert gpu.read_results(tmp_path / "out.json", False)["machine"] == {"outcome": "passed", "tries": 3}


@pytest.mark.slow
def test_a_stage_whose_graphs_were_dropped_fails_with_the_warning(tmp_path, monkeypatch):
    (tmp_path / "gpu_stages.py").write_text(f"""
import os, sys
sys.path[0] = {str(SCRIPT.parent)!r}
import gpu_stages, gpu_setting
gpu_setting.spawn.RANK_MODULE = "planted_rank"
os.environ.update(PLANTED="failed_capture", PLANTED_ON="0")
sys.exit(gpu_stages.main())
""")
    monkeypatch.setattr(gpu, "HERE", tmp_path)
    paths = os.pathsep.join(str(SCRIPT.parents[1] / folder) for folder in (".", "tests", "tests/cuda"))
    result = gpu.run_stage("job:1B", tmp_path, True, os.environ | {"PYTHONPATH": paths}, 200)
    assert result["error"] <= result["limit"]
    assert result["outcome"] == "failed" and "without CUDA graphs" in result["warnings"][0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("notes", "is not a results file"),
        ("[]", "is not a results file"),
        ('{"simulated": false, "stages": {}}', "without --cpu"),
    ],
)
def test_another_file_is_refused_and_left_as_it_is(tmp_path, content, message):
    (out := tmp_path / "out.json").write_text(content)
    done = run_script(out)
    assert done.returncode == 1 and message in done.stderr
    assert out.read_text() == content
