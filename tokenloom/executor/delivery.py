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
from tokenloom.executor.callbacks import CallbackThread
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
    SendMore,
    Shutdown,
    Stop,
    SubmitControl,
    Up,
)
from tokenloom.executor.open_request import OpenRequest, RefusedRequest
from tokenloom.executor.outbox import Outbox
from tokenloom.executor.stats_log import StatsLog
from tokenloom.executor.transcript import Moment
from tokenloom.messages.base import Message
from tokenloom.messages.channel import Channel
from tokenloom.messages.commands import Cancel, EditedLogits, Enqueue
from tokenloom.messages.control import ControlDone, ControlRequest
from tokenloom.messages.events import BeamStep, Blocks, Drafted, Encoded, Event, Failed, Pooled, Scores, Started, Token
from tokenloom.messages.job import Job
from tokenloom.messages.reports import LogitsToEdit, Outputs

logger = logging.getLogger("tokenloom")

MAX_BACKLOG = 16  # unread messages, at which the actor stops reading from rank 0
# Jobs go to rank 0 in messages of about this many tokens, which take milliseconds at each end.
TOKENS_PER_MESSAGE = 2**18
# What a job's other fields cost to send, in tokens.
TOKENS_PER_JOB, BIAS_BYTES_PER_TOKEN = 2**8, 16


