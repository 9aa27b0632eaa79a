"""Finds the bytes behind an address, and refuses an access that is out of bounds or misaligned.

A pointer argument is the tensor's address in this process, with the number of its allocation in the unused top bits.
So a pointer that runs off its tensor is caught even if it lands in another. A pointer that a kernel loads from a table
has no such tag, and is good if it points into any tensor that is alive.
"""

import ctypes
import gc
import weakref
from enum import Enum
from typing import NamedTuple

import numpy as np
import torch

from ptxsim.cohorts import EPOCH, MAY_ACCESS, WARP_SIZE
from ptxsim.fault import Fault

TAG_SHIFT = 48
HOST_BITS = (1 << TAG_SHIFT) - 1
WIDEST = 16  # bytes, of an access
# By bytes in an access. Each moves as one item, whatever it holds.
ITEMS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)} | {WIDEST: np.dtype("V16")}


class Kind(Enum):
    READ = "read"
    WRITE = "write"
    ATOMIC = "atomic"
    PREFETCH = "prefetch"


class Access(NamedTuple):
    """What one instruction did to global memory, for one cohort. Its arrays broadcast to [programs, threads]."""

    instruction: object
    kind: Kind
    size: int
    allocations: list
    address: np.ndarray
    active: np.ndarray | None
    epoch: np.ndarray
    programs: np.ndarray
    num_threads: int

    def by_thread(self):
        """Returns the host address, program, warp and epoch of each thread that took part."""
        shape = len(self.programs), self.num_threads
        rows, threads = np.nonzero(np.broadcast_to(True if self.active is None else self.active, shape))
        address, epoch = (np.broadcast_to(each, shape)[rows, threads] for each in (self.address, self.epoch))
        return address & HOST_BITS, self.programs[rows], threads // WARP_SIZE, epoch


class Allocation:
    """The storage of a tensor, which all its views share."""

    def __init__(self, storage, name):
        self.name, self._storage = name, storage
        self.start, self.end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        self._origin = self.start & -WIDEST
        window = (ctypes.c_uint8 * _padded(self.end - self._origin)).from_address(self._origin)
        self._bytes = np.frombuffer(window, np.uint8)

    def items(self, size):
        return self._bytes.view(ITEMS[size])

    def index(self, address, size):
        return (address & HOST_BITS) - self._origin >> size.bit_length() - 1


class LiveTensors:
    """Finds the tensor at an address, by asking the garbage collector. That is slow, so it remembers them weakly."""

    def __init__(self):
        self._known = []

    def storage_at(self, address):
        if (storage := self._search(address)) is None:
            gc.unfreeze()  # a rank hides what it has loaded from the collector
            tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
            self._known = [weakref.ref(each) for each in tensors if each.is_cpu and each.layout == torch.strided]
            storage = self._search(address)
        return storage

    def _search(self, address):
        for reference in self._known:
            if (tensor := reference()) is not None:
                storage = tensor.untyped_storage()
                if 0 <= address - storage.data_ptr() < storage.nbytes():
                    return storage
        return None


LIVE_TENSORS = LiveTensors()


