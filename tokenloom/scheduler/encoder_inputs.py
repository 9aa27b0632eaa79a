"""The encoder inputs of running requests. Each has blocks of the one pool, and a row that its sequences share."""

from tokenloom.kvcache.cache import KvCache, Owner
from tokenloom.messages.step import Source, Step
from tokenloom.scheduler.state import RequestState


class Sources:
    def __init__(self, num_rows: int, cache: KvCache) -> None:
        self._cache = cache
        self._free = list(range(num_rows, 2 * num_rows))

    def open(self, request: RequestState, step: Step) -> bool:
        """Has this step encode the source, unless that is cached. Changes nothing if blocks are short."""
        cache, job, tokens = self._cache, request.job, request.job.encoder_input
        if cache.num_blocks_for(len(tokens)) > cache.pool.num_free:
            return False
        # Every token of a source shapes every key, so only the whole of it can be reused.
        owner = Owner(("source", request.owner.scope), job.retention, request.owner.metrics)
        is_wanted = job.decoding.output.encoder_output
        is_cached = request.may_reuse and not is_wanted and cache.has_all(owner.scope, tokens)
        table, num_reused = cache.open(owner, tokens, len(tokens) if is_cached else 0)
        request.source, request.source_row = table, self._free.pop()
        request.has_reused |= is_cached
        if not num_reused:
            cache.reserve(table, 0, len(tokens))
            step.encodes.append(Source(request.source_row, tokens, job.id if is_wanted else None))
        step.new_blocks.append((request.source_row, 0, table.blocks.copy()))
        return True

    def close(self, request: RequestState, is_sound: bool) -> None:
        if table := request.source:
            if not is_sound:
                self._cache.distrust(table)
            self._cache.free(table, request.job.encoder_input, len(request.job.encoder_input) if is_sound else 0)
            self._free.append(request.source_row)
            request.source = None