class Delivery:
    """Sends requests to rank 0, turns its events into responses, and replays open requests after a restart."""

    def __init__(self, config: ExecutorConfig) -> None:
        cache = config.kv_cache_config
        self._mailbox = asyncio.Queue[Mail]()
        self._has_ended = False
        self.on_failure: Callable[[], object] = lambda: None  # is called once no request can be answered any more

        self._requests: dict[int, OpenRequest] = {}  # by id
        self._queued: set[int] = set()  # the ids of those that have never run, which `max_queue_size` limits
        self._max_queue_size = config.max_queue_size
        self._unsent = deque[OpenRequest]()  # those that the ranks have yet to be told of
        self._control_calls, self._door = ControlCalls(), Door()
        self._callbacks: CallbackThread | None = None

        # What callers read.
        self.outbox, self.stats = Outbox(), StatsLog(config)
        self.load_meter = LoadMeter(self._requests, cache.tokens_per_block)
        self.cache_events = KvEventLog(cache.event_buffer_max_size, cache.tokens_per_block)
        self._event_ids = count()

        # What is known of the present ranks.
        self._channel: Channel | None = None  # to rank 0, or None while they are down
        self._has_delivered = False  # whether they have made a token
        self._callback_device = "cpu"
        self._window_size = 0  # which every KV cache event states

    @property
    def is_awaiting_load(self) -> bool:
        """Whether the ranks have been asked to read weights, which may take any time."""
        return self._control_calls.are_reading_weights

    @property
    def is_sleeping(self) -> bool:
        """Whether the executor is between `sleep` and `wake_up`. The ranks' sleep within an update does not count."""
        return self._door.is_sleeping

    def tell(self, message: Mail) -> None:
        """Sends the actor mail, and does not wait. Once it has ended, whoever expects a reply gets one at once."""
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
                self._handle_or_give_up(message)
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

    def _handle_or_give_up(self, message: Mail) -> None:
        try:
            self._handle(message)
            if self._channel:  # ranks that are faster than this loop are made to wait for it
                self._channel.set_reading(self._mailbox.qsize() < MAX_BACKLOG)
        except Exception as error:  # our own bug, or no memory: an error for all is better than a hang
            logger.exception("The executor failed")
            self._give_up(f"The executor failed with {error!r}")
            _turn_away(message)

    def _handle(self, message: Mail) -> None:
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
            case Up():
                self._replay(message)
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
        # A call of several requests leaves a sixteenth free, so that a few large calls cannot shut out all others.
        reserved = size // 16 if as_one_call and num_new > 1 and self._queued else 0
        if size and len(self._queued) + num_new > size - reserved:
            raise QueueFullError(
                f"Maximum queue size of {self._max_queue_size} has been reached: "
                f"{len(self._queued)} requests are waiting, and max_queue_size leaves no room for {num_new} more"
            )

    def _open(self, request: OpenRequest, request_id: int, call_id: int) -> None:
        """Gives a new request its id, starts its timer, and takes it to the door."""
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
        """Holds a request, turns it away or queues it to be sent. While the ranks are down, it awaits the replay."""
        if self._door.is_shut:
            self._door.held[request.id] = request
        elif self._door.is_sleeping:
            self._respond(request, ASLEEP)
        elif self._channel:
            self._unsent.append(request)

    def _replay(self, up: Up) -> None:
        """Sends ranks that have just come up every unanswered control call and open request, suspects first."""
        self._channel, self._callback_device = up.channel, up.callback_device
        self._window_size = up.limits.windows[0] or up.limits.model.max_seq_len
        for control in self._control_calls.unanswered:
            self._send(control)
        admitted = (request for request in self._requests.values() if request.id not in self._door.held)
        self._unsent = deque(sorted(admitted, key=lambda request: not request.suspicion.tokens_to_make_alone))
        self._send_jobs()

    def _send_jobs(self) -> None:
        """Sends rank 0 one message of the jobs that it lacks, and leaves the rest for a later turn."""
        jobs, size = [], 0
        while self._unsent and size < TOKENS_PER_MESSAGE:
            if (request := self._unsent.popleft()).id in self._requests:
                jobs.append(job := request.transcript.job_from_here(request.suspicion.tokens_to_make_alone))
                size += _size_in_tokens(job) + request.transcript.num_tokens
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
            transcript = request.transcript
            num_tokens = transcript.num_tokens
            outcome: Result | NextToken | str | None
            if isinstance(event, Token):
                outcome = transcript.on_token(event, moment)
            else:
                outcome = self._record_other(request, event, moment)
            self._has_delivered |= transcript.num_tokens > num_tokens
            if outcome is not None:
                self._respond(request, outcome)
        for data in outputs.cache_events:
            self.cache_events.put(KVCacheEvent(next(self._event_ids), data, self._window_size))
        self.stats.add(outputs)

    def _record_other(self, request: OpenRequest, event: Event, moment: Moment) -> Result | str | None:
        """Records an event that is not a token. It returns a result or an error message, if one is due."""
        transcript = request.transcript
        match event:
            case BeamStep():
                return transcript.on_beams(event, moment)
            case Started():
                request.is_running = True
                transcript.scheduled_s = transcript.scheduled_s or event.time_s  # a replay starts it again
                self._queued.discard(request.id)
            case Drafted():
                transcript.num_drafted += event.count
            case Scores():
                transcript.on_scores(event.scores)
            case Encoded():
                transcript.on_encoded(event.output)
            case Pooled():
                return transcript.on_pooled(event.output, moment)
            case Blocks():
                transcript.blocks = event.metrics
            case Failed():
                return Refusal(event.message) if event.is_refusal else event.message
        return None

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
                self._fail(request, f"The respond function raised {error!r}")

    def _fail(self, request: OpenRequest, message: str) -> None:
        """Ends a request with an error, and has the ranks drop it."""
        self._respond(request, message)
        self._send(Cancel(request.id))

    def _stop(self, stop: Stop) -> None:
        """Ends a request, or one of its sequences, with the tokens that it has, and has the ranks drop it."""
        if request := self._requests.get(stop.request_id):
            results = request.transcript.stop(stop.reason, stop.sequence_index)
            for result in results:
                if request.id in self._requests:
                    self._respond(request, result)
            if results:
                self._send(Cancel(request.id, stop.sequence_index))

    def _start_callbacks(self, message: LogitsToEdit) -> None:
        """Hands a step's logits to the callback thread, which sends `Edited` when it has finished."""
        calls = []
        for (request_id, index), rows in groupby(message.rows, lambda row: (row.request_id, row.sequence_index)):
            if (request := self._requests.get(request_id)) and (call := request.processor_call(index, list(rows))):
                calls.append(call)
        if self._channel is None:
            return
        loop, edited = asyncio.get_running_loop(), Edited(self._channel, message.ticket, calls)

        def report() -> None:
            with suppress(RuntimeError):  # the loop has closed in the meantime
                loop.call_soon_threadsafe(self.tell, edited)

        self._callbacks = self._callbacks or CallbackThread(self._callback_device)
        self._callbacks.submit(calls, report)

    def _finish_callbacks(self, edited: Edited) -> None:
        """Returns edited logits to the ranks that sent them, and fails each request whose processor has raised."""
        logits: dict[int, bytes] = {}
        for call in edited.calls:
            if call.error is None:
                logits |= call.edited()
            elif request := self._requests.get(call.request_id):
                self._fail(request, call.error)
        edited.channel.send(EditedLogits(edited.ticket, logits))

    def _note_crash(self, cause: str) -> Aftermath:
        """Counts a crash against each running request, and fails one that crashed the ranks while it ran alone."""
        has_bad_weights = self._channel is not None and self._control_calls.note_crash(cause)
        self._channel, has_delivered, self._has_delivered = None, self._has_delivered, False
        self._unsent.clear()
        running = [request for request in self._requests.values() if request.is_running]
        has_culprit = has_bad_weights
        for request in running:
            request.is_running = False
            if request.suspicion.note_crash(request.transcript.lengths):
                self._respond(request, f"{cause} while it ran this request alone, after two earlier crashes")
                has_culprit = True
        return Aftermath(has_delivered, was_busy=bool(running) or has_bad_weights, has_culprit=has_culprit)

    def _give_up(self, cause: str) -> None:
        """Fails every open request and control call, and makes later ones fail too."""
        self.outbox.failure = cause = self.outbox.failure or cause
        on_failure, self.on_failure = self.on_failure, lambda: None
        on_failure()  # only once: another cancel would cut short the supervisor's wait for the ranks to end
        self._control_calls.fail_all(WorkerError(cause))
        for request in list(self._requests.values()):
            self._fail(request, cause)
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


def _size_in_tokens(job: Job) -> int:
    """Estimates the cost of sending a job, apart from its outputs so far."""
    size = TOKENS_PER_JOB + len(job.prompt) + len(job.encoder_input)
    if bias := job.decoding.sampling.bias:
        size += len(bias.tokens) // BIAS_BYTES_PER_TOKEN
    return size
