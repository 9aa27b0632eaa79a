"""The control calls that the ranks have yet to answer. They are kept, so that a restart loses none."""

import asyncio
from dataclasses import dataclass
from itertools import count

from tokenloom.api.errors import TokenloomError, WorkerError
from tokenloom.messages.control import CheckWeights, Control, ControlRequest, WakeUp

Reply = asyncio.Future[TokenloomError | None]


@dataclass
class _OpenCall:
    message: Control
    reply: Reply
    has_met_crash: bool = False

    @property
    def reads_weights(self) -> bool:
        return isinstance(self.message.request, CheckWeights | WakeUp)


class ControlCalls:
    """Numbers control calls, and keeps each one's reply until rank 0 has answered."""

    def __init__(self) -> None:
        self._open: dict[int, _OpenCall] = {}
        self._ids = count()

    @property
    def unanswered(self) -> list[Control]:
        return [call.message for call in self._open.values()]

    @property
    def are_reading_weights(self) -> bool:
        return any(call.reads_weights for call in self._open.values())

    def open(self, request: ControlRequest, reply: Reply) -> Control:
        """Records a call, and returns the message to send to rank 0."""
        message = Control(next(self._ids), request)
        self._open[message.call_id] = _OpenCall(message, reply)
        return message

    def answer(self, call_id: int, error: TokenloomError | None = None) -> None:
        """Wakes whoever waits for this call, if it is still open."""
        if (call := self._open.pop(call_id, None)) and not call.reply.done():
            call.reply.set_result(error)

    def note_crash(self, cause: str) -> bool:
        """Fails a call whose weights the ranks have died reading twice, and returns whether there was one."""
        reading = [call for call in self._open.values() if call.reads_weights]
        culprits = [call for call in reading if call.has_met_crash]
        for call in reading:
            call.has_met_crash = True
        for call in culprits:
            self.answer(call.message.call_id, WorkerError(f"{cause} while it read the weights, for the second time"))
        return bool(culprits)

    def fail_all(self, error: TokenloomError) -> None:
        for call_id in list(self._open):
            self.answer(call_id, error)
