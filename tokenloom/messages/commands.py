"""What the caller sends to the ranks."""

from tokenloom.api.config import ExecutorConfig
from tokenloom.messages.base import Message
from tokenloom.messages.control import Control
from tokenloom.messages.job import Job


class Setup(Message):
    model: str
    config: ExecutorConfig


class Enqueue(Message):
    jobs: list[Job]


class Cancel(Message):
    request_id: int
    sequence_index: int | None = None


class EditedLogits(Message):
    ticket: int
    logits: dict[int, bytes]  # by entry


class Ping(Message):
    pass


Command = Enqueue | Cancel | EditedLogits | Control | Ping
