"""Opens, forks and closes sequences, and notes what the ranks must be told about it."""

from dataclasses import replace

from tokenloom.kvcache.cache import BlockTable, KvCache, Owner
from tokenloom.messages.limits import Limits
from tokenloom.messages.step import RowFork, RowStart, Step
from tokenloom.scheduler.beams import BeamSearch
from tokenloom.scheduler.state import CLOSED, RequestState, Sequence


class Rows:
    def __init__(self, limits: Limits, cache: KvCache) -> None:
        self._cache, self._stretch_after = cache, limits.stretch_after
        self._free = list(reversed(range(limits.num_rows)))
        self._changes: list[RowStart | RowFork] = []
        self._new_blocks: list[tuple[int, int, list[int]]] = []

    def open(self, request: RequestState, index: int) -> None:
        """Wakes a dormant sequence on whatever prefix of its tokens is cached."""
        tokens = request.job.prompt + request.dormant.pop(index)
        # The last token must run to give logits. Followers need the table as it is at the end of the prompt.
        max_reused = len(request.job.prompt if request.followers else tokens) - 1
        if request.needs_scores or not request.may_reuse:
            max_reused = 0
        table, num_reused = self._cache.open(self._owner(request, len(tokens)), tokens, max_reused)
        request.has_reused |= num_reused > 0
        self._start(request, index, tokens, table, num_reused)

    def open_followers(self, leader: Sequence) -> None:
        """They share all of the prompt but its last token, which each runs for logits of its own."""
        request, num_shared = leader.request, len(leader.request.job.prompt) - 1
        for index in request.followers:
            tokens = request.job.prompt + request.dormant.pop(index)
            if self.is_stretched(len(tokens)) == self.is_stretched(leader.context_len):
                self._start(request, index, tokens, self._cache.fork(leader.table, num_shared), num_shared)
            else:
                self._start(request, index, tokens, self._cache.new_table(self._owner(request, len(tokens))), 0)
        request.followers = []

    def is_stretched(self, length: int) -> bool:
        return self._stretch_after is not None and length > self._stretch_after

    def rewind(self, sequence: Sequence) -> None:
        """For a sequence that has just grown long: LongRoPE gives all of it other angles, so it is computed anew."""
        self._cache.free(sequence.table, sequence.tokens, _num_reusable(sequence))
        sequence.table = self._cache.new_table(self._owner(sequence.request, len(sequence.tokens)))
        sequence.num_computed, sequence.num_scheduled, sequence.context_len = 0, 0, len(sequence.tokens)

    def branch(self, request: RequestState, search: BeamSearch) -> None:
        """A beam's first child takes over its row, and the others fork into the rows of the beams that were dropped."""
        parents, heirless = request.sequences, {beam.parent for beam in search.beams}
        for i, parent in enumerate(parents):
            parent.candidates = None
            if i not in heirless:
                self.close(parent)
        request.sequences = []
        for beam in search.beams:
            child = parents[beam.parent] if beam.parent in heirless else self._fork(parents[beam.parent])
            heirless.discard(beam.parent)
            child.tokens.append(beam.token)
            request.sequences.append(child)

    def reserve(self, sequence: Sequence, count: int) -> bool:
        """Makes room for the next tokens, if the pool has it."""
        table, start = sequence.table, sequence.num_scheduled
        if not self._cache.reserve(table, start, start + count):
            return False
        first = max(table.num_sent, table.num_dropped)
        if first < len(table.blocks):
            self._new_blocks.append((sequence.row, first, table.blocks[first:]))
            table.num_sent = len(table.blocks)
        return True

    def settle(self, sequence: Sequence) -> None:
        """Offers newly filled blocks for reuse, and drops those that have left the window."""
        self._cache.publish(sequence.table, sequence.tokens, _num_reusable(sequence))
        self._cache.slide(sequence.table, sequence.num_computed)

    def close(self, sequence: Sequence, *, is_sound: bool = True) -> None:
        if not is_sound:
            self._cache.distrust(sequence.table)
        self._cache.free(sequence.table, sequence.tokens, _num_reusable(sequence) if is_sound else 0)
        self._free.append(sequence.row)
        sequence.row = CLOSED

    def flush_into(self, step: Step) -> None:
        step.row_changes, step.copies = self._changes, self._cache.copies
        step.new_blocks += self._new_blocks
        self._changes, self._new_blocks, self._cache.copies = [], [], []

    def _fork(self, beam: Sequence) -> Sequence:
        table, row, length = self._cache.fork(beam.table, beam.num_computed), self._free.pop(), beam.num_computed
        self._changes.append(RowFork(beam.row, row))
        return Sequence(beam.request, beam.index, beam.tokens[:length], row, table, length, length, beam.context_len)

    def _owner(self, request: RequestState, length: int) -> Owner:
        owner = request.owner
        return replace(owner, scope=("stretched", owner.scope)) if self.is_stretched(length) else owner

    def _start(self, request: RequestState, index: int, tokens: list[int], table: BlockTable, done: int) -> None:
        row = self._free.pop()
        self._changes.append(RowStart(row, request.job.decoding, index, tokens.copy()))
        request.sequences.append(Sequence(request, index, tokens, row, table, done, done, len(tokens)))


def _num_reusable(sequence: Sequence) -> int:
    """Most beams are dropped, so only their prompt is worth keeping."""
    request = sequence.request
    return min(sequence.num_computed, len(request.job.prompt)) if request.search else sequence.num_computed
