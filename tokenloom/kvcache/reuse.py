"""Prefix reuse: offers a table's computed blocks and states to the prefix tree, and finds them there again."""

import math
from typing import NamedTuple

from tokenloom.api.config import KvCacheConfig
from tokenloom.kvcache.pool import BlockPool
from tokenloom.kvcache.prefix_tree import EVICTED, Node
from tokenloom.kvcache.scope import Scope
from tokenloom.kvcache.states import Prefix, StatePool
from tokenloom.kvcache.table import BlockTable


class Match(NamedTuple):
    """The cached prefix of some tokens."""

    path: list[Node]  # the nodes that match in full
    partial: Node | None = None  # the next, if it matches in part
    num_partial: int = 0  # by how many tokens


class Reuse:
    """Decides what enters the prefix tree, and which of its nodes a new sequence can start from."""

    def __init__(
        self, config: KvCacheConfig, pool: BlockPool, windows: tuple[int | None, ...], states: StatePool | None
    ) -> None:
        self._config, self._pool, self._windows, self._states = config, pool, windows, states
        self._tokens_per_block = config.tokens_per_block
        self.epoch = 0  # the number of resets so far. A table from an earlier epoch offers nothing

    def reset(self) -> None:
        self.epoch += 1
        self._pool.forget_all()

    def longest_prefix(self, scope: Scope, tokens: list[int], limit: int) -> Match:
        """Returns the longest prefix of `tokens[:limit]` that is in the tree, even if a group has lost its blocks."""
        path: list[Node] = []
        node, size = self._pool.tree.roots.get(scope), self._tokens_per_block
        while node and len(path) * size < limit:
            node, length = node.closest_child(tuple(tokens[len(path) * size : min(limit, (len(path) + 1) * size)]))
            if node is None or length < size:
                return Match(path, node if self._config.enable_partial_reuse else None, length)
            path.append(node)
        return Match(path)

    def usable_prefix(self, scope: Scope, tokens: list[int], limit: int) -> Match:
        """Returns the longest prefix of `tokens[:limit]` from which every group can go on."""
        match = self.longest_prefix(scope, tokens, limit)
        # A narrow group may have lost some blocks. A sequence can go on only where its window covers none of those.
        length = shortest = 0
        for end, node in enumerate(match.path, 1):
            if EVICTED in node.blocks:
                window = self._windows[node.blocks.index(EVICTED)]
                assert window is not None
                shortest = max(shortest, end + math.ceil((window - 1) / self._tokens_per_block))
            if end >= shortest:
                length = end
        if length < len(match.path) or (match.partial and EVICTED in match.partial.blocks):
            return Match(match.path[:length])
        return match

    def publish(self, table: BlockTable, tokens: list[int], num_computed: int) -> None:
        """Offers the blocks that `num_computed` tokens fill for reuse, and the states that were kept among them."""
        size = self._tokens_per_block
        for index in range(table.num_published, num_computed // size):
            table.node = self._offer(table, index, tuple(tokens[index * size : (index + 1) * size]))
            table.num_published = index + 1
        if self._states and (own := table.states):
            for position in [position for position in own.to_save if position <= num_computed]:
                prefix = self._offer_state(table, state := own.to_save.pop(position), tokens, position)
                self._states.give_back(state)
                if position == own.latest_position:
                    own.latest = prefix

    def publish_to_end(self, table: BlockTable, tokens: list[int], num_computed: int) -> None:
        """Does as `publish` for a table that ends here, so that it also offers its last block and its current state."""
        self.publish(table, tokens, num_computed)
        rest = tuple(tokens[table.num_published * self._tokens_per_block : num_computed])
        if rest and not self._config.enable_partial_reuse:
            return
        if rest:
            self._offer(table, table.num_published, rest)
        if table.states and 0 < num_computed == table.states.position:
            self._offer_state(table, table.states.current, tokens, num_computed)

    def _offer(self, table: BlockTable, index: int, tokens: tuple[int, ...]) -> Node | None:
        """Offers the table's blocks at one index for reuse. Returns the node that has their tokens now, if any does."""
        pool, parent, scope = self._pool, table.node if index else None, table.owner.scope
        is_orphan = index and (parent is None or parent.removed)
        is_stale = table.epoch != self.epoch
        if is_orphan or is_stale or index < table.groups[0].num_dropped or not self._config.enable_block_reuse:
            return None
        blocks = [group.blocks[index] if index >= group.num_dropped else EVICTED for group in table.groups]
        known = parent or pool.tree.roots.get(scope)
        twin, length = known.closest_child(tokens) if known and known.children else (None, 0)
        retention = table.owner.retention_at(index * self._tokens_per_block)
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
        depth, node = position // self._tokens_per_block, table.node
        for _ in range(depth, table.num_published):
            node = node and node.parent
        if not depth:
            node = self._pool.tree.roots.get(table.owner.scope)
        if self._states is None or node is None or node.removed or table.epoch != self.epoch:
            return None
        self._states.save(state, prefix := Prefix(node, tuple(tokens[depth * self._tokens_per_block : position])))
        return prefix
