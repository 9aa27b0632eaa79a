"""What the executor reports about its steps and requests."""

from datetime import timedelta
from enum import Enum
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from tokenloom.api.enums import RequestStage

TIMESTAMP_FORMAT = "%m-%d-%Y %H:%M:%S.%f"


class Stats(Struct):
    def to_json_str(self) -> str:
        """Returns these stats as JSON, with TensorRT-LLM's keys."""
        return msgspec.json.encode(_to_json(self)).decode()


def _to_json(value: Any) -> Any:
    if isinstance(value, Stats):
        return {_json_key(name): _to_json(getattr(value, name)) for name in value.__struct_fields__}
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    return value.name if isinstance(value, Enum) else value


def _json_key(name: str) -> str:
    first, *rest = name.replace("specdec", "spec_decoding").split("_")
    return first + "".join("MS" if word == "ms" else word.capitalize() for word in rest)


class KvCacheStats(Stats):
    max_num_blocks: int = 0
    free_num_blocks: int = 0  # a block that only holds a reusable prefix counts as free
    used_num_blocks: int = 0
    tokens_per_block: int = 0
    alloc_total_blocks: int = 0
    alloc_new_blocks: int = 0
    reused_blocks: int = 0
    missed_blocks: int = 0
    cache_hit_rate: float = 0.0


class StaticBatchingStats(Stats):
    num_scheduled_requests: int = 0
    num_context_requests: int = 0
    num_ctx_tokens: int = 0
    num_gen_tokens: int = 0
    empty_gen_slots: int = 0


class InflightBatchingStats(Stats):
    num_scheduled_requests: int = 0
    num_context_requests: int = 0
    num_gen_requests: int = 0
    num_paused_requests: int = 0
    num_ctx_tokens: int = 0
    micro_batch_id: int = 0
    avg_num_decoded_tokens_per_iter: float = 0.0


class SpecDecodingStats(Stats):
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_requests_with_draft_tokens: int = 0
    acceptance_length: float = 0.0
    iter_latency_ms: float = 0.0
    draft_overhead: float = 0.0


class IterationStats(Stats):
    """Describes one step of the executor, which TensorRT-LLM calls an iteration."""

    timestamp: str = ""
    iter: int = 0
    iter_latency_ms: float = 0.0
    new_active_requests_queue_latency_ms: float = 0.0
    num_new_active_requests: int = 0
    num_active_requests: int = 0
    num_queued_requests: int = 0
    num_completed_requests: int = 0
    max_num_active_requests: int = 0
    gpu_mem_usage: int = 0
    cpu_mem_usage: int = 0
    pinned_mem_usage: int = 0
    kv_cache_stats: KvCacheStats | None = None
    cross_kv_cache_stats: KvCacheStats | None = None
    static_batching_stats: StaticBatchingStats | None = None
    inflight_batching_stats: InflightBatchingStats | None = None
    specdec_stats: SpecDecodingStats | None = None


class DisServingRequestStats(Stats):
    kv_cache_transfer_ms: float = 0.0
    kv_cache_size: int = 0


class RequestStats(Stats):
    """Describes one request at the end of one step."""

    id: int = 0
    stage: RequestStage = RequestStage.QUEUED
    context_prefill_position: int = 0
    num_generated_tokens: int = 0
    avg_num_decoded_tokens_per_iter: float = 0.0
    scheduled: bool = False
    paused: bool = False
    dis_serving_stats: DisServingRequestStats | None = None
    alloc_total_blocks_per_request: int = 0
    alloc_new_blocks_per_request: int = 0
    reused_blocks_per_request: int = 0
    missed_blocks_per_request: int = 0
    kv_cache_hit_rate_per_request: float = 0.0


class RequestStatsPerIteration(Stats):
    iter: int = 0
    request_stats: list[RequestStats] = field(default_factory=list)


class DebugTensorsPerIteration(Struct):
    iter: int = 0
    debug_tensors: dict[str, Any] = field(default_factory=dict)


class TimingMetrics(Struct):
    """Holds the times of a request's events, as readings of `time.monotonic()`. One that is still to come is zero."""

    arrival_time: timedelta = timedelta()
    first_scheduled_time: timedelta = timedelta()
    first_token_time: timedelta = timedelta()
    last_token_time: timedelta = timedelta()
    kv_cache_transfer_start: timedelta = timedelta()
    kv_cache_transfer_end: timedelta = timedelta()
    kv_cache_size: int = 0


class KvCacheMetrics(Struct):
    num_total_allocated_blocks: int = 0
    num_new_allocated_blocks: int = 0  # the total without copies of shared blocks
    num_reused_blocks: int = 0
    num_missed_blocks: int = 0
    _assigned_hit_rate: float | UnsetType = UNSET

    @property
    def kv_cache_hit_rate(self) -> float:
        """Returns the share of blocks that were reused, or what a program has assigned in its place."""
        if self._assigned_hit_rate is not UNSET:
            return self._assigned_hit_rate
        return self.num_reused_blocks / max(1, self.num_reused_blocks + self.num_missed_blocks)

    @kv_cache_hit_rate.setter
    def kv_cache_hit_rate(self, rate: float) -> None:
        self._assigned_hit_rate = rate


class SpeculativeDecodingMetrics(Struct):
    acceptance_rate: float = 0.0
    total_accepted_draft_tokens: int = 0
    total_draft_tokens: int = 0


class RequestPerfMetrics(Struct):
    """Holds one request's times, cache use and drafts, for `OutputConfig.return_perf_metrics`."""

    timing_metrics: TimingMetrics = field(default_factory=TimingMetrics)
    kv_cache_metrics: KvCacheMetrics = field(default_factory=KvCacheMetrics)
    speculative_decoding: SpeculativeDecodingMetrics = field(default_factory=SpeculativeDecodingMetrics)
    first_iter: int | None = None
    last_iter: int | None = None
    iter: int | None = None
