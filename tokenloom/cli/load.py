"""Does the work of `tokenloom bench`: it puts an executor under load, and times what each stream sees."""

import asyncio
import random
import time
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.api.request import Request
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.text.prompts import request_for


class Load(Struct):
    """Describes the requests to send, and when to send them."""

    num_requests: int
    prompt_tokens: int
    max_tokens: int
    concurrency: int | None  # how many requests are kept open at once
    rate: float | None  # or else, how many arrive a second, by a Poisson process
    seed: int


class Spread(Struct):
    """Holds the median and the 99th percentile of some times, in milliseconds."""

    median: float
    p99: float

    @classmethod
    def of(cls, seconds: list[float]) -> "Spread | None":
        return cls(*(1000 * np.percentile(seconds, [50, 99])).tolist()) if seconds else None


class Figures(Struct):
    """Holds the results of a run."""

    seconds: float
    requests_per_second: float
    output_tokens_per_second: float
    time_to_first_token_ms: Spread | None
    time_per_token_ms: Spread | None  # over every gap between two tokens of a stream


class StreamTimes(NamedTuple):
    sent_s: float
    tokens_s: list[float]


async def measure(executor: AsyncExecutor, load: Load) -> Figures:
    """Sends the load, and returns its figures. Prompts are random tokens, and decoding is greedy with no end token."""
    model, rng = executor.model_info, random.Random(load.seed)
    if load.prompt_tokens + load.max_tokens > model.max_seq_len:
        raise InvalidArgumentError(
            f"--prompt-tokens {load.prompt_tokens} and --max-tokens {load.max_tokens} "
            f"are more than the {model.max_seq_len} tokens that a sequence may have"
        )
    room = asyncio.Semaphore(load.concurrency or load.num_requests)

    async def send(request: Request, delay_s: float) -> StreamTimes:
        await asyncio.sleep(delay_s)
        async with room:
            return StreamTimes(time.perf_counter(), [time.perf_counter() async for _ in executor.stream(request)])

    await send(request_for(model, [0], 2), 0)
    prompts = [rng.choices(range(model.vocab_size), k=load.prompt_tokens) for _ in range(load.num_requests)]
    delays_s = accumulate((rng.expovariate(load.rate) if load.rate else 0.0 for _ in prompts), initial=0.0)
    streams = await asyncio.gather(*map(send, [request_for(model, x, load.max_tokens) for x in prompts], delays_s))
    seconds = max(each.tokens_s[-1] for each in streams) - min(each.sent_s for each in streams)
    return Figures(
        seconds=seconds,
        requests_per_second=len(streams) / seconds,
        output_tokens_per_second=sum(len(each.tokens_s) for each in streams) / seconds,
        time_to_first_token_ms=Spread.of([each.tokens_s[0] - each.sent_s for each in streams]),
        time_per_token_ms=Spread.of([end - start for each in streams for start, end in pairwise(each.tokens_s)]),
    )
