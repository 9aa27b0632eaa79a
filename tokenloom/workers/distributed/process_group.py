"""Connects the ranks of one executor through MPI.

Rank r has `tp_rank` r % tp_size. The pipeline runs from the highest ranks down, so that rank 0 ends each step. MPI's
blocking calls spin, so every wait here is a poll that first yields its core and then sleeps.
"""

import os
import time
import traceback
from array import array
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar, cast

import msgspec

from tokenloom.api.errors import TokenloomError, from_rank, kind_of
from tokenloom.workers.distributed.departures import departures
from tokenloom.workers.distributed.failed_exit import abort_job
from tokenloom.workers.distributed.launcher import Launch, start_mpi

T = TypeVar("T")

STEP_TAG, TENSOR_TAG = 1, 2
SPIN_S = 0.003
LONGEST_NAP_S = 0.01


def wait_until(is_done: Callable[[], Any]) -> Any:
    """Polls until `is_done` returns something true, and returns that.

    Each sleep is a small share of the time already waited, so it lengthens the wait by no more than that share.
    """
    started_s = time.monotonic()
    while not (outcome := is_done()):
        if (waited_s := time.monotonic() - started_s) < SPIN_S:
            os.sched_yield()
        else:
            time.sleep(min(waited_s / 32, LONGEST_NAP_S))
    return outcome


def _describe(error: Exception) -> tuple[str, str]:
    """Returns an error's class and message, for the other ranks. An unexpected one also prints its traceback."""
    if not isinstance(error, TokenloomError):
        traceback.print_exception(error)
    return kind_of(error), str(error)


class ProcessGroup:
    """Exchanges values, steps and buffers between ranks."""

    def __init__(self, launch: Launch | None = None, members: list[int] | None = None) -> None:
        """Joins `members`, which are ranks of the launch with the leader first. Without a launch, it needs no MPI."""
        self.rank, self.size = 0, 1
        if launch:
            self._mpi = start_mpi(launch)
            everyone, members = self._mpi.COMM_WORLD, members or list(range(launch.size))
            with departures.awaiting(self._mpi, members):
                self._all = everyone.Create_group(everyone.group.Incl(members))
            departures.note_group(self._mpi, self._all, members)
            self.rank, self.size = self._all.rank, self._all.size

    def arrange(self, tp_size: int) -> None:
        """Groups the ranks into pipeline stages of `tp_size` each, within which `all_gather` works."""
        if tp_size > 1:
            self._stage = self._all.Split(self.rank // tp_size, self.rank)

    def exchange(self, value: T, kind: Any) -> list[T]:
        """Returns every rank's value, in rank order, decoded as type `kind`. All ranks call it together."""
        if self.size == 1:
            return [value]
        data = msgspec.msgpack.encode(value)
        sizes = array("q", [len(data)] * self.size)
        wait_until(self._all.Iallgather(self._mpi.IN_PLACE, sizes).Test)
        joined = bytearray(sum(sizes))
        wait_until(self._all.Iallgatherv(data, (joined, list(sizes))).Test)
        return [msgspec.msgpack.decode(joined[a:b], type=kind) for a, b in pairwise(accumulate(sizes, initial=0))]

    def together(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank. If it fails on one, it raises on all, so that none is left waiting."""
        if self.size == 1:
            return work()
        failure = None
        try:
            result = work()
        except Exception as error:
            failure = _describe(error)
        failures = self.exchange(failure, tuple[str, str] | None)
        for rank, reported in enumerate(failures):
            if reported:
                kind, message = reported
                raise from_rank(rank, kind, message if all(failures) else f"{message} (on rank {rank})")
        return result

    def from_leader(self, work: Callable[[], T], kind: Any) -> T:
        """Runs `work` on rank 0 alone. Every rank gets its result, decoded as type `kind`, or raises its error."""
        if self.size == 1:
            return work()
        result = failure = None
        try:
            result = None if self.rank else work()
        except Exception as error:
            failure = _describe(error)
        result, failure = self.exchange((result, failure), tuple[kind | None, tuple[str, str] | None])[0]
        if failure:
            raise from_rank(0, *failure)
        return cast(T, result)

    def first_failure(self, failure: str | None) -> str | None:
        """Returns the failure of the lowest rank that has one, or None. Every rank gets the same answer."""
        failures = self.exchange(failure, str | None)
        told = (each if all(failures) else f"{each} (on rank {rank})" for rank, each in enumerate(failures) if each)
        return next(told, None)

    def announce(self, message: bytes) -> Callable[[], None]:
        """Starts sending a message from rank 0 to all others, and returns the call that waits until it has left.

        That call is needed, because MPI moves a long message only while it is polled.
        """
        requests = [self._all.Isend(message, rank, STEP_TAG) for rank in reversed(range(1, self.size))]
        return lambda: wait_until(lambda: all(request.Test() for request in requests))

    def listen(self) -> bytearray:
        """Waits for rank 0's next announcement, and returns it."""
        status = self._mpi.Status()
        arrival = wait_until(lambda: self._all.Improbe(0, STEP_TAG, status))
        arrival.Recv(message := bytearray(status.count))
        return message

    def all_gather(self, buffer: Any) -> Callable[[], None]:
        """Returns the call that fills slice i of a buffer from the rank of this stage whose `tp_rank` is i."""
        start = partial(self._stage.Iallgather, self._mpi.IN_PLACE, buffer)
        return lambda: wait_until(start().Test)

    def broadcast(self, buffer: Any) -> None:
        wait_until(self._all.Ibcast(buffer).Test)

    def send(self, buffer: Any, rank: int) -> None:
        wait_until(self._all.Isend(buffer, rank, TENSOR_TAG).Test)

    def receive(self, buffer: Any, rank: int) -> None:
        wait_until(self._all.Irecv(buffer, rank, TENSOR_TAG).Test)

    def is_finalized(self) -> bool:
        """Whether the program has ended MPI itself."""
        return bool(self._mpi.Is_finalized())

    def abort(self) -> None:
        """Ends the whole job with a failure."""
        abort_job(self._mpi)
