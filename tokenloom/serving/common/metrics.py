"""The Prometheus metrics of `/metrics`. No label holds anything that a client has sent."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.executor.load_meter import Load
from tokenloom.messages.limits import NUM_ADAPTER_SLOTS
from tokenloom.serving.common.settings import Settings

SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
MODEL_LABEL = "model_name"  # as in vLLM


class Metrics(Collector):
    """Holds a server's counters and histograms, and reads its gauges from the executor at each scrape."""

    def __init__(self, executor: AsyncExecutor, settings: Settings) -> None:
        self._executor, self._meter, self._model = executor, executor.load_meter, settings.name
        self._task_ids = settings.task_ids
        self.registry = registry = CollectorRegistry()
        labels = [MODEL_LABEL, "protocol", "outcome"]
        self._calls = Counter("tokenloom_calls", "Calls to generate", labels, registry=registry)
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts")
        self.cached_tokens = self._counter("cached_prompt_tokens", "Tokens of prompts that the KV cache had")
        self.generated_tokens = self._counter("generated_tokens", "Tokens generated")
        self.queue_time = self._histogram("queue_time", "From enqueue to a request's first place in the batch")
        self.first_token = self._histogram("time_to_first_token", "From enqueue to a sequence's first token")
        self.next_token = self._histogram("time_per_token", "From one token of a sequence to the next")
        self.call_latency = self._histogram("call_latency", "From a call's arrival to the end of its reply")
        ProcessCollector(registry=registry)
        registry.register(self)

    def count_call(self, protocol: str, outcome: str) -> None:
        self._calls.labels(self._model, protocol, outcome).inc()

    def collect(self) -> Iterator[Metric]:
        load, cache = self._meter.read(), self._meter.kv_cache
        for name, meaning, value in [
            ("queued_requests", "Requests that wait for a place in the batch", load.num_waiting),
            ("running_requests", "Requests in the batch", load.num_running),
            ("kv_cache_used_blocks", "Blocks that running requests hold", cache.used_num_blocks),
            ("kv_cache_blocks", "Blocks in the pool", cache.max_num_blocks),
            ("kv_cache_hit_ratio", "The share of prompt blocks that were reused", cache.cache_hit_rate),
        ]:
            yield self._gauge(f"tokenloom_{name}", meaning, value)
        yield from self._for_gateway(load)
        restarts = CounterMetricFamily("tokenloom_restarts", "Restarts of the workers", labels=[MODEL_LABEL])
        restarts.add_metric([self._model], self._executor.num_restarts)
        yield restarts

    def _for_gateway(self, load: Load) -> Iterator[Metric]:
        """Yields what Kubernetes' inference gateway reads, under vLLM's names, which it looks for unless told."""
        cache, usage = self._meter.kv_cache, self._meter.kv_cache_usage
        yield self._gauge("vllm:num_requests_waiting", "Requests that wait for a place in the batch", load.num_waiting)
        yield self._gauge("vllm:num_requests_running", "Requests in the batch", load.num_running)
        yield self._gauge("vllm:kv_cache_usage_perc", "The share of the KV cache in use, 0 to 1", usage)
        if num_blocks := cache.max_num_blocks:  # which is not known until the model has loaded
            sizes = {"block_size": str(cache.tokens_per_block), "num_gpu_blocks": str(num_blocks)}
            yield self._gauge("vllm:cache_config_info", "The size of the KV cache", 1, **sizes)
        yield self._gauge(
            "vllm:lora_requests_info",
            "The adapters that open requests use, as of this time",
            time.time(),
            max_lora=str(NUM_ADAPTER_SLOTS),
            running_lora_adapters=self._names_of(load.running_adapters),
            waiting_lora_adapters=self._names_of(load.waiting_adapters),
        )

    def _names_of(self, task_ids: set[int]) -> str:
        """Lists the adapters of `--lora` among these. One that a client has sent as tensors has no name."""
        return ",".join(name for name, task_id in self._task_ids.items() if task_id in task_ids)

    def _gauge(self, name: str, meaning: str, value: float, **labels: str) -> Metric:
        gauge = GaugeMetricFamily(name, meaning, labels=[MODEL_LABEL, *labels])
        gauge.add_metric([self._model, *labels.values()], value)
        return gauge

    def _counter(self, name: str, meaning: str) -> Counter:
        return Counter(f"tokenloom_{name}", meaning, [MODEL_LABEL], registry=self.registry).labels(self._model)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        family = Histogram(f"tokenloom_{name}_seconds", meaning, [MODEL_LABEL], buckets=SECONDS, registry=self.registry)
        return family.labels(self._model)
