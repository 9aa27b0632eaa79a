"""Divides a step's spare tokens among the contexts that are waiting to be computed.

A chunk that does not finish its context is whole blocks, unless less than a block is all that there is to give.
"""

from tokenloom.api.enums import ContextChunkingPolicy


def divide(pending: list[int], budget: int, block_size: int, policy: ContextChunkingPolicy | None) -> list[int]:
    """Returns how many tokens each context gets, given how many each has pending."""
    chunks = [0] * len(pending)
    # EQUAL_PROGRESS deals a block at a time and goes round. Otherwise each in turn gets all that it can take.
    turn = block_size if policy == ContextChunkingPolicy.EQUAL_PROGRESS else budget
    unfinished = list(range(len(pending)))
    while unfinished:
        served = []
        for i in unfinished:
            wanted = pending[i] - chunks[i]
            share = wanted if wanted <= min(turn, budget) else min(turn, budget) // block_size * block_size
            chunks[i], budget = chunks[i] + share, budget - share
            if 0 < share < wanted:
                served.append(i)
        unfinished = served
    if pending and not any(chunks):
        chunks[0] = budget
    return chunks
