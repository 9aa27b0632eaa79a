"""What the delivery actor is told: by the executor, the supervisor, the callback thread and the ranks."""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom.api.enums import FinishReason
from tokenloom.api.errors import TokenloomError
from tokenloom.executor.callbacks import ProcessorCall
from tokenloom.messages.channel import Channel
from tokenloom.messages.control import ControlDone, ControlRequest
from tokenloom.messages.limits import Limits
from tokenloom.messages.reports import LogitsToEdit, Outputs


@dataclass
class Stop:
    """Asks to end a request, or one of its sequences, with the tokens that it has."""

    request_id: int
    reason: FinishReason = FinishReason.CANCELLED
    sequence_index: int | None = None


@dataclass
class SubmitControl:
    """Asks for a control call. The reply is None once the ranks have carried it out, or else an error."""

    request: ControlRequest
    reply: asyncio.Future[TokenloomError | None]


@dataclass
class Edited:
    """Says that the callback thread has finished the calls of one step."""

    channel: Channel
    ticket: int
    calls: list[ProcessorCall]


@dataclass
class Up:
    """Says that the ranks are ready, after a start or a restart."""

    channel: Channel
    limits: Limits
    callback_device: str


class Aftermath(NamedTuple):
    """Tells the supervisor what ranks that have failed had achieved, which decides whether and when they restart."""

    has_delivered: bool = False  # they made at least one token
    was_busy: bool = False  # they were running requests or reading weights, so the crash helps to find a culprit
    has_culprit: bool = False  # a request or a control call has been blamed for the crash, and has failed


@dataclass
class Down:
    """Says that the ranks have failed. Delivery replies with the aftermath."""

    cause: str
    reply: asyncio.Future[Aftermath]


@dataclass
class Lost:
    """Says that the ranks have failed, and will not be started again."""

    cause: str


class Marker(asyncio.Event):
    """Is set when the actor reads it, which shows that all earlier mail has been handled."""


class SendMore:
    """Asks the actor to send the ranks the next of the jobs that they lack."""


class Shutdown:
    """Asks the actor to cancel what is open and to end."""


FromRanks = Outputs | LogitsToEdit | ControlDone
Mail = SendMore | SubmitControl | Stop | Edited | Up | Down | Lost | Marker | Shutdown | FromRanks
