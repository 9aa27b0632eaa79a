"""The control calls that the ranks have yet to answer. They are kept, so that a restart loses none."""

import asyncio
from itertools import count

from tokenloom.api.errors import TokenloomError
from tokenloom.messages.control import Control, ControlRequest

Reply = asyncio.Future[TokenloomError | None]


class ControlCalls:
    """Numbers control calls, and keeps each one's reply until rank 0 has answered."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[Control, Reply]] = {}
        self._ids = count()

    @property
    def unanswered(self) -> list[Control]:
        return [message for message, _ in self._open.values()]

    def open(self, request: ControlRequest, reply: Reply) -> Control:
        """Records a call, and returns the message to send to rank 0."""
        message = Control(next(self._ids), request)
        self._open[message.call_id] = message, reply
        return message

    def answer(self, call_id: int, error: TokenloomError | None = None) -> None:
        """Wakes whoever waits for this call, if it is still open."""
        _, reply = self._open.pop(call_id, (None, None))
        if reply and not reply.done():
            reply.set_result(error)

    def fail_all(self, error: TokenloomError) -> None:
        for call_id in list(self._open):
            self.answer(call_id, error)
