"""The thread pool. It runs programs, which are tables of operations, without the GIL.

An operation is divided into independent pieces. A thread claims one piece at a time, and only once all earlier
operations are done. So if the system takes a waiting thread off its core, it holds nobody up. Between programs the
pool's threads sleep, unless it is told that the next follows at once.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenloom.kernels.cpu.jit import Longs, Operator, call_operator, compile_c_function, inline, to_frame
from tokenloom.kernels.cpu.simd import IS_X86

# A row of a program holds the operator's address, its first piece, the piece after its last, and then its arguments.
ADDRESS, FIRST, END, FRAME, ROW = 0, 1, 2, 3, 48
MAX_ARGUMENTS = ROW - FRAME
CLAIMED, DONE = 0, 16  # the counts of claimed and of finished pieces, on separate cache lines
TURN = 1  # beside them: the program's number if threads are to linger after it, or else 0
NUM_SPINS, NUM_YIELDS = 2000, 2000  # a waiting thread spins, then yields its core, then sleeps

Words = ctypes.Array[ctypes.c_int64]

sched_yield = types.ExternalFunction("sched_yield", types.int32())
usleep = types.ExternalFunction("usleep", types.int32(types.uint32))


@intrinsic
def _read(_: Any, counter: Any) -> Any:
    return types.int64(counter), lambda context, builder, _, args: builder.load_atomic(args[0], "acquire", 8)


@intrinsic
def _increment(_: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "acq_rel")

    return types.int64(counter), emit


@intrinsic
def _increment_from(_: Any, counter: Any, expected: Any) -> Any:
    """Atomically increments the counter if it equals `expected`, and returns whether it did."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        successor = builder.add(args[1], args[1].type(1))
        return builder.extract_value(builder.cmpxchg(args[0], args[1], successor, "acq_rel", "acquire"), 1)

    return types.boolean(counter, types.int64), emit


@intrinsic
def _pause(_: Any) -> Any:
    def emit(context: Any, builder: Any, *_: Any) -> None:
        if IS_X86:
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause"), [])

    return types.void(), emit


@inline
def _wait_for(counter: Longs, value: int) -> None:
    tries = 0
    while _read(counter) < value:
        tries += 1
        if tries < NUM_SPINS:
            _pause()
        elif tries < NUM_SPINS + NUM_YIELDS:
            sched_yield()
        else:
            usleep(50)


@inline
def _linger(num_started: Longs, turn: int) -> None:
    """Stays awake until a later program has started, or for a millisecond or so."""
    tries = 0
    while _read(num_started) <= turn and tries < NUM_SPINS + NUM_YIELDS:
        tries += 1
        if tries < NUM_SPINS:
            _pause()
        else:
            sched_yield()


def _work(row: Longs, num_pieces: int, counters: Longs, num_started: Longs, thread: int) -> None:
    """Claims and runs a program's pieces until none is left. Thread 0, the caller, then waits for the others."""
    if thread == 0:
        _increment(num_started)  # here and not in Python, so that a lingering thread finds the GIL free
    piece = _read(counters + CLAIMED)
    while piece < num_pieces:
        while piece >= row[END]:
            row = row + ROW
        _wait_for(counters + DONE, row[FIRST])
        if _increment_from(counters + CLAIMED, piece):
            call_operator(row[ADDRESS], row + FRAME, piece - row[FIRST], thread)
            _increment(counters + DONE)
        piece = _read(counters + CLAIMED)
    if thread == 0:
        _wait_for(counters + DONE, num_pieces)
    elif counters[TURN]:
        _linger(num_started, counters[TURN])


@cache
def _compiled_work() -> tuple[Any, Callable[[Words, int, Words, Words, int], None]]:
    """Returns the compiled `_work`, which must be kept alive, and a ctypes call into it, which releases the GIL."""
    longs = types.CPointer(types.int64)
    compiled = compile_c_function(_work, types.void(longs, types.intp, longs, longs, types.intp))
    address, number = ctypes.c_void_p, ctypes.c_ssize_t
    return compiled, ctypes.CFUNCTYPE(None, address, number, address, address, number)(compiled.address)


class Operation(NamedTuple):
    """One call of an operator: how many pieces it has, and its arguments as a NamedTuple."""

    operator: Operator
    num_pieces: int
    arguments: tuple[Any, ...]


class Program:
    """A list of operations, encoded as the table that the threads read."""

    def __init__(self, operations: list[Operation]) -> None:
        self._operations = operations  # keeps alive the tensors that the table points into
        self.table, self.num_pieces = (ctypes.c_int64 * (len(operations) * ROW))(), 0
        for i, (operator, num_pieces, arguments) in enumerate(operations):
            if len(arguments) > MAX_ARGUMENTS:  # the rest would overwrite the next row
                name = type(arguments).__name__
                raise ValueError(f"{name} has {len(arguments)} arguments, but a row holds {MAX_ARGUMENTS}")
            words = [operator.compiled.address, self.num_pieces, self.num_pieces + num_pieces, *to_frame(arguments)]
            self.table[i * ROW : i * ROW + len(words)] = words
            self.num_pieces += num_pieces


# A pool thread gets the table but never the tensors: freeing one there while Python shuts down aborts the process.
_Inbox = SimpleQueue[tuple[Words, int, Words, Words] | None]


def _serve(inbox: _Inbox, thread: int) -> None:
    for run in iter(inbox.get, None):
        _compiled_work()[1](*run, thread)


class ThreadPool:
    """Runs programs on the calling thread and on `size - 1` threads of its own.

    If it `lingers`, those stay awake briefly after a program. That suits a caller with many short programs in a step.
    """

    def __init__(self, size: int, lingers: bool = False) -> None:
        _compiled_work()
        self.size, self._lingers, self._num_started = size, lingers, (ctypes.c_int64 * 1)()
        self._inboxes = [_Inbox() for _ in range(1, size)]
        for thread, inbox in enumerate(self._inboxes, 1):
            threading.Thread(target=_serve, args=(inbox, thread), name=f"kernels-{thread}", daemon=True).start()
            weakref.finalize(self, inbox.put, None)

    def run(self, program: Program) -> None:
        # Each run has counters of its own, so a thread that wakes up late finds only finished work.
        counters = (ctypes.c_int64 * (2 * DONE))()
        counters[TURN] = self._num_started[0] + 1 if self._lingers else 0
        run = program.table, program.num_pieces, counters, self._num_started
        for inbox in self._inboxes[: max(0, program.num_pieces - 1)]:
            inbox.put(run)
        _compiled_work()[1](*run, 0)
