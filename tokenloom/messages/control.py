"""Control calls: requests that every rank and the scheduler carry out between two steps, with a reply to the caller.

To add one, define its request here and add it to `ControlRequest`. Then give it a case in `ModelWorker.control` and in
`Scheduler.control`, which mypy will ask for, and a method on the executors.
"""

from typing import TypeAlias

from tokenloom.messages.base import Message


class ResetPrefixCache(Message):
    """Makes sure that nothing computed so far is reused."""


ControlRequest: TypeAlias = ResetPrefixCache


class Control(Message):
    """Carries a control request from the caller to rank 0."""

    call_id: int
    request: ControlRequest


class ControlDone(Message):
    """Tells the caller that all ranks have carried out a control request."""

    call_id: int
