"""Measures what the executor itself costs, with the model stubbed out and 256 requests all streaming."""

import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import psutil

import tokenloom as tl
from tokenloom.executor.launch import spawn

from workloads import Workload

NUM_STREAMS = 256
NUM_TOKENS = 1000
NUM_QUEUED = 0, 10_000


def measure(num_queued: int) -> tuple[float, float]:
    """Returns the batcher's CPU ms for a step, messages included, and the responses that a caller reads a second."""
    prompts = Workload(NUM_STREAMS + num_queued, 32, NUM_TOKENS).prompts(seed=0)
    requests = [tl.Request(prompt, 8000, streaming=True) for prompt in prompts]
    with tl.Executor("stub", tl.ExecutorConfig(max_batch_size=NUM_STREAMS, iter_stats_max_iterations=-1)) as executor:
        executor.enqueue_requests(requests)
        # A long list reaches the batcher in several messages, with steps between them.
        while not any(each.num_queued_requests == num_queued for each in executor.get_latest_iteration_stats()):
            assert executor.await_responses(60.0)
        worker = psutil.Process(*executor.worker_pids)
        count, started_s, started_cpu_s = 0, time.perf_counter(), sum(worker.cpu_times()[:2])
        while count < NUM_STREAMS * NUM_TOKENS:
            count += sum(len(response.result.output_token_ids[0]) for response in executor.await_responses(60.0))
        rate = count / (time.perf_counter() - started_s)
        stats, cpu_s = executor.get_latest_iteration_stats(), sum(worker.cpu_times()[:2]) - started_cpu_s
    assert {(each.num_active_requests, each.num_queued_requests) for each in stats} == {(NUM_STREAMS, num_queued)}
    return 1000 * cpu_s / len(stats), rate


def main() -> None:
    sys.path.append(str(Path(__file__).parent.parent))
    with mock.patch.object(spawn, "RANK_MODULE", "benchmarks.stub_rank"):
        rounds = [[measure(num_queued) for num_queued in NUM_QUEUED] for _ in range(7)]
    for num_queued, results in zip(NUM_QUEUED, zip(*rounds, strict=True), strict=True):
        step_ms, rate = (statistics.median(column) for column in zip(*results, strict=True))
        print(f"{num_queued:6} queued: {step_ms:.2f} ms a step, {rate:,.0f} responses/s")


if __name__ == "__main__":
    main()
