"""Decides who runs, who waits and who is paused, by the capacity policy and the calls' shares."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from tokenloom.api.enums import CapacitySchedulerPolicy
from tokenloom.kvcache.cache import KvCache
from tokenloom.messages.limits import Limits
from tokenloom.scheduler.lora_slots import LoraSlots
from tokenloom.scheduler.promises import Promises
from tokenloom.scheduler.queue import Queue
from tokenloom.scheduler.state import RequestState, Sequence


class Usage(NamedTuple):
    """What a running request counts for against each limit."""

    batch_size: int = 0
    num_rows: int = 0
    num_blocks: int = 0  # at its peak, if its sequences shared nothing


class Capacity:
    """Keeps the queue and the running requests, and what those have been promised."""

    def __init__(self, limits: Limits, cache: KvCache, policy: CapacitySchedulerPolicy) -> None:
        self.queue = Queue(self._load_of, limits.max_num_tokens)
        self.running: dict[RequestState, Usage] = {}  # in order of admission
        self.lora_slots = LoraSlots(limits.adapter_device_bytes)
        self.is_static = policy == CapacitySchedulerPolicy.STATIC_BATCH
        self._limits, self._cache = limits, cache
        self._promises = Promises(limits, cache, overcommits=policy == CapacitySchedulerPolicy.MAX_UTILIZATION)
        self._max_rows = limits.num_rows
        if not self.is_static:  # more rows than the steps in flight have tokens would leave none for a newcomer
            self._max_rows = min(limits.num_rows, limits.max_num_tokens * limits.pp_size)
        self._batch_size = self.num_rows = self._num_blocks = 0  # sums over the running requests
        # Two answers are remembered until the next `update`, so that a full batch does not work them out in each step.
        self._found_no_room: RequestState | None = None
        self._found_no_lender: RequestState | None = None  # all that is borrowed would not make room for it

    def refusal(self, request: RequestState) -> str | None:
        """Returns why a request could not run even alone, or None if it could."""
        beams, limits, in_users_blocks = request.job.decoding.beams, self._limits, self._cache.in_users_blocks
        if (adapter := request.job.adapter) and adapter.num_bytes > limits.adapter_device_bytes:
            return (
                f"lora_config: the adapter takes {adapter.num_bytes} bytes, and adapters may take "
                f"{limits.adapter_device_bytes}: raise PeftCacheConfig.device_cache_percent or num_device_module_layer"
            )
        if beams and beams.width > limits.max_num_tokens:
            return f"beam_width={beams.width} is more than max_num_tokens={limits.max_num_tokens}"
        if beams and beams.width > limits.num_rows:
            return (
                f"beam_width={beams.width} needs as many recurrent states, and the KV cache's memory has room for "
                f"{limits.num_rows}: lower it, or raise KvCacheConfig.free_gpu_memory_fraction or max_gpu_total_bytes"
            )
        if beams and (peak := self._promises.peak(request.job, beams.width)) > limits.num_blocks:
            return (
                f"beam_width={beams.width} may need {in_users_blocks(peak)} KV cache blocks at this length, and the "
                f"pool has {in_users_blocks(limits.num_blocks)}: lower it or max_tokens, or raise "
                "KvCacheConfig.max_tokens"
            )
        return None

    def update(self, request: RequestState) -> None:
        """Takes note of a request that is new, or of which sequences have started, paused or ended."""
        before, after = self.running.get(request, Usage()), self._usage(request)
        self._batch_size += after.batch_size - before.batch_size
        self.num_rows += after.num_rows - before.num_rows
        self._num_blocks += after.num_blocks - before.num_blocks
        adapter = request.job.adapter
        if after.batch_size:
            self.running[request] = after
            if adapter and not before.batch_size:
                request.lora_slot = self.lora_slots.take(adapter)
        elif self.running.pop(request, None) and adapter:
            self.lora_slots.release(adapter)
        self.queue.update(request)
        self._found_no_room = self._found_no_lender = None

    def acquit_suspect(self) -> None:
        """Lets others run beside a suspect again, once it has made enough tokens alone without a crash."""
        oldest = next(iter(self.running), None)
        if oldest and oldest.is_suspect and oldest.num_generated >= oldest.job.alone_until:
            oldest.is_suspect = False
            self.update(oldest)

    def first_in_line(self) -> RequestState | None:
        """Returns the request that is to start next.

        One that lacks a LoRA slot is passed by those that need none, which cannot keep it from getting one.
        """
        is_slot_awaited = False
        for request in self.queue:
            adapter = request.job.adapter
            if adapter is None or (not is_slot_awaited and self.lora_slots.has_room(adapter)):
                return request
            is_slot_awaited = True
        return None

    def next_wave(self, request: RequestState) -> list[int]:
        """Returns the indices of the request's dormant sequences that can start now, which may be none."""
        if request is self._found_no_room:
            return []
        wave, rows_each = request.next_to_wake(), request.rows_per_place
        width = min(
            len(wave), self._limits.max_batch_size - self._batch_size, (self._max_rows - self.num_rows) // rows_each
        )
        if width and self._may_join(request):
            width = self._num_with_blocks(request, self.queue.allowance(request, width))
            if width:
                return wave[:width]
        self._found_no_room = request
        return []

    def next_to_give_way(self, request: RequestState) -> RequestState | None:
        """Returns a request whose newest sequence is to be paused so that this one can start, if there is any."""
        if request is self._found_no_lender or next(iter(self.running)).is_suspect:
            return None
        if request.is_suspect:
            candidates = list(reversed(self.running))
        elif self.queue.is_within_share(request) and not self.is_static:
            calls = [call for call in self.queue.borrowers() if call[-1].job.priority <= request.job.priority]
            if not (calls and self._could_make_room(request, calls)):
                self._found_no_lender = request
                return None
            candidates = [call[-1] for call in calls]
        else:
            return None
        return next((each for each in candidates if not each.awaits_callback), None)

    def next_to_preempt(self, sequence: Sequence) -> RequestState | None:
        """Returns a request whose newest sequence is to be paused so that this one can grow, or None if it must wait.

        Borrowed sequences go first, and then those that started after this one. So the oldest always finishes.
        """
        if not self._promises.overcommits and any(other.is_in_flight for other in self.running):
            return None  # several chunks in flight hold more of a window than was promised, but only until they land
        request, running = sequence.request, list(self.running)
        candidates = [call[-1] for call in self.queue.borrowers()]
        if not self.queue.is_borrowing(request):
            candidates += reversed(running[running.index(request) :])
        return next((each for each in candidates if each.can_spare_newest(but=sequence)), None)

    def _could_make_room(self, request: RequestState, calls: list[list[RequestState]]) -> bool:
        """Whether the request might start if each of these calls kept only its oldest sequence or beam search."""

        def num_blocks(each: RequestState) -> int:
            return self._promises.yet_to_take(each) + sum(len(sequence.table.held) for sequence in each.sequences)

        lent_rows = sum(sum(self.running[each].num_rows for each in call) - call[0].rows_per_place for call in calls)
        lent_blocks = (sum(map(num_blocks, call)) - num_blocks(call[0]) // call[0].batch_size for call in calls)
        has_rows = self.num_rows - lent_rows + request.rows_per_place <= self._max_rows
        return has_rows and self._num_with_blocks(request, 1, lent_blocks) > 0

    def _may_join(self, request: RequestState) -> bool:
        """Whether the request may run beside those that are running. A suspect runs alone."""
        oldest = next(iter(self.running), request)
        return oldest is request or not (request.is_suspect or oldest.is_suspect)

    def _num_with_blocks(self, request: RequestState, width: int, lent: Iterable[int] = ()) -> int:
        """Returns for how many of `width` more sequences the blocks can be promised, if those `lent` were free too."""
        promises, job, rows_each = self._promises, request.job, request.rows_per_place
        if self._num_blocks + width * promises.peak(job, rows_each) <= self._limits.num_blocks:
            return width
        # The sum of peaks counts a shared prefix once for each reader. What each has yet to take is a closer bound.
        num_spare = self._cache.pool.num_free + sum(lent) - sum(map(promises.yet_to_take, self.running))
        num_generated = len(request.dormant[min(request.dormant)])
        length, forks = len(job.prompt) + num_generated, not num_generated and request.leader is not None

        def is_too_many(count: int) -> bool:
            return promises.to_start(request, count * rows_each, length, forks=forks) > num_spare

        num_fitting = bisect_left(range(1, width + 1), True, key=is_too_many)
        return num_fitting if self.running else max(1, num_fitting)  # with nothing running, waiting would not help

    def _usage(self, request: RequestState) -> Usage:
        if not (size := request.batch_size):
            return Usage()
        return Usage(
            size, size * request.rows_per_place, size * self._promises.peak(request.job, request.rows_per_place)
        )

    def _load_of(self, request: RequestState, batch_size: int) -> float:
        """Returns the largest share of the places, the rows or the blocks that so many of its sequences take."""
        limits, num_rows = self._limits, batch_size * request.rows_per_place
        num_blocks = self._promises.peak(request.job, num_rows)
        return max(batch_size / limits.max_batch_size, num_rows / self._max_rows, num_blocks / limits.num_blocks)
