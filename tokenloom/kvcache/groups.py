"""Sorts a model's layers into cache groups, and says how many blocks a sequence needs in each.

All groups take their blocks from one pool, so all blocks have one size: room for the same number of layers. Layers with
the same need are therefore dealt into several groups if they outnumber the others. Gemma 3 has five sliding layers to
each full one, so it gets one full group and five sliding ones, and a block holds a sixth of its layers.
"""

import math
from bisect import bisect_right
from collections import Counter
from typing import NamedTuple

from tokenloom.messages.limits import CacheGroup, Limits

MAX_GROUPS = 8  # more would waste less room, but each group costs the scheduler a table for every sequence


class Place(NamedTuple):
    """Where one layer keeps its keys and values."""

    group: int  # whose block table it follows
    level: int  # its position among the layers that a block has room for


def form_groups(stages: list[list[CacheGroup]]) -> tuple[CacheGroup, ...]:
    """Returns the groups that leave the least room unused, given the need of each layer of each pipeline stage."""
    counts = Counter[CacheGroup]()
    for needs in stages:
        counts |= Counter(needs)  # the most that any stage has
    if not counts:  # all layers are recurrent. Blocks then take no memory, but still count tokens and name prefixes
        return (CacheGroup(),)
    of_encoder = [need for need in counts if need.holds_encoder_input]
    of_sequence = sorted(counts.keys() - of_encoder, key=lambda need: -(need.window or math.inf))

    def groups_with(num_levels: int) -> list[CacheGroup]:
        return [need for need in of_sequence for _ in range(math.ceil(counts[need] / num_levels))]

    def waste_with(num_levels: int) -> float:
        # As a share of each need, so that the few full layers, which a long sequence mostly consists of, count too.
        return sum(-counts[need] % num_levels / counts[need] for need in of_sequence)

    most_groups = max(MAX_GROUPS, len(of_sequence))
    choices = [each for each in range(max(counts.values()), 0, -1) if len(groups_with(each)) <= most_groups]
    return *groups_with(min(choices, key=waste_with)), *of_encoder  # of equals the first, which has the fewest groups


def place_layers(needs: list[CacheGroup], groups: tuple[CacheGroup, ...]) -> list[Place]:
    """Deals one rank's layers out to the groups that meet their needs, in turn. The widest meets any need."""
    places, num_placed = [], Counter[CacheGroup]()
    for need in (need if need in groups else groups[0] for need in needs):
        level, offset = divmod(num_placed[need], groups.count(need))
        places.append(Place(groups.index(need) + offset, level))
        num_placed[need] += 1
    return places


def count_levels(places: list[Place]) -> int:
    """Returns for how many layers a block must have room."""
    return max((place.level + 1 for place in places), default=0)


def merged(groups: tuple[CacheGroup, ...]) -> tuple[CacheGroup, ...]:
    """Returns the groups with the widest in place of all of a sequence's own. One group leaves no room unused."""
    return groups[0], *(group for group in groups if group.holds_encoder_input)


def longest_chunk(groups: tuple[CacheGroup, ...], may_chunk: bool, at_least: int = 0) -> int | None:
    """Returns how many tokens of one sequence a step may take, if windows limit that.

    A sliding group holds a whole chunk besides its window, so a longer chunk would undo what the window saves. Where
    other layers keep every position anyway, the config may forbid chunks, and the device may want longer ones.
    """
    windows = [group.window for group in groups if group.window]
    if groups[0].window:
        return groups[0].window
    return max(*windows, at_least) if windows and may_chunk else None


def most_blocks_held(limits: Limits, tokens_per_block: int) -> list[int | None]:
    """Returns, for each of a sequence's groups, how many blocks its window and a chunk can span. None is no bound."""
    chunk = min(limits.max_chunk or limits.max_num_tokens, limits.max_num_tokens)
    return [window and math.ceil((window - 1 + chunk) / tokens_per_block) + 1 for window in limits.windows]


def room_for_longest(limits: Limits, stages: list[list[CacheGroup]], tokens_per_block: int) -> int:
    """Returns the pool that a sequence of `max_seq_len` needs on the fullest stage, in blocks of one layer."""
    length, num_groups = math.ceil(limits.model.max_seq_len / tokens_per_block), len(limits.windows)
    num_blocks = sum(min(length, most or length) for most in most_blocks_held(limits, tokens_per_block))
    num_levels = max(count_levels(place_layers(needs, limits.cache_groups)) for needs in stages)
    return math.ceil(num_blocks / num_groups) * num_groups * num_levels  # a pool is sized in blocks of all groups


def longest_sequence(limits: Limits, tokens_per_block: int) -> int:
    """Returns the length that one sequence can reach in the pool, beside an encoder input that is as long."""
    bounds = most_blocks_held(limits, tokens_per_block) + [None] * limits.has_encoder
    lengths = range(1, math.ceil(limits.model.max_seq_len / tokens_per_block) + 1)  # in blocks
    longest = bisect_right(lengths, limits.num_blocks, key=lambda n: sum(min(n, most or n) for most in bounds))
    return min(longest * tokens_per_block, limits.model.max_seq_len)
