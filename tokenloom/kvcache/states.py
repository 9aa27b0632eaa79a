"""The pool of recurrent states: who holds which, and which are saved for reuse.

A state sums up all the tokens before it, in every recurrent layer. It cannot be cut back, so a sequence can go on only
from a position at which one was kept. Like blocks, states are shared until someone writes, and a step makes its copies
before anything else.

Taking a state never fails. The pool has one for each row, and only the rest are lent for drafts and for saving.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from tokenloom.api.request import DEFAULT_RETENTION_PRIORITY
from tokenloom.kvcache.prefix_tree import Node
from tokenloom.messages.sentinels import NO_STATE

NUM_CONSIDERED = 32  # of the least recently used states, for one eviction


class Prefix(NamedTuple):
    """The tokens that a saved state has taken in: those of a path of the prefix tree, and then less than a block."""

    node: Node
    tail: tuple[int, ...]

    @property
    def is_cached(self) -> bool:
        """Whether the tree has the blocks of all these tokens, without which the state is of no use."""
        return not self.node.removed and (not self.tail or self.node.closest_child(self.tail)[1] == len(self.tail))


@dataclass(slots=True, eq=False)
class StateTable:
    """The states that one sequence holds."""

    current: int = NO_STATE  # none before its first step
    position: int = 0  # how many tokens `current` has taken in, once the steps in flight have run
    for_followers: int = NO_STATE  # from before the prompt's last token, while other sequences wait to start there
    to_save: dict[int, int] = field(default_factory=dict)  # by position, while a step in flight computes them
    guessed: list[int] = field(default_factory=list)  # after each token of a draft in flight
    opened_at: int = 0  # the position that it started from
    parting: int = 0  # where its tokens then left the prefix tree
    latest: Prefix | None = None  # of the last state that it has saved among its output
    latest_position: int = 0  # and where that is, or will be

    @property
    def held(self) -> list[int]:
        own = (state for state in (self.current, self.for_followers) if state != NO_STATE)
        return [*own, *self.to_save.values(), *self.guessed]


class StatePool:
    """Hands out the numbers of states, and keeps saved ones until their room is needed."""

    def __init__(self, num_states: int, num_rows: int, enough_saved: int) -> None:
        """With `enough_saved` states kept for reuse, it evicts one sooner than touch more memory."""
        self.num_states, self._enough_saved = num_states, enough_saved
        self.num_to_lend = num_states - num_rows
        self.copies: list[tuple[int, int]] = []  # (source, target), for the next step to make in order
        self._holders = Counter[int]()
        self._blank: list[int] = []
        self._num_touched = 0  # the states from this number on have never been used
        self._prefixes = OrderedDict[int, Prefix]()  # of the saved states, the first to be evicted first
        self._by_node: dict[Node, dict[tuple[int, ...], int]] = {}  # the same, by node and tail

    @property
    def num_used(self) -> int:
        return len(self._holders)

    def take(self) -> int:
        """Returns a state with one holder, on the account of a row."""
        if not self._blank:
            self._make_blank()
        state = self._blank.pop()
        self._holders[state] = 1
        return state

    def borrow(self, state: int | None = None) -> int:
        """Returns a new state, or holds a given one, on no row's account. The caller has checked `num_to_lend`."""
        self.num_to_lend -= 1
        if state is None:
            return self.take()
        self._holders[state] += 1
        return state

    def give_back(self, state: int) -> None:
        self.num_to_lend += 1
        self.release(state)

    def share(self, state: int, position: int) -> StateTable:
        """Returns a table that goes on from a state which is saved, or which another sequence holds."""
        if state != NO_STATE:
            self._holders[state] += 1
        return StateTable(state, position, opened_at=position, latest_position=position)

    def release(self, state: int) -> None:
        if state == NO_STATE:
            return
        self._holders[state] -= 1
        if not self._holders[state]:
            del self._holders[state]
            if state not in self._prefixes:
                self._blank.append(state)

    def make_writable(self, table: StateTable) -> None:
        """Gives the table a current state that nobody else may read."""
        source = table.current
        if self._holders[source] == 1 and source not in self._prefixes:
            return
        if prefix := self._prefixes.get(source):  # a sequence's end, which has a tail, is seldom gone on from twice
            self._prefixes.move_to_end(source, last=not prefix.tail)
        self.release(source)
        table.current = self.take()
        if source not in (NO_STATE, table.current):  # an idle source can be evicted to make its own copy
            self.copies.append((source, table.current))

    def keep_guess(self, table: StateTable) -> None:
        """Moves the table on by the first token of its draft."""
        self.give_back(table.current)
        table.current, table.position = table.guessed.pop(0), table.position + 1

    def drop_guesses(self, table: StateTable) -> None:
        while table.guessed:
            self.give_back(table.guessed.pop())

    def drop_followers(self, table: StateTable) -> None:
        self.release(table.for_followers)
        table.for_followers = NO_STATE

    def free(self, table: StateTable) -> None:
        """Lets go of all that a table holds."""
        self.drop_guesses(table)
        self.drop_followers(table)
        while table.to_save:
            self.give_back(table.to_save.popitem()[1])
        self.release(table.current)
        table.current = NO_STATE

    def save(self, state: int, prefix: Prefix) -> None:
        """Makes a held state reusable. It replaces any other of the same prefix, which may have been a NaN's."""
        if state in self._prefixes:
            return
        if (older := self._find(prefix)) is not None:
            self._forget(older)
        self._prefixes[state] = prefix
        self._by_node.setdefault(prefix.node, {})[prefix.tail] = state

    def supersede(self, prefix: Prefix, *, keeps: bool) -> None:
        """Forgets a saved state in favour of a later one, or `keeps` it until any other needs its room."""
        if (state := self._find(prefix)) is None:
            return
        if keeps:
            self._prefixes.move_to_end(state, last=False)
        else:
            self._forget(state)

    def saved_along(self, nodes: list[Node], tokens: list[int], block_size: int) -> Iterator[tuple[int, int]]:
        """Yields the position and number of each saved state of a prefix of `tokens`, the longest first.

        `nodes` are a root and the path that the tokens take from it.
        """
        for depth, node in reversed(list(enumerate(nodes))):
            start, saved = depth * block_size, self._by_node.get(node, {})
            for tail in sorted(saved, key=len, reverse=True):
                if tuple(tokens[start : start + len(tail)]) == tail:
                    yield start + len(tail), saved[tail]

    def audit(self, tables: list[StateTable], num_rows: int) -> None:
        """Checks every invariant, given the live tables."""
        assert Counter(state for table in tables for state in table.held) == self._holders
        assert sorted([*self._holders.keys() | self._prefixes.keys(), *self._blank]) == list(range(self._num_touched))
        assert self._num_touched <= self.num_states
        num_lent = sum(len(table.to_save) + len(table.guessed) for table in tables)
        assert 0 <= self.num_to_lend == self.num_states - num_rows - num_lent
        by_state = {state: (node, tail) for node, saved in self._by_node.items() for tail, state in saved.items()}
        assert by_state == self._prefixes and all(self._by_node.values())

    def _make_blank(self) -> None:
        """Frees a saved state that is of no more use, or else touches a fresh one, or else evicts."""
        least = self._least_worth(NUM_CONSIDERED)
        has_room = self._num_touched < self.num_states and len(self._prefixes) < self._enough_saved
        if least is None or (has_room and self._prefixes[least].is_cached):
            self._blank.append(self._num_touched)
            self._num_touched += 1
            return
        if self._worth(least) > DEFAULT_RETENTION_PRIORITY:  # the oldest were all to be retained
            least = self._least_worth(None)
        assert least is not None
        self._forget(least)

    def _least_worth(self, count: int | None) -> int | None:
        """Returns the state to evict among the first so many that nobody holds."""
        idle = (state for state in self._prefixes if state not in self._holders)
        return min(islice(idle, count), key=self._worth, default=None)

    def _worth(self, state: int) -> int:
        prefix = self._prefixes[state]
        return prefix.node.priority if prefix.is_cached else -1

    def _find(self, prefix: Prefix) -> int | None:
        return self._by_node.get(prefix.node, {}).get(prefix.tail)

    def _forget(self, state: int) -> None:
        node, tail = self._prefixes.pop(state)
        del self._by_node[node][tail]
        if not self._by_node[node]:
            del self._by_node[node]
        if state not in self._holders:
            self._blank.append(state)
