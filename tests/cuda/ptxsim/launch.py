"""Runs one kernel over one grid, and keeps what each program read and wrote."""

import itertools
import math
from contextlib import contextmanager

import numpy as np
import torch

from ptxsim import control_flow
from ptxsim.cohorts import EPOCH, MAY_ACCESS, WARP_SIZE, Cohort
from ptxsim.fault import Fault
from ptxsim.memory import GlobalMemory, Kind, SharedMemory
from ptxsim.parsing import SPECIAL, parse
from ptxsim.races import check_races
from ptxsim.values import UNSIGNED

MAX_GRID = 2**31 - 1, 65535, 65535
THREADS_AT_ONCE = 16384  # enough to bury the cost of a NumPy call
SEEDS = itertools.count()


class Kernel:
    """A kernel's PTX, decoded."""

    def __init__(self, name, ptx):
        self.name = name
        with _blamed_on(name):
            listing = parse(ptx)
            self.parameters, self.first_block = listing.parameters, control_flow.build_blocks(listing)


class Launch:
    """One run of a kernel's grid. `arguments` holds its run-time tensors and numbers, by name."""

    def __init__(self, kernel, grid, arguments):
        self.name, self.grid, self.arguments = kernel.name, grid, arguments
        self._kernel, self._memory = kernel, GlobalMemory()

    def __repr__(self):
        return f"{self.name}{list(self.grid)}"

    def bytes_read(self, tensor):
        """Returns the bytes of a tensor that each program read, in the grid's shape.

        Threads that load the same bytes in one instruction count once.
        """
        return self._traffic(tensor, Kind.READ)

    def bytes_written(self, tensor):
        return self._traffic(tensor, Kind.WRITE)

    def run(self, num_warps, shared_bytes, is_dependent):
        # Floats overflow and inactive threads divide by zero, as they do on a GPU.
        with _blamed_on(self.name), np.errstate(all="ignore"):
            if any(size > limit for size, limit in zip(self.grid, MAX_GRID, strict=True)):
                raise Fault(f"the grid {self.grid} is too large")
            num_threads = WARP_SIZE * num_warps
            common = self._common_registers(num_threads) | {MAY_ACCESS: np.full((1, 1), not is_dependent)}
            # No result may depend on the order of programs, so each launch gets another.
            order = np.random.default_rng(next(SEEDS)).permutation(math.prod(self.grid))
            for start in range(0, len(order), count := THREADS_AT_ONCE // num_threads):
                programs = order[start : start + count]
                ids = zip("xyz", np.unravel_index(programs, self.grid), strict=True)
                registers = common | {SPECIAL[f"%ctaid.{axis}"]: i.astype(np.uint32)[:, None] for axis, i in ids}
                shared, slots = SharedMemory(len(programs), shared_bytes), np.arange(len(programs))
                cohort = Cohort(self._memory, shared, programs, slots, num_threads, registers)
                control_flow.run(self._kernel.first_block, cohort)
            check_races(self._memory.log)

    def _common_registers(self, num_threads):
        thread = np.arange(num_threads)
        special = {"%tid.x": thread, "%laneid": thread % WARP_SIZE, "%ntid.x": num_threads}
        special |= {f"%nctaid.{axis}": size for axis, size in zip("xyz", self.grid, strict=True)}
        values = {SPECIAL[name]: value for name, value in special.items()} | {EPOCH: 0}
        # Triton appends parameters for scratch memory, which are null unless a kernel asks for some.
        given = itertools.chain(itertools.starmap(self._bits_of, self.arguments.items()), itertools.repeat(0))
        values |= {each: bits % 2**each.bits for each, bits in zip(self._kernel.parameters, given, strict=False)}
        return {each: np.array(value, UNSIGNED[each.bits], ndmin=2) for each, value in values.items()}

    def _bits_of(self, name, argument):
        if torch.is_tensor(argument):
            return self._memory.pointer_to(argument, name)
        return int(argument.view(f"u{argument.itemsize}") if isinstance(argument, np.floating) else argument)

    def _traffic(self, tensor, kind):
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start, num_bytes = tensor.data_ptr(), span * tensor.itemsize
        totals = np.zeros(math.prod(self.grid), np.int64)
        for access in self._memory.log:
            if access.kind in (kind, Kind.ATOMIC) and any(x.start <= start < x.end for x in access.allocations):
                address, program, *_ = access.by_thread()
                is_inside = (address >= start) & (address < start + num_bytes)
                distinct = np.unique(program[is_inside] * num_bytes + (address[is_inside] - start))
                totals += access.size * np.bincount(distinct // num_bytes, minlength=len(totals))
        return totals.reshape(self.grid)


@contextmanager
def _blamed_on(name):
    try:
        yield
    except Fault as fault:
        raise Fault(f"{name}: {fault}") from None
