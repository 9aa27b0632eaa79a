"""The order in which requests start, and each call's share of the batch.

A call is the requests that a client has sent together, or else one request with all its sequences. It is sure of a
share of the batch and of the KV cache, and always of one sequence. What it takes beyond that is borrowed: it is lent
only while no other call waits for its own share, and taken back when one does.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from sortedcontainers import SortedKeyList

from tokenloom.scheduler.state import RequestState

NUM_SHARES = 16
SHARE = 1 / NUM_SHARES + 1e-9  # with room for rounding in a sum of loads
STEPS_A_TURN = 2  # a call goes to the back of the queue once it has started this many steps' worth of prompts

# The largest part of any resource that a request takes to run this many of its sequences to their ends.
LoadOf = Callable[[RequestState, int], float]


@dataclass(slots=True, eq=False)
class Call:
    """The open requests of one call. A request with many sequences may be both waiting and running."""

    turn: tuple[int, int]  # the id of the request that it stands behind, and its place among others there
    spent: float = 0.0  # of its turn, as a load
    waiting: list[RequestState] = field(default_factory=list)  # in the order in which they start
    loads: dict[RequestState, float] = field(default_factory=dict)  # of those that run, in order of admission
    key: tuple[object, ...] = ()  # by which it is sorted in the queue, while it is there

    @property
    def load(self) -> float:
        return sum(self.loads.values())


class Queue:
    """Sorts calls by priority, then puts those within their share first, and then lets them take turns."""

    def __init__(self, load_of: LoadOf, max_num_tokens: int) -> None:
        self._load_of, self._load_of_token = load_of, SHARE / (STEPS_A_TURN * max_num_tokens)
        self._calls: dict[int, Call] = {}
        self._waiting = SortedKeyList(key=attrgetter("key"))
        self._borrowing: dict[Call, None] = {}  # an ordered set
        self._last_id, self._turns = 0, count(1)

    def __iter__(self) -> Iterator[RequestState]:
        """Yields the next request of each call that waits, in order."""
        return (call.waiting[0] for call in self._waiting)

    def update(self, request: RequestState) -> None:
        """Takes note of a request that is new, or of which sequences have started, paused or ended."""
        job = request.job
        call = self._calls.get(job.call_id) or self._calls.setdefault(job.call_id, Call((job.id, 0)))
        if call.waiting:
            self._waiting.remove(call)
        if request.is_queued:
            call.waiting.remove(request)
        request.is_queued, self._last_id = bool(request.dormant), max(self._last_id, job.id)
        if request.is_queued:
            insort(call.waiting, request, key=attrgetter("queue_key"))
        self._update_load(call, request)
        if call.waiting:
            first = call.waiting[0]
            call.key = not first.is_suspect, -first.job.priority, not self.is_within_share(first), call.turn
            self._waiting.add(call)
        elif not call.loads:
            del self._calls[job.call_id]

    def is_within_share(self, request: RequestState) -> bool:
        """Whether one more of the request's sequences, or its beam search, would not be borrowed."""
        call = self._calls[request.job.call_id]
        return not call.loads or self._load_with(call, request, 1) <= SHARE

    def is_borrowing(self, request: RequestState) -> bool:
        return self._calls[request.job.call_id] in self._borrowing

    def allowance(self, request: RequestState, wanted: int) -> int:
        """Returns how many of its sequences a request may start before the other calls are considered again."""
        if wanted == 1 or len(self._waiting) == 1:
            return wanted
        call = self._calls[request.job.call_id]
        return max(1, bisect_left(range(1, wanted + 1), True, key=lambda k: self._load_with(call, request, k) > SHARE))

    def borrowers(self) -> list[list[RequestState]]:
        """Returns the running requests, oldest first, of each call that is beyond its share. The furthest is first."""
        return [list(call.loads) for call in sorted(self._borrowing, key=attrgetter("load"), reverse=True)]

    def _load_with(self, call: Call, request: RequestState, num_more: int) -> float:
        return call.load - call.loads.get(request, 0.0) + self._load_of(request, request.batch_size + num_more)

    def _update_load(self, call: Call, request: RequestState) -> None:
        before = call.loads.get(request, 0.0)
        if batch_size := request.batch_size:
            call.loads[request] = load = self._load_of(request, batch_size)
            if call.waiting and load > before:
                self._spend(call, max(load - before, 0 if before else request.num_input_tokens * self._load_of_token))
        else:
            call.loads.pop(request, None)
        has_several = len(call.loads) > 1 or any(each.batch_size > 1 for each in call.loads)
        if has_several and call.load > SHARE:
            self._borrowing[call] = None
        else:
            self._borrowing.pop(call, None)

    def _spend(self, call: Call, load: float) -> None:
        """Counts what a call has started against its turn, which lasts for one share."""
        call.spent += load
        if call.spent * NUM_SHARES >= 1:
            call.spent, call.turn = 0.0, (self._last_id, next(self._turns))
