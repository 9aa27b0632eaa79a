"""The index of reusable blocks: a tree with a node for each block's worth of tokens, whose path spells its prefix.

Lookups compare tokens, never hashes, so a false hit is impossible. Hashes exist for cache events only.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from tokenloom.api.kv_events import hash_block
from tokenloom.api.request import DEFAULT_RETENTION_PRIORITY
from tokenloom.kvcache.scope import Scope

EVICTED = -1  # in place of a block that a node has lost

_by_tokens = attrgetter("tokens")


@dataclass(slots=True, eq=False)
class Node:
    """Some tokens that follow those of its parent, and the blocks that hold their keys and values."""

    blocks: tuple[int, ...]  # by cache group; none in a root. Lists would add to the garbage collector's work
    tokens: tuple[int, ...]  # fewer than a block holds, if a sequence ended in it
    hash: int
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)  # sorted by tokens
    scope: Scope | None = None  # of a root
    removed: bool = False
    priority: int = DEFAULT_RETENTION_PRIORITY
    duration_s: float | None = None  # how long the priority outlasts the block's last use

    def closest_child(self, tokens: tuple[int, ...]) -> tuple["Node | None", int]:
        """Returns the child that starts with the most of these tokens, and with how many."""
        at = bisect_left(self.children, tokens, key=_by_tokens)
        best, longest = None, 0
        for child in reversed(self.children[max(0, at - 1) : at + 1]):  # in sorted order it is a neighbour
            if child.tokens == tokens:
                return child, len(tokens)
            pairs = list(zip(child.tokens, tokens, strict=False))
            length = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
            if length > longest:
                best, longest = child, length
        return best, longest

    def set_block(self, group: int, block: int) -> None:
        self.blocks = (*self.blocks[:group], block, *self.blocks[group + 1 :])

    def subtree(self) -> Iterator["Node"]:
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack += node.children


class PrefixTree:
    """Holds a root for each scope, so that scopes share nothing."""

    def __init__(self, has_hashes: bool) -> None:
        """Without `has_hashes` every hash is 0, which spares a step the hashing that only events need."""
        self._has_hashes = has_hashes
        self.roots: dict[Scope, Node] = {}

    def add(self, parent: Node | None, scope: Scope, blocks: tuple[int, ...], tokens: tuple[int, ...]) -> Node:
        if (parent := parent or self.roots.get(scope)) is None:
            parent = self.roots[scope] = Node((), (), scope.root_hash if self._has_hashes else 0, scope=scope)
        node = Node(blocks, tokens, hash_block(parent.hash, tokens) if self._has_hashes else 0, parent)
        insort(parent.children, node, key=_by_tokens)
        return node

    def remove(self, node: Node) -> list[Node]:
        """Takes out a node and all below it, and returns them."""
        parent = node.parent
        assert parent is not None
        del parent.children[bisect_left(parent.children, node.tokens, key=_by_tokens)]
        if parent.scope is not None and not parent.children:
            del self.roots[parent.scope]
            parent.removed = True
        removed = list(node.subtree())
        for each in removed:
            each.removed, each.parent, each.children = True, None, []
        return removed
