"""The measures of `paired.py`, which runs this file once in each tree and asks it for one figure at a time.

A measure takes a seed for its prompts, and returns seconds. A set-up starts what some measures share, and yields them
in the order of their names in `SETUPS`. The workloads are this tree's. The benchmarks that stub out the model reach
into Tokenloom, so they are imported as `benchmarks.NAME`, from the tree that is being measured.
"""

import asyncio
import json
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import uvloop

import tokenloom as tl

import speculation
import t5
from engines import through
from footprint import first_token_s
from schemas import PERSON, some
from trees import CACHE
from workloads import DEFAULT_MODEL, WORKLOADS, seconds

BATCH = WORKLOADS["batch"]
NO_REUSE = tl.KvCacheConfig(enable_block_reuse=False)

Measures = AsyncIterator[list[Callable[[int], float]]]


async def plain() -> Measures:
    # So many people that no request can end early.
    guide = tl.GuidedDecodingParams(tl.GuidedDecodingParams.GuideType.JSON_SCHEMA, json.dumps(some(PERSON, 5, 9)))
    with tl.Executor(DEFAULT_MODEL, tl.ExecutorConfig(max_beam_width=4)) as executor:
        generate = through(executor)
        guided = through(executor, lambda _: {"guided_decoding_params": guide, "cache_salt_id": 1})
        yield [
            *(partial(seconds, generate, WORKLOADS[name]) for name in ("single", "batch", "prompt", "beams")),
            lambda _: seconds(generate, WORKLOADS["prompt"], 0),  # the same prompt each time
            partial(seconds, guided, BATCH),
        ]


async def int8() -> Measures:
    with tl.Executor(DEFAULT_MODEL, tl.ExecutorConfig(quantization="int8")) as executor:
        yield [partial(seconds, through(executor), WORKLOADS[name]) for name in ("single", "batch", "prompt")]


async def adapters() -> Measures:
    from transformers import AutoModelForCausalLM, logging

    from toys import save_adapters

    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder, tl.Executor(DEFAULT_MODEL) as executor:
        saved = save_adapters(AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL), Path(folder), 4, rank=16)
        yield [partial(seconds, through(executor, lambda i: {"lora_config": saved[i % 4]}), BATCH)]


async def prompt_lookup() -> Measures:
    with tl.LLM(DEFAULT_MODEL, prompt_lookup_tokens=11, kv_cache_config=NO_REUSE) as llm:
        yield [lambda _: speculation.timed(llm, speculation.MESSAGES["copy and edit code"])[0]]


async def encoder_decoder() -> Measures:
    def translate(_: int) -> float:
        started_s = time.perf_counter()
        llm.generate(t5.SENTENCES, params, use_tqdm=False)
        return time.perf_counter() - started_s

    params = tl.SamplingParams(max_tokens=t5.MAX_TOKENS, beam_width=t5.BEAM_WIDTH)
    with tl.LLM(t5.MODEL, kv_cache_config=NO_REUSE) as llm:
        yield [translate]


async def two_ranks() -> Measures:
    config = tl.ExecutorConfig(parallel_config=tl.ParallelConfig(tensor_parallel_size=2), num_threads=1)
    with tl.Executor(DEFAULT_MODEL, config) as executor:
        yield [partial(seconds, through(executor), WORKLOADS["single"])]


async def stubbed() -> Measures:
    """Measures the batcher's CPU time for one step, and the time in which the caller reads 1,000 responses."""
    overhead = import_module("benchmarks.overhead")
    with mock.patch.object(overhead.spawn, "RANK_MODULE", "benchmarks.stub_rank"):
        yield [lambda _: overhead.measure(10_000)[0] / 1000, lambda _: 1000 / overhead.measure(0)[1]]


async def stubbed_ipc() -> Measures:
    def in_other_process(client: Callable[..., float], seed: int) -> float:
        return pool.submit(client, path, ipc.STREAMS, seed).result()

    ipc = import_module("benchmarks.ipc")
    with (
        mock.patch.object(ipc.spawn, "RANK_MODULE", "benchmarks.stub_rank"),
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
    ):
        async with tl.AsyncExecutor("stub") as executor, tl.IpcServer(executor, path := Path(folder) / "socket"):
            yield [partial(in_other_process, client) for client in (ipc.router, ipc.python_client)]


async def http_server() -> Measures:
    import aiohttp

    import serving

    async def stream_batch(seed: int) -> float:
        async with aiohttp.ClientSession(url) as session:
            return (await serving.over_http(session, BATCH, seed))[0]

    with serving.server() as url:
        yield [lambda seed: uvloop.run(stream_batch(seed))]


async def command_line() -> Measures:
    yield [lambda _: first_token_s(DEFAULT_MODEL, str(CACHE))]


SETUPS = {
    plain: ["single", "batch", "prompt", "beams", "cached", "guided"],
    int8: ["int8-single", "int8-batch", "int8-prompt"],
    adapters: ["lora"],
    prompt_lookup: ["lookup"],
    encoder_decoder: ["t5"],
    two_ranks: ["tp2"],
    stubbed: ["batcher", "responses"],
    stubbed_ipc: ["ipc-router", "ipc-python"],
    http_server: ["http"],
    command_line: ["start"],
}
MEASURES = {name: setup.__name__ for setup, names in SETUPS.items() for name in names}


async def main(setup_name: str) -> None:
    """Answers each line "MEASURE SEED" of the standard input with a figure, until that input ends."""
    assert Path(tl.__file__).is_relative_to(Path.cwd()), f"{tl.__file__} was imported in place of {Path.cwd()}"
    (setup,) = (each for each in SETUPS if each.__name__ == setup_name)
    async with asynccontextmanager(setup)() as functions:
        measures = dict(zip(SETUPS[setup], functions, strict=True))
        while line := await asyncio.to_thread(sys.stdin.readline):
            name, seed = line.split()
            print(await asyncio.to_thread(measures[name], int(seed)), flush=True)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
