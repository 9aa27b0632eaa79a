"""Counts the blocks of the KV cache that sequences may come to need, so that admission can promise them."""

from tokenloom.kvcache.cache import KvCache
from tokenloom.kvcache.groups import most_blocks_held
from tokenloom.messages.job import Job
from tokenloom.messages.limits import Limits
from tokenloom.scheduler.long_rope import LongRope
from tokenloom.scheduler.state import RequestState, Sequence


class Promises:
    """Says how many blocks to keep for sequences: enough for their ends, or if it `overcommits`, their next tokens.

    Beams always ask for their full length, because a pause throws their work away.
    """

    def __init__(self, limits: Limits, cache: KvCache, *, overcommits: bool) -> None:
        self._cache, self._long_rope, self.overcommits = cache, LongRope(limits.long_rope_after), overcommits
        self._most_held = most_blocks_held(limits, cache.tokens_per_block)

    def peak(self, job: Job, width: int) -> int:
        """Returns the most blocks that `width` sequences which share their prompt hold on the way to their ends."""
        needed = self._with_shared_prompt(job, width, self._cache.num_blocks_for(job.decoding.stops.max_len - 1))
        return self._in_all_groups(needed, width) + self._cache.num_blocks_for(len(job.encoder_input))

    def to_start(self, request: RequestState, width: int, length: int, *, forks: bool) -> int:
        """Returns the blocks to keep for `width` new sequences of this length. `forks` says that the prompt is held."""
        job = request.job
        needed = self._with_shared_prompt(job, width, self._goal(job, length)) - forks * self._num_shared(job)
        of_encoder_input = 0 if request.sequences else self._cache.num_blocks_for(len(job.encoder_input))
        return self._in_all_groups(needed, width) + of_encoder_input

    def yet_to_take(self, request: RequestState) -> int:
        """Returns how many free blocks are kept for a running request."""
        job = request.job
        if beams := job.decoding.beams:
            needed = self._with_shared_prompt(job, beams.width, self._goal(job, 0))
            return self._in_all_groups(self._less_held(needed, request.sequences[0]), beams.width)
        total = 0
        for sequence in request.sequences:
            # After a fork, each sequence may have to copy the block that it goes on in.
            may_copy = len(job.outputs) > 1 and not sequence.table.num_writable and sequence.num_scheduled > 0
            total += self._in_all_groups(self._less_held(self._goal(job, len(sequence.tokens)), sequence) + may_copy, 1)
            if sequence.followers:
                total += self.to_start(request, len(sequence.followers), len(job.prompt), forks=True)
        return total

    def _goal(self, job: Job, length: int) -> int:
        """Returns how many blocks are promised to one sequence of this length, in a group that keeps every position."""
        longest = job.decoding.stops.max_len - 1  # the last token is never computed
        is_thrifty = self.overcommits and not job.decoding.beams
        return self._cache.num_blocks_for(min(length + 1, longest) if is_thrifty else longest)

    def _less_held(self, needed: int, sequence: Sequence) -> int:
        """Returns how many of the `needed` blocks the sequence does not hold yet."""
        # A rewind lets go of blocks that others may hold too, which frees nothing, and takes them all again.
        if not self.overcommits and self._long_rope.may_rewind(sequence.request.job):
            return needed
        return max(0, needed - sequence.table.num_blocks)

    def _num_shared(self, job: Job) -> int:
        """Returns how many blocks of the prompt a job's sequences share."""
        return 0 if self._long_rope.may_rewind(job) else (len(job.prompt) - 1) // self._cache.tokens_per_block

    def _with_shared_prompt(self, job: Job, width: int, num_each: int) -> int:
        return width * num_each - (width - 1) * self._num_shared(job)

    def _in_all_groups(self, num_blocks: int, width: int) -> int:
        """Sums a need of `width` sequences over the cache groups, each of which holds no more than its window."""
        return sum(min(num_blocks, width * most) if most else num_blocks for most in self._most_held)
