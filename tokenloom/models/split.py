"""Divides the axes of a tensor among the ranks of a tensor-parallel group."""

from itertools import accumulate, pairwise
from math import gcd
from typing import NamedTuple


def share(size: int, count: int, index: int) -> range:
    """Returns one of `count` consecutive runs of range(size), whose lengths differ by one at most."""
    return range(size * index // count, size * (index + 1) // count)


class Axis(NamedTuple):
    """One dimension of a stored tensor, and the run of it that this rank holds."""

    size: int
    held: range

    def scaled(self, factor: int) -> "Axis":
        """Returns the axis in which each element has become `factor` elements, as a head becomes its features."""
        return Axis(self.size * factor, range(self.held.start * factor, self.held.stop * factor))


def whole(size: int) -> Axis:
    """Returns an axis of which every rank holds everything."""
    return Axis(size, range(size))


def end_to_end(axes: list[Axis]) -> list[Axis]:
    """Returns the held run of each of these axes, within the one axis in which they follow each other."""
    *starts, total = accumulate((axis.size for axis in axes), initial=0)
    return [Axis(total, range(at + held.start, at + held.stop)) for at, (_, held) in zip(starts, axes, strict=True)]


def interleaved(heads: Axis, sizes: list[int]) -> list[list[Axis]]:
    """Returns the runs of the held heads for each kind of feature, within an axis that has each head's together."""
    step = sum(sizes)
    return [
        [Axis(heads.size * step, range(head * step + start, head * step + stop)) for head in heads.held]
        for start, stop in pairwise(accumulate(sizes, initial=0))
    ]


class Split(NamedTuple):
    """A rank's place in its tensor-parallel group. The default is a rank that holds everything."""

    tp_size: int = 1
    tp_rank: int = 0
    scale_group: int = 1  # see `ModelSpec.scale_group`

    def cut(self, size: int, features_each: int = 1) -> Axis:
        """Divides an axis among the ranks as evenly as it can without cutting a group of inputs that share a scale.

        `features_each` is the number of a matrix's inputs that one element stands for, such as the size of a head.
        """
        unit = self.scale_group // gcd(self.scale_group, features_each)
        units = share(-(-size // unit), self.tp_size, self.tp_rank)
        return Axis(size, range(units.start * unit, min(units.stop * unit, size)))

    def cut_groups(self, num_groups: int, group_size: int, features_each: int = 1) -> tuple[Axis, Axis]:
        """Returns a rank's groups, such as KV heads, and its run of all groups' elements, such as query heads.

        With more ranks than groups, several ranks each have the same group, and divide its elements.
        """
        if self.tp_size <= num_groups:
            groups = self.cut(num_groups, group_size * features_each)
            return groups, groups.scaled(group_size)
        group = next(each for each in range(num_groups) if self.tp_rank in share(self.tp_size, num_groups, each))
        ranks, first = share(self.tp_size, num_groups, group), group * group_size
        own = Split(len(ranks), ranks.index(self.tp_rank), self.scale_group).cut(group_size, features_each).held
        elements = Axis(num_groups * group_size, range(first + own.start, first + own.stop))
        return Axis(num_groups, range(group, group + 1)), elements
