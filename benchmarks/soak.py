"""Sends mixed requests through the Python API, IPC and HTTP to two ranks with a small KV cache, and kills workers.

It exits with 1 unless each request ends exactly once, with the outputs that it has when run alone, and nothing leaks.
"""

import argparse
import asyncio
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop

import tokenloom as tl
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.settings import Settings
from tokenloom.serving.server import NetworkServer

from soak_traffic import Case, ThroughExecutor, ThroughHttp
from toys import EOS, save_adapters, save_tiny_model

CONCURRENCY, DEADLINE_S = 48, 180
MOST_GROWTH = {"MB": 25, "threads": 4, "files": 4}  # pools of threads fill as they are needed
CONFIG = tl.ExecutorConfig(
    max_beam_width=3,
    max_num_tokens=96,
    prompt_lookup_tokens=3,
    scheduler_config=tl.SchedulerConfig(tl.CapacitySchedulerPolicy.MAX_UTILIZATION),
    kv_cache_config=tl.KvCacheConfig(max_tokens=160, tokens_per_block=8),
    peft_cache_config=tl.PeftCacheConfig(num_device_module_layer=7),  # two of the three adapters
    parallel_config=tl.ParallelConfig(tensor_parallel_size=2),
)


def footprint(pid: int) -> dict[str, int]:
    """Returns a process's memory, threads and open files. TCP connections are left out, as clients keep them open."""
    process = psutil.Process(pid)
    num_files = process.num_fds() - len(process.net_connections())
    return {"MB": process.memory_info().rss // 10**6, "threads": process.num_threads(), "files": num_files}


class Soak:
    def __init__(
        self, executor: tl.AsyncExecutor, ways: dict[str, Any], adapters: list[str], num_cases: int, seed: int
    ) -> None:
        self._executor, self._ways, self._rng = executor, ways, (rng := random.Random(seed))
        prefixes = [rng.choices(range(EOS), k=length) for length in (0, 0, 13, 32, 45)]
        cases = [Case.draw(rng, prefixes, adapters) for _ in range(num_cases)]
        self._solo = {(case, way): None for case in cases for way in ways if (case.kind, way) != ("beams", "HTTP")}
        self.counts, self.faults = Counter[str](), Counter[str]()

    async def run_solo(self) -> None:
        for case, way in self._solo:
            self._solo[case, way] = outputs = await asyncio.wait_for(self._ways[way](case, None), DEADLINE_S)
            self.faults["a bad request answered"] += case.kind == "bad" and outputs is not None

    async def run(self, num_requests: int, *, kills: bool = False) -> list[dict[str, int]]:
        """Sends random requests, cancels a tenth, and returns each process's footprint once the executor is idle."""
        rng = self._rng
        picks = rng.choices(list(self._solo), k=num_requests)
        plan = iter([(i, *pick, rng.random() / 10 if rng.random() < 0.1 else None) for i, pick in enumerate(picks)])
        victim = (num_requests // 2, rng.randrange(2)) if kills else None
        await asyncio.gather(*(self._send_all(plan, victim) for _ in range(CONCURRENCY)))
        async with asyncio.timeout(DEADLINE_S):
            while (stats := self._executor.last_iteration_stats).num_active_requests or stats.num_queued_requests:
                await asyncio.sleep(0.01)
        self.faults["blocks lost"] += stats.kv_cache_stats.used_num_blocks
        for each in await self._executor.get_latest_iteration_stats():
            self.counts["pauses seen"] += each.inflight_batching_stats.num_paused_requests
        return list(map(footprint, [os.getpid(), *self._executor.worker_pids]))

    async def _send_all(
        self, plan: Iterator[tuple[int, Case, str, float | None]], victim: tuple[int, int] | None
    ) -> None:
        for number, case, way, cancel_after_s in plan:
            if victim and number == victim[0]:
                os.kill(self._executor.worker_pids[victim[1]], signal.SIGKILL)
            outputs = await asyncio.wait_for(self._ways[way](case, cancel_after_s), DEADLINE_S)
            self.counts.update([way, case.kind if cancel_after_s is None else "cancelled"])
            if cancel_after_s is None and outputs != self._solo[case, way]:
                self.faults[f"{case.kind} through {way} unlike its solo run"] += 1


async def main(folder: Path, num_requests: int, num_kills: int, num_cases: int, seed: int) -> int:
    adapters = {f"a{each.task_id}": each for each in save_adapters(save_tiny_model(folder), folder, 3, rank=2)}
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        executor = await enter(tl.AsyncExecutor(folder, CONFIG))
        await (service := Service(executor, Settings("tiny", str(folder), adapters=adapters))).start()
        (address,) = (await enter(NetworkServer(service, "127.0.0.1", 0, None))).addresses
        await enter(tl.IpcServer(executor, folder / "socket"))
        clients = {"API": executor, "IPC": await enter(tl.IpcClient(folder / "socket"))}
        ways = {name: ThroughExecutor(client, service) for name, client in clients.items()}
        http = ThroughHttp(await enter(aiohttp.ClientSession(address.split()[-1])))

        soak, started_s = Soak(executor, ways | {"HTTP": http}, list(adapters), num_cases, seed), time.monotonic()
        await soak.run_solo()
        # The last half runs on one set of ranks, so that a leak in them shows.
        each_size, sixth = num_requests // 2 // num_kills, num_requests // 6
        history = [await soak.run(each_size, kills=True) for _ in range(num_kills)]
        history += [await soak.run(size) for size in (sixth, num_requests - num_kills * each_size - sixth)]

    print(f"{num_requests} requests in {time.monotonic() - started_s:.0f} s, {executor.num_restarts} restarts")
    print(dict(soak.counts))
    faults = sum((way.faults for way in ways.values()), +soak.faults)
    for i, (name, since) in enumerate([("caller", 0), ("rank 0", -2), ("rank 1", -2)]):
        first, last = history[since][i], history[-1][i]
        print(f"{name}: from {first} to {last}")
        faults.update(f"{name}'s {key} grew" for key, most in MOST_GROWTH.items() if last[key] - first[key] > most)
    print("faults:", dict(faults))
    return int(bool(faults) or executor.num_restarts != num_kills)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in ("--requests", 20_000), ("--kills", 4), ("--cases", 200), ("--seed", 0):
        parser.add_argument(option, type=int, default=default)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(uvloop.run(main(Path(scratch), *vars(parser.parse_args()).values())))
