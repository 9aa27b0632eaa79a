"""Measures the machine's limits, ten times the usual workloads, and what a busy process costs. Needs llama.cpp."""

import subprocess
import sys
import time
from functools import partial
from operator import matmul
from timeit import repeat

import psutil
import torch

import tokenloom as tl
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.families import describe

from bandwidth import read_rates
from engines import llama, through
from workloads import DEFAULT_MODEL, WORKLOADS, Workload, seconds

SPEC = describe(Checkpoint(DEFAULT_MODEL))
HEADS = SPEC.blocks[0].heads
KV_BYTES = 4 * 2 * SPEC.num_layers * HEADS.num_kv_heads * HEADS.size  # a token
LONG = Workload(1, 8000, 65)


def operations(workload: Workload) -> int:
    length, head = workload.prompt_len + workload.max_tokens - 1, SPEC.vocab_size * SPEC.hidden_size
    attention = SPEC.num_layers * HEADS.num_heads * HEADS.size * length**2
    each = length * (SPEC.num_matrix_weights - head) + workload.max_tokens * head + attention
    return 2 * workload.num_requests * each


def limits() -> None:
    """Prints the machine's rates of arithmetic and of reading. NumPy is tried too, as torch's BLAS favours Intel."""
    square = torch.rand(2048, 2048)
    product_s = min(min(repeat(partial(matmul, x, x), number=1, repeat=20)) for x in (square, square.numpy()))
    print(f"the machine: {2 * 2048**3 / product_s / 1e9:.0f} GFLOP/s, and {max(read_rates(20)) / 1e9:.1f} GB/s read")


def growth(executor: tl.Executor, workload: Workload, num_rounds: int) -> None:
    worker = psutil.Process(executor.worker_pids[0])
    before = worker.memory_info().rss
    taken_s = min(seconds(through(executor), workload, seed) for seed in range(num_rounds))
    kv_bytes = num_rounds * workload.num_requests * (workload.prompt_len + workload.max_tokens) * KV_BYTES
    print(
        f"{workload}: {taken_s:.2f} s at {operations(workload) / taken_s / 1e9:.0f} GFLOP/s; the worker grew by "
        f"{(worker.memory_info().rss - before) / 1e6:.0f} MB for {kv_bytes / 1e6:.0f} MB of KV cache"
    )


def long_decoding(executor: tl.Executor) -> None:
    (prompt,) = LONG._replace(max_tokens=1).prompts(0)  # which is cached by now
    times_s = [time.perf_counter() for _ in executor.stream(tl.Request(prompt, LONG.max_tokens))]
    figures = {"Tokenloom": times_s[-1] - times_s[0]}
    for is_flash in False, True:
        peer = llama(DEFAULT_MODEL, "16", is_flash, after_prompts=lambda: times_s.append(time.perf_counter()))
        seconds(peer, LONG)
        figures["llama.cpp" + " with flash attention" * is_flash] = time.perf_counter() - times_s[-1]
    print("ms a token after 8,000:", {name: round(1000 * x / (LONG.max_tokens - 1), 1) for name, x in figures.items()})


def busy_neighbour(executor: tl.Executor) -> None:
    for name in "single", "batch":
        timed = partial(seconds, through(executor), WORKLOADS[name])
        quiet_s = min(timed(10), timed(11))
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            busy_s = max(timed(12), timed(13))
            neighbour.kill()
        print(f"`{name}`: {quiet_s:.2f} s, and {busy_s / quiet_s:.2f} times as long beside a busy process")


if __name__ == "__main__":
    limits()
    with tl.Executor(DEFAULT_MODEL) as executor:
        for name, large in ("batch", Workload(160, 64, 64)), ("prompt", Workload(1, LONG.prompt_len, 1)):
            growth(executor, WORKLOADS[name], 2)
            growth(executor, large, 1)
        busy_neighbour(executor)
        long_decoding(executor)
