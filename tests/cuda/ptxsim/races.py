"""Finds two accesses to one place in global memory that conflict, and that nothing puts in order.

Two accesses conflict unless both are plain reads or both are atomic. The first is ordered before the second if

- the same warp made both, or
- the same program made both, with a barrier between them, or
- a chain of such steps leads from the first to an atomic that releases, from there to a later atomic on the same
  address that acquires, and on to the second.

That does not depend on whether the accesses overlapped in this run, so a race is found even when it did no harm.
"""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ptxsim.fault import Fault
from ptxsim.memory import WIDEST, Kind


class Moment(NamedTuple):
    """A point in the run of a warp. With arrays for fields, many of them."""

    time: int  # an index into the log
    program: int
    warp: int
    epoch: int

    def leads_to(self, later):
        """Whether the program's own order and barriers put this first."""
        is_same_warp = (self.warp == later.warp) & (self.time <= later.time)
        return (self.program == later.program) & (is_same_warp | (self.epoch < later.epoch))


class Synchronization:
    """Finds the releases that come before a moment, and those that come after. A set of them is an integer's bits."""

    def __init__(self, log):
        # By program: (moment, the release that it is), and (moment, the releases that it saw).
        self._releases, self._acquires = defaultdict(list), defaultdict(list)
        published, release = defaultdict(int), 1  # by address
        for moment, addresses, modifiers in self._atomics(log):
            if modifiers & {"acquire", "acq_rel"}:
                self._acquires[moment.program] += [(moment, published[address]) for address in addresses]
            if modifiers & {"release", "acq_rel"}:
                self._releases[moment.program].append((moment, release))
                passed_on = release | self.before(moment)
                for address in addresses:
                    published[address] |= passed_on
                release <<= 1

    def before(self, moment):
        return _union(seen for acquire, seen in self._acquires[moment.program] if acquire.leads_to(moment))

    def after(self, moment):
        return _union(bit for release, bit in self._releases[moment.program] if moment.leads_to(release))

    @staticmethod
    def _atomics(log):
        for time, access in enumerate(log):
            if access.kind is Kind.ATOMIC and "relaxed" not in access.instruction.modifiers:
                by_warp = defaultdict(set)
                for address, *who in zip(*(each.tolist() for each in access.by_thread()), strict=True):
                    by_warp[Moment(time, *who)].add(address)
                for moment, addresses in by_warp.items():
                    yield moment, addresses, {*access.instruction.modifiers}


def check_races(log):
    changed = dict.fromkeys(each for access in log if access.kind is not Kind.READ for each in access.allocations)
    for allocation in changed:
        accesses = _near_changes({t: each for t, each in enumerate(log) if allocation in each.allocations}, allocation)
        places, moments, whose = _touches(accesses)
        kinds = np.array([access.kind.value[0] for access in log])[moments.time][whose]
        first, second = (whose[each] for each in _conflicts(places, kinds))
        if race := _first_unordered(log, moments, first, second):
            raise _describe(log, allocation, *race)


def _near_changes(accesses, allocation):
    """Keeps the threads that come near a change. Attention reads a whole cache and writes a few slots of it."""
    is_changed, kept = np.zeros(len(allocation.items(WIDEST)), bool), {}
    for time, access in sorted(accesses.items(), key=lambda item: item[1].kind is Kind.READ):
        line = allocation.index(access.address, WIDEST)
        active = (line >= 0) & (line < len(is_changed)) & (True if access.active is None else access.active)
        if access.kind is Kind.READ:
            active = active & is_changed.take(line, mode="clip")
        else:
            is_changed[np.broadcast_to(line, active.shape)[active]] = True
        if active.any():
            kept[time] = access._replace(active=active)
    return dict(sorted(kept.items()))


def _touches(accesses):
    """Cuts the accesses into pieces of the smallest one's size, and sorts those by place and then by time.

    Returns each piece's place, the distinct moments, and the index of each piece's moment.
    """
    piece = min(access.size for access in accesses.values())
    places, whose, moments, num_moments = [], [], [], 0
    for time, access in accesses.items():
        address, program, warp, epoch = access.by_thread()
        starts_warp = _differs_from_previous(program) | _differs_from_previous(warp)
        moments.append([each[starts_warp] for each in (np.full(len(warp), time), program, warp, epoch)])
        index = num_moments + np.cumsum(starts_warp) - 1
        num_moments = index[-1] + 1

        is_kept = starts_warp | _differs_from_previous(address)  # a whole warp often reads one scalar
        offsets = np.arange(0, access.size, piece)
        places.append((address[is_kept, None] + offsets).ravel())
        whose.append(index[is_kept].repeat(len(offsets)))
    places, whose = np.concatenate(places), np.concatenate(whose)
    order = places.argsort(kind="stable")
    return places[order], Moment(*map(np.concatenate, zip(*moments, strict=True))), whose[order]


def _differs_from_previous(values):
    return np.concatenate([[True], values[1:] != values[:-1]])


def _conflicts(places, kinds):
    """Finds pairs of touches, earlier and later, such that if these are in order, all conflicting ones are.

    Order is transitive, so a touch need only be held against the nearest write on each side.
    """
    index, last = np.arange(len(places)), len(places) - 1
    is_write = kinds == "w"
    previous_write = np.maximum.accumulate(np.where(is_write, index, 0))
    next_write = np.minimum.accumulate(np.where(is_write, index, last)[::-1])[::-1]
    first = np.concatenate([previous_write[:-1], index[~is_write]])
    second = np.concatenate([index[1:], next_write[~is_write]])
    conflict = (places[first] == places[second]) & (is_write[first] | is_write[second])
    pairs = [(first[conflict], second[conflict])]

    # Atomics are not in order with each other, so none can stand for the rest.
    atomics, reads = index[kinds == "a"], index[kinds == "r"]
    for place in np.intersect1d(places[atomics], places[reads]) if len(atomics) else []:
        a, b = np.meshgrid(atomics[places[atomics] == place], reads[places[reads] == place])
        pairs.append((np.minimum(a, b).ravel(), np.maximum(a, b).ravel()))
    return map(np.concatenate, zip(*pairs, strict=True))


def _first_unordered(log, moments, first, second):
    """Looks for a pair of moments that nothing puts in order. `first` and `second` index the moments."""
    earlier, later = (Moment(*(field[each] for field in moments)) for each in (first, second))
    in_doubt = ~earlier.leads_to(later)
    if not in_doubt.any():
        return None
    synchronization, moments = Synchronization(log), list(map(Moment, *(field.tolist() for field in moments)))
    after, before = functools.cache(synchronization.after), functools.cache(synchronization.before)
    for pair in np.unique(first[in_doubt] * len(moments) + second[in_doubt]).tolist():
        earlier, later = (moments[each] for each in divmod(pair, len(moments)))
        if not after(earlier) & before(later):
            return earlier, later
    return None


def _describe(log, allocation, *moments):
    between = "warps" if moments[0].program == moments[1].program else "programs"
    sides = (
        f"the {log[time].kind.value} by warp {warp} of program {program} at {log[time].instruction}"
        for time, program, warp, _ in moments
    )
    return Fault(f"a race between {between} in {allocation.name}: {', and '.join(sides)}")


def _union(sets):
    return functools.reduce(int.__or__, sets, 0)
