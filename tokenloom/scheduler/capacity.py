"""Decides who runs and who waits: the queue, and the capacity policies that admit from it."""

from operator import attrgetter

from sortedcontainers import SortedKeyList

from tokenloom.api.enums import CapacitySchedulerPolicy
from tokenloom.kvcache.cache import KvCache
from tokenloom.kvcache.groups import most_blocks_held
from tokenloom.messages.limits import Limits
from tokenloom.scheduler.long_rope import LongRope
from tokenloom.scheduler.lora_slots import LoraSlots
from tokenloom.scheduler.state import RequestState


class Capacity:
    """Keeps the waiting and the running requests, and what the running ones have been promised."""

    def __init__(self, limits: Limits, cache: KvCache, policy: CapacitySchedulerPolicy) -> None:
        self.waiting = SortedKeyList(key=attrgetter("queue_key"))
        self.running: dict[RequestState, int] = {}  # in order of admission, each with its peak in blocks
        self.lora_slots = LoraSlots(limits.adapter_device_bytes)
        self._limits, self._cache, self._long_rope = limits, cache, LongRope(limits.long_rope_after)
        self._overcommits = policy == CapacitySchedulerPolicy.MAX_UTILIZATION
        self._most_held = most_blocks_held(limits, cache.tokens_per_block)
        self._batch_size = self.num_rows = self._num_peak_blocks = 0  # sums over the running requests
        self._misfit: RequestState | None = None  # the head of the queue, if it has not fitted since a request left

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
        if beams and (peak := self._peak(request, beams.width)) > limits.num_blocks:
            return (
                f"beam_width={beams.width} may need {in_users_blocks(peak)} KV cache blocks at this length, and the "
                f"pool has {in_users_blocks(limits.num_blocks)}: lower it or max_tokens, or raise "
                "KvCacheConfig.max_tokens"
            )
        return None

    def enqueue(self, request: RequestState) -> None:
        """Queues a request. If its sequences could never all run at once, they go in waves, which each queue anew."""
        beams = request.job.decoding.beams
        request.width = beams.width if beams else min(len(request.dormant), self._limits.max_batch_size)
        while not beams and request.width > 1 and self._peak(request, request.width) > self._limits.num_blocks:
            request.width -= 1
        self.waiting.add(request)

    def admit(self) -> RequestState | None:
        """Starts the head of the queue and returns it, if it fits. Nothing overtakes a head that does not."""
        request: RequestState | None = self.waiting[0] if self.waiting else None
        if request is None or request is self._misfit:
            return None
        peak, adapter = self._peak(request, request.width), request.job.adapter
        if (self.running and not self._fits(request, peak)) or (adapter and not self.lora_slots.has_room(adapter)):
            self._misfit = request
            return None
        if adapter:
            request.lora_slot = self.lora_slots.take(adapter)
        self.waiting.pop(0)
        self.running[request] = peak
        self._count(request, peak, 1)
        return request

    def remove(self, request: RequestState) -> None:
        if request in self.running:
            self._count(request, self.running.pop(request), -1)
            if request.job.adapter:
                self.lora_slots.release(request.job.adapter)
        else:
            self.waiting.remove(request)
        self._misfit = None

    def next_to_preempt(self, request: RequestState) -> RequestState | None:
        """Returns the request to pause so that this one can grow, or None if this one must wait.

        That is the last to have started, if it started later than this one. So the oldest request always finishes.
        """
        if not self._overcommits and any(other.is_in_flight for other in self.running):
            return None  # several chunks in flight hold more of a window than was promised, but only until they land
        for other in reversed(self.running):
            if other is request:
                break
            if not other.is_in_flight:
                return other
        return None

    def _count(self, request: RequestState, peak: int, sign: int) -> None:
        self._batch_size += sign * request.batch_size
        self.num_rows += sign * request.width
        self._num_peak_blocks += sign * peak

    def _fits(self, request: RequestState, peak: int) -> bool:
        """Whether a request can run beside those that are running."""
        limits = self._limits
        if request.job.alone or next(iter(self.running)).job.alone:
            return False
        if self._batch_size + request.batch_size > limits.max_batch_size:
            return False
        if self.num_rows + request.width > limits.num_rows:
            return False
        if self._num_peak_blocks + peak <= limits.num_blocks:
            return True
        # The sum of peaks counts a shared prefix once for each reader. What each has yet to take is a closer bound.
        return sum(map(self._yet_to_take, [*self.running, request])) <= self._cache.pool.num_free

    def _yet_to_take(self, request: RequestState) -> int:
        """Returns how many free blocks the policy keeps for a request: enough for its next token, or for its end."""
        job = request.job
        # Beams always ask for their full length, because a pause throws their work away.
        is_thrifty = self._overcommits and not job.decoding.beams
        length = len(job.prompt) + request.num_generated + 1 if is_thrifty else None
        needed = self._blocks_without_window(request, request.width, length)
        if not request.sequences:
            return self._in_all_groups(needed, request.width) + self._cache.num_blocks_for(len(job.encoder_input))
        # A rewind lets go of blocks that others may hold too, which frees nothing, and takes them all again.
        if self._overcommits or not self._long_rope.may_rewind(job):
            needed = max(0, needed - request.sequences[0].table.num_blocks)
        return self._in_all_groups(needed, request.width)

    def _peak(self, request: RequestState, width: int) -> int:
        """Returns the most blocks that `width` of the request's sequences hold on their way to their end."""
        of_encoder_input = self._cache.num_blocks_for(len(request.job.encoder_input))
        return self._in_all_groups(self._blocks_without_window(request, width), width) + of_encoder_input

    def _blocks_without_window(self, request: RequestState, width: int, length: int | None = None) -> int:
        """Returns how many blocks `width` sequences take at this length, or at their end, in a group that keeps all."""
        cache, job = self._cache, request.job
        longest = job.decoding.stops.max_len - 1  # the last token is never computed
        shared = 0 if self._long_rope.may_rewind(job) else (len(job.prompt) - 1) // cache.tokens_per_block
        return shared + width * (cache.num_blocks_for(min(length or longest, longest)) - shared)

    def _in_all_groups(self, num_blocks: int, width: int) -> int:
        """Sums a need of `width` sequences over the cache groups, each of which holds no more than its window."""
        return sum(min(num_blocks, width * most) if most else num_blocks for most in self._most_held)
