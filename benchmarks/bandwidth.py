"""Measures how near one stream comes to the memory limit: the rate at which the machine can read its active weights.

A shared machine reads faster in its best moments than it does for seconds on end, so both limits are given.
"""

import math
import sys
import time
from statistics import harmonic_mean
from timeit import repeat

import torch
import transformers

import tokenloom as tl

from gpu_shapes import bytes_per_step
from workloads import DEFAULT_MODEL, MIXTURE, WORKLOADS

NUM_ROUNDS = 5
READ_BYTES = 2**30


def read_rates(count: int) -> list[float]:
    """Has all cores sum a tensor that is far larger than the caches, and returns the bytes a second of each sum."""
    large = torch.rand(READ_BYTES // 4)
    return [large.nbytes / each for each in repeat(large.sum, number=1, repeat=count)]


def step_s(executor: tl.Executor, seed: int) -> float:
    """Returns the mean time between the tokens of `single`."""
    (prompt,), count = WORKLOADS["single"].prompts(seed), WORKLOADS["single"].max_tokens
    times_s = [time.perf_counter() for _ in executor.stream(tl.Request(prompt, count))]
    return (times_s[-1] - times_s[0]) / (count - 1)


def report(executor: tl.Executor, config: transformers.PreTrainedConfig) -> str:
    active, rounds = bytes_per_step(config), []
    for seed in range(NUM_ROUNDS):
        rate = active / step_s(executor, seed)
        reads = read_rates(math.ceil(WORKLOADS["single"].max_tokens * active / READ_BYTES))  # as many bytes
        rounds.append((rate, harmonic_mean(reads), max(reads)))
    rate, sustained, peak = (max(each) / 1e9 for each in zip(*rounds, strict=True))
    return (
        f"{active / 1e6:.0f} MB a token at {rate:.1f} GB/s, which is {rate / sustained:.0%} of the "
        f"sustained {sustained:.1f} GB/s and {rate / peak:.0%} of the peak {peak:.1f} GB/s"
    )


def main() -> None:
    for model in sys.argv[1:] or [DEFAULT_MODEL, MIXTURE]:
        with tl.Executor(model, tl.ExecutorConfig(device="cpu")) as executor:
            print(f"{model}: {report(executor, transformers.AutoConfig.from_pretrained(model))}")


if __name__ == "__main__":
    main()
