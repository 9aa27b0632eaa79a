"""Writes the periodic line of throughput and cache use."""

import asyncio
import logging
import time
from typing import NoReturn

from tokenloom.executor.async_executor import AsyncExecutor

logger = logging.getLogger("tokenloom.load")

LINE = (
    "load prompt_tokens_per_s=%.1f generated_tokens_per_s=%.1f running=%d waiting=%d "
    "kv_cache_used=%.1f%% prompt_tokens_cached=%.1f%%"
)


async def log_throughput(executor: AsyncExecutor, interval_s: float) -> NoReturn:
    """Writes a line for each interval. Of the intervals in a row in which nothing happens, only the first has one."""
    meter, was_busy = executor.load_meter, False

    def totals() -> tuple[float, ...]:
        return time.monotonic(), meter.num_prompt_tokens, meter.num_cached_tokens, meter.num_generated_tokens

    before = totals()
    while True:
        await asyncio.sleep(interval_s)
        now, load = totals(), meter.read()
        elapsed_s, prompt, cached, generated = (new - old for new, old in zip(now, before, strict=True))
        is_busy = any((prompt, generated, load.num_running, load.num_waiting))
        if is_busy or was_busy:
            rates = prompt / elapsed_s, generated / elapsed_s
            shares = 100 * meter.kv_cache_usage, 100 * cached / max(1, prompt)
            logger.info(LINE, *rates, load.num_running, load.num_waiting, *shares)
        before, was_busy = now, is_busy
