"""Says which recurrent states a planned step reads, and after which of its tokens it keeps one.

Besides each sequence's current state, a step keeps one after every draft token, since any may be the last that is
right, one for sequences that are to share the prompt, and a few within a prompt, for later requests to start from.
"""

from itertools import accumulate

from tokenloom.kvcache.cache import KvCache
from tokenloom.kvcache.states import StatePool, StateTable
from tokenloom.messages.step import Step
from tokenloom.scheduler.state import Sequence

# A chat's template may end a prompt with a few tokens, such as the start of a thought, that the next turn leaves out.
NUM_FLEETING_TOKENS = 4
MIN_INTERVAL, MAX_INTERVALS = 256, 4  # of the states that are saved evenly through a long prompt


class RecurrentStates:
    """Adds the states to each step. In a model without recurrent layers it adds nothing."""

    def __init__(self, cache: KvCache, *, saves: bool) -> None:
        self._pool, self._block_size, self._saves = cache.states, cache.tokens_per_block, saves

    def add_to(self, step: Step, sequences: list[Sequence]) -> None:
        if (pool := self._pool) is None:
            return
        tables = [table for sequence in sequences if (table := sequence.table.states)]
        firsts = list(accumulate(step.counts, initial=0))
        for table, count in zip(tables, step.sure_counts, strict=True):
            pool.make_writable(table)
            table.position += count
            step.states.append(table.current)
        for entry, count in step.drafts.items():  # before any are saved, since the drafts were cut to what is there
            tables[entry].guessed = [pool.borrow() for _ in range(count)]
            step.kept_states.update(enumerate(tables[entry].guessed, firsts[entry + 1] - count))
        for sequence, table, start, first in zip(sequences, tables, step.starts, firsts, strict=False):
            if start < len(sequence.request.job.prompt):
                for position, state in self._within_prompt(pool, sequence, table, range(start, table.position)):
                    if position == start:
                        pool.copies.append((table.current, state))
                    else:
                        step.kept_states[first + position - start - 1] = state
        step.state_copies, pool.copies = pool.copies, []

    def _within_prompt(
        self, pool: StatePool, sequence: Sequence, table: StateTable, chunk: range
    ) -> list[tuple[int, int]]:
        """Takes the states that are to be kept before some of a chunk's tokens, and returns them with the positions."""
        kept, last = {}, len(sequence.request.job.prompt) - 1
        if sequence.followers and last and last in chunk:
            kept[last] = table.for_followers = pool.take()
        for position in self._worth_saving(last, table.parting) if self._saves else ():
            if position in chunk and position > table.opened_at and position not in table.to_save and pool.num_to_lend:
                kept[position] = table.to_save[position] = pool.borrow(kept.get(position))
        return list(kept.items())

    def _worth_saving(self, last: int, parting: int) -> list[int]:
        """Returns the borders of blocks from which another prompt may well go on, the likeliest first.

        They are near the prompt's end, for a repeat or the next turn; where it parted from earlier prompts, as after
        a system message; and at even intervals.
        """
        interval = self._block_size
        while interval < max(MIN_INTERVAL, last / MAX_INTERVALS):
            interval *= 2
        near_end = max(last + 1 - NUM_FLEETING_TOKENS, self._block_size) // self._block_size * self._block_size
        return [position for position in (near_end, parting, *range(interval, last, interval)) if position <= last]
