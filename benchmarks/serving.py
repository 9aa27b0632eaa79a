"""Measures what HTTP costs beside the Python API, and how a server takes 500 connections at once."""

import asyncio
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import aiohttp
import uvloop

import tokenloom as tl

from workloads import DEFAULT_MODEL, WORKLOADS, Workload

BATCH, CROWD = WORKLOADS["batch"], Workload(500, 4, 8)
NUM_ROUNDS = 5


@contextmanager
def server() -> Iterator[str]:
    command = [sys.executable, "-m", "tokenloom", "serve", DEFAULT_MODEL, "--port", "0", "--max-queue-size", "200"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(found[1] for line in process.stderr if (found := re.search(r"Serving HTTP on (\S+)", line)))
        finally:
            process.terminate()


async def stream(session: aiohttp.ClientSession, prompt: list[int], max_tokens: int) -> int:
    """Reads one streamed completion to its end, and returns the HTTP status."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    async with session.post("/v1/completions", json=body) as reply:
        *_, last = [line async for line in reply.content if line.strip()]
        assert last == b"data: [DONE]\n" or reply.status == 429, last
        return reply.status


async def over_http(session: aiohttp.ClientSession, workload: Workload, seed: int) -> tuple[float, Counter[int]]:
    started_s = time.perf_counter()
    statuses = await asyncio.gather(*(stream(session, x, workload.max_tokens) for x in workload.prompts(seed)))
    return time.perf_counter() - started_s, Counter(statuses)


async def in_process(executor: tl.AsyncExecutor, seed: int) -> float:
    async def read(prompt: list[int]) -> None:
        async for _ in executor.stream(tl.Request(prompt, BATCH.max_tokens, streaming=True)):
            pass

    started_s = time.perf_counter()
    await asyncio.gather(*map(read, BATCH.prompts(seed)))
    return time.perf_counter() - started_s


async def main(url: str) -> None:
    session = aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(300))
    async with session, tl.AsyncExecutor(DEFAULT_MODEL) as executor:
        rounds = [(await in_process(executor, i), (await over_http(session, BATCH, i))[0]) for i in range(NUM_ROUNDS)]
        direct_s, http_s = map(min, zip(*rounds, strict=True))
        print(f"batch: {direct_s:.2f} s in process, {http_s:.2f} s over HTTP ({direct_s / http_s:.0%} of the speed)")

        crowd, waits_s = asyncio.create_task(over_http(session, CROWD, 0)), []
        while not crowd.done():
            started_s = time.perf_counter()
            async with session.get("/health", raise_for_status=True):
                waits_s.append(time.perf_counter() - started_s)
            await asyncio.sleep(0.05)
        print(f"{CROWD.num_requests} at once, by status: {dict(crowd.result()[1])}")
        print(f"/health answered {len(waits_s)} times meanwhile, in at most {max(waits_s) * 1000:.0f} ms")


if __name__ == "__main__":
    with server() as address:
        uvloop.run(main(address))
