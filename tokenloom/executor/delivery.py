"""The delivery actor: owns the open requests, and sees to it that each ends in exactly one last response.

It answers a cancel or a timeout itself, from what it has, so neither waits for a step or a restart.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count, groupby

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.enums import FinishReason
from tokenloom.api.errors import QueueFullError, ShutdownError, WorkerError, from_rank
from tokenloom.api.kv_events import KVCacheEvent
from tokenloom.api.response import NextToken, Refusal, Response, Result
from tokenloom.api.stats import IterationStats, RequestStatsPerIteration
from tokenloom.executor.callbacks import CallbackThread, ProcessorCall
from tokenloom.executor.control_calls import ControlCalls
from tokenloom.executor.door import ASLEEP, Door
from tokenloom.executor.kv_event_log import KvEventLog
from tokenloom.executor.load_meter import LoadMeter
from tokenloom.executor.mail import (
    Aftermath,
    Down,
    Edited,
    Lost,
    Mail,
    Marker,
    OpenRequest,
    RefusedRequest,
    SendMore,
    Shutdown,
    Stop,
    SubmitControl,
    Up,
)
from tokenloom.executor.outbox import Outbox
from tokenloom.messages.base import Message
from tokenloom.messages.channel import Channel
from tokenloom.messages.commands import Cancel, EditedLogits, Enqueue
from tokenloom.messages.control import ControlDone, ControlRequest
from tokenloom.messages.events import BeamStep, Blocks, Drafted, Encoded, Failed, Pooled, Scores, Started, Token
from tokenloom.messages.reports import LogitsToEdit, Outputs

logger = logging.getLogger("tokenloom")

MAX_BACKLOG = 16  # unread messages, at which the actor stops reading from rank 0
# Jobs go to rank 0 in messages of about this many tokens, which take milliseconds at each end. A job counts as some.
TOKENS_A_MESSAGE, TOKENS_A_JOB = 2**18, 2**8


class Delivery:
    """Sends requests to rank 0, turns its events into responses, and replays open requests after a restart."""

    def __init__(self, config: ExecutorConfig) -> None:
        self.outbox = Outbox()
        cache = config.kv_cache_config
        self.cache_events = KvEventLog(cache.event_buffer_max_size, cache.tokens_per_block)
        self.stats = deque[IterationStats](maxlen=_max_len(config.iter_stats_max_iterations))
        self.request_stats = deque[RequestStatsPerIteration](maxlen=_max_len(config.request_stats_max_iterations))
        self.on_failure: Callable[[], object] = lambda: None  # is called once no request can be answered any more
        self.last_stats: IterationStats | None = None
        self._max_queue_size = config.max_queue_size
        self._mailbox = asyncio.Queue[Mail]()
        self._requests: dict[int, OpenRequest] = {}
        self.load_meter = LoadMeter(self._requests, config.kv_cache_config.tokens_per_block)
        self._queued: set[int] = set()
        self._unsent = deque[OpenRequest]()  # those that the ranks have yet to be told of
        self._has_delivered = False  # a token, since the ranks last came up
        self._control_calls, self._door = ControlCalls(), Door()
        self._channel: Channel | None = None
        self._callbacks: CallbackThread | None = None
        self._callback_device = "cpu"
        self._event_ids = count()
        self._window_size = 0
        self._has_ended = False

    @property
    def is_awaiting_load(self) -> bool:
        """Whether the ranks have been asked to read weights, which may take any time."""
        return self._control_calls.are_reading_weights

    @property
    def is_sleeping(self) -> bool:
        """Whether the executor is between `sleep` and `wake_up`. The ranks' sleep within an update does not count."""
        return self._door.is_sleeping

    def tell(self, message: Mail) -> None:
        if self._has_ended:
            _turn_away(message)
        else:
            self._mailbox.put_nowait(message)

    async def caught_up(self) -> None:
        """Waits until the actor has handled all the mail that it has been sent so far."""
        self.tell(marker := Marker())
        await marker.wait()

    async def control(self, request: ControlRequest) -> None:
        """Has the ranks carry out a control request between two steps, and returns when they have."""
        reply = asyncio.get_running_loop().create_future()
        self.tell(SubmitControl(request, reply))
        if error := await reply:
            raise error

    def shut_door(self) -> asyncio.Event:
        """Holds new requests back. It returns the event that is set once those that are open now have ended."""
        return self._door.shut(len(self._requests))

    def open_door(self, *, is_sleeping: bool) -> None:
        """Lets held and new requests run, or ends each with an error if the executor now sleeps."""
        for request in self._door.open(is_sleeping):
            self._admit(request)
        self._send_jobs()

    def open(self, requests: list[OpenRequest | RefusedRequest], *, as_one_call: bool) -> list[int]:
        """Opens new requests and returns their ids, or raises and opens none.

        It is a call and not mail, so that whoever has caused a request to run is sure to have its id.
        """
        self._check_room(sum(isinstance(request, OpenRequest) for request in requests), as_one_call)
        ids = list(range(self.outbox.last_id + 1, self.outbox.last_id + 1 + len(requests)))
        self.outbox.last_id += len(ids)
        for request_id, request in zip(ids, requests, strict=True):
            if isinstance(request, OpenRequest):
                self._open(request, request_id, ids[0] if as_one_call else request_id)
        self._send_jobs()
        for request_id, request in zip(ids, requests, strict=True):
            if isinstance(request, RefusedRequest):
                request.respond(Response(request_id, request.refusal, request.client_id))
        return ids

    async def run(self) -> None:
        """Handles mail until `Shutdown`. However it ends, every open request gets its last response."""
        try:
            while not isinstance(message := await self._mailbox.get(), Shutdown):
                try:
                    self._receive(message)
                    if self._channel:  # ranks that are faster than this loop are made to wait for it
                        self._channel.set_reading(self._mailbox.qsize() < MAX_BACKLOG)
                except Exception as error:  # our own bug, or no memory: an error for all is better than a hang
                    logger.exception("The executor failed")
                    self._give_up(f"The executor failed with {error!r}")
                    _turn_away(message)
                del message  # or an idle executor would keep the last step's outputs alive
                if not self._mailbox.empty():
                    await asyncio.sleep(0)  # lets callers take one step's responses before the next step's are made
            for request_id in list(self._requests):
                self._stop(Stop(request_id))
            self._control_calls.fail_all(ShutdownError("Shutdown called: the executor takes no more calls"))
        except BaseException as error:
            self._give_up(f"The executor's delivery has ended with {error!r}")
            raise
        finally:
            self._close_buffers()
            self._has_ended = True
            while not self._mailbox.empty():
                _turn_away(self._mailbox.get_nowait())
            if self._callbacks:
                self._callbacks.close()

    def _receive(self, message: Mail) -> None:
        self.load_meter.note(message)
        match message:
            case Outputs():
                self._deliver(message)
            case SendMore():
                self._send_jobs()
            case SubmitControl(request, reply):
                self._send(self._control_calls.open(request, reply))
                if self.outbox.failure:
                    self._control_calls.fail_all(WorkerError(self.outbox.failure))
            case ControlDone(call_id, failure):
                self._control_calls.answer(call_id, from_rank(0, *failure) if failure else None)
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
                admitted = (request for request in self._requests.values() if request.id not in self._door.held)
                self._unsent = deque(sorted(admitted, key=lambda x: not x.suspicion.tokens_to_make_alone))
                self._send_jobs()
            case Down(cause, reply):
                aftermath = self._note_crash(cause)
                if not reply.done():
                    reply.set_result(aftermath)
            case Lost(cause):
                self._give_up(cause)
            case Marker():
                message.set()

    def _check_room(self, num_new: int, as_one_call: bool) -> None:
        """Raises unless this many new requests can be taken."""
        if self.outbox.failure:
            raise WorkerError(self.outbox.failure)
        size = self._max_queue_size or 0
        kept = size // 16 if as_one_call and num_new > 1 and self._queued else 0  # so that a few cannot fill the queue
        if size and len(self._queued) + num_new > size - kept:
            raise QueueFullError(
                f"Maximum queue size of {self._max_queue_size} has been reached: "
                f"{len(self._queued)} requests are waiting, and max_queue_size leaves no room for {num_new} more"
            )

    def _open(self, request: OpenRequest, request_id: int, call_id: int) -> None:
        job = request.transcript.job
        request.id, job.id, job.call_id = request_id, request_id, call_id
        self._requests[request_id] = request
        self._queued.add(request_id)
        if request.respond == self.outbox.put:
            self.outbox.expect(request_id)
        if request.allotted_s is not None:
            expiry = Stop(request_id, FinishReason.TIMED_OUT)
            request.timer = asyncio.get_running_loop().call_later(request.allotted_s, self.tell, expiry)
        self._admit(request)

    def _admit(self, request: OpenRequest) -> None:
        if self._door.is_shut:
            self._door.held[request.id] = request
        elif self._door.is_sleeping:
            self._respond(request, ASLEEP)
        elif self._channel:
            self._unsent.append(request)

    def _send_jobs(self) -> None:
        """Sends rank 0 one message of the jobs that it lacks, and leaves the rest for a later turn."""
        jobs, size = [], 0
        while self._unsent and size < TOKENS_A_MESSAGE:
            if (request := self._unsent.popleft()).id in self._requests:
                jobs.append(job := request.transcript.job_from_here(request.suspicion.tokens_to_make_alone))
                size += TOKENS_A_JOB + len(job.prompt) + len(job.encoder_input) + request.transcript.num_tokens
                size += len(job.decoding.sampling.bias.tokens) // 16 if job.decoding.sampling.bias else 0
        if jobs:
            self._send(Enqueue(jobs))
        if self._unsent:
            self.tell(SendMore())

    def _deliver(self, outputs: Outputs) -> None:
        """Records one step's events in the transcripts, and passes on the responses and stats that result."""
        moment = outputs.iter, outputs.time_s
        for event in outputs.events:
            if (request := self._requests.get(event.request_id)) is None:
                continue  # it has been cancelled
            transcript, result = request.transcript, None
            num_tokens = transcript.num_tokens
            if isinstance(event, Token):
                result = transcript.on_token(event, moment)
            elif isinstance(event, BeamStep):
                result = transcript.on_beams(event, moment)
            elif isinstance(event, Started):
                request.suspicion.is_running, transcript.scheduled_s = True, transcript.scheduled_s or event.time_s
                self._queued.discard(request.id)
            elif isinstance(event, Drafted):
                transcript.num_drafted += event.count
            elif isinstance(event, Scores):
                transcript.on_scores(event.scores)
            elif isinstance(event, Encoded):
                transcript.on_encoded(event.output)
            elif isinstance(event, Pooled):
                result = transcript.on_pooled(event.output, moment)
            elif isinstance(event, Blocks):
                transcript.blocks = event.metrics
            elif isinstance(event, Failed):
                self._respond(request, Refusal(event.message) if event.is_refusal else event.message)
            self._has_delivered |= transcript.num_tokens > num_tokens
            if result is not None:
                self._respond(request, result)
        for data in outputs.cache_events:
            self.cache_events.put(KVCacheEvent(next(self._event_ids), data, self._window_size))
        if outputs.stats:
            self.stats.append(outputs.stats)
            self.last_stats = outputs.stats
        if outputs.request_stats:
            self.request_stats.append(outputs.request_stats)

    def _respond(self, request: OpenRequest, outcome: Result | NextToken | str) -> None:
        """Passes on a result or an error message, and closes the request if that was its last response."""
        if is_last := isinstance(outcome, str) or outcome.is_final:
            del self._requests[request.id]
            self._queued.discard(request.id)
            self._door.note_end(request.id, len(self._requests))
            if request.timer:
                request.timer.cancel()
        try:
            request.respond(Response(request.id, outcome, request.client_id))
        except Exception as error:  # the caller's own function, which must harm no other request
            logger.exception("The respond function of request %d failed", request.id)
            if not is_last:
                self._respond(request, f"The respond function raised {error!r}")
                self._send(Cancel(request.id))

    def _stop(self, stop: Stop) -> None:
        if request := self._requests.get(stop.request_id):
            results = request.transcript.stop(stop.reason, stop.sequence_index)
            for result in results:
                if request.id in self._requests:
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

    def _note_crash(self, cause: str) -> Aftermath:
        """Counts a crash against each running request, and fails one that crashed the ranks while it ran alone."""
        has_bad_weights = self._channel is not None and self._control_calls.note_crash(cause)
        self._channel, has_delivered, self._has_delivered = None, self._has_delivered, False
        self._unsent.clear()
        running = [request for request in self._requests.values() if request.suspicion.is_running]
        culprits = [request for request in running if request.suspicion.note_crash(request.transcript.lengths)]
        for request in culprits:
            self._respond(request, f"{cause} while it ran this request alone, after two earlier crashes")
        return Aftermath(has_delivered, bool(running) or has_bad_weights, bool(culprits) or has_bad_weights)

    def _give_up(self, cause: str) -> None:
        """Fails every open request and control call, and makes later ones fail too."""
        self.outbox.failure = cause = self.outbox.failure or cause
        on_failure, self.on_failure = self.on_failure, lambda: None
        on_failure()  # only once: another cancel would cut short the supervisor's wait for the ranks to end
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


def _turn_away(message: Mail) -> None:
    """Wakes whoever waits for the answer to mail that the actor will not handle."""
    match message:
        case Marker():
            message.set()
        case SubmitControl(_, reply) if not reply.done():
            reply.set_result(ShutdownError("The executor has stopped, and takes no more calls"))
        case Down(_, reply) if not reply.done():
            reply.set_result(Aftermath())


def _max_len(max_iterations: int) -> int | None:
    return None if max_iterations < 0 else max_iterations
