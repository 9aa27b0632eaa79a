"""Groups the threads that are at the same instruction, so that one NumPy call serves them all.

A cohort parts at a branch on which its threads disagree, and cohorts that reach the same block merge again. Each has
its own registers, so arithmetic needs no mask: what it computes for a thread that went the other way is never read.
"""

from dataclasses import dataclass

import numpy as np

from ptxsim.parsing import Register
from ptxsim.values import POISON, as_bits

WARP_SIZE = 32

# The simulator's own state of each thread. As registers, it follows the threads wherever they go.
EPOCH = Register("barriers passed", 32)
MAY_ACCESS = Register("has no earlier kernel to wait for", 1)


@dataclass
class Cohort:
    global_memory: object
    shared_memory: object
    programs: np.ndarray  # [programs], their numbers in the grid
    slots: np.ndarray  # [programs], their places in shared memory
    num_threads: int
    registers: dict
    active: np.ndarray | None = None  # which threads of those programs belong, or None for all
    last_product: tuple = ((), None)  # the registers that the tensor cores last wrote, and the array that they view

    @property
    def shape(self):
        return len(self.programs), self.num_threads

    def spread(self, value):
        """Broadcasts a value so that it has an entry for every thread."""
        return value if value.shape == self.shape else np.broadcast_to(value, self.shape)

    def part(self, chosen, live):
        """Returns the cohort of the chosen threads, with the live registers, or None if no thread is chosen."""
        chosen = self.spread(chosen if self.active is None else chosen & self.active)
        rows = np.flatnonzero(chosen.any(1))
        if not len(rows):
            return None
        registers = {key: x if len(x) == 1 else x[rows] for key, x in self.registers.items() if key in live}
        return self._with(self.programs[rows], self.slots[rows], registers, chosen[rows])

    def merge(self, other, live):
        slots, firsts = np.unique(np.concatenate([self.slots, other.slots]), return_index=True)
        programs = np.concatenate([self.programs, other.programs])[firsts]
        own_rows, other_rows = slots.searchsorted(self.slots), slots.searchsorted(other.slots)
        are_whole = self.active is None and other.active is None

        def combine(own, others):
            if own is others and len(own) == 1:
                return own
            width = max(own.shape[1], others.shape[1]) if are_whole else self.num_threads
            own, others = as_bits(own), as_bits(others)
            both = np.zeros((len(slots), width), own.dtype)
            both[own_rows] = own
            both[other_rows] = others if other.active is None else np.where(other.active, others, both[other_rows])
            return both

        registers = {
            key: combine(self.registers.get(key, POISON[key.bits]), other.registers.get(key, POISON[key.bits]))
            for key in live
            if key in self.registers or key in other.registers
        }
        active = np.zeros((len(slots), self.num_threads), bool)
        for rows, each in (own_rows, self), (other_rows, other):
            active[rows] |= True if each.active is None else each.active
        return self._with(programs, slots, registers, active)

    def _with(self, programs, slots, registers, active):
        active = None if active.all() else active
        return Cohort(self.global_memory, self.shared_memory, programs, slots, self.num_threads, registers, active)
