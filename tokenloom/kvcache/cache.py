"""Gives sequences their blocks: those of a cached prefix or a fork, copies on write, and new ones within a window.

Steps run in order on every rank, and a step makes its copies before anything else. A block can therefore be
handed on as soon as its last reader has been scheduled.
"""

from tokenloom.api.config import KvCacheConfig
from tokenloom.api.stats import KvCacheMetrics, KvCacheStats
from tokenloom.kvcache.pool import BlockPool
from tokenloom.kvcache.prefix_tree import Node
from tokenloom.kvcache.reuse import Reuse
from tokenloom.kvcache.scope import Scope
from tokenloom.kvcache.states import StatePool, StateTable
from tokenloom.kvcache.table import BlockTable, GroupTable, Owner


class KvCache:
    """Opens, grows and frees block tables over one pool."""

    def __init__(
        self,
        config: KvCacheConfig,
        num_blocks: int,
        windows: tuple[int | None, ...] = (None,),
        states: StatePool | None = None,
    ) -> None:
        """Takes the window of each cache group, widest first, and the states of a model with recurrent layers."""
        self.states = states
        self.pool = BlockPool(num_blocks, windows, record_events=config.event_buffer_max_size > 0)
        self.tokens_per_block = config.tokens_per_block
        self.windows = windows
        self.copies: list[tuple[int, int]] = []  # (source, target), for the next step to make in order
        self._config = config
        self._totals = KvCacheMetrics()
        self._reuse = Reuse(config, self.pool, windows, states)

    def num_blocks_for(self, num_tokens: int) -> int:
        """Returns how many blocks these tokens take in one group."""
        return -(-num_tokens // self.tokens_per_block)

    def in_users_blocks(self, num_blocks: int) -> int:
        """Converts a count of the pool's blocks to the unit of configs and stats, in which a block has all layers."""
        return -(-num_blocks // len(self.windows))

    def new_table(self, owner: Owner) -> BlockTable:
        groups = [GroupTable(window) for window in self.windows]
        return BlockTable(owner, groups, self._reuse.epoch, states=StateTable() if self.states else None)

    def open(self, owner: Owner, tokens: list[int], max_reused: int) -> tuple[BlockTable, int]:
        """Returns a table that starts with the longest cached prefix of `tokens[:max_reused]`, and its length."""
        if self.states:
            table, num_reused = self._open_at_state(self.states, owner, tokens, max_reused)
        else:
            table, num_reused = self._open_blocks(owner, tokens, max_reused)
        for metrics in owner.metrics, self._totals:
            metrics.num_reused_blocks += table.num_blocks
            metrics.num_missed_blocks += self.num_blocks_for(len(tokens)) - table.num_blocks
        return table, num_reused

    def has_all(self, scope: Scope, tokens: list[int]) -> bool:
        """Whether `open` would reuse every one of these tokens, given a free block for each."""
        path, partial, num_partial = self._reuse.usable_prefix(scope, tokens, len(tokens))
        if partial and (self._config.copy_on_partial_reuse or self._can_take(partial)):
            return len(path) * self.tokens_per_block + num_partial == len(tokens)
        return len(path) * self.tokens_per_block == len(tokens)

    def fork(self, table: BlockTable, num_tokens: int) -> BlockTable:
        """Returns a table that shares the first `num_tokens` positions with this one.

        With recurrent layers, that must be where its current state is, or the one for its followers.
        """
        length = self.num_blocks_for(num_tokens)
        groups = [GroupTable(group.window, group.blocks[:length], group.num_dropped) for group in table.groups]
        child = BlockTable(table.owner, groups, table.epoch, num_published=table.num_published, node=table.node)
        while child.num_published > num_tokens // self.tokens_per_block:
            child.num_published -= 1
            if child.node and not child.node.removed:
                child.node = child.node.parent
        for block in child.held:
            self.pool.hold(block)
        if self.states and (own := table.states):
            state = own.current if own.position == num_tokens else own.for_followers
            child.states = self.states.share(state, num_tokens)
        table.num_writable = 0
        return child

    def reserve(self, table: BlockTable, start: int, end: int) -> bool:
        """Makes the positions from `start` to `end` writable. Returns False, with no change, if blocks are short."""
        pool, first, length = self.pool, start // self.tokens_per_block, table.num_blocks
        num_new = max(0, self.num_blocks_for(end) - length)
        is_begun = first < length  # the first block is there already
        num_shared = sum(pool.is_shared(group.blocks[first]) for group in table.groups) if is_begun else 0
        if num_new * len(table.groups) + num_shared > pool.num_free:
            return False
        has_copied = is_begun and self._copy_on_write(table, first)
        for group in table.groups:
            for _ in range(num_new):
                group.blocks.append(pool.allocate())
        table.num_writable = (length + num_new) * self.tokens_per_block
        for metrics in table.owner.metrics, self._totals:
            metrics.num_total_allocated_blocks += num_new + has_copied
            metrics.num_new_allocated_blocks += num_new
        return True

    def publish(self, table: BlockTable, tokens: list[int], num_computed: int) -> None:
        """Offers the blocks that `num_computed` tokens fill for reuse, and the states that were kept among them."""
        self._reuse.publish(table, tokens, num_computed)

    def slide(self, table: BlockTable, position: int) -> None:
        """Releases the blocks that no token from `position` on can see."""
        for group in table.groups:
            while group.window and group.num_dropped < self._num_outside(group.window, position):
                self.pool.release(group.blocks[group.num_dropped])
                group.num_dropped += 1

    def free(self, table: BlockTable, tokens: list[int], num_computed: int, *, is_sound: bool = True) -> None:
        """Ends a table, and leaves its first `num_computed` positions for reuse.

        If it is not sound, as after a NaN, everything that it has read or written is withdrawn from reuse instead.
        """
        if is_sound:
            self._reuse.publish_to_end(table, tokens, num_computed)
        else:
            for group in table.groups:
                for block in group.blocks:
                    self.pool.forget_block(block)
        if self.states and table.states:
            self.states.free(table.states)
        self._release_blocks(table)

    def reset(self) -> None:
        """Forgets every cached prefix. Open tables keep their blocks, but none of them is offered for reuse."""
        self._reuse.reset()

    @property
    def is_all_free(self) -> bool:
        """Whether no table holds a block or a recurrent state."""
        return not self.pool.num_used and not (self.states and self.states.num_used)

    def stats(self) -> KvCacheStats:
        totals = self._totals
        num_blocks, num_used = self.in_users_blocks(self.pool.num_blocks), self.in_users_blocks(self.pool.num_used)
        return KvCacheStats(
            max_num_blocks=num_blocks,
            free_num_blocks=num_blocks - num_used,
            used_num_blocks=num_used,
            tokens_per_block=self.tokens_per_block,
            alloc_total_blocks=totals.num_total_allocated_blocks,
            alloc_new_blocks=totals.num_new_allocated_blocks,
            reused_blocks=totals.num_reused_blocks,
            missed_blocks=totals.num_missed_blocks,
            cache_hit_rate=totals.kv_cache_hit_rate,
        )

    def _open_blocks(self, owner: Owner, tokens: list[int], limit: int) -> tuple[BlockTable, int]:
        """Returns a table with the blocks of the longest cached prefix of `tokens[:limit]`, and its length."""
        table, size = self.new_table(owner), self.tokens_per_block
        path, partial, num_partial = self._reuse.usable_prefix(owner.scope, tokens, limit)
        num_reused = len(path) * size
        table.num_published, table.node = len(path), path[-1] if path else None
        for number, group in enumerate(table.groups):
            group.blocks = [node.blocks[number] for node in path]
            group.num_dropped = self._num_outside(group.window, num_reused)
            for block in group.held:
                self.pool.hold(block)
        if owner.retention:
            for index in range(table.groups[0].num_dropped, len(path)):
                self.pool.set_priority(path[index], *owner.retention_at(index * size))
        if partial and self._claim_partial(table, partial):
            num_reused += num_partial
            self.slide(table, num_reused)
        return table, num_reused

    def _open_at_state(self, states: StatePool, owner: Owner, tokens: list[int], limit: int) -> tuple[BlockTable, int]:
        """Does as `_open_blocks`, for the longest prefix that has both its blocks and a saved state."""
        size, root = self.tokens_per_block, self.pool.tree.roots.get(owner.scope)
        path, partial, num_partial = self._reuse.longest_prefix(owner.scope, tokens, limit)
        cached = tokens[: len(path) * size + (num_partial if partial else 0)]
        for position, state in states.saved_along([root, *path], cached, size) if root else ():
            table, num_reused = self._open_blocks(owner, tokens, position)
            if num_reused == position:
                table.states = states.share(state, position)
                break
            self._release_blocks(table)  # a window has lost some, or a part of one cannot be claimed
        else:
            table, num_reused = self.new_table(owner), 0
        assert table.states is not None
        table.states.parting = len(path) * size
        return table, num_reused

    def _release_blocks(self, table: BlockTable) -> None:
        # The widest group's tail goes first. The narrower groups' windows are of no use once that has been evicted.
        for group in table.groups:
            for block in reversed(group.held):
                self.pool.release(block)
            group.blocks, group.num_dropped = [], 0

    def _num_outside(self, window: int | None, position: int) -> int:
        """Returns how many leading blocks lie wholly outside the window of the token at this position."""
        return max(0, position + 1 - window) // self.tokens_per_block if window else 0

    def _claim_partial(self, table: BlockTable, node: Node) -> bool:
        """Appends private blocks with the node's content, if it can: copies, or the node's own if copies are off."""
        pool, blocks = self.pool, list(node.blocks)
        if self._config.copy_on_partial_reuse:
            if pool.num_free < len(blocks):
                return False
            # Room for one copy may be made by evicting this very node, so the blocks that wait their turn are held.
            for block in blocks[1:]:
                pool.hold(block)
            for number, block in enumerate(blocks):
                if number:
                    pool.release(block)
                blocks[number] = self._copy(block)
        elif self._can_take(node):
            for block in blocks:
                pool.hold(block)
            pool.forget(node)
        else:
            return False
        for group, block in zip(table.groups, blocks, strict=True):
            group.blocks.append(block)
        return True

    def _can_take(self, node: Node) -> bool:
        """Whether a table may take the node's blocks as its own, since no table and no longer prefix needs them."""
        return not node.children and all(map(self.pool.is_idle, node.blocks))

    def _copy_on_write(self, table: BlockTable, index: int) -> bool:
        """Replaces those of the table's blocks at one index that others may read. Returns whether there were any."""
        pool, has_copied = self.pool, False
        for group in table.groups:
            if pool.is_shared(block := group.blocks[index]) or pool.is_indexed(block):
                pool.release(block)
                group.blocks[index], has_copied = self._copy(block), True
                group.num_sent = min(group.num_sent, index)
        return has_copied

    def _copy(self, source: int) -> int:
        target = self.pool.allocate()
        if target != source:  # an idle source can be evicted to make its own copy
            self.copies.append((source, target))
        return target
