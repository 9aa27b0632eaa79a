"""Gives sequences their blocks: prefix reuse, forks, copy-on-write and sliding windows.

Steps run in order on every rank, and a step makes its copies before anything else. A block can therefore be
handed on as soon as its last reader has been scheduled.
"""

from typing import NamedTuple

from tokenloom.api.config import KvCacheConfig
from tokenloom.api.stats import KvCacheMetrics, KvCacheStats
from tokenloom.kvcache.pool import BlockPool
from tokenloom.kvcache.prefix_tree import EVICTED, Node
from tokenloom.kvcache.scope import Scope
from tokenloom.kvcache.states import Prefix, StatePool, StateTable
from tokenloom.kvcache.table import BlockTable, GroupTable, Owner


class Match(NamedTuple):
    """The cached prefix of some tokens."""

    path: list[Node]  # the nodes that match in full
    partial: Node | None = None  # the next, if it matches in part
    num_partial: int = 0  # by how many tokens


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
        self._num_resets = 0

    def num_blocks_for(self, num_tokens: int) -> int:
        """Returns how many blocks these tokens take in one group."""
        return -(-num_tokens // self.tokens_per_block)

    def in_users_blocks(self, num_blocks: int) -> int:
        """Converts a count of the pool's blocks to the unit of configs and stats, in which a block has all layers."""
        return -(-num_blocks // len(self.windows))

    def new_table(self, owner: Owner) -> BlockTable:
        groups = [GroupTable(window) for window in self.windows]
        return BlockTable(owner, groups, self._num_resets, states=StateTable() if self.states else None)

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
        path, partial, num_partial = self._match(scope, tokens, len(tokens))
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
            child.states = self.states.share(
                own.current if own.position == num_tokens else own.for_followers, num_tokens
            )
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
        size = self.tokens_per_block
        for index in range(table.num_published, num_computed // size):
            table.node = self._offer(table, index, tuple(tokens[index * size : (index + 1) * size]))
            table.num_published = index + 1
        if self.states and (own := table.states):
            for position in [position for position in own.to_save if position <= num_computed]:
                prefix = self._offer_state(table, state := own.to_save.pop(position), tokens, position)
                self.states.give_back(state)
                if position == own.latest_position:
                    own.latest = prefix

    def slide(self, table: BlockTable, position: int) -> None:
        """Releases the blocks that no token from `position` on can see."""
        for group in table.groups:
            while group.window and group.num_dropped < self._num_outside(group.window, position):
                self.pool.release(group.blocks[group.num_dropped])
                group.num_dropped += 1

    def free(self, table: BlockTable, tokens: list[int], num_computed: int) -> None:
        """Ends a table, and leaves its first `num_computed` positions for reuse."""
        self.publish(table, tokens, num_computed)
        rest = tuple(tokens[table.num_published * self.tokens_per_block : num_computed])
        if rest and self._config.enable_partial_reuse:
            self._offer(table, table.num_published, rest)
        if self.states and table.states:
            if 0 < num_computed == table.states.position and (self._config.enable_partial_reuse or not rest):
                self._offer_state(table, table.states.current, tokens, num_computed)
            self.states.free(table.states)
        self._release_blocks(table)

    def distrust(self, table: BlockTable) -> None:
        """Withdraws from reuse everything that this table has read or written."""
        for group in table.groups:
            for block in group.blocks:
                self.pool.forget_block(block)

    def reset(self) -> None:
        """Forgets every cached prefix. Open tables keep their blocks, but none of them is offered for reuse."""
        self._num_resets += 1
        self.pool.forget_all()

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
        path, partial, num_partial = self._match(owner.scope, tokens, limit)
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
        path, partial, num_partial = self._walk_tree(owner.scope, tokens, limit)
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

    def _match(self, scope: Scope, tokens: list[int], limit: int) -> Match:
        """Returns the longest prefix of `tokens[:limit]` from which every group can go on."""
        match = self._walk_tree(scope, tokens, limit)
        # A narrow group may have lost some blocks. A sequence can go on only where its window covers none of those.
        length = shortest = 0
        for end, node in enumerate(match.path, 1):
            if EVICTED in node.blocks:
                window = self.windows[node.blocks.index(EVICTED)]
                assert window is not None
                shortest = max(shortest, end + self.num_blocks_for(window - 1))
            if end >= shortest:
                length = end
        if length < len(match.path) or (match.partial and EVICTED in match.partial.blocks):
            return Match(match.path[:length])
        return match

    def _walk_tree(self, scope: Scope, tokens: list[int], limit: int) -> Match:
        path: list[Node] = []
        node, size = self.pool.tree.roots.get(scope), self.tokens_per_block
        while node and len(path) * size < limit:
            node, length = node.closest_child(tuple(tokens[len(path) * size : min(limit, (len(path) + 1) * size)]))
            if node is None or length < size:
                return Match(path, node if self._config.enable_partial_reuse else None, length)
            path.append(node)
        return Match(path)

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

    def _offer(self, table: BlockTable, index: int, tokens: tuple[int, ...]) -> Node | None:
        """Offers the table's blocks at one index for reuse. Returns the node that has their tokens now, if any does."""
        pool, parent, scope = self.pool, table.node if index else None, table.owner.scope
        is_orphan = index and (parent is None or parent.removed)
        is_stale = table.epoch != self._num_resets
        if is_orphan or is_stale or index < table.groups[0].num_dropped or not self._config.enable_block_reuse:
            return None
        blocks = [group.blocks[index] if index >= group.num_dropped else EVICTED for group in table.groups]
        known = parent or pool.tree.roots.get(scope)
        twin, length = known.closest_child(tokens) if known and known.children else (None, 0)
        retention = table.owner.retention_at(index * self.tokens_per_block)
        if twin and length == len(tokens):  # another sequence has computed the same
            if table.owner.retention:
                pool.set_priority(twin, *retention)
            pool.touch(twin)
            if twin.tokens == tokens:
                pool.refill(twin, blocks)
            return twin
        if any(map(pool.is_indexed, blocks)):  # a fork has offered fewer of their tokens
            return None
        return pool.index(parent, scope, blocks, tokens, *retention)

    def _offer_state(self, table: BlockTable, state: int, tokens: list[int], position: int) -> Prefix | None:
        """Offers the state after so many tokens for reuse. Returns its prefix, if the tree has the blocks before it."""
        depth, node = position // self.tokens_per_block, table.node
        for _ in range(depth, table.num_published):
            node = node and node.parent
        if not depth:
            node = self.pool.tree.roots.get(table.owner.scope)
        if self.states is None or node is None or node.removed or table.epoch != self._num_resets:
            return None
        self.states.save(state, prefix := Prefix(node, tuple(tokens[depth * self.tokens_per_block : position])))
        return prefix
