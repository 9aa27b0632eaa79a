"""The delivery actor: owns the open requests, and sees to it that each ends in exactly one last response.

It answers a cancel or a timeout itself, from what it has, so neither waits for a step or a restart.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, groupby

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.enums import FinishReason
from tokenloom.api.errors import QueueFullError, ShutdownError, TokenloomError, WorkerError
from tokenloom.api.kv_events import KVCacheEvent
from tokenloom.api.response import NextToken, Refusal, Response, Result
from tokenloom.api.stats import IterationStats, RequestStatsPerIteration
from tokenloom.executor.callbacks import CallbackThread, Processor, ProcessorCall
from tokenloom.executor.control_calls import ControlCalls
from tokenloom.executor.lora_registry import RegisteredAdapter
from tokenloom.executor.outbox import EventBuffer, Outbox
from tokenloom.executor.transcript import Transcript
from tokenloom.messages.base import Message
from tokenloom.messages.channel import Channel
from tokenloom.messages.commands import Cancel, EditedLogits, Enqueue
from tokenloom.messages.control import ControlDone, ControlRequest
from tokenloom.messages.events import BeamStep, Blocks, Drafted, Encoded, Failed, Scores, Started, Token
from tokenloom.messages.limits import Limits
from tokenloom.messages.reports import LogitsToEdit, Outputs

logger = logging.getLogger("tokenloom")

CRASHES_TO_ISOLATE = 2  # a request that was running in this many crashes is replayed alone
MAX_BACKLOG = 16  # unread messages, at which the actor stops reading from rank 0


@dataclass(slots=True)
class OpenRequest:
    """Holds what delivery knows of a request that has not had its last response."""

    id: int
    client_id: int | None
    transcript: Transcript
    processor: Processor | None
    allotted_s: float | None
    respond: Callable[[Response], None]
    adapter: RegisteredAdapter | None  # held so that its temporary file lasts as long as the request
    timer: asyncio.TimerHandle | None = None
    is_running: bool = False
    num_crashes: int = 0


@dataclass
class Submit:
    """Asks to open new requests. The reply is None, or the error that refuses them all."""

    requests: list[OpenRequest]
    reply: asyncio.Future[TokenloomError | None]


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


@dataclass
class Down:
    """Says that the ranks have failed, and are being started again."""

    cause: str


@dataclass
class Lost:
    """Says that the ranks have failed, and will not be started again."""

    cause: str


class Marker(asyncio.Event):
    """Is set when the actor reads it, which shows that all earlier mail has been handled."""


class Shutdown:
    """Asks the actor to cancel what is open and to end."""


FromRanks = Outputs | LogitsToEdit | ControlDone
Mail = Submit | SubmitControl | Stop | Edited | Up | Down | Lost | Marker | Shutdown | FromRanks


class Delivery:
    """Sends requests to rank 0, turns its events into responses, and replays open requests after a restart."""

    def __init__(self, config: ExecutorConfig) -> None:
        self.outbox = Outbox()
        self.cache_events = EventBuffer(config.kv_cache_config.event_buffer_max_size)
        self.stats = deque[IterationStats](maxlen=_max_len(config.iter_stats_max_iterations))
        self.request_stats = deque[RequestStatsPerIteration](maxlen=_max_len(config.request_stats_max_iterations))
        self.last_stats: IterationStats | None = None
        self.num_finished = 0
        self._max_queue_size = config.max_queue_size
        self._mailbox = asyncio.Queue[Mail]()
        self._requests: dict[int, OpenRequest] = {}
        self._queued: set[int] = set()
        self._control_calls = ControlCalls()
        self._channel: Channel | None = None
        self._callbacks: CallbackThread | None = None
        self._callback_device = "cpu"
        self._event_ids = count()
        self._window_size = 0
        self._has_ended = False

    def tell(self, message: Mail) -> None:
        self._mailbox.put_nowait(message)

    async def caught_up(self) -> None:
        """Waits until the actor has handled all the mail that it has been sent so far."""
        if not self._has_ended:
            self.tell(marker := Marker())
            await marker.wait()

    async def run(self) -> None:
        """Handles mail until `Shutdown`. However it ends, every open request gets its last response."""
        try:
            while not isinstance(message := await self._mailbox.get(), Shutdown):
                try:
                    self._receive(message)
                except Exception as error:  # our own bug, or no memory: an error for all is better than a hang
                    logger.exception("The executor failed")
                    self._give_up(f"The executor failed with {error!r}")
                del message  # or an idle executor would keep the last batch of requests alive
                if self._channel:  # ranks that are faster than this loop are made to wait for it
                    self._channel.set_reading(self._mailbox.qsize() < MAX_BACKLOG)
                if not self._mailbox.empty():
                    await asyncio.sleep(0)  # lets callers take one step's responses before the next step's are made
        finally:
            for request_id in list(self._requests):
                self._stop(Stop(request_id))
            self._control_calls.fail_all(ShutdownError("Shutdown called: the executor takes no more calls"))
            self._close_buffers()
            self._has_ended = True
            while not self._mailbox.empty():
                if isinstance(unread := self._mailbox.get_nowait(), Marker):
                    unread.set()
            if self._callbacks:
                self._callbacks.close()

    def _receive(self, message: Mail) -> None:
        match message:
            case Outputs():
                self._deliver(message)
            case Submit(requests, reply):
                if not reply.cancelled():
                    if (refusal := self._refusal(len(requests))) is None:
                        self._open(requests)
                    reply.set_result(refusal)
            case SubmitControl(request, reply):
                self._send(self._control_calls.open(request, reply))
                if self.outbox.failure:
                    self._control_calls.fail_all(WorkerError(self.outbox.failure))
            case ControlDone(call_id):
                self._control_calls.answer(call_id)
            case Stop():
                self._stop(message)
            case LogitsToEdit():
                self._start_callbacks(message)
            case Edited():
                self._finish_callbacks(message)
            case Up(channel, limits, callback_device):
                self._callback_device = callback_device
                self._channel, self._window_size = channel, limits.windows[0] or limits.model.max_seq_len
                for control in self._control_calls.unanswered:
                    self._send(control)
                replays = self._requests.values()
                self._send(Enqueue([r.transcript.replay(alone=r.num_crashes >= CRASHES_TO_ISOLATE) for r in replays]))
            case Down(cause):
                self._note_crash(cause)
            case Lost(cause):
                self._give_up(cause)
            case Marker():
                message.set()

    def _refusal(self, num_new: int) -> TokenloomError | None:
        """Returns the error that refuses this many new requests, or None if they can be taken."""
        if self.outbox.failure:
            return WorkerError(self.outbox.failure)
        if self._max_queue_size and len(self._queued) + num_new > self._max_queue_size:
            return QueueFullError(
                f"Maximum queue size of {self._max_queue_size} has been reached: "
                f"{len(self._queued)} requests are waiting, and max_queue_size leaves no room for {num_new} more"
            )
        return None

    def _open(self, requests: list[OpenRequest]) -> None:
        for request in requests:
            self._requests[request.id] = request
            self._queued.add(request.id)
            if request.respond == self.outbox.put:
                self.outbox.expect(request.id)
            if request.allotted_s is not None:
                expiry = Stop(request.id, FinishReason.TIMED_OUT)
                request.timer = asyncio.get_running_loop().call_later(request.allotted_s, self.tell, expiry)
        self._send(Enqueue([request.transcript.job for request in requests]))

    def _deliver(self, outputs: Outputs) -> None:
        """Records one step's events in the transcripts, and passes on the responses and stats that result."""
        moment = outputs.iter, outputs.time_s
        for event in outputs.events:
            if (request := self._requests.get(event.request_id)) is None:
                continue  # it has been cancelled
            transcript, result = request.transcript, None
            if isinstance(event, Token):
                result = transcript.on_token(event, moment)
            elif isinstance(event, BeamStep):
                result = transcript.on_beams(event, moment)
            elif isinstance(event, Started):
                request.is_running, transcript.scheduled_s = True, transcript.scheduled_s or event.time_s
                self._queued.discard(request.id)
            elif isinstance(event, Drafted):
                transcript.num_drafted += event.count
            elif isinstance(event, Scores):
                transcript.on_scores(event.scores)
            elif isinstance(event, Encoded):
                transcript.encoder_output = event.output
            elif isinstance(event, Blocks):
                transcript.blocks = event.metrics
            elif isinstance(event, Failed):
                self._respond(request, Refusal(event.message) if event.is_refusal else event.message)
            if result is not None:
                self._respond(request, result)
                self.num_finished += result.is_final
        for data in outputs.cache_events:
            self.cache_events.put(KVCacheEvent(next(self._event_ids), data, self._window_size))
        if outputs.stats:
            self.stats.append(outputs.stats)
            self.last_stats = outputs.stats
        if outputs.request_stats:
            self.request_stats.append(outputs.request_stats)

    def _respond(self, request: OpenRequest, outcome: Result | NextToken | str) -> None:
        """Passes on a result or an error message, and closes the request if that was its last response."""
        request.respond(Response(request.id, outcome, request.client_id))
        if isinstance(outcome, str) or outcome.is_final:
            del self._requests[request.id]
            self._queued.discard(request.id)
            if request.timer:
                request.timer.cancel()

    def _stop(self, stop: Stop) -> None:
        if request := self._requests.get(stop.request_id):
            results = request.transcript.stop(stop.reason, stop.sequence_index)
            for result in results:
                self._respond(request, result)
            if results:
                self._send(Cancel(request.id, stop.sequence_index))

    def _start_callbacks(self, message: LogitsToEdit) -> None:
        calls = []
        for (request_id, index), group in groupby(message.rows, lambda row: (row.request_id, row.sequence_index)):
            request, rows = self._requests.get(request_id), list(group)
            if request and request.processor and (ids := request.transcript.ids_of(index)):
                entries, logits = [row.entry for row in rows], bytearray().join(row.logits for row in rows)
                calls.append(ProcessorCall(request.processor, request_id, request.client_id, ids, entries, logits))
        if self._channel is None:
            return
        loop, edited = asyncio.get_running_loop(), Edited(self._channel, message.ticket, calls)

        def report() -> None:
            with suppress(RuntimeError):  # the loop has closed in the meantime
                loop.call_soon_threadsafe(self.tell, edited)

        self._callbacks = self._callbacks or CallbackThread(self._callback_device)
        self._callbacks.submit(calls, report)

    def _finish_callbacks(self, edited: Edited) -> None:
        logits: dict[int, bytes] = {}
        for call in edited.calls:
            if call.error is None:
                logits |= call.edited()
            elif request := self._requests.get(call.request_id):
                self._respond(request, call.error)
                self._send(Cancel(request.id))
        edited.channel.send(EditedLogits(edited.ticket, logits))

    def _note_crash(self, cause: str) -> None:
        """Counts a crash against each running request, and fails one that crashed the ranks while it ran alone."""
        self._channel = None
        for request in [request for request in self._requests.values() if request.is_running]:
            request.is_running, request.num_crashes = False, request.num_crashes + 1
            if request.num_crashes > CRASHES_TO_ISOLATE:
                self._respond(request, f"{cause} while it ran this request alone, after two earlier crashes")

    def _give_up(self, cause: str) -> None:
        """Fails every open request and control call, and makes later ones fail too."""
        self.outbox.failure = cause
        self._control_calls.fail_all(WorkerError(cause))
        for request in list(self._requests.values()):
            self._respond(request, cause)
            self._send(Cancel(request.id))
        self._close_buffers()

    def _close_buffers(self) -> None:
        self.outbox.close()
        self.cache_events.close()

    def _send(self, message: Message) -> None:
        """Sends a message to rank 0, or drops it while the ranks are down: `Up` replays what is open by then."""
        if self._channel:
            self._channel.send(message)


def _max_len(max_iterations: int) -> int | None:
    return None if max_iterations < 0 else max_iterations
