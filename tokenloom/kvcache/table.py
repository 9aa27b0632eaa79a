"""Block tables: which blocks of the pool hold a sequence's positions, in each cache group."""

from dataclasses import dataclass, field

from tokenloom.api.request import DEFAULT_RETENTION_PRIORITY
from tokenloom.api.stats import KvCacheMetrics
from tokenloom.kvcache.prefix_tree import Node
from tokenloom.kvcache.scope import Scope
from tokenloom.kvcache.states import StateTable
from tokenloom.messages.job import Retention
from tokenloom.messages.step import NewBlocks


@dataclass(slots=True)
class Owner:
    """Holds the scope, retention and metrics that one request's block tables share."""

    scope: Scope = field(default_factory=Scope)  # only tables of one scope reuse each other's blocks
    retention: list[Retention] = field(default_factory=list)
    metrics: KvCacheMetrics = field(default_factory=KvCacheMetrics)

    def retention_at(self, position: int) -> tuple[int, float | None]:
        """Returns the priority that the request gives to the block at this position, and for how many seconds."""
        for rule in self.retention:
            if rule.start <= position < rule.end:
                return rule.priority, rule.duration_s
        return DEFAULT_RETENTION_PRIORITY, None


@dataclass(slots=True, eq=False)
class GroupTable:
    """A sequence's blocks in one cache group, in the order of their positions."""

    window: int | None
    blocks: list[int] = field(default_factory=list)
    num_dropped: int = 0  # leading blocks that have left the window, and are no longer held
    num_sent: int = 0  # leading blocks that the ranks know

    @property
    def held(self) -> list[int]:
        return self.blocks[self.num_dropped :]


@dataclass(slots=True, eq=False)
class BlockTable:
    """A sequence's blocks in all cache groups. The groups grow together, and each drops blocks by its own window."""

    owner: Owner
    groups: list[GroupTable]
    epoch: int  # how often the cache had been reset when the table was opened
    num_writable: int = 0  # positions below this can be written without a call of `reserve`
    num_published: int = 0  # leading blocks that the prefix tree has been offered
    node: Node | None = None  # the tree's node for the last of those
    states: StateTable | None = None  # in a model with recurrent layers

    @property
    def num_blocks(self) -> int:
        """The length of each group's list, dropped blocks included."""
        return len(self.groups[0].blocks)

    @property
    def held(self) -> list[int]:
        return [block for group in self.groups for block in group.held]

    def take_unsent(self, row: int) -> list[NewBlocks]:
        """Returns the blocks that the ranks do not yet have in this row of their tables, and counts them as sent."""
        unsent = []
        for number, group in enumerate(self.groups):
            if (first := max(group.num_sent, group.num_dropped)) < len(group.blocks):
                unsent.append(NewBlocks(number, row, first, group.blocks[first:]))
                group.num_sent = len(group.blocks)
        return unsent
