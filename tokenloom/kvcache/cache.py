"""Sequences' block tables over the pool: prefix reuse, fork, copy-on-write and sliding windows.

Steps run in order on every rank, and a step makes its copies before anything else. A block can therefore be
handed on as soon as its last reader has been scheduled.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from tokenloom.api.config import KvCacheConfig
from tokenloom.api.request import DEFAULT_RETENTION_PRIORITY
from tokenloom.api.stats import KvCacheMetrics, KvCacheStats
from tokenloom.kvcache.pool import BlockPool
from tokenloom.kvcache.prefix_tree import Node
from tokenloom.messages.job import Retention


@dataclass(slots=True)
class Owner:
    """What the tables of one request have in common."""

    scope: Hashable = None
    retention: list[Retention] = field(default_factory=list)
    metrics: KvCacheMetrics = field(default_factory=KvCacheMetrics)

    def retention_at(self, position: int) -> tuple[int, float | None]:
        for rule in self.retention:
            if rule.start <= position < rule.end:
                return rule.priority, rule.duration_s
        return DEFAULT_RETENTION_PRIORITY, None


@dataclass(slots=True, eq=False)
class BlockTable:
    owner: Owner
    epoch: int
    blocks: list[int] = field(default_factory=list)
    num_dropped: int = 0  # leading blocks that have left the window, and are no longer held
    num_writable: int = 0  # writing below this position takes no `reserve`
    num_published: int = 0  # leading blocks that the prefix tree has been offered
    node: Node | None = None  # the last of those
    num_sent: int = 0  # leading blocks that the ranks know

    @property
    def held(self) -> list[int]:
        return self.blocks[self.num_dropped :]


class KvCache:
    def __init__(self, config: KvCacheConfig, num_blocks: int, window: int | None = None) -> None:
        """`window` is the widest of the layers' windows, if every layer has one."""
        self.pool = BlockPool(num_blocks, record_events=config.event_buffer_max_size > 0)
        self.tokens_per_block = config.tokens_per_block
        self.window = window
        self.copies: list[tuple[int, int]] = []  # (source, target), for the next step to make in order
        self._config = config
        self._totals = KvCacheMetrics()
        self._num_resets = 0

    def num_blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_block)

    def new_table(self, owner: Owner) -> BlockTable:
        return BlockTable(owner, self._num_resets)

    def open(self, owner: Owner, tokens: list[int], max_reused: int) -> tuple[BlockTable, int]:
        """A table that starts with the longest cached prefix of `tokens[:max_reused]`, and that prefix's length."""
        table, size = self.new_table(owner), self.tokens_per_block
        path, partial, num_partial = self._match(owner.scope, tokens, max_reused)
        num_reused = len(path) * size
        table.blocks = [node.block for node in path]
        table.num_published, table.node = len(path), path[-1] if path else None
        table.num_dropped = self._num_outside_window(num_reused)
        for i, node in enumerate(path[table.num_dropped :], table.num_dropped):
            self.pool.hold(node.block)
            if owner.retention:
                self.pool.set_priority(node, *owner.retention_at(i * size))
        if partial and self._claim_partial(table, partial):
            num_reused += num_partial
            self.slide(table, num_reused)
        for metrics in owner.metrics, self._totals:
            metrics.num_reused_blocks += len(table.blocks)
            metrics.num_missed_blocks += self.num_blocks_for(len(tokens)) - len(table.blocks)
        return table, num_reused

    def has_all(self, scope: Hashable, tokens: list[int]) -> bool:
        """Whether `open` would reuse every one of these tokens, given a free block for each."""
        path, partial, num_partial = self._match(scope, tokens, len(tokens))
        if partial and (self._config.copy_on_partial_reuse or self._can_take(partial)):
            return len(path) * self.tokens_per_block + num_partial == len(tokens)
        return len(path) * self.tokens_per_block == len(tokens)

    def fork(self, table: BlockTable, num_tokens: int) -> BlockTable:
        """A table that shares the first `num_tokens` positions."""
        child = BlockTable(table.owner, table.epoch, table.blocks[: self.num_blocks_for(num_tokens)], table.num_dropped)
        child.num_published, child.node = table.num_published, table.node
        while child.num_published > num_tokens // self.tokens_per_block:
            child.num_published -= 1
            if child.node and not child.node.removed:
                child.node = child.node.parent
        for block in child.held:
            self.pool.hold(block)
        table.num_writable = 0
        return child

    def reserve(self, table: BlockTable, start: int, end: int) -> bool:
        """Makes the positions from `start` to `end` writable, or changes nothing if blocks are short."""
        first, blocks, pool = start // self.tokens_per_block, table.blocks, self.pool
        num_new = max(0, self.num_blocks_for(end) - len(blocks))
        shared = first < len(blocks) and pool.is_shared(blocks[first])
        if num_new + shared > pool.num_free:
            return False
        copied = shared or (first < len(blocks) and pool.is_indexed(blocks[first]))
        if copied:
            pool.release(blocks[first])
            blocks[first] = self._copy(blocks[first])
            table.num_sent = min(table.num_sent, first)
        blocks += [pool.allocate() for _ in range(num_new)]
        table.num_writable = len(blocks) * self.tokens_per_block
        for metrics in table.owner.metrics, self._totals:
            metrics.num_total_allocated_blocks += num_new + copied
            metrics.num_new_allocated_blocks += num_new
        return True

    def publish(self, table: BlockTable, tokens: list[int], num_computed: int) -> None:
        """Offers the blocks that `num_computed` tokens fill for reuse."""
        size = self.tokens_per_block
        for index in range(table.num_published, num_computed // size):
            table.node = self._offer(table, index, tuple(tokens[index * size : (index + 1) * size]))
            table.num_published = index + 1

    def slide(self, table: BlockTable, position: int) -> None:
        """Lets go of the blocks that no token from `position` on can see."""
        while table.num_dropped < self._num_outside_window(position):
            self.pool.release(table.blocks[table.num_dropped])
            table.num_dropped += 1

    def free(self, table: BlockTable, tokens: list[int], num_computed: int) -> None:
        """Ends a table, and leaves its first `num_computed` positions for reuse."""
        self.publish(table, tokens, num_computed)
        rest = tuple(tokens[table.num_published * self.tokens_per_block : num_computed])
        if rest and self._config.enable_partial_reuse:
            self._offer(table, table.num_published, rest)
        for block in reversed(table.held):  # the tail is the first to be evicted, or reused as blank
            self.pool.release(block)
        table.blocks, table.num_dropped = [], 0

    def distrust(self, table: BlockTable) -> None:
        """Withdraws from reuse everything that this table has read or written."""
        for block in table.blocks:
            self.pool.forget_block(block)

    def reset(self) -> None:
        """Forgets every cached prefix. Open tables keep their blocks, but none of them is offered for reuse."""
        self._num_resets += 1
        self.pool.forget_all()

    def stats(self) -> KvCacheStats:
        pool, totals = self.pool, self._totals
        return KvCacheStats(
            max_num_blocks=pool.num_blocks,
            free_num_blocks=pool.num_free,
            used_num_blocks=pool.num_used,
            tokens_per_block=self.tokens_per_block,
            alloc_total_blocks=totals.num_total_allocated_blocks,
            alloc_new_blocks=totals.num_new_allocated_blocks,
            reused_blocks=totals.num_reused_blocks,
            missed_blocks=totals.num_missed_blocks,
            cache_hit_rate=totals.kv_cache_hit_rate,
        )

    def _num_outside_window(self, position: int) -> int:
        return max(0, position + 1 - self.window) // self.tokens_per_block if self.window else 0

    def _match(self, scope: Hashable, tokens: list[int], limit: int) -> tuple[list[Node], Node | None, int]:
        """The cached blocks that match in full, then one that matches in part and by how many tokens."""
        path: list[Node] = []
        node, size = self.pool.tree.roots.get(scope), self.tokens_per_block
        while node and len(path) * size < limit:
            node, length = node.closest_child(tuple(tokens[len(path) * size : min(limit, (len(path) + 1) * size)]))
            if node is None or length < size:
                return path, node if self._config.enable_partial_reuse else None, length
            path.append(node)
        return path, None, 0

    def _claim_partial(self, table: BlockTable, node: Node) -> bool:
        """Appends a private block with the node's content: a copy, or the block itself if copies are off."""
        if not self._config.copy_on_partial_reuse:
            if not self._can_take(node):
                return False
            self.pool.forget(node)  # now the next blank block
        elif not self.pool.num_free:
            return False
        table.blocks.append(self._copy(node.block))
        return True

    def _can_take(self, node: Node) -> bool:
        return not node.children and self.pool.is_idle(node.block)

    def _copy(self, source: int) -> int:
        target = self.pool.allocate()
        if target != source:  # an idle source can be evicted to make its own copy
            self.copies.append((source, target))
        return target

    def _offer(self, table: BlockTable, index: int, tokens: tuple[int, ...]) -> Node | None:
        """Returns the node that has these tokens after the table's last: its own block's, or an earlier twin."""
        parent, scope, block = table.node if index else None, table.owner.scope, table.blocks[index]
        is_orphan = index and (parent is None or parent.removed)
        if (
            is_orphan
            or table.epoch != self._num_resets
            or index < table.num_dropped
            or not self._config.enable_block_reuse
        ):
            return None
        known = parent or self.pool.tree.roots.get(scope)
        twin, length = known.closest_child(tokens) if known else (None, 0)
        retention = table.owner.retention_at(index * self.tokens_per_block)
        if twin and length == len(tokens):
            self.pool.hold(twin.block)  # which counts as a use
            if table.owner.retention:
                self.pool.set_priority(twin, *retention)
            self.pool.release(twin.block)
            return twin
        if self.pool.is_indexed(block):  # a fork has offered less of it
            return None
        return self.pool.index(parent, scope, block, tokens, *retention)
