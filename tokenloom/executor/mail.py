"""What the delivery actor is told: by the executor, the supervisor, the callback thread and the ranks."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom.api.enums import FinishReason
from tokenloom.api.errors import TokenloomError
from tokenloom.api.response import Refusal, Response
from tokenloom.executor.callbacks import Processor, ProcessorCall
from tokenloom.executor.lora_registry import RegisteredAdapter
from tokenloom.executor.suspicion import Suspicion
from tokenloom.executor.transcript import Transcript
from tokenloom.messages.channel import Channel
from tokenloom.messages.control import ControlDone, ControlRequest
from tokenloom.messages.limits import Limits
from tokenloom.messages.reports import LogitsToEdit, Outputs


@dataclass(slots=True)
class OpenRequest:
    """Holds what delivery knows of a request that has not had its last response."""

    client_id: int | None
    respond: Callable[[Response], None]
    transcript: Transcript
    processor: Processor | None
    allotted_s: float | None
    adapter: RegisteredAdapter | None  # held so that its temporary file lasts as long as the request
    id: int = 0
    timer: asyncio.TimerHandle | None = None
    suspicion: Suspicion = field(default_factory=Suspicion)


class RefusedRequest(NamedTuple):
    """A request that gets an id, and at once an error response."""

    client_id: int | None
    respond: Callable[[Response], None]
    refusal: Refusal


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
    """What one run of the ranks has come to."""

    has_delivered: bool = False  # a token
    was_busy: bool = False  # with requests, which the crash has brought nearer to being cleared or blamed
    has_culprit: bool = False


@dataclass
class Down:
    """Says that the ranks have failed. Delivery replies with what their run has come to."""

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
