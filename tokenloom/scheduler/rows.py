"""Opens, forks and closes sequences, and notes what the ranks must be told about it."""

from tokenloom.kvcache.cache import KvCache
from tokenloom.kvcache.table import BlockTable
from tokenloom.messages.limits import MAX_DRAFT_TOKENS, Limits
from tokenloom.messages.step import NewBlocks, RowFork, RowStart, Step
from tokenloom.scheduler.beams import BeamSearch
from tokenloom.scheduler.long_rope import LongRope
from tokenloom.scheduler.state import CLOSED, RequestState, Sequence


class Rows:
    """Gives each running sequence a row, by which the ranks know it, and a block table."""

    def __init__(self, limits: Limits, cache: KvCache) -> None:
        self._cache, self._long_rope = cache, LongRope(limits.long_rope_after)
        self._free = list(reversed(range(limits.num_rows)))
        self._changes: list[RowStart | RowFork] = []
        self._new_blocks: list[NewBlocks] = []

    def wake(self, request: RequestState, indices: list[int]) -> None:
        """Gives dormant sequences their places. New ones share the prompt of a running one, or of the first."""
        outputs = [request.dormant.pop(index) for index in indices]
        if outputs[0] or (leader := request.leader) is None:
            self._open(request, indices[0], request.job.prompt + outputs[0])
            request.sequences[-1].followers = indices[1:]
        else:
            leader.followers += indices
            if leader.num_computed >= len(request.job.prompt):
                self.open_followers(leader)

    def open_followers(self, leader: Sequence) -> None:
        """Starts the sequences that have waited for this one to compute the prompt.

        They share all of the prompt but its last token, which each runs for logits of its own.
        """
        request, prompt = leader.request, leader.request.job.prompt
        owner = self._long_rope.owner_for(request.owner, len(prompt))
        for index in leader.followers:
            if owner.scope == leader.table.owner.scope:
                table, num_shared = self._cache.fork(leader.table, len(prompt) - 1), len(prompt) - 1
            else:  # the leader has passed LongRoPE's border, so its keys have other angles
                table, num_shared = self._cache.new_table(owner), 0
            self._start(request, index, prompt.copy(), table, num_shared)
        self.set_followers(leader, [])

    def set_followers(self, leader: Sequence, indices: list[int]) -> None:
        """Leaves a sequence with only these of its followers."""
        leader.followers = indices
        if self._cache.states and leader.table.states and not indices:
            self._cache.states.drop_followers(leader.table.states)

    def rewind(self, sequence: Sequence) -> None:
        """Gives an empty table to a sequence that has outgrown its own, so that all of it is computed anew."""
        request, length = sequence.request, len(sequence.tokens)
        self._cache.free(sequence.table, sequence.tokens, _num_reusable(sequence))
        sequence.table = self._cache.new_table(self._long_rope.owner_for(request.owner, length))
        sequence.num_computed, sequence.num_scheduled, sequence.context_len = 0, 0, length
        sequence.max_cached = self._long_rope.max_cached(request.job, length)

    def branch(self, request: RequestState, search: BeamSearch) -> None:
        """Replaces a request's sequences with the search's new beams.

        A beam's first child takes over its row, and the others fork into the rows of the beams that were dropped.
        """
        parents = request.sequences
        unclaimed = {beam.parent for beam in search.beams}  # the parents whose row no child has taken over yet
        for i, parent in enumerate(parents):
            parent.candidates = None
            if i not in unclaimed:
                self.close(parent)
        request.sequences = []
        for beam in search.beams:
            child = parents[beam.parent] if beam.parent in unclaimed else self._fork(parents[beam.parent])
            unclaimed.discard(beam.parent)
            child.tokens.append(beam.token)
            request.sequences.append(child)
        for child in request.sequences:
            if len(child.tokens) > child.max_cached:
                self.rewind(child)

    def reserve(self, sequence: Sequence, count: int) -> bool:
        """Takes blocks for the sequence's next tokens. Returns False, with no change, if the pool is short."""
        table, start = sequence.table, sequence.num_scheduled
        if not self._cache.reserve(table, start, start + count):
            return False
        self._new_blocks += table.take_unsent(sequence.row)
        return True

    @property
    def max_guesses(self) -> int:
        """How many draft tokens the next step can take. With recurrent layers, each needs a state."""
        return min(MAX_DRAFT_TOKENS, self._cache.states.num_to_lend) if self._cache.states else MAX_DRAFT_TOKENS

    def keep_guess(self, sequence: Sequence) -> None:
        """Counts the sequence's last token as computed: it was guessed right, so the step has run it already."""
        sequence.num_computed = sequence.num_scheduled = len(sequence.tokens)
        if self._cache.states and sequence.table.states:
            self._cache.states.keep_guess(sequence.table.states)
        self.settle(sequence)

    def drop_guesses(self, sequence: Sequence) -> None:
        """Frees what was computed for the wrong part of a draft. Its keys and values are simply overwritten."""
        if self._cache.states and sequence.table.states:
            self._cache.states.drop_guesses(sequence.table.states)

    def settle(self, sequence: Sequence) -> None:
        """Offers newly filled blocks for reuse, and drops those that have left the window."""
        self._cache.publish(sequence.table, sequence.tokens, _num_reusable(sequence))
        self._cache.slide(sequence.table, sequence.num_computed)

    def close(self, sequence: Sequence, *, is_sound: bool = True) -> None:
        """Frees a sequence's row and blocks. Unless it is sound, nothing that it has read or written is reused."""
        self._cache.free(sequence.table, sequence.tokens, _num_left_behind(sequence), is_sound=is_sound)
        self._free.append(sequence.row)
        sequence.row = CLOSED

    def add_to(self, step: Step) -> None:
        """Tells the ranks of all changes to rows and blocks since the last step."""
        step.row_changes, step.copies, step.new_blocks = self._changes, self._cache.copies, self._new_blocks
        self._changes, self._new_blocks, self._cache.copies = [], [], []

    def _open(self, request: RequestState, index: int, tokens: list[int]) -> None:
        """Starts a sequence on whatever prefix of its tokens is cached. The last token must run, to give logits."""
        max_reused = len(tokens) - 1 if request.may_reuse and not request.needs_scores else 0
        table, num_reused = self._cache.open(self._long_rope.owner_for(request.owner, len(tokens)), tokens, max_reused)
        request.has_reused |= num_reused > 0
        self._start(request, index, tokens, table, num_reused)

    def _fork(self, beam: Sequence) -> Sequence:
        table, row, length = self._cache.fork(beam.table, beam.num_computed), self._free.pop(), beam.num_computed
        self._changes.append(RowFork(beam.row, row))
        tokens = beam.tokens[:length]
        return Sequence(beam.request, beam.index, tokens, row, table, length, length, beam.context_len, beam.max_cached)

    def _start(self, request: RequestState, index: int, tokens: list[int], table: BlockTable, done: int) -> None:
        row, max_cached = self._free.pop(), self._long_rope.max_cached(request.job, len(tokens))
        self._changes.append(RowStart(row, request.job.decoding, index, tokens.copy()))
        request.sequences.append(Sequence(request, index, tokens, row, table, done, done, len(tokens), max_cached))


def _num_reusable(sequence: Sequence) -> int:
    """Returns how many positions are worth keeping for reuse: of a beam only the prompt, as most beams are dropped."""
    request = sequence.request
    return min(sequence.num_computed, len(request.job.prompt)) if request.search else sequence.num_computed


def _num_left_behind(sequence: Sequence) -> int:
    """Returns how many positions a closed sequence leaves for reuse.

    A recurrent state is of use only with all the tokens that it has taken in, so those of steps in flight count too.
    """
    states = sequence.table.states
    if states and not sequence.request.search and states.position <= len(sequence.tokens):
        return states.position
    return _num_reusable(sequence)
