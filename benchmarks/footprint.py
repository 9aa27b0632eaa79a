"""Measures start-up time, memory, idle CPU, and what a cached prefix saves."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import psutil

import tokenloom as tl

from engines import through
from workloads import DEFAULT_MODEL, WORKLOADS, seconds

IDLE_S = 10


def first_token_s(model: str, kernel_cache: str) -> float:
    """Returns the time from the start of `tokenloom generate` to the first byte that it prints."""
    command = [sys.executable, "-m", "tokenloom", "generate", model, "Hello", "--max-tokens", "2"]
    environment = os.environ | {"TOKENLOOM_CACHE": kernel_cache}
    started_s = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout and process.stdout.read(1)
        elapsed_s = time.perf_counter() - started_s
        process.communicate()
    return elapsed_s


def idle_percent(pids: list[int]) -> list[float]:
    """Returns the share of one core that each process uses while nothing is asked of it."""
    processes = [psutil.Process(pid) for pid in pids]
    for process in processes:
        process.cpu_percent()
    time.sleep(IDLE_S)
    return [process.cpu_percent() for process in processes]


def resident_mb(pids: list[int]) -> list[int]:
    return [psutil.Process(pid).memory_info().rss // 10**6 for pid in pids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    model = parser.parse_args().model

    with tl.Executor(model) as executor:
        generate, pids = through(executor), executor.worker_pids
        seconds(generate, WORKLOADS["batch"])
        print(f"worker after `batch`: {resident_mb(pids)[0]} MB resident")
        print("idle CPU of worker and caller, % of a core:", idle_percent([*pids, os.getpid()]))
        pairs = [[seconds(generate, WORKLOADS["prompt"], seed) for _ in range(2)] for seed in range(3)]
        cold_s, cached_s = map(min, zip(*pairs, strict=True))
        print(f"first token after 1,024: {cold_s:.3f} s, cached {cached_s:.3f} s ({cold_s / cached_s:.0f}x)")

    with tempfile.TemporaryDirectory() as kernel_cache:
        for state in "cold", "warm":
            print(f"first token with a {state} kernel cache: {first_token_s(model, kernel_cache):.1f} s")


if __name__ == "__main__":
    main()
