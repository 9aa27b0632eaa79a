"""Divides the axes of a tensor among the ranks of a tensor-parallel group."""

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
