"""The Prometheus metrics of `/metrics`. No label holds anything that a client has sent."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenloom.api.stats import IterationStats, KvCacheStats
from tokenloom.executor.async_executor import AsyncExecutor

SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics(Collector):
    """Holds a server's counters and histograms, and reads its gauges from the executor at each scrape."""

    def __init__(self, executor: AsyncExecutor) -> None:
        self._executor = executor
        self.registry = registry = CollectorRegistry()
        self.calls = Counter("tokenloom_calls", "Calls to generate", ["protocol", "outcome"], registry=registry)
        self.prompt_tokens = Counter("tokenloom_prompt_tokens", "Tokens of prompts", registry=registry)
        self.generated_tokens = Counter("tokenloom_generated_tokens", "Tokens generated", registry=registry)
        self.first_token, self.next_token = (
            Histogram(f"tokenloom_{name}_seconds", meaning, buckets=SECONDS, registry=registry)
            for name, meaning in [
                ("time_to_first_token", "From enqueue to a sequence's first token"),
                ("time_per_token", "From one token of a sequence to the next"),
            ]
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        stats = self._executor.last_iteration_stats or IterationStats()
        cache = stats.kv_cache_stats or KvCacheStats()
        for name, meaning, value in [
            ("queued_requests", "Requests that wait for a place in the batch", stats.num_queued_requests),
            ("running_requests", "Requests in the batch", stats.num_active_requests),
            ("kv_cache_used_blocks", "Blocks that running requests hold", cache.used_num_blocks),
            ("kv_cache_blocks", "Blocks in the pool", cache.max_num_blocks),
            ("kv_cache_hit_ratio", "The share of prompt blocks that were reused", cache.cache_hit_rate),
        ]:
            yield GaugeMetricFamily(f"tokenloom_{name}", meaning, value)
        yield CounterMetricFamily("tokenloom_restarts", "Restarts of the workers", self._executor.num_restarts)


class TokenTimer:
    """Records the time to each token of one request's sequences, and counts the tokens."""

    def __init__(self, metrics: Metrics, started_s: float, prompt_len: int) -> None:
        self._metrics, self._started_s, self._prompt_len = metrics, started_s, prompt_len
        self._latest_s: dict[int, float] = {}

    def note_token(self, sequence: int) -> None:
        metrics, now_s = self._metrics, time.monotonic()
        if not self._latest_s:
            metrics.prompt_tokens.inc(self._prompt_len)
        histogram = metrics.next_token if sequence in self._latest_s else metrics.first_token
        histogram.observe(now_s - self._latest_s.get(sequence, self._started_s))
        metrics.generated_tokens.inc()
        self._latest_s[sequence] = now_s
