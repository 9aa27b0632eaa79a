"""What the stages of `gpu.py` share: the GPU or its simulator, and a worker in the stage's own process."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterator
from unittest.mock import patch

import torch

import tokenloom as tl
from tokenloom.executor.intake import Intake
from tokenloom.executor.launch import spawn
from tokenloom.messages.events import Token
from tokenloom.scheduler.plan import Plan
from tokenloom.scheduler.scheduler import Scheduler
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.startup.loading import RankLoader

import ptxsim
from workloads import Workload

IS_GPU = os.environ.get("TOKENLOOM_SIMULATED") != "1"
DEVICE, DTYPE = torch.device("cuda" if IS_GPU else "cpu"), torch.bfloat16

if not IS_GPU:
    ptxsim.install()
    spawn.RANK_MODULE = "simulated_rank"


def say(figures: dict[str, object]) -> None:
    print(json.dumps(figures), flush=True)


def has_fp8_units() -> bool:
    return not IS_GPU or torch.cuda.get_device_capability() >= (8, 9)


def config_of(**fields: object) -> tl.ExecutorConfig:
    """Returns the default config, but with no fallback to other kernels, and with small steps for the simulator."""
    return tl.ExecutorConfig(device=DEVICE.type, kernels="cuda", max_num_tokens=None if IS_GPU else 16, **fields)


def prompts_of(workload: Workload, vocab_size: int, seed: int = 0) -> list[list[int]]:
    return [[token % vocab_size for token in prompt] for prompt in workload.prompts(seed)]


class Worker:
    """Runs the batcher's loop in this process, where its stream can be delayed, watched and profiled."""

    def __init__(self, model: str, is_invariant: bool = True, max_tokens: int = 65_536, **switches: str) -> None:
        cache = tl.KvCacheConfig(enable_block_reuse=False, max_tokens=max_tokens)
        self._config = config_of(batch_invariant=is_invariant, kv_cache_config=cache)
        with patch.dict(os.environ, switches):
            self._runner = RankLoader(self._config, ProcessGroup()).load(model, lambda *_: None)
        self.vocab_size = self._runner.limits.model.vocab_size

    def steps(self, requests: list[tl.Request]) -> Iterator[Plan]:
        """Yields each step just before it is launched."""
        limits, in_flight = self._runner.limits, deque()
        self._scheduler, intake = (scheduler := Scheduler(self._config, limits)), Intake(self._config, limits)
        for i, request in enumerate(requests):
            scheduler.add(intake.make_job(i, request, False))
        while scheduler.requests:
            while len(in_flight) <= limits.can_overlap and (plan := scheduler.schedule(0.0)):
                yield plan
                in_flight.append((plan, self._runner.launch(plan.step)))
            plan, launched = in_flight.popleft()
            scheduler.commit(plan, launched.wait())

    def run(self, workload: Workload, before_step: Callable[[], object] = lambda: None) -> list[tuple[int, int, float]]:
        """Returns each token with its request and log prob. The requests end one by one, so the batch shrinks."""
        requests = []
        for i, prompt in enumerate(prompts_of(workload, self.vocab_size)):
            sampling = tl.SamplingConfig(top_k=1 + 20 * (i % 2), seed=i, repetition_penalty=1.1)
            requests.append(tl.Request(prompt, workload.max_tokens + i, False, sampling))
        for _ in self.steps(requests):
            before_step()
        tokens = [event for event in self._scheduler.events if isinstance(event, Token)]
        return sorted(((each.request_id, each.token, each.log_prob) for each in tokens), key=lambda each: each[0])
