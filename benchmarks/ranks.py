"""Compares two one-thread ranks at tp=2 with one two-thread rank: speed, memory, idle CPU and recovery."""

import argparse
import os
import signal
import time
from itertools import pairwise

import tokenloom as tl
from tokenloom.kernels.cpu.backend import CpuKernels
from tokenloom.kernels.interface import Matrix
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.families import describe
from tokenloom.models.sharding import Shard
from tokenloom.models.weights import WeightLoader

from compare import print_table
from engines import through
from footprint import idle_percent, resident_mb
from workloads import DEFAULT_MODEL


def weight_bytes(model: str, tp_size: int, tp_rank: int) -> int:
    """Returns the size of the packed matrices that one tensor-parallel rank loads."""
    checkpoint = Checkpoint(model)
    weights = WeightLoader(checkpoint, Shard(describe(checkpoint), tp_size, tp_rank), CpuKernels(1), None).load()
    held = [*vars(weights).values(), *(matrix for block in weights.blocks for matrix in block.matrices.values())]
    return sum({id(each): each.weights.nbytes for each in held if isinstance(each, Matrix)}.values())


def longest_gap_s(executor: tl.Executor, rank: int) -> float:
    """Kills a rank in the middle of a stream, and returns the longest time between two tokens."""
    times_s = []
    for result in executor.stream(tl.Request([1] * 32, 64)):
        times_s.append(time.perf_counter())
        if result.decoding_iter == 16:
            os.kill(executor.worker_pids[rank], signal.SIGKILL)
    return max(later - earlier for earlier, later in pairwise(times_s))


def growth_mb(executor: tl.Executor) -> list[int]:
    """Returns how much the caller and each rank grow over 10,000 requests, with stats unread and the pool full."""
    pids, sizes = [os.getpid(), *executor.worker_pids], []
    for thousand in range(12):
        requests = [tl.Request([1000 * thousand + i], 1, stop_words=[[5, 6]]) for i in range(1000)]
        executor.await_responses(executor.enqueue_requests(requests), 600.0)
        sizes.append(resident_mb(pids))
    return [after - before for before, after in zip(sizes[1], sizes[-1], strict=True)]


def start(model: str, num_ranks: int) -> tl.Executor:
    parallel, cache = tl.ParallelConfig(tensor_parallel_size=num_ranks), tl.KvCacheConfig(max_tokens=4096)
    return tl.Executor(
        model, tl.ExecutorConfig(parallel_config=parallel, kv_cache_config=cache, num_threads=2 // num_ranks)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    with start(args.model, 1) as one:
        started_s = time.perf_counter()
        with start(args.model, 2) as two:
            print(f"warm start at tp=2: {time.perf_counter() - started_s:.1f} s")
            print("resident MB, one rank and each of two:", resident_mb(one.worker_pids + two.worker_pids))
            print_table({"tp=2": through(two), "one rank": through(one)}, ["single", "batch"], args.rounds)
            print("growth in MB of the caller and each rank:", growth_mb(two))
            print("idle CPU by rank, % of a core:", idle_percent(two.worker_pids))
            for rank in 0, 1:
                print(f"stream resumes after SIGKILL of rank {rank}: {longest_gap_s(two, rank):.1f} s")
    whole = weight_bytes(args.model, 1, 0)
    print("weights held by rank:", [f"{weight_bytes(args.model, 2, tp_rank) / whole:.0%}" for tp_rank in (0, 1)])


if __name__ == "__main__":
    main()
