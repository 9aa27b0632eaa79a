"""What the ranks send to the caller."""

from typing import Protocol

from msgspec import Struct

from tokenloom.api.kv_events import KVCacheEventData
from tokenloom.api.stats import IterationStats, RequestStatsPerIteration
from tokenloom.messages.base import Message
from tokenloom.messages.control import ControlDone
from tokenloom.messages.events import Event
from tokenloom.messages.limits import Limits


class Hello(Message):
    """Says which rank is at the other end of a new connection."""

    rank: int
    pid: int


class Progress(Message):
    """Says what a rank is busy with as it starts, and how far it has come if that can be counted."""

    text: str
    done: int = 0
    total: int = 0


class ReportProgress(Protocol):
    """Tells the caller what a rank is busy with as it starts, or how far it has come with that."""

    def __call__(self, text: str, done: int = 0, total: int = 0, /) -> None: ...


class Notice(Message):
    """A warning for the caller's log."""

    text: str


class Ready(Message):
    """Says that all ranks have loaded the model, and what they can take."""

    limits: Limits
    pids: list[int]


class Fatal(Message):
    """Carries the error with which a rank has given up."""

    kind: str  # the name of an error class
    message: str


class Outputs(Message):
    """Carries all that has happened since the last of its kind, usually in one step."""

    iter: int
    time_s: float
    events: list[Event]
    cache_events: list[KVCacheEventData]
    stats: IterationStats | None = None
    request_stats: RequestStatsPerIteration | None = None


class LogitsRow(Struct, array_like=True):
    """One sequence's logits, on their way to its callback."""

    entry: int
    request_id: int
    sequence_index: int
    logits: bytes


class LogitsToEdit(Message):
    """Asks the caller to run its callbacks on these logits. The beams of a request are adjacent, best first."""

    ticket: int  # comes back in the `EditedLogits` that answers this
    rows: list[LogitsRow]


class Pong(Message):
    """Answers a `Ping`."""


Report = Hello | Progress | Notice | Ready | Fatal | Outputs | LogitsToEdit | ControlDone | Pong
