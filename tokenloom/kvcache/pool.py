"""The block pool: reference counts, and what becomes of a block that nobody holds.

Such a block is blank, or idle if the prefix tree still names it. Blank blocks go first, those used before ahead of
fresh ones, so that no page is touched without need. Idle blocks are evicted leaves first, then by priority, then
least recently used first.
"""

from collections import Counter
from collections.abc import Hashable
from itertools import count

from sortedcontainers import SortedList

from tokenloom.api.kv_events import (
    KVCacheCreatedData,
    KVCacheEventData,
    KVCacheEventDiffInt,
    KVCacheRemovedData,
    KVCacheStoredBlockData,
    KVCacheStoredData,
    KVCacheUpdatedData,
    UniqueToken,
)
from tokenloom.api.request import DEFAULT_RETENTION_PRIORITY
from tokenloom.kvcache.prefix_tree import Node, PrefixTree


class BlockPool:
    def __init__(self, num_blocks: int, record_events: bool = False) -> None:
        self.num_blocks = num_blocks
        self.tree = PrefixTree()
        self.events: list[KVCacheEventData] = [KVCacheCreatedData([num_blocks])] if record_events else []
        self._record_events = record_events
        self._holders: dict[int, int] = {}
        self._nodes: dict[int, Node] = {}
        self._blank: list[int] = []
        self._num_touched = 0
        self._idle: dict[int, tuple[bool, int, int, int]] = {}  # block: (has children, priority, last use, block)
        self._eviction_order = SortedList()
        self._deadlines: dict[int, float] = {}  # block: when its priority lapses
        self._lapse_order = SortedList()
        self._uses = count()
        self._now_s = 0.0

    @property
    def num_used(self) -> int:
        return len(self._holders)

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders)

    def is_idle(self, block: int) -> bool:
        return block in self._idle

    def is_indexed(self, block: int) -> bool:
        return block in self._nodes

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def allocate(self) -> int:
        if not self._blank and self._num_touched < self.num_blocks:
            self._blank.append(self._num_touched)
            self._num_touched += 1
        if not self._blank:
            self.forget(self._nodes[self._eviction_order[0][-1]])
        block = self._blank.pop()
        self._holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        if block in self._idle:
            self._leave_idle(block)
        self._holders[block] = self._holders.get(block, 0) + 1

    def release(self, block: int) -> None:
        if self._holders[block] > 1:
            self._holders[block] -= 1
            return
        del self._holders[block]
        if (node := self._nodes.get(block)) is None:
            self._blank.append(block)
            return
        self._rank(node, next(self._uses))
        if node.duration_s is not None:
            self._deadlines[block] = self._now_s + node.duration_s
            self._lapse_order.add((self._deadlines[block], block))

    def index(
        self,
        parent: Node | None,
        scope: Hashable,
        block: int,
        tokens: tuple[int, ...],
        priority: int,
        duration_s: float | None,
    ) -> Node:
        """Makes a held block reusable."""
        node = self._nodes[block] = self.tree.add(parent, scope, block, tokens)
        node.priority, node.duration_s = priority, duration_s
        if parent is not None:
            self._rerank(parent)
        if self._record_events:
            stored = KVCacheStoredBlockData(node.hash, [UniqueToken(token) for token in tokens], priority)
            last = self.events[-1] if self.events else None
            if parent and isinstance(last, KVCacheStoredData) and last.blocks[-1].block_hash == parent.hash:
                last.blocks.append(stored)
            else:
                self.events.append(KVCacheStoredData(parent.hash if parent else None, [stored]))
        return node

    def forget(self, node: Node) -> None:
        """Ends the reuse of a block and of all that follow it. Their holders keep them."""
        parent = node.parent
        removed = self.tree.remove(node)
        for each in removed:
            del self._nodes[each.block]
            if each.block in self._idle:
                self._leave_idle(each.block)
                self._blank.append(each.block)
        assert parent is not None
        self._rerank(parent)
        if self._record_events:
            self.events.append(KVCacheRemovedData([each.hash for each in removed]))

    def forget_block(self, block: int) -> None:
        if node := self._nodes.get(block):
            self.forget(node)

    def forget_all(self) -> None:
        for node in [node for root in self.tree.roots.values() for node in root.children]:
            self.forget(node)

    def set_priority(self, node: Node, priority: int, duration_s: float | None) -> None:
        if priority != node.priority and self._record_events:
            self.events.append(KVCacheUpdatedData(node.hash, KVCacheEventDiffInt(node.priority, priority)))
        node.priority, node.duration_s = priority, duration_s
        self._rerank(node)

    def set_time(self, now_s: float) -> None:
        self._now_s = now_s
        while self._deadlines and self._lapse_order[0][0] <= now_s:
            _, block = self._lapse_order.pop(0)
            del self._deadlines[block]
            self.set_priority(self._nodes[block], DEFAULT_RETENTION_PRIORITY, None)

    def audit(self, held: Counter[int]) -> None:
        """Checks every invariant, given how often each block appears in the live tables."""
        assert held == self._holders
        assert sorted([*self._holders, *self._idle, *self._blank]) == list(range(self._num_touched))
        assert self._num_touched <= self.num_blocks
        in_tree = [node for root in self.tree.roots.values() for node in root.subtree() if node is not root]
        assert {node.block: node for node in in_tree} == self._nodes and len(in_tree) == len(self._nodes)
        assert all(root.children for root in self.tree.roots.values())
        assert self._idle.keys() == self._nodes.keys() - self._holders.keys() >= self._deadlines.keys()
        assert sorted(self._idle.values()) == list(self._eviction_order)
        assert all(key[:2] == (bool(self._nodes[b].children), self._nodes[b].priority) for b, key in self._idle.items())

    def _rank(self, node: Node, last_use: int) -> None:
        self._idle[node.block] = key = bool(node.children), node.priority, last_use, node.block
        self._eviction_order.add(key)

    def _rerank(self, node: Node) -> None:
        if key := self._idle.get(node.block):
            self._eviction_order.remove(key)
            self._rank(node, key[2])

    def _leave_idle(self, block: int) -> None:
        self._eviction_order.remove(self._idle.pop(block))
        if block in self._deadlines:
            self._lapse_order.remove((self._deadlines.pop(block), block))
