"""The block pool: reference counts, and what becomes of a block that nobody holds.

Such a block is blank, or idle if the prefix tree still names it. Blank blocks go first, those used before ahead of
fresh ones, so that no page is touched without need. Idle blocks are evicted leaves first, then by priority, then
least recently used first.

A node of the tree has a block for each cache group, and lasts as long as those of the widest groups. A narrower group's
block can be evicted on its own, since a longer prefix can be reused without it. That is how a sequence which holds the
only leaves gets back the blocks behind its window.
"""

from collections import Counter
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
from tokenloom.kvcache.prefix_tree import EVICTED, Node, PrefixTree
from tokenloom.kvcache.scope import Scope


class BlockPool:
    """Hands out block numbers to all cache groups, and keeps unheld blocks for reuse until their room is needed."""

    def __init__(self, num_blocks: int, windows: tuple[int | None, ...], record_events: bool = False) -> None:
        self.num_blocks = num_blocks
        self.tree = PrefixTree(has_hashes=record_events)
        created = KVCacheCreatedData([num_blocks // len(windows)])  # users count blocks of all layers
        self.events: list[KVCacheEventData] = [created] if record_events else []
        self._record_events = record_events
        self._num_widest_groups = windows.count(windows[0])
        self._holders: dict[int, int] = {}  # block: how many tables hold it
        self._nodes: dict[int, Node] = {}  # block: the node that names it
        self._blank: list[int] = []
        self._num_touched = 0  # the blocks from this number on have never been used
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

    def take_events(self) -> list[KVCacheEventData]:
        events, self.events = self.events, []
        return events

    def allocate(self) -> int:
        """Returns a block with one holder, evicting an idle one if need be. The caller has checked `num_free`."""
        if not self._blank and self._num_touched < self.num_blocks:
            self._blank.append(self._num_touched)
            self._num_touched += 1
        if not self._blank:
            self._evict(self._eviction_order[0][-1])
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
        self._enter_idle(block, next(self._uses))
        if node.duration_s is not None and block == node.blocks[0]:  # a narrower group lets go while it is in use
            self._deadlines[block] = self._now_s + node.duration_s
            self._lapse_order.add((self._deadlines[block], block))

    def index(
        self,
        parent: Node | None,
        scope: Scope,
        blocks: list[int],
        tokens: tuple[int, ...],
        priority: int,
        duration_s: float | None,
    ) -> Node:
        """Makes held blocks, one for each group, reusable as a new node of the tree."""
        node = self.tree.add(parent, scope, tuple(blocks), tokens)
        for block in blocks:
            if block != EVICTED:
                self._nodes[block] = node
        node.priority, node.duration_s = priority, duration_s
        if parent is not None:
            self._reorder(parent)
        if self._record_events:
            stored = KVCacheStoredBlockData(node.hash, list(map(UniqueToken, tokens)), priority, scope.lora_id)
            last = self.events[-1] if self.events else None
            if parent and isinstance(last, KVCacheStoredData) and last.blocks[-1].block_hash == parent.hash:
                last.blocks.append(stored)
            else:
                self.events.append(KVCacheStoredData(parent.hash if parent else None, [stored], scope.salt_hash))
        return node

    def refill(self, node: Node, blocks: list[int]) -> None:
        """Replaces the blocks that a node has lost with held ones that have the same content."""
        for number, block in enumerate(blocks):
            if node.blocks[number] == EVICTED and block != EVICTED and block not in self._nodes:
                node.set_block(number, block)
                self._nodes[block] = node

    def touch(self, node: Node) -> None:
        """Counts as a use of the node's blocks, which puts off their eviction."""
        for block in node.blocks:
            if block in self._idle:
                self.hold(block)
                self.release(block)

    def forget(self, node: Node) -> None:
        """Ends the reuse of a node and of all that follow it. Tables that hold their blocks keep them."""
        parent = node.parent
        removed = self.tree.remove(node)
        for each in removed:
            for block in _present(each):
                self._unindex(block)
        assert parent is not None
        self._reorder(parent)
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
        self._reorder(node)

    def set_time(self, now_s: float) -> None:
        """Moves the pool's clock on, and gives the default priority back to blocks whose own has lapsed."""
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
        named = [(block, node) for node in in_tree for block in _present(node)]
        assert dict(named) == self._nodes and len(named) == len(self._nodes)
        assert all(EVICTED not in node.blocks[: self._num_widest_groups] for node in in_tree)
        assert all(root.children for root in self.tree.roots.values())
        assert self._idle.keys() == self._nodes.keys() - self._holders.keys() >= self._deadlines.keys()
        assert sorted(self._idle.values()) == list(self._eviction_order)
        assert all(key == self._eviction_key(block, key[2]) for block, key in self._idle.items())

    def _evict(self, block: int) -> None:
        node = self._nodes[block]
        if (number := node.blocks.index(block)) < self._num_widest_groups:
            self.forget(node)
        else:
            node.set_block(number, EVICTED)
            self._unindex(block)

    def _unindex(self, block: int) -> None:
        del self._nodes[block]
        if block in self._idle:
            self._leave_idle(block)
            self._blank.append(block)

    def _eviction_key(self, block: int, last_use: int) -> tuple[bool, int, int, int]:
        node = self._nodes[block]
        return bool(node.children), node.priority, last_use, block

    def _enter_idle(self, block: int, last_use: int) -> None:
        self._idle[block] = key = self._eviction_key(block, last_use)
        self._eviction_order.add(key)

    def _reorder(self, node: Node) -> None:
        """Moves the node's idle blocks in the eviction order, after a change of its priority or its children."""
        for block in node.blocks:
            if key := self._idle.get(block):
                self._eviction_order.remove(key)
                self._enter_idle(block, key[2])

    def _leave_idle(self, block: int) -> None:
        self._eviction_order.remove(self._idle.pop(block))
        if block in self._deadlines:
            self._lapse_order.remove((self._deadlines.pop(block), block))


def _present(node: Node) -> list[int]:
    return [block for block in node.blocks if block != EVICTED]
