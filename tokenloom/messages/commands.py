"""What the caller sends to the ranks."""

from tokenloom.api.config import ExecutorConfig
from tokenloom.messages.base import Message
from tokenloom.messages.control import Control
from tokenloom.messages.identity import ModelIdentity
from tokenloom.messages.job import Job
from tokenloom.messages.limits import Limits


class Setup(Message):
    """Tells a rank that has just connected what to load."""

    model: str
    config: ExecutorConfig


class Reload(Setup):
    """Tells a restarted rank to load exactly the model that the ranks last had, or none yet if they were asleep."""

    identity: ModelIdentity
    limits: Limits  # of the first start
    is_asleep: bool


class Enqueue(Message):
    """Hands new or replayed jobs to the batcher."""

    jobs: list[Job]


class Cancel(Message):
    """Ends a request, or only one of its sequences."""

    request_id: int
    sequence_index: int | None = None


class EditedLogits(Message):
    """Answers a `LogitsToEdit` with the logits as the callbacks have left them."""

    ticket: int
    logits: dict[int, bytes]  # by entry


class Ping(Message):
    """Asks for a `Pong`, which shows that the batcher has not frozen."""


Command = Enqueue | Cancel | EditedLogits | Control | Ping
