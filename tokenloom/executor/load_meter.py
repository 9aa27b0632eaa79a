"""Tells how busy an executor is at this moment, for a server's gauges and its log.

The last step's stats cannot: they miss what has come since, and outlive the ranks that sent them.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tokenloom.api.stats import KvCacheStats
from tokenloom.executor.mail import Down, Lost, Mail, Up
from tokenloom.executor.open_request import OpenRequest
from tokenloom.messages.events import BeamStep, Started, Token
from tokenloom.messages.reports import Outputs


class Start(NamedTuple):
    """Describes a request's first admission to the batch. A pause or a replay does not repeat it."""

    request_id: int
    queue_s: float
    num_prompt_tokens: int  # or those of its encoder input
    num_cached_tokens: int  # of those


class Load(NamedTuple):
    """Counts the open requests at one moment, and names their adapters."""

    num_running: int
    num_waiting: int  # those that are paused too, and all while the ranks are down
    running_adapters: set[int]  # by task id
    waiting_adapters: set[int]


class LoadMeter:
    """Counts requests, tokens and blocks from delivery's mail, which it reads just before delivery does.

    It belongs to the executor's event loop.
    """

    def __init__(self, requests: Mapping[int, OpenRequest], tokens_per_block: int) -> None:
        self.start_listeners: list[Callable[[Start], None]] = []  # each is called before the request's first response
        self.num_prompt_tokens = self.num_cached_tokens = self.num_generated_tokens = 0
        self._requests, self._num_running = requests, 0
        self.kv_cache = KvCacheStats(tokens_per_block=tokens_per_block)

    @property
    def kv_cache_usage(self) -> float:
        """The share of the pool that running requests hold, from 0 to 1."""
        return self.kv_cache.used_num_blocks / max(1, self.kv_cache.max_num_blocks)

    def read(self) -> Load:
        """Counts the open requests, which takes a pass over all of them."""
        started = [each for each in self._requests.values() if each.is_running]
        queued = [each for each in self._requests.values() if not each.is_running]
        # Only rank 0 knows how many are paused, and only the caller how many have been cancelled since it said so.
        num_running = min(self._num_running, len(started))
        num_waiting = len(self._requests) - num_running
        return Load(num_running, num_waiting, _task_ids(started), _task_ids(queued))

    def note(self, message: Mail) -> None:
        match message:
            case Outputs():
                self._note_outputs(message)
            case Up(_, limits, _):
                num_groups = max(1, len(limits.windows))  # the stats count blocks of all layers, one from each group
                self._empty_pool(math.ceil(limits.num_blocks / num_groups))
            case Down() | Lost():
                self._empty_pool(self.kv_cache.max_num_blocks)

    def _note_outputs(self, outputs: Outputs) -> None:
        others = [event for event in outputs.events if type(event) is not Token]  # in most steps there are none
        self.num_generated_tokens += len(outputs.events) - len(others)
        for event in others:
            if isinstance(event, BeamStep) and event.step:
                self.num_generated_tokens += 1
            elif isinstance(event, Started):
                self._note_start(event)
        if stats := outputs.stats:
            self._num_running, self.kv_cache = stats.num_active_requests, stats.kv_cache_stats or self.kv_cache

    def _note_start(self, event: Started) -> None:
        self._num_running += 1
        if (request := self._requests.get(event.request_id)) is None or request.transcript.scheduled_s:
            return
        job = request.transcript.job
        start = Start(
            request.id, event.time_s - job.arrival_s, len(job.encoder_input or job.prompt), event.num_cached_tokens
        )
        self.num_prompt_tokens += start.num_prompt_tokens
        self.num_cached_tokens += start.num_cached_tokens
        for listener in self.start_listeners:
            listener(start)

    def _empty_pool(self, num_blocks: int) -> None:
        size, self._num_running = self.kv_cache.tokens_per_block, 0
        self.kv_cache = KvCacheStats(max_num_blocks=num_blocks, free_num_blocks=num_blocks, tokens_per_block=size)


def _task_ids(requests: list[OpenRequest]) -> set[int]:
    return {task_id for each in requests if (task_id := each.transcript.job.lora_id) is not None}
