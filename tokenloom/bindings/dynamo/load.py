"""Reports how full the KV cache is, to Dynamo's router and on the worker's `/metrics`."""

import asyncio
from typing import NoReturn

from dynamo.common.utils.prometheus import LLMBackendMetrics, register_engine_metrics_callback
from dynamo.llm import WorkerMetricsPublisher
from dynamo.runtime import Endpoint
from prometheus_client import CollectorRegistry

from tokenloom.executor.async_executor import AsyncExecutor

POLL_S = 0.1
DP_RANK = 0  # a worker is one replica, however many ranks it has


async def report_load(executor: AsyncExecutor, endpoint: Endpoint, model_name: str, component: str) -> NoReturn:
    """Reports the newest step's use of the cache, whenever that has changed."""
    await (publisher := WorkerMetricsPublisher()).create_endpoint(endpoint)
    gauges = LLMBackendMetrics(registry := CollectorRegistry(), model_name, component)
    register_engine_metrics_callback(endpoint, registry)
    meter, reported = executor.load_meter, None
    while True:
        if (cache := meter.kv_cache) != reported:
            publisher.publish(DP_RANK, kv_used_blocks=cache.used_num_blocks)
            gauges.set_total_blocks(str(DP_RANK), cache.max_num_blocks)
            gauges.set_gpu_cache_usage(str(DP_RANK), meter.kv_cache_usage)
            gauges.set_kv_cache_hit_rate(str(DP_RANK), cache.cache_hit_rate)
            reported = cache
        await asyncio.sleep(POLL_S)
