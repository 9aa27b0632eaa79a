"""The stop words and bad words of `tensorrt_llm.runtime`: as text, as token ids, and packed into an array."""

from itertools import accumulate, chain, pairwise
from typing import Any

from tokenloom.api.errors import InvalidArgumentError

__all__ = ["decode_words_list", "to_word_list_format"]

Words = list[list[int]]


def decode_words_list(word_dict: list[list[str]], tokenizer: Any, add_special_tokens: bool = False) -> list[Words]:
    """Returns the tokens of each row's words, leaving out words that have none."""
    encoded = ((tokenizer.encode(word, add_special_tokens=add_special_tokens) for word in row) for row in word_dict)
    return [[ids for ids in row if ids] for row in encoded]


def to_word_list_format(word_dict: list[Words]) -> Any:
    """Packs each row's words as int32 [batch, 2, length]: their ids in a line, and below those where each ends."""
    import numpy as np

    joined = [list(chain.from_iterable(words)) for words in word_dict]
    packed = np.zeros((len(joined), 2, max([1, *map(len, joined)])), np.int32)
    packed[:, 1] = -1
    for row, ids, words in zip(packed, joined, word_dict, strict=True):
        ends = list(accumulate(len(word) for word in words if word))
        row[0, : len(ids)], row[1, : len(ends)] = ids, ends
    return packed


def unpacked(name: str, given: Any) -> Any:
    """Returns each row's words from the array of `to_word_list_format`. Anything that is no array passes through."""
    if not hasattr(given, "shape"):
        return given
    if len(given.shape) != 3 or given.shape[1] != 2:
        raise InvalidArgumentError(f"{name} has the shape {list(given.shape)}: expected [batch, 2, length]")
    return [[ids[start:end] for start, end in pairwise([0, *ends]) if end > start >= 0] for ids, ends in given.tolist()]
