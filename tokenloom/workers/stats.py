"""Reads a step's stats off the scheduler."""

import time
from datetime import datetime
from functools import lru_cache

import psutil

from tokenloom.api.enums import RequestStage
from tokenloom.api.stats import (
    TIMESTAMP_FORMAT,
    InflightBatchingStats,
    IterationStats,
    RequestStats,
    RequestStatsPerIteration,
    SpecDecodingStats,
)
from tokenloom.scheduler.plan import Plan, Tally
from tokenloom.scheduler.scheduler import Scheduler
from tokenloom.scheduler.state import RequestState


def iteration_stats(scheduler: Scheduler, plan: Plan | None, number: int, latency_s: float) -> IterationStats:
    """Returns the stats of the step that has just been committed, or of none if `plan` is None."""
    sequences, split = (plan.sequences, plan.num_decoding) if plan else ([], 0)
    generating, in_context = {s.request for s in sequences[:split]}, {s.request for s in sequences[split:]}
    tally, drafts = scheduler.tally, plan.step.drafts if plan else {}
    return IterationStats(
        timestamp=datetime.now().strftime(TIMESTAMP_FORMAT),
        iter=number,
        iter_latency_ms=1000 * latency_s,
        new_active_requests_queue_latency_ms=1000 * tally.queue_time_s,
        num_new_active_requests=tally.num_started,
        num_active_requests=len(scheduler.capacity.running),
        num_queued_requests=len(scheduler.requests) - len(scheduler.capacity.running),
        num_completed_requests=tally.num_completed,
        max_num_active_requests=scheduler.limits.max_batch_size,
        gpu_mem_usage=scheduler.limits.gpu_memory,
        cpu_mem_usage=_resident_bytes(int(time.monotonic())),
        kv_cache_stats=scheduler.cache.stats(),
        inflight_batching_stats=InflightBatchingStats(
            num_scheduled_requests=len(generating) + len(in_context - generating),
            num_context_requests=len(in_context),
            num_gen_requests=len(generating),
            num_paused_requests=tally.num_paused,
            num_ctx_tokens=sum(plan.step.sure_counts[split:]) if plan else 0,
            micro_batch_id=number % scheduler.limits.pp_size,
            avg_num_decoded_tokens_per_iter=1 + tally.num_accepted / split if generating else 0.0,
        ),
        specdec_stats=_draft_stats(drafts, tally, latency_s) if drafts else None,
    )


@lru_cache(1)
def _resident_bytes(second: int) -> int:
    """Returns this process's memory. It is read once a second, since a read takes 1% of a small model's step."""
    return psutil.Process().memory_info().rss


def _draft_stats(drafts: dict[int, int], tally: Tally, latency_s: float) -> SpecDecodingStats:
    return SpecDecodingStats(
        num_draft_tokens=sum(drafts.values()),
        num_accepted_tokens=tally.num_accepted,
        num_requests_with_draft_tokens=len(drafts),
        acceptance_length=1 + tally.num_accepted / len(drafts),
        iter_latency_ms=1000 * latency_s,
        draft_overhead=tally.draft_time_s / latency_s if tally.draft_time_s else 0.0,
    )


def request_stats(scheduler: Scheduler, plan: Plan | None, number: int) -> RequestStatsPerIteration:
    """Returns the stats of the open requests, and of those that this step has completed."""
    scheduled = {sequence.request for sequence in plan.sequences} if plan else set()
    requests = sorted(scheduled.union(scheduler.requests.values()), key=lambda request: request.job.id)
    return RequestStatsPerIteration(number, [_stats_of(scheduler, each, each in scheduled) for each in requests])


def _stats_of(scheduler: Scheduler, request: RequestState, is_scheduled: bool) -> RequestStats:
    job, metrics, num_generated = request.job, request.owner.metrics, request.num_generated
    num_computed = max((sequence.num_computed for sequence in request.sequences), default=0)
    num_accepted = request.num_accepted // len(job.outputs)
    if job.id not in scheduler.requests:
        stage, num_computed = RequestStage.GENERATION_COMPLETE, len(job.prompt)
    elif not request.sequences:
        stage = RequestStage.QUEUED
    elif request.encoder_row and not request.encoder_row.is_sent:
        stage = RequestStage.ENCODER_IN_PROGRESS
    elif num_computed < request.sequences[0].context_len:
        stage = RequestStage.CONTEXT_IN_PROGRESS
    else:
        stage = RequestStage.GENERATION_IN_PROGRESS
    return RequestStats(
        id=job.id,
        stage=stage,
        context_prefill_position=min(num_computed, len(job.prompt)),
        num_generated_tokens=num_generated,
        avg_num_decoded_tokens_per_iter=num_generated / max(1, num_generated - num_accepted),
        scheduled=is_scheduled,
        paused=request.has_started and stage == RequestStage.QUEUED,
        alloc_total_blocks_per_request=metrics.num_total_allocated_blocks,
        alloc_new_blocks_per_request=metrics.num_new_allocated_blocks,
        reused_blocks_per_request=metrics.num_reused_blocks,
        missed_blocks_per_request=metrics.num_missed_blocks,
        kv_cache_hit_rate_per_request=metrics.kv_cache_hit_rate,
    )
