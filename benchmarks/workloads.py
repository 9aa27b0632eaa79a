"""The workloads that every engine is timed on. They are greedy, with no end token and no shared prefixes."""

import random
import time
from collections.abc import Callable
from typing import NamedTuple

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Workload(NamedTuple):
    num_requests: int
    prompt_len: int
    max_tokens: int
    beam_width: int = 1

    def prompts(self, seed: int) -> list[list[int]]:
        rng = random.Random(f"{self} {seed}")
        return [[rng.randrange(100, 30_000) for _ in range(self.prompt_len)] for _ in range(self.num_requests)]


WORKLOADS = {
    "single": Workload(1, 32, 128),
    "batch": Workload(16, 64, 64),
    "prompt": Workload(1, 1024, 1),
    "beams": Workload(1, 32, 64, 4),
}
WARM_UP = Workload(1, 8, 4)

# (prompts, max_tokens, beam_width) -> how many tokens it made for each prompt
Generate = Callable[[list[list[int]], int, int], list[int]]


def seconds(generate: Generate, workload: Workload, seed: int = 0) -> float:
    prompts = workload.prompts(seed)
    started_s = time.perf_counter()
    counts = generate(prompts, workload.max_tokens, workload.beam_width)
    elapsed_s = time.perf_counter() - started_s
    assert counts == [workload.max_tokens] * workload.num_requests, counts
    return elapsed_s
