"""The encoder inputs of running requests. Each has a row in a cache group of its own, which its sequences share."""

from tokenloom.kvcache.cache import KvCache
from tokenloom.kvcache.table import Owner
from tokenloom.messages.limits import Limits
from tokenloom.messages.step import EncoderInput, NewBlocks, Step
from tokenloom.scheduler.state import EncoderRow, RequestState, Sequence


class EncoderInputs:
    """Gives encoder inputs their blocks, and has each encoded in the first step that runs its request."""

    def __init__(self, limits: Limits, cache: KvCache) -> None:
        assert not limits.has_encoder or cache.windows == (None,), "an encoder input's table is one group, kept whole"
        self._cache, self._is_used = cache, limits.has_encoder
        self._group = len(limits.cache_groups) - 1
        self._free = list(reversed(range(limits.num_rows)))

    def open(self, request: RequestState) -> None:
        """Takes the blocks for a request that has just been admitted, which left room for them."""
        cache, job, tokens = self._cache, request.job, request.job.encoder_input
        if not tokens:
            return
        # Every token of an encoder input shapes every key, so only the whole of it can be reused.
        owner = Owner(request.owner.scope.with_variant("encoder input"), job.retention, request.owner.metrics)
        is_cached = request.may_reuse and not job.decoding.output.encoder_output and cache.has_all(owner.scope, tokens)
        table, _ = cache.open(owner, tokens, len(tokens) if is_cached else 0)
        has_room = is_cached or cache.reserve(table, 0, len(tokens))
        assert has_room
        request.encoder_row = EncoderRow(self._free.pop(), table, is_cached)
        request.has_reused |= is_cached

    def add_to(self, step: Step, sequences: list[Sequence]) -> None:
        """Tells the ranks which encoder input each entry attends to, and sends those that are new to them."""
        if not self._is_used:
            return
        for sequence in sequences:
            job, held = sequence.request.job, sequence.request.encoder_row
            assert held is not None
            step.encoder_rows.append(held.row)
            step.encoder_lengths.append(len(job.encoder_input))
            if not held.is_sent:
                held.is_sent = True
                step.new_blocks.append(NewBlocks(self._group, held.row, 0, held.table.held))
                if not held.is_cached:
                    wanted_by = job.id if job.decoding.output.encoder_output else None
                    step.to_encode.append(EncoderInput(held.row, job.encoder_input, wanted_by))

    def close(self, request: RequestState, is_sound: bool) -> None:
        """Frees a request's encoder input, and leaves it for reuse if it has been encoded and can be trusted."""
        if held := request.encoder_row:
            tokens = request.job.encoder_input
            self._cache.free(held.table, tokens, len(tokens) if held.is_sent else 0, is_sound=is_sound)
            self._free.append(held.row)
            request.encoder_row = None
