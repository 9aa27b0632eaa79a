"""The pool of recurrent states: who holds which, and which are saved for reuse.

A state sums up all the tokens before it, in every recurrent layer. It cannot be cut back, so a sequence can go on only
from a position at which one was kept. Like blocks, states are shared until someone writes, and a step makes its copies
before anything else.

Taking a state never fails. The pool has one for each row, and only the rest are lent for drafts and for saving.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom.kvcache.prefix_tree import Node
from tokenloom.messages.sentinels import NO_STATE


class Prefix(NamedTuple):
    """The tokens that a saved state has taken in: those of a path of the prefix tree, and then less than a block."""

    node: Node
    tail: tuple[int, ...]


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

    @property
    def held(self) -> list[int]:
        own = (state for state in (self.current, self.for_followers) if state != NO_STATE)
        return [*own, *self.to_save.values(), *self.guessed]


class StatePool:
    """Hands out the numbers of states, and keeps saved ones until their room is needed."""

    def __init__(self, num_states: int, num_rows: int) -> None:
        self.num_states = num_states
        self.num_to_lend = num_states - num_rows
        self.copies: list[tuple[int, int]] = []  # (source, target), for the next step to make in order
        self._holders = Counter[int]()
        self._blank: list[int] = []
        self._num_touched = 0  # the states from this number on have never been used
        self._prefixes: dict[int, Prefix] = {}  # of the saved states, least recently used first
        self._by_node: dict[Node, dict[tuple[int, ...], int]] = {}  # the same, by node and tail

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
        return StateTable(state, position, opened_at=position)

    def release(self, state: int) -> None:
        if state == NO_STATE:
            return
        self._holders[state] -= 1
        if not self._holders[state]:
            del self._holders[state]
            if state in self._prefixes:
                self._prefixes[state] = self._prefixes.pop(state)
            else:
                self._blank.append(state)

    def make_writable(self, table: StateTable) -> None:
        """Gives the table a current state that nobody else may read."""
        source = table.current
        if self._holders[source] == 1 and source not in self._prefixes:
            return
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
        if (older := self._by_node.get(prefix.node, {}).get(prefix.tail)) is not None:
            self._forget(older)
        self._prefixes[state] = prefix
        self._by_node.setdefault(prefix.node, {})[prefix.tail] = state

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
        idle = (state for state in self._prefixes if state not in self._holders)
        least = min(idle, key=self._worth, default=None)
        if least is not None and (self._prefixes[least].node.removed or self._num_touched == self.num_states):
            self._forget(least)
        else:
            self._blank.append(self._num_touched)
            self._num_touched += 1

    def _worth(self, state: int) -> tuple[bool, int]:
        """Ranks a saved state for eviction. One whose blocks have left the tree can never be found again."""
        node = self._prefixes[state].node
        return not node.removed, node.priority

    def _forget(self, state: int) -> None:
        node, tail = self._prefixes.pop(state)
        del self._by_node[node][tail]
        if not self._by_node[node]:
            del self._by_node[node]
        if state not in self._holders:
            self._blank.append(state)
