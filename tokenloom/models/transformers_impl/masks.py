"""Reads an attention's window from its mask, which is the only place where transformers' own attention learns it."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenloom.models.transformers_impl.refusal import Refusal

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of a sequence, a head, a query and keys

NUM_QUERIES = 48


def window_of(is_visible: MaskFunction, length: int) -> int | None:
    """Returns how many of the latest positions a token sees in sequences of up to `length`, or None for all.

    It raises Refusal for a mask of any other pattern.
    """
    zero, keys = torch.tensor(0), torch.arange(length)

    def seen_by(query: int) -> Tensor:
        try:
            return is_visible(zero, zero, torch.tensor(query), keys).expand(length)
        except IndexError:  # it looks positions up in a table that is only as long as the pass
            raise Refusal("its attention mask depends on the tokens") from None

    window = int(seen_by(length - 1).sum())
    spread = torch.logspace(0, 1, NUM_QUERIES, base=length).long().clamp(max=length) - 1
    for query in sorted({*spread.tolist(), max(0, window - 1), min(window, length - 1), length - 1}):
        seen = seen_by(query)
        if seen[query + 1 :].any():
            raise Refusal("its attention is not causal")
        if not seen.equal((query - window < keys) & (keys <= query)):
            raise Refusal(f"its attention mask is neither causal nor a sliding window at position {query}")
    return window if window < length else None
