"""Says which recurrent states a planned step reads, and after which of its tokens it keeps one.

Besides each sequence's current state, a step keeps one after every draft token, since any may be the last that is
right, one for sequences that are to share the prompt, and a few on the way, for later requests to start from.
"""

from itertools import accumulate

from tokenloom.kvcache.cache import KvCache
from tokenloom.kvcache.states import StatePool, StateTable
from tokenloom.messages.limits import Limits
from tokenloom.messages.step import Step
from tokenloom.scheduler.state import Sequence

# A chat's template may end a prompt with a few tokens, such as the start of a thought, that the next turn leaves out.
NUM_FLEETING_TOKENS = 4
MIN_INTERVAL, MAX_INTERVALS = 256, 4  # of the states that are saved evenly through a long prompt
OUTPUT_INTERVAL = 64  # of those saved among the output. Each replaces the last, but for one every MIN_INTERVAL
TOKENS_PER_SAVED_STATE, MIN_SAVED_STATES = 128, 16  # so that a small KV cache keeps the worker small


def state_pool(limits: Limits, tokens_per_block: int) -> StatePool | None:
    """Returns the pool of a model that has recurrent layers."""
    num_tokens = limits.num_blocks // len(limits.windows) * tokens_per_block
    enough_saved = max(MIN_SAVED_STATES, num_tokens // TOKENS_PER_SAVED_STATE)
    return StatePool(limits.num_states, limits.num_rows, enough_saved) if limits.num_states else None


class RecurrentStates:
    """Adds the states to each step. In a model without recurrent layers it adds nothing."""

    def __init__(self, cache: KvCache, *, saves: bool) -> None:
        self._pool, self._block_size, self._saves = cache.states, cache.tokens_per_block, saves
        self._output_interval = cache.num_blocks_for(OUTPUT_INTERVAL) * cache.tokens_per_block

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
            keep = self._within_prompt if start < len(sequence.request.job.prompt) else self._within_output
            for position, state in keep(pool, sequence, table, range(start, table.position)).items():
                if position == start:
                    pool.copies.append((table.current, state))
                else:
                    step.kept_states[first + position - start - 1] = state
        step.state_copies, pool.copies = pool.copies, []

    def _within_prompt(self, pool: StatePool, sequence: Sequence, table: StateTable, chunk: range) -> dict[int, int]:
        """Takes the states that are to be kept before some of a chunk's tokens, and returns them by position."""
        kept, last = {}, len(sequence.request.job.prompt) - 1
        if sequence.followers and last and last in chunk:
            kept[last] = table.for_followers = pool.take()
        for position in self._worth_saving(last, table.parting) if self._saves else ():
            if position in chunk and position > table.opened_at and position not in table.to_save and pool.num_to_lend:
                kept[position] = table.to_save[position] = pool.borrow(kept.get(position))
        return kept

    def _within_output(self, pool: StatePool, sequence: Sequence, table: StateTable, chunk: range) -> dict[int, int]:
        """Takes a state to keep before the chunk, once in each interval. A draft may have jumped over its start.

        It serves a next turn that lacks the output's last tokens, and a resume after the last blocks were evicted.
        """
        interval, request = self._output_interval, sequence.request
        is_due = chunk.start // interval > max(table.latest_position, len(request.job.prompt) - 1) // interval
        if not (is_due and self._saves and pool.num_to_lend) or request.search:
            return {}
        if table.latest:
            pool.supersede(table.latest, keeps=table.latest_position % MIN_INTERVAL < interval)
        table.latest, table.latest_position = None, chunk.start
        table.to_save[chunk.start] = state = pool.borrow()
        return {chunk.start: state}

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
