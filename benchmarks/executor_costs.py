"""Runs the executor's costliest requests at one and ten times the size, and exits with 1 if any passes a cap.

It prints the caller's CPU time, how much its memory has grown while it keeps every result, and the longest turn of its
event loop and the longest garbage collection, both in CPU time. Then it shows how much ambiguous grammars slow
another request.
"""

import asyncio
import gc
import sys
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import transformers

import tokenloom as tl
from tokenloom.api.enums import GuideType
from tokenloom.text.requests import make_request
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.workers.startup.resources import return_freed_memory

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
AMBIGUOUS = 'root ::= s\ns ::= s s | [a-z ] | ""'
MAX_GROWTH, SLACK_MS = 20, 100  # of time at ten times the size; what is quadratic grows by 100
MAX_TURN_MS, MAX_SLOWDOWN, DEADLINE_S = 50, 2, 600
GIVE_UP_BYTES = 2**30


class Case(NamedTuple):
    name: str
    size: int
    run: Callable[[int], Awaitable[object]]
    max_mb: float  # at ten times the size


def save_model(folder: Path, vocab_size: int) -> Path:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=vocab_size, max_position_embeddings=32768, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    return folder


def request(prompt_len: int, max_tokens: int, sampling: tl.SamplingConfig | None = None, **output: Any) -> tl.Request:
    prompt = [3 + i % 89 for i in range(prompt_len)]
    return tl.Request(prompt, max_tokens, sampling_config=sampling, output_config=tl.OutputConfig(**output))