class GlobalMemory:
    """What one launch can reach, and the log of what it did there."""

    def __init__(self):
        self.log = []
        self._allocations = []  # a pointer's tag is an index into these, plus 1

    def pointer_to(self, tensor, name):
        if not tensor.is_cpu:
            raise Fault(f"`{name}` is on the {tensor.device} device")
        storage = tensor.untyped_storage()
        if not storage.nbytes():
            return 0
        allocation = self._known_at(storage.data_ptr())
        if allocation is None or allocation.end < storage.data_ptr() + storage.nbytes():
            self._allocations.append(allocation := Allocation(storage, f"`{name}`"))
        return self._allocations.index(allocation) + 1 << TAG_SHIFT | tensor.data_ptr()

    def load(self, cohort, instruction, address, size, active, kind=Kind.READ):
        """Returns an item for each address, and zeros where a thread is not active."""
        shape = address.shape if active is None else np.broadcast_shapes(address.shape, active.shape)
        loaded = np.zeros(shape, ITEMS[size])
        for items, index, chosen in self._reach(cohort, instruction, kind, address, size, active, shape):
            loaded[chosen] = items.take(index)
        return loaded

    def store(self, cohort, instruction, address, values):
        reached = self._reach(cohort, instruction, Kind.WRITE, address, values.itemsize, cohort.active, cohort.shape)
        for items, index, chosen in reached:
            items[index] = cohort.spread(values)[chosen]

    def update(self, cohort, instruction, address, function, operands):
        """Applies `function(old, *operands)` for one thread after another, and returns what each found."""
        dtype = operands[0].dtype
        found = np.zeros(cohort.shape, dtype)
        reached = self._reach(cohort, instruction, Kind.ATOMIC, address, dtype.itemsize, cohort.active, cohort.shape)
        for items, index, chosen in reached:
            items, given = items.view(dtype), [cohort.spread(each)[chosen].ravel() for each in operands]
            olds = np.empty(index.size, dtype)
            for i, place in enumerate(index.ravel().tolist()):
                olds[i] = items[place]
                items[place] = function(olds[i], *(each[i] for each in given))
            found[chosen] = olds.reshape(index.shape)
        return found

    def prefetch(self, cohort, address, num_bytes, alignment):
        address, num_bytes = (_of_active(each, cohort.active, cohort.shape) for each in (address, num_bytes))
        _check_alignment(address | num_bytes, alignment, "prefetch")
        self._locate(address[num_bytes > 0], num_bytes[num_bytes > 0], Kind.PREFETCH)

    def _reach(self, cohort, instruction, kind, address, size, active, shape):
        """Checks and logs an access. Yields the items of each allocation, indices into them, and whose those are."""
        addresses = _of_active(address, active, shape)
        if not addresses.size:
            return
        may_access = cohort.registers[MAY_ACCESS]
        if not may_access.all() and not _of_active(may_access, active, cohort.shape).all():
            raise Fault(f"a {kind.value} before griddepcontrol.wait, while the kernel before may still be running")
        _check_alignment(addresses, size, kind.value)
        found = self._locate(addresses, size, kind)
        when = cohort.registers[EPOCH], cohort.programs, cohort.num_threads
        self.log.append(Access(instruction, kind, size, [each for each, _ in found], address, active, *when))

        everyone = ... if active is None else np.broadcast_to(active, shape)
        for allocation, is_inside in found:
            chosen = everyone
            if is_inside is not ...:
                chosen = np.zeros(shape, bool)
                chosen[everyone] = is_inside
            yield allocation.items(size), allocation.index(addresses[is_inside], size), chosen

    def _locate(self, addresses, size, kind):
        """Finds each allocation that the addresses fall in, with a mask of those that do."""
        found, rest = [], addresses
        while rest.size:
            lowest = int(rest.min())
            allocation, tag = self._owner(lowest, kind), lowest & ~HOST_BITS
            if lowest & HOST_BITS < allocation.start or lowest & HOST_BITS >= allocation.end:
                raise _out_of_bounds(kind, lowest, allocation)
            if not found and (addresses + size).max() <= tag + allocation.end:
                return [(allocation, ...)]
            is_inside = (addresses >= lowest) & (addresses < tag + allocation.end)
            if (reach := int((addresses + size)[is_inside].max())) > tag + allocation.end:
                raise _out_of_bounds(kind, reach - 1, allocation)
            found.append((allocation, is_inside))
            rest = rest[rest >= tag + allocation.end]
        return found

    def _owner(self, address, kind):
        tag = address >> TAG_SHIFT
        if 0 < tag <= len(self._allocations):
            return self._allocations[tag - 1]
        if allocation := self._known_at(address):
            return allocation
        if (storage := LIVE_TENSORS.storage_at(address)) is None:
            raise Fault(f"a {kind.value} out of bounds: no tensor is at {address:#x}")
        self._allocations.append(allocation := Allocation(storage, f"the tensor at {storage.data_ptr():#x}"))
        return allocation

    def _known_at(self, address):
        return next((each for each in self._allocations if each.start <= address < each.end), None)


class SharedMemory:
    """The shared memory of the programs that run together, one slot each."""

    def __init__(self, num_slots, num_bytes):
        self._num_bytes, self._pitch = num_bytes, _padded(num_bytes)
        self._bytes = np.full(num_slots * self._pitch, 0xFF, np.uint8)

    def load(self, cohort, address, size, active=None):
        """Loads from addresses [programs or 1, ...]. An inactive thread gets the first item, and must drop it."""
        address = address if active is None else np.where(active, address, 0)
        self._check(address, size)
        return self._bytes.view(ITEMS[size]).take(self._index(cohort, address, size))

    def store(self, cohort, address, values, active=None):
        size = values.itemsize
        self._check(address if active is None else np.where(active, address, 0), size)
        index = self._index(cohort, address, size)
        shape = np.broadcast_shapes(index.shape, values.shape, () if active is None else active.shape)
        self._bytes.view(ITEMS[size])[_of_active(index, active, shape)] = _of_active(values, active, shape)

    def _check(self, address, size):
        _check_alignment(address, size, "access to shared memory")
        if address.min() < 0 or address.max() > self._num_bytes - size:
            raise Fault(f"an access out of bounds of the {self._num_bytes} bytes of shared memory")

    def _index(self, cohort, address, size):
        starts = (cohort.slots * (self._pitch // size)).reshape(-1, *[1] * (address.ndim - 1))
        return starts + (address >> size.bit_length() - 1)


def _padded(num_bytes):
    return num_bytes + -num_bytes % WIDEST


def _of_active(value, active, shape):
    value = value if value.shape == shape else np.broadcast_to(value, shape)
    return value if active is None else value[active if active.shape == shape else np.broadcast_to(active, shape)]


def _check_alignment(addresses, size, what):
    if np.bitwise_or.reduce(addresses, axis=None) & size - 1:
        raise Fault(f"a misaligned {what}: it needs a multiple of {size} bytes")


def _out_of_bounds(kind, address, allocation):
    offset, length = (address & HOST_BITS) - allocation.start, allocation.end - allocation.start
    return Fault(f"a {kind.value} out of bounds: byte {offset} of {allocation.name}, which has {length}")
