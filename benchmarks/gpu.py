"""Checks and times a GPU, with no network and on random weights, for as long as you have it.

The stages run in order of worth, each in a process of its own. Results are saved as they come, and the next run goes on
from there. `--cpu` runs the same stages on a tiny model in the tests' simulator, to show that this script works.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import wheels

HERE = Path(__file__).resolve().parent
# In order of worth. A name after the colon is the shape of model that the stage takes.
DEADLINES_S = {
    "job:1B": 120,
    "speed:8B": 300,
    "promises:1B": 240,
    "fp8:8B": 420,
    "speed:1B": 180,
    "job:30B-A3B": 180,
    "speed:30B-A3B": 240,
    "job:0.8B-hybrid": 180,
    "promises:0.8B-hybrid": 240,
    "speed:0.8B-hybrid": 240,
    "features:8B": 420,
    "replays:1B": 240,
    "machine": 60,
    "kernels": 900,
    "peers:1B": 180,
    "profile:1B": 120,
    "profile:8B": 180,
    "profile:30B-A3B": 180,
    "profile:0.8B-hybrid": 180,
    "tiles": 240,
    "quantized_tiles": 300,
    "sanitizer": 600,
}
SHORTEST_STAGE_S = 10  # less would go on imports
CLEAN_UP_S = 3

Results = dict[str, dict[str, Any]]


def run_stage(name: str, models: Path, is_cpu: bool, env: dict[str, str], deadline_s: float) -> dict[str, Any]:
    """Runs a stage in a process of its own, and keeps the figures that it printed even if it then failed."""
    paths = [env["PYTHONPATH"], str(HERE.parent / "tests"), str(HERE.parent / "tests" / "cuda")]
    env = env | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "TOKENLOOM_SIMULATED": str(int(is_cpu))}
    command, started_s = [sys.executable, str(HERE / "gpu_stages.py"), name, str(models)], time.monotonic()
    # A file, since a rank that outlived its stage would hold a pipe open.
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, env=env, stdout=output, start_new_session=True)
        try:
            outcome = "failed" if process.wait(deadline_s) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        result = {"outcome": outcome, "seconds": round(time.monotonic() - started_s)}
        output.seek(0)
        for line in output:
            result |= json.loads(line) if line.startswith("{") and line.endswith("}\n") else {}
    return result


def after_another_try(earlier: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    """Merges a stage's new result with its last. A try that did not pass keeps the figures that it did not reach."""
    kept = {} if result["outcome"] == "passed" else earlier
    return kept | result | {"tries": earlier.get("tries", 0) + 1}


def still_to_run(results: Results) -> list[str]:
    """Returns the stages that have not passed.

    The least tried go first, so that one that never fits blocks no other.
    """
    names = [name for name in DEADLINES_S if results.get(name, {}).get("outcome") != "passed"]
    return sorted(names, key=lambda name: results.get(name, {}).get("tries", 0))


def read_results(path: Path, is_cpu: bool) -> Results:
    if not path.exists():
        return {}
    try:
        saved = json.loads(path.read_bytes())
        was_cpu, results = saved["simulated"], dict(saved["stages"])
    except (ValueError, KeyError, TypeError) as error:
        sys.exit(f"--out {path} is not a results file of this script ({error!r}): name another")
    if was_cpu != is_cpu:
        sys.exit(f"--out {path} has the results of a run {'with' if was_cpu else 'without'} --cpu: name another")
    return results


def write_results(path: Path, is_cpu: bool, results: Results) -> None:
    """Replaces the file in one step, since the machine may be taken away at any time."""
    fresh = path.with_name(f"{path.name}.new")
    fresh.write_text(json.dumps({"simulated": is_cpu, "stages": results}, indent=2) + "\n")
    fresh.replace(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--budget-s", type=float, default=float("inf"), metavar="N", help="stop within N seconds (default: no limit)")
    add("--out", type=Path, default=Path("gpu-results.json"), help="the results file (default: %(default)s)")
    add("--stages", nargs="+", choices=DEADLINES_S, help="run these, also if they have passed")
    add("--models", type=Path, help="a folder that keeps the 30 GB of checkpoints between runs")
    add("--wheels", type=Path, default=wheels.FOLDER, help="what wheels.py gathered, if anything (default: wheels/)")
    add("--cpu", action="store_true", help="simulate the GPU")
    args = parser.parse_args()
    if not args.budget_s >= SHORTEST_STAGE_S + CLEAN_UP_S:
        parser.error(
            f"--budget-s {args.budget_s:g} is too short for any stage: give {SHORTEST_STAGE_S + CLEAN_UP_S} or more"
        )

    end_s = time.monotonic() + args.budget_s - CLEAN_UP_S
    results, has_failed = read_results(args.out, args.cpu), False
    write_results(args.out, args.cpu, results)  # if it cannot be written, now is the time to learn that
    with wheels.unpacked(args.wheels) as env, tempfile.TemporaryDirectory() as scratch:
        for name in args.stages or still_to_run(results):
            if (left_s := end_s - time.monotonic()) < SHORTEST_STAGE_S:
                break
            result = run_stage(name, args.models or Path(scratch), args.cpu, env, min(left_s, DEADLINES_S[name]))
            results[name] = after_another_try(results.get(name, {}), result)
            write_results(args.out, args.cpu, results)
            print(name, json.dumps(result, indent=2), flush=True)
            is_cut_short = result["outcome"] == "out of time" and left_s < DEADLINES_S[name]
            has_failed |= result["outcome"] != "passed" and not is_cut_short
    print("Still to run:", ", ".join(still_to_run(results)) or "nothing")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