def cases(small: tl.AsyncExecutor, client: tl.IpcClient, large: tl.AsyncExecutor, tokenizer: Tokenizer) -> list[Case]:
    """Takes a model with a small vocabulary, a client of it, and a model with a large one."""

    async def kept(executor: Any, asked: tl.Request, read: Callable[[tl.Result], object] = id) -> list[tl.Result]:
        results = []
        async for result in executor.stream(asked):
            read(result)
            results.append(result)
        return results

    async def enqueued(executor: tl.AsyncExecutor, requests: list[tl.Request]) -> list[Any]:
        return [await executor.await_responses(each) for each in await executor.enqueue_requests(requests)]

    def scored(executor: Any) -> Callable[[int], Awaitable[object]]:
        scores = {"return_log_probs": True, "top_log_probs": 2, "return_prompt_log_probs": True}
        return lambda size: kept(executor, request(size // 4, size, **scores), lambda x: x.log_probs_from(-1))

    def biased(count: int) -> Awaitable[object]:
        params, model = tl.SamplingParams(1, logit_bias={7: 5.0}), large.model_info
        return enqueued(large, [make_request(tokenizer, model, [5], params, streaming=False) for _ in range(count)])

    def wide(count: int) -> tl.SamplingConfig:
        return tl.SamplingConfig(top_k=5, num_return_sequences=count)

    async def logits(size: int) -> object:
        results = await kept(large, request(size, size, return_context_logits=True))
        return await asyncio.to_thread(lambda: [result.context_logits[-1].sum() for result in results]), results

    return [
        Case("Tokens, log probs", 1600, lambda size: kept(small, request(1, size, return_log_probs=True)), 30),
        Case("Tokens, all scores", 1600, scored(small), 50),
        Case("Tokens, all scores, IPC", 1600, scored(client), 60),
        Case("Tokens and context logits", 20, logits, 200),
        Case(
            "Sequences with logits",
            25,
            lambda n: kept(large, request(1, 2, wide(n), return_generation_logits=True)),
            200,
        ),
        Case(
            "Prompt's top 1,024",
            50,
            lambda n: kept(large, request(n, 1, return_prompt_log_probs=True, top_log_probs=1024)),
            100,
        ),
        Case("Prompts with a bias", 26, biased, 5),
        Case("Requests in one call", 1000, lambda count: enqueued(small, [request(8, 1)] * count), 30),
        Case("Prompts of 4,000 tokens", 26, lambda count: enqueued(small, [request(4000, 1)] * count), 30),
        Case(
            "Steps of 16 beams", 200, lambda n: enqueued(small, [tl.Request([5], n, False, tl.SamplingConfig(16))]), 30
        ),
    ]


class Collections:
    """Times the garbage collector, whose pauses depend on all that the program keeps."""

    def __init__(self) -> None:
        self.total_s = self.longest_s = self._started_s = 0.0

    def __call__(self, phase: str, _: object) -> None:
        if phase == "start":
            self._started_s = time.thread_time()
        elif threading.current_thread() is threading.main_thread():
            self.total_s += (pause_s := time.thread_time() - self._started_s)
            self.longest_s = max(self.longest_s, pause_s)


class Cost(NamedTuple):
    ms: float
    mb: float
    turn_ms: float  # the loop's longest, without garbage collection
    collection_ms: float  # the longest


async def measure(run: Callable[[int], Awaitable[object]], size: int) -> Cost:
    longest_s, collections, process = 0.0, Collections(), psutil.Process()

    def resident() -> int:
        gc.collect()
        return_freed_memory()
        return process.memory_info().rss

    async def watch() -> None:
        nonlocal longest_s
        while process.memory_info().rss - before < GIVE_UP_BYTES:
            before_s = time.thread_time() - collections.total_s
            await asyncio.sleep(0.001)
            longest_s = max(longest_s, time.thread_time() - collections.total_s - before_s)
        sys.exit(f"Memory has grown by over {GIVE_UP_BYTES} bytes")

    before, watching, started_s = resident(), asyncio.create_task(watch()), time.process_time()
    gc.callbacks.append(collections)
    async with asyncio.timeout(DEADLINE_S):
        kept = await run(size)
    elapsed_s = time.process_time() - started_s
    await asyncio.sleep(0.002)
    watching.cancel()
    gc.callbacks.remove(collections)
    while_kept = resident()
    del kept
    return Cost(
        1000 * elapsed_s, (while_kept - min(before, resident())) / 1e6, 1000 * longest_s, 1000 * collections.longest_s
    )


async def seconds_beside_grammars(executor: tl.AsyncExecutor, count: int) -> float:
    """Returns how long a plain request takes while this many others each follow an ambiguous grammar of their own."""
    guided = [request(1, 1000, tl.SamplingConfig(top_p=1, min_tokens=1000)) for _ in range(count)]
    for i, each in enumerate(guided):
        each.guided_decoding_params = tl.GuidedDecodingParams(GuideType.EBNF_GRAMMAR, f'{AMBIGUOUS} | "{i}"')
    streams = list(map(executor.stream, guided))
    for _ in range(5):
        await asyncio.gather(*map(anext, streams))
    started_s = time.perf_counter()
    await executor.await_responses(await executor.enqueue_request(request(1, 1000)))
    elapsed_s = time.perf_counter() - started_s
    for stream in streams:
        await stream.aclose()
    return elapsed_s


async def main() -> int:
    async with AsyncExitStack() as stack:
        folder, config = Path(stack.enter_context(tempfile.TemporaryDirectory())), tl.ExecutorConfig(16, device="cpu")
        small, large = [
            await stack.enter_async_context(tl.AsyncExecutor(save_model(folder / str(size), size), config))
            for size in (128, 49_152)
        ]
        await stack.enter_async_context(tl.IpcServer(small, folder / "socket"))
        client = await stack.enter_async_context(tl.IpcClient(folder / "socket"))
        all_cases, num_over = cases(small, client, large, Tokenizer.load(TOKENIZER)), 0
        stack.callback(gc.unfreeze)
        gc.freeze()  # as the server does, or a full collection would walk all of torch and transformers

        print(f"{'':28}{'size':>6}{'ms':>8}{'MB':>7}{'ms at 10x':>11}{'MB':>7}{'turn, ms':>10}{'collection':>12}")
        for name, size, run, max_mb in all_cases:
            one, ten = await measure(run, size), await measure(run, 10 * size)
            is_over = ten.ms > MAX_GROWTH * one.ms + SLACK_MS or ten.mb > max_mb or ten.turn_ms > MAX_TURN_MS
            figures = (
                f"{one.ms:8.0f}{one.mb:7.1f}{ten.ms:11.0f}{ten.mb:7.1f}{ten.turn_ms:10.0f}{ten.collection_ms:12.0f}"
            )
            print(f"{name:28}{size:6}{figures}{'  OVER ITS CAP' * is_over}", flush=True)
            num_over += is_over
        alone_s = min([await seconds_beside_grammars(large, 0) for _ in range(2)])
        for count in 1, 10:
            is_over = (slowdown := await seconds_beside_grammars(large, count) / alone_s) > MAX_SLOWDOWN
            print(f"Beside {count} ambiguous grammars: {slowdown:.2f} times as long{'  OVER ITS CAP' * is_over}")
            num_over += is_over
    return int(num_over > 0)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
