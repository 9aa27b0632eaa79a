"""Reads the tensors of bad words and stop words, and holds all lists of words to their limits."""

from collections.abc import Sequence, Sized
from itertools import pairwise

import numpy as np

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common.service import Service
from tokenloom.serving.kserve.forms import fields
from tokenloom.serving.kserve.tensors import Array, Tensors

Words = list[list[int]]

MAX_WORDS, MAX_WORDS_SIZE = 1024, 8192  # in one row's word list, since every step tries all its words
MAX_CALL_WORDS = 2**14  # in all rows of one input
MAX_CALL_WORDS_SIZE = 2**18  # in all rows of one input, as characters or tokens
WORD_LISTS = fields("INT32", "bad_words_list stop_words_list", (2, -1), optional=True)


async def read_word_lists(service: Service, given: Tensors, name: str, num_rows: int) -> list[Words]:
    """Returns each row's words as lists of ids, from an input of the shape [rows, 2, n] that may be absent."""
    if name not in given:
        return [[] for _ in range(num_rows)]
    if given[name].ndim != 3 or given[name].shape[1] != 2:
        raise InvalidArgumentError(f"input {name!r} has the shape {list(given[name].shape)}, not [rows, 2, n]")
    rows: list[Words] = []
    for planes in given[name]:
        await service.pacer.pause()
        rows.append(_words_in(service, name, planes))
    check_words(name, rows)
    return rows


def _words_in(service: Service, name: str, planes: Array) -> Words:
    """Returns one row's words. Its first plane has their ids end to end, and its second where each ends, or -1."""
    ends = (offsets := planes[1].astype(np.int32))[offsets >= 0]
    size = int(ends.max(initial=0))
    if (np.diff(ends) < 0).any() or size > planes.shape[1]:
        raise InvalidArgumentError(
            f"input {name!r} has the offsets {ends[:20].tolist()!r:.100} for {planes.shape[1]} ids"
        )
    if size > MAX_WORDS_SIZE:
        raise InvalidArgumentError(f"input {name!r} has {size} ids in a row, and the limit is {MAX_WORDS_SIZE}")
    service.check_ids(f"input {name!r}", ids := planes[0, :size].tolist())
    borders = [0, *ends[np.diff(ends, prepend=0) > 0].tolist()]
    check_words(name, [words := [ids[start:end] for start, end in pairwise(borders)]])
    return words


def check_words(name: str, rows: Sequence[Sequence[Sized]]) -> None:
    """Raises if an input's list of words for each row, as texts or as token ids, is over the limits."""
    sizes = [(len(words), sum(map(len, words))) for words in rows]
    total = sum(count for count, _ in sizes), sum(size for _, size in sizes)
    for where, (count, size), max_count, max_size in [
        *(("a row", each, MAX_WORDS, MAX_WORDS_SIZE) for each in sizes),
        ("its rows together", total, MAX_CALL_WORDS, MAX_CALL_WORDS_SIZE),
    ]:
        if count > max_count or size > max_size:
            raise InvalidArgumentError(
                f"input {name!r} has {count} words in {where}, {size} long in all; "
                f"the limits are {max_count} and {max_size}"
            )
