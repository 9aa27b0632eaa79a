"""How long an update of the weights takes beside a start, and how much memory a sleeping rank holds. Linux only."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

import tokenloom as tl
from tokenloom.storage.identity import folder_of

from workloads import DEFAULT_MODEL

TARGETS = {"update from a folder": 0.5, "update from pairs": 0.5, "held asleep": 0.1}


def timed(call: Callable[[], object]) -> float:
    started_s = time.perf_counter()
    call()
    return time.perf_counter() - started_s


def measure(model: str) -> dict[str, float]:
    """Takes every figure once. The process must not have started an executor before."""
    started_s = time.perf_counter()
    with tl.Executor(model) as executor:
        figures = {"first start, s": time.perf_counter() - started_s}
        files = sorted(Path(folder := folder_of(executor.model_identity)).glob("*.safetensors"))
        rank = psutil.Process(executor.worker_pids[0])
        executor.await_responses(executor.enqueue_request(tl.Request(list(range(1, 400)), 16)))
        figures["weights, MB"] = sum(file.stat().st_size for file in files) / 1e6
        figures["held awake, MB"] = rank.memory_full_info().uss / 1e6
        figures["sleep, s"] = timed(executor.sleep)
        figures["held asleep, MB"] = rank.memory_full_info().uss / 1e6
        figures["waking up, s"] = timed(executor.wake_up)
        figures["update from a folder, s"] = timed(lambda: executor.update_weights(folder))

        from safetensors.torch import load_file  # which imports torch, as a trainer has

        tensors = {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}
        figures["update from pairs, s"] = timed(lambda: executor.update_weights(tensors))
    started_s = time.perf_counter()
    with tl.Executor(model):
        figures["a later start, s"] = time.perf_counter() - started_s
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--once", action="store_true", help="measure in this process, and print JSON")
    options = parser.parse_args()
    if options.once:
        return print(json.dumps(measure(options.model)))

    command = [sys.executable, __file__, "--once", "--model", options.model]
    # The first round may download and compile, so it is left out.
    _, *rounds = (json.loads(subprocess.check_output(command)) for _ in range(1 + options.rounds))
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")
    has_missed = False
    for name, target in TARGETS.items():
        whole, unit = ("weights", "MB") if name == "held asleep" else ("first start", "s")
        share = statistics.median(each[f"{name}, {unit}"] / each[f"{whole}, {unit}"] for each in rounds)
        print(f"{name}: {share:.0%} of the {whole}; the target is under {target:.0%}")
        has_missed |= share >= target
    return sys.exit(has_missed)


if __name__ == "__main__":
    main()
