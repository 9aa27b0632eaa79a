"""Measures what IPC costs: `batch` beside the Python API, and one connection's rate with the model stubbed out.

The server is this process, and each client another.
"""

import asyncio
import socket
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import msgspec
import uvloop

import tokenloom as tl
from tokenloom.bindings.ipc import frames
from tokenloom.bindings.ipc.framing import READ_BYTES, Splitter, append_frame
from tokenloom.executor.base import ExecutorBase
from tokenloom.executor.launch import spawn

from workloads import DEFAULT_MODEL, WORKLOADS, Workload

STREAMS = Workload(256, 32, 600)
NUM_ROUNDS = 7


async def seconds_for(executor: ExecutorBase, workload: Workload, seed: int) -> float:
    requests = [tl.Request(prompt, workload.max_tokens, streaming=True) for prompt in workload.prompts(seed)]
    started_s, count = time.perf_counter(), 0
    await executor.enqueue_requests(requests)
    while count < workload.num_requests * workload.max_tokens:
        count += sum(len(response.result.output_token_ids[0]) for response in await executor.await_responses(60.0))
    return time.perf_counter() - started_s


def python_client(path: Path, workload: Workload, seed: int) -> float:
    async def run() -> float:
        async with tl.IpcClient(path) as client:
            return await seconds_for(client, workload, seed)

    return uvloop.run(run())


def router(path: Path, workload: Workload, seed: int) -> float:
    """Times the workload on a bare socket, asking as the Rust router does for token events with log probs."""
    prompts, decoder = workload.prompts(seed), msgspec.msgpack.Decoder(frames.FromServer)
    requests = [
        frames.Submission(i, x, workload.max_tokens, output={"return_log_probs": True}) for i, x in enumerate(prompts)
    ]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(str(path))
        started_s, count, splitter = time.perf_counter(), 0, Splitter()
        connection.sendall(append_frame(append_frame(bytearray(), frames.Hello(1)), frames.Enqueue(requests)))
        while count < workload.num_requests * workload.max_tokens:
            count += sum(type(decoder.decode(x)) is frames.Token for x in splitter.feed(connection.recv(READ_BYTES)))
    return time.perf_counter() - started_s


async def main(path: Path, pool: ProcessPoolExecutor) -> None:
    def remotely(*call: object) -> asyncio.Future[float]:
        return asyncio.wrap_future(pool.submit(*call))

    batch = WORKLOADS["batch"]
    async with tl.AsyncExecutor(DEFAULT_MODEL) as executor, tl.IpcServer(executor, path):
        rounds = [
            (await seconds_for(executor, batch, 2 * i), await remotely(router, path, batch, 2 * i + 1))
            for i in range(NUM_ROUNDS)
        ]
    direct_s, remote_s = map(min, zip(*rounds, strict=True))
    print(f"batch: {direct_s:.3f} s in process, {remote_s:.3f} s over IPC ({remote_s / direct_s - 1:+.1%})")

    sys.path.append(str(Path(__file__).parent.parent))
    with mock.patch.object(spawn, "RANK_MODULE", "benchmarks.stub_rank"):
        async with tl.AsyncExecutor("stub") as executor, tl.IpcServer(executor, path):
            for client in router, python_client:
                taken_s = statistics.median([await remotely(client, path, STREAMS, i) for i in range(NUM_ROUNDS)])
                print(
                    f"stubbed, {client.__name__}: {STREAMS.num_requests * STREAMS.max_tokens / taken_s:,.0f} tokens/s"
                )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        uvloop.run(main(Path(folder) / "socket", pool))
