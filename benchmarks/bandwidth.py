"""Measures how near one stream comes to the memory limit: the rate at which the machine can read its active weights."""

import sys
import time
from timeit import repeat

import torch
import transformers

import tokenloom as tl

from gpu_shapes import bytes_per_step
from workloads import DEFAULT_MODEL, MIXTURE, WORKLOADS

NUM_ROUNDS = 5


def read_bytes_per_s() -> float:
    """Returns the best rate at which all cores sum a tensor that is far larger than the caches."""
    large = torch.rand(2**28)
    return large.nbytes / min(repeat(large.sum, number=1, repeat=20))


def step_s(executor: tl.Executor, seed: int) -> float:
    """Returns the mean time between the tokens of `single`."""
    (prompt,), count = WORKLOADS["single"].prompts(seed), WORKLOADS["single"].max_tokens
    times_s = [time.perf_counter() for _ in executor.stream(tl.Request(prompt, count))]
    return (times_s[-1] - times_s[0]) / (count - 1)


def main() -> None:
    for model in sys.argv[1:] or [DEFAULT_MODEL, MIXTURE]:
        active = bytes_per_step(transformers.AutoConfig.from_pretrained(model))
        with tl.Executor(model, tl.ExecutorConfig(device="cpu")) as executor:
            rounds = [(active / step_s(executor, seed), read_bytes_per_s()) for seed in range(NUM_ROUNDS)]
        rate, limit = map(max, zip(*rounds, strict=True))
        print(
            f"{model}: {active / 1e6:.0f} MB a token at {rate / 1e9:.1f} GB/s, {rate / limit:.0%} of {limit / 1e9:.1f}"
        )


if __name__ == "__main__":
    main()
