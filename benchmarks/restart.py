"""How long a stream pauses when its rank is killed, beside a first start, and the fork server's memory. Linux only."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import time

import psutil

import tokenloom as tl

from workloads import DEFAULT_MODEL, WORKLOADS

TOKENS_BEFORE_KILL = 8
TARGET = 0.5  # of a first start


def pause_after_kill_s(executor: tl.Executor, request: tl.Request, expected: list[int]) -> float:
    """Kills rank 0 in the middle of a stream, and returns the time until the new rank's first token."""
    old_pid, tokens, killed_s, pause_s = executor.worker_pids[0], [], 0.0, 0.0
    for result in executor.stream(request):
        tokens += result.output_token_ids[0]
        if len(tokens) == TOKENS_BEFORE_KILL:
            killed_s = time.perf_counter()
            os.kill(old_pid, signal.SIGKILL)
        elif not pause_s and executor.worker_pids[0] != old_pid:
            pause_s = time.perf_counter() - killed_s
    assert tokens == expected, "the stream has changed"
    assert pause_s, "the stream ended before the kill took effect"
    return pause_s


def measure(model: str, tp_size: int) -> dict[str, float]:
    """Takes every figure once. The process must not have started an executor before."""
    config = tl.ExecutorConfig(parallel_config=tl.ParallelConfig(tensor_parallel_size=tp_size))
    request = tl.Request(WORKLOADS["single"].prompts(0)[0], 32)
    started_s = time.perf_counter()
    with tl.Executor(model, config) as executor:
        figures = {"first start, s": time.perf_counter() - started_s}
        expected = [token for result in executor.stream(request) for token in result.output_token_ids[0]]
        figures["pause after a kill, s"] = pause_after_kill_s(executor, request, expected)
        server = psutil.Process(psutil.Process(executor.worker_pids[0]).ppid())
        # USS would also count the clean pages of libraries, which are the system's file cache.
        figures["fork server's own memory, MB"] = sum(each.private_dirty for each in server.memory_maps()) / 1e6
    figures["what no file backs, once it has no ranks, MB"] = sum(each.anonymous for each in server.memory_maps()) / 1e6
    started_s = time.perf_counter()
    with tl.Executor(model, config):
        figures["a later start, s"] = time.perf_counter() - started_s
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tp", type=int, default=1, help="the number of ranks")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--once", action="store_true", help="measure in this process, and print JSON")
    options = parser.parse_args()
    if options.once:
        return print(json.dumps(measure(options.model, options.tp)))

    command = [sys.executable, __file__, "--once", "--model", options.model, "--tp", str(options.tp)]
    # The first round may download and compile, so it is left out.
    _, *rounds = (json.loads(subprocess.check_output(command)) for _ in range(1 + options.rounds))
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")
    share = statistics.median(figures["pause after a kill, s"] / figures["first start, s"] for figures in rounds)
    print(f"The pause is {share:.0%} of a first start; the target is under {TARGET:.0%}")
    return sys.exit(share >= TARGET)


if __name__ == "__main__":
    main()
