"""Makes the masks of guided rows, which say what tokens may follow.

A mask usually takes a small part of a step, and is made in it. An ambiguous grammar can take seconds, so each guide's
masks are timed. Those of a slow one are made on its own threads, and only its rows wait for them.
"""

import os
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

MAX_THREADS = 8
FREE_S = 0.0005  # what a guide may take for each mask
FREE_SHARE = 0.1  # of the time, which a step's guides may take besides. What a guide takes beyond both is its debt
MAX_DEBT_S = 0.01  # a guide with more is slow
MAX_TOKENS_BEHIND = 16  # a cursor that has more to catch up on, as after a pause, does so outside the step
NICENESS = 10


class Grammar:
    """A compiled guide, which all its sequences share, and an account of the time that their masks take."""

    def __init__(self, start: LLMatcher, tokenizer: LLTokenizer) -> None:
        self.start, self.tokenizer = start, tokenizer
        self._debt_s = self._charged_at_s = 0.0
        self.free_share = FREE_SHARE
        self._threads: ThreadPoolExecutor | None = None

    @property
    def is_slow(self) -> bool:
        return self._debt_s > MAX_DEBT_S

    def charge(self, cost_s: float, num_masks: int) -> None:
        """Adds the time of some masks to the debt, less what the guide has been allowed since the last ones."""
        now_s = time.monotonic()
        owed_s = max(0.0, self._debt_s - self.free_share * (now_s - self._charged_at_s))
        self._debt_s, self._charged_at_s = owed_s + cost_s - FREE_S * num_masks, now_s

    def threads(self, count: int) -> ThreadPoolExecutor:
        """Returns its own threads, so that no other guide queues behind all its rows. They end when it is dropped."""
        self._threads = self._threads or ThreadPoolExecutor(count, "tokenloom-masks", _yield_to_steps)
        return self._threads


class Cursor:
    """A sequence's place in its grammar. It is a function of the tokens so far, so a resumed one finds it again."""

    def __init__(self, grammar: Grammar, end_ids: frozenset[int], tokens: list[int], prompt_len: int) -> None:
        self.grammar, self._end_ids = grammar, end_ids
        self._matcher, self._length = grammar.start.deep_copy(), len(tokens)
        self._unread = tokens[prompt_len:]
        self.mask: NDArray[np.uint8] | None = None  # a bit for each token, the lowest first, once it has been made
        self._making: Future[None] | None = None  # on another thread, which has the matcher until it is done

    def move_to(self, position: int, last_token: int) -> None:
        """Notes the token before `position`, unless it has it already."""
        if self._length < position:
            self._unread.append(last_token)
            self._length, self.mask, self._making = position, None, None

    def make_mask_later(self, num_threads: int) -> Future[None]:
        """Has the grammar's own threads make the mask, unless they are at it already."""
        self._making = self._making or self.grammar.threads(num_threads).submit(self._take_turn, num_threads)
        return self._making

    def _take_turn(self, num_threads: int) -> None:
        with _turns(num_threads):
            self.make_mask_alone()

    def make_mask_alone(self) -> None:
        """Makes the mask on the calling thread, which holds the GIL for none of the work."""
        reader = LLExecutor(1)
        for token in self._unread:
            reader.consume_token_par([(self._matcher, token)])
        started_s, words = time.thread_time(), allocate_token_bitmask(1, self.grammar.tokenizer.vocab_size)
        fill_next_token_bitmask(self._matcher, words)
        self.grammar.charge(time.thread_time() - started_s, 1)
        self._keep(words[0])

    @staticmethod
    def make_masks(cursors: list["Cursor"], num_threads: int) -> None:
        """Makes the masks of one grammar's cursors side by side."""
        started_s, grammar = time.monotonic(), cursors[0].grammar
        for cursor in cursors:
            cursor._matcher.consume_tokens(cursor._unread)
        words = allocate_token_bitmask(len(cursors), grammar.tokenizer.vocab_size)
        fill_next_token_bitmask_par(_threads(num_threads), [(x._matcher, i) for i, x in enumerate(cursors)], words)
        grammar.charge(time.monotonic() - started_s, len(cursors))
        for cursor, row in zip(cursors, words, strict=True):
            cursor._keep(row)

    @property
    def is_slow(self) -> bool:
        return self._making is not None or self.grammar.is_slow or len(self._unread) > MAX_TOKENS_BEHIND

    def _keep(self, words: NDArray[np.int32]) -> None:
        """Keeps llguidance's mask, with the request's end ids allowed where the grammar may end, and only there."""
        mask = words.view(np.uint8).data
        for token in *self.grammar.tokenizer.eos_tokens, *self._end_ids:
            mask[token >> 3] &= ~(1 << (token & 7))
        if self._matcher.is_accepting() and not self._matcher.is_error():
            for token in self._end_ids:
                mask[token >> 3] |= 1 << (token & 7)
        self._unread, self.mask = [], words.view(np.uint8)


def make_masks(cursors: dict[int, Cursor], num_threads: int) -> dict[int, Future[None]]:
    """Gives the cursors their masks, as far as that is quick. Returns a future for each of the rest, under its key."""
    num_threads, by_grammar = min(num_threads, MAX_THREADS), defaultdict[Grammar, list[Cursor]](list)
    for cursor in cursors.values():
        if cursor.mask is None and not cursor.is_slow:
            by_grammar[cursor.grammar].append(cursor)
    for grammar, rest in by_grammar.items():
        grammar.free_share = FREE_SHARE / len(by_grammar)
        count = num_threads  # few at first, so that a grammar which has just become slow holds up the step only once
        while rest and not grammar.is_slow:
            Cursor.make_masks(rest[:count], num_threads)
            rest, count = rest[count:], 4 * count
    num_spare = max(1, num_threads // 2)
    return {key: cursor.make_mask_later(num_spare) for key, cursor in cursors.items() if cursor.mask is None}


@cache
def _threads(count: int) -> LLExecutor:
    return LLExecutor(count)


@cache
def _turns(num_threads: int) -> threading.Semaphore:
    """Returns the limit on slow masks being made at once. It leaves a turn that no single grammar can take up."""
    return threading.Semaphore(num_threads + 1)


def _yield_to_steps() -> None:
    if sys.platform == "linux":  # where a thread has a priority of its own
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), max(NICENESS, os.nice(0)))
