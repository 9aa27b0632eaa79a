"""Who runs and who waits: the queue, and the capacity policies that admit from it."""

from operator import attrgetter

from sortedcontainers import SortedKeyList

from tokenloom.api.enums import CapacitySchedulerPolicy
from tokenloom.kvcache.cache import KvCache
from tokenloom.messages.limits import Limits
from tokenloom.scheduler.lora_slots import LoraSlots
from tokenloom.scheduler.state import RequestState


class Capacity:
    def __init__(self, limits: Limits, cache: KvCache, policy: CapacitySchedulerPolicy) -> None:
        self.waiting = SortedKeyList(key=attrgetter("queue_key"))
        self.running: dict[RequestState, int] = {}  # in order of admission, each with its peak in blocks
        self.slots = LoraSlots(limits.adapter_device_bytes)
        self._limits, self._cache, self._policy = limits, cache, policy
        self._num_slots = self.num_rows = self._num_peak_blocks = 0
        self._misfit: RequestState | None = None  # no use asking again until something leaves

    def refusal(self, request: RequestState) -> str | None:
        """Why a request could not run even alone."""
        beams, limits = request.job.decoding.beams, self._limits
        if (adapter := request.job.adapter) and adapter.num_bytes > limits.adapter_device_bytes:
            return (
                f"lora_config: the adapter takes {adapter.num_bytes} bytes, and adapters may take "
                f"{limits.adapter_device_bytes}: raise PeftCacheConfig.device_cache_percent or num_device_module_layer"
            )
        if beams and beams.width > limits.max_num_tokens:
            return f"beam_width={beams.width} is more than max_num_tokens={limits.max_num_tokens}"
        if beams and (peak := self._peak(request, beams.width)) > limits.num_blocks:
            return (
                f"beam_width={beams.width} may need {peak} KV cache blocks at this length, "
                f"and the pool has {limits.num_blocks}: lower it or max_tokens, or raise KvCacheConfig.max_tokens"
            )
        return None

    def enqueue(self, request: RequestState) -> None:
        """Sequences that can never run all at once run in waves, each of which queues anew."""
        beams = request.job.decoding.beams
        request.width = beams.width if beams else min(len(request.dormant), self._limits.max_batch_size)
        while not beams and request.width > 1 and self._peak(request, request.width) > self._limits.num_blocks:
            request.width -= 1
        self.waiting.add(request)

    def admit(self) -> RequestState | None:
        """The head of the queue, if it fits. Nothing overtakes a head that does not."""
        request: RequestState | None = self.waiting[0] if self.waiting else None
        if request is None or request is self._misfit:
            return None
        peak = self._peak(request, request.width)
        if (self.running and not self._fits(request, peak)) or not self._has_slot(request):
            self._misfit = request
            return None
        self.waiting.pop(0)
        self.running[request] = peak
        self._count(request, peak, 1)
        return request

    def remove(self, request: RequestState) -> None:
        if request in self.running:
            self._count(request, self.running.pop(request), -1)
            if request.job.adapter:
                self.slots.release(request.job.adapter)
        else:
            self.waiting.remove(request)
        self._misfit = None

    def victim_for(self, request: RequestState) -> RequestState | None:
        """Whom to pause so that a request can grow: the last to start, if later than it. The oldest always ends."""
        for other in reversed(self.running):
            if other is request:
                break
            if not other.is_in_flight:
                return other
        return None

    def _has_slot(self, request: RequestState) -> bool:
        """The last condition, since it takes one."""
        if request.job.adapter:
            if (slot := self.slots.take(request.job.adapter)) is None:
                return False
            request.slot = slot
        return True

    def _count(self, request: RequestState, peak: int, sign: int) -> None:
        self._num_slots += sign * request.num_slots
        self.num_rows += sign * request.width
        self._num_peak_blocks += sign * peak

    def _fits(self, request: RequestState, peak: int) -> bool:
        limits = self._limits
        if request.job.alone or next(iter(self.running)).job.alone:
            return False
        if (
            self._num_slots + request.num_slots > limits.max_batch_size
            or self.num_rows + request.width > limits.num_rows
        ):
            return False
        if self._num_peak_blocks + peak <= limits.num_blocks:
            return True
        # The sum of peaks counts a shared prefix once per reader. What each has yet to take is the closer bound,
        # except where a sequence lets go of shared blocks, which frees nothing: under a window, and in a rewind.
        if (self._cache.window or limits.stretch_after) and self._policy != CapacitySchedulerPolicy.MAX_UTILIZATION:
            return False
        wanted = sum(self._demand(other) - other.num_blocks_held for other in self.running)
        return wanted + self._demand(request) <= self._cache.pool.num_free

    def _demand(self, request: RequestState) -> int:
        """Beams always ask for their full length, because a pause throws their work away."""
        is_thrifty = self._policy == CapacitySchedulerPolicy.MAX_UTILIZATION and not request.job.decoding.beams
        next_len = len(request.job.prompt) + request.num_generated + 1
        return self._peak(request, request.width, next_len if is_thrifty else None)

    def _peak(self, request: RequestState, width: int, length: int | None = None) -> int:
        """The most blocks that `width` sequences hold on their way to this length, or to their end."""
        cache, longest = self._cache, request.job.decoding.stops.max_len - 1  # the last token is never computed
        is_rewound = len(request.job.prompt) <= (self._limits.stretch_after or 0) < longest  # each on its own
        shared = 0 if is_rewound else (len(request.job.prompt) - 1) // cache.tokens_per_block
        peak = shared + width * (cache.num_blocks_for(min(length or longest, longest)) - shared)
        peak += cache.num_blocks_for(len(request.job.encoder_input))
        if cache.window:
            return min(
                peak, width * Limits.window_blocks(cache.window, self._limits.max_num_tokens, cache.tokens_per_block)
            )
        return peak
