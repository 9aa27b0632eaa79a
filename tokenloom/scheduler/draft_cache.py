"""Keeps track of what the draft model has computed of each sequence, in a KV cache of its own.

All its layers keep every position, so the keys of wrong guesses are simply overwritten. A recurrent state cannot be cut
back, so each row has two: one that takes in only the sequence's tokens, and a copy for the guesses.
"""

from dataclasses import dataclass, field

from tokenloom.api.config import KvCacheConfig
from tokenloom.kvcache.cache import KvCache
from tokenloom.kvcache.scope import Scope
from tokenloom.kvcache.table import BlockTable, Owner
from tokenloom.messages.limits import STATES_PER_DRAFT_ROW, Limits
from tokenloom.messages.step import DraftStep, Step
from tokenloom.scheduler.state import Sequence


@dataclass(slots=True)
class DraftRow:
    """A sequence's place in the draft model."""

    row: int
    table: BlockTable
    num_computed: int  # of the sequence's own tokens
    guesses: list[int] = field(default_factory=list)  # that have been computed after those


class DraftCache:
    """Gives sequences their rows and blocks in the draft model, and writes its steps."""

    def __init__(self, limits: Limits, config: KvCacheConfig) -> None:
        """Takes the draft model's own limits."""
        self._is_recurrent = limits.num_states > 0
        may_reuse = config.enable_block_reuse and not self._is_recurrent
        # With only whole blocks reused, no block is ever copied.
        own = KvCacheConfig(may_reuse, enable_partial_reuse=False, tokens_per_block=config.tokens_per_block)
        self.blocks = KvCache(own, limits.num_blocks)
        self.rows: dict[Sequence, DraftRow] = {}
        self._free = list(reversed(range(limits.num_rows)))

    def follow(self, sequence: Sequence, num_guesses: int) -> bool:
        """Gives a sequence a row if it has none, and counts what is computed. Returns False if there is no room."""
        cache, tokens = self.blocks, sequence.tokens
        if sequence not in self.rows:
            if not self._free or cache.num_blocks_for(len(tokens) + num_guesses) > cache.pool.num_free:
                return False
            owner = Owner(Scope(sequence.request.job.cache_salt))  # no adapter applies to the draft model
            self.rows[sequence] = DraftRow(self._free.pop(), *cache.open(owner, tokens, len(tokens) - 1))
        self._settle(sequence)
        return True

    def reserve(self, sequence: Sequence, num_guesses: int) -> bool:
        """Takes blocks for the rest of a followed sequence and some guesses. If they are short, it closes its row."""
        own = self.rows[sequence]
        if not (has_room := self.blocks.reserve(own.table, own.num_computed, len(sequence.tokens) + num_guesses)):
            self.close(sequence)
        return has_room

    def num_behind(self, sequence: Sequence) -> int:
        """Returns how many of a sequence's tokens the draft model has yet to compute. There is at least one."""
        return len(sequence.tokens) - self.rows[sequence].num_computed

    def add_tokens(self, draft_step: DraftStep, sequence: Sequence, count: int) -> None:
        """Has a step compute a sequence's next tokens, and guess if they are its last."""
        own, is_last = self.rows[sequence], count == self.num_behind(sequence)
        start, own.num_computed = own.num_computed, own.num_computed + count
        self._add_entry(draft_step.step, own, start, sequence.tokens[start : own.num_computed])
        if is_last:
            _sample_last_entry(draft_step, sequence)

    def add_guess(self, draft_step: DraftStep, sequence: Sequence, token: int) -> None:
        """Has a step compute a sequence's latest guess, and guess again."""
        own, step = self.rows[sequence], draft_step.step
        own.guesses.append(token)
        self._add_entry(step, own, own.num_computed + len(own.guesses) - 1, [token])
        if self._is_recurrent and len(own.guesses) == 1:
            step.state_copies.append((step.states[-1] - 1, step.states[-1]))
        _sample_last_entry(draft_step, sequence)

    def close(self, sequence: Sequence, *, is_sound: bool = True) -> None:
        """Frees a sequence's row and blocks, if it has any. Unless it is sound, none of them is reused."""
        if sequence not in self.rows:
            return
        own = self._settle(sequence)
        self.blocks.free(own.table, sequence.tokens, own.num_computed, is_sound=is_sound)
        self._free.append(self.rows.pop(sequence).row)

    def reset(self) -> None:
        """Forgets every cached prefix."""
        self.blocks.reset()

    def _settle(self, sequence: Sequence) -> DraftRow:
        """Counts the guesses that were right as computed, and offers filled blocks for reuse."""
        own, tokens = self.rows[sequence], sequence.tokens
        for guess in () if self._is_recurrent else own.guesses:
            if own.num_computed >= len(tokens) - 1 or guess != tokens[own.num_computed]:  # the last must give logits
                break
            own.num_computed += 1
        own.guesses = []
        self.blocks.publish(own.table, tokens, own.num_computed)
        return own

    def _add_entry(self, step: Step, own: DraftRow, start: int, tokens: list[int]) -> None:
        step.rows.append(own.row)
        step.starts.append(start)
        step.counts.append(len(tokens))
        step.tokens += tokens
        if self._is_recurrent:
            step.states.append(STATES_PER_DRAFT_ROW * own.row + bool(own.guesses))
        step.new_blocks += own.table.take_unsent(own.row)


def _sample_last_entry(draft_step: DraftStep, sequence: Sequence) -> None:
    draft_step.step.sampled.append(len(draft_step.step.rows) - 1)
    draft_step.target_rows.append(sequence.row)
