"""The server's side of one client's connection."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec

from tokenloom.api.errors import (
    InvalidArgumentError,
    InvalidRequestError,
    QueueFullError,
    RequestError,
    ShutdownError,
    TokenloomError,
    UnsupportedError,
)
from tokenloom.api.kv_events import KVCacheEvent
from tokenloom.api.request import Request
from tokenloom.api.response import Response, Result
from tokenloom.bindings.ipc import frames, translate
from tokenloom.bindings.ipc.framing import (
    MAX_FRAME_BYTES,
    READ_BYTES,
    ProtocolError,
    Splitter,
    decode_untrusted,
)
from tokenloom.bindings.ipc.increments import Trimmer
from tokenloom.bindings.ipc.sender import Sender
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.executor.intake import num_returned
from tokenloom.executor.pacing import paced_map

MAX_OPEN_SEQUENCES = 16_384
RESULT_BYTES, NUMBER_BYTES = 500, 16  # about what a result takes while it waits, and each of its numbers
LINGER_S = 1.0  # for a client to read its last frames

_decoder = msgspec.msgpack.Decoder(frames.FromClient)


@dataclass(slots=True)
class OpenRequest:
    """Holds what the connection needs to know of a request until it ends."""

    wants_tokens: bool
    num_sequences: int
    log_probs_per_token: int  # 0 only if its results have no log probs at all, not even the prompt's
    trimmer: Trimmer | None  # if it is incremental
    executor_id: int = 0
    begun: set[int] = field(default_factory=set)  # the sequences that have had a token

    @classmethod
    def of(cls, given: frames.Submission, request: Request) -> "OpenRequest":
        trimmer = Trimmer(has_beams=request.sampling_config.beam_width > 1) if given.incremental else None
        log_probs_per_token = 1 + request.output_config.top_log_probs if translate.has_log_probs(request) else 0
        return cls(given.reply == "tokens", num_returned(request), log_probs_per_token, trimmer)


class Connection:
    """Answers one client's calls, and sends it the events of its requests.

    Requests are known by the client's own ids, so it cannot reach those of another client.
    """

    def __init__(
        self,
        executor: AsyncExecutor,
        welcome: frames.Welcome,
        get_tokenizer: Callable[[], Awaitable[str]],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._executor, self._welcome, self._get_tokenizer = executor, welcome, get_tokenizer
        self._reader, self._writer = reader, writer
        self.open: dict[int, OpenRequest] = {}
        self.is_draining = self._is_greeted = False
        self._num_sequences = 0
        self._sender = Sender(writer)
        self._send = self._sender.send
        self._subscription: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        """Answers calls in order until the connection ends, and then cancels the requests that are still open."""
        splitter = Splitter(MAX_FRAME_BYTES)
        try:
            while data := await self._reader.read(READ_BYTES):
                for body in splitter.feed(data):
                    self._send(await self._reply_to(body))
                    await asyncio.sleep(0)  # a flood of calls must not keep the others waiting
                    await self._writer.drain()
        except ProtocolError as error:
            self._send(translate.to_error(error))
        except ConnectionError:
            pass
        finally:
            await self._close()

    def hang_up(self) -> None:
        """Ends `serve`. The call being answered is finished first, so that no request of it escapes being cancelled."""
        if not self._writer.is_closing():
            self._writer.transport.pause_reading()  # type: ignore[attr-defined]
        self._reader.set_exception(ConnectionAbortedError())
        asyncio.get_running_loop().call_later(2 * LINGER_S, self._sender.abort)

    async def _close(self) -> None:
        """Cancels the open requests, and gives the client a moment to read their last frames."""
        if self._subscription:
            self._subscription.cancel()
        with suppress(ShutdownError):
            await asyncio.gather(*(self._executor.cancel_request(each.executor_id) for each in self.open.values()))
        await self._sender.close(LINGER_S)

    async def _reply_to(self, body: bytearray) -> frames.Reply:
        """Returns the reply to a frame, which may be an error. Raises ProtocolError if the connection must end."""
        try:
            return await self._answer(decode_untrusted(_decoder, body))
        except TokenloomError as error:
            if isinstance(error, ProtocolError):
                raise
            if not self._is_greeted:
                raise ProtocolError(f"The first frame must be a hello: {error}") from None
            return translate.to_error(error)

    async def _answer(self, call: frames.FromClient) -> frames.Reply:
        match call:
            case frames.Hello(version):
                if version != frames.VERSION:
                    raise ProtocolError(f"version={version}: this server speaks version {frames.VERSION}")
                self._is_greeted = True
                return self._welcome
            case _ if not self._is_greeted:
                raise ProtocolError("The first frame must be a hello")
            case frames.Enqueue(submissions):
                await self._enqueue(submissions)
            case frames.Cancel(request_id, sequence_index) if request_id in self.open:
                await self._executor.cancel_request(self.open[request_id].executor_id, sequence_index)
            case frames.GetTokenizer():
                return frames.Tokenizer(await self._get_tokenizer())
            case frames.GetStats():
                return frames.Stats(self._executor.last_iteration_stats)
            case frames.GetHealth():
                return frames.Health(not self.is_draining and await self._executor.can_enqueue_requests())
            case frames.Subscribe():
                return await self._subscribe()
        return frames.Ok()

    async def _subscribe(self) -> frames.Subscribed:
        if frames.KV_EVENTS not in self._welcome.extensions:
            raise UnsupportedError(translate.NO_KV_EVENTS)
        if self._subscription:
            raise InvalidArgumentError("This connection has subscribed already")
        log = await self._executor.get_kv_cache_event_manager()
        self._subscription = asyncio.create_task(self._relay_kv_events(log.subscribe()))
        return frames.Subscribed(log.tokens_per_block)

    async def _relay_kv_events(self, batches: AsyncIterator[list[KVCacheEvent]]) -> None:
        """Sends events no faster than the client reads. One that is too slow gets a snapshot, and is not dropped."""
        with suppress(ConnectionError):
            async for events in batches:
                self._send(frames.KvEvents(events))
                await self._writer.drain()

    async def _enqueue(self, submissions: list[frames.Submission]) -> None:
        """Enqueues all the requests of a call, or none."""
        if self.is_draining:
            raise ShutdownError("The server is shutting down")
        new: dict[int, OpenRequest] = {}
        total = self._num_sequences

        def to_request(given: frames.Submission) -> Request:
            nonlocal total
            if given.id in self.open or given.id in new:
                raise InvalidArgumentError(f"id={given.id} is in use on this connection")
            request = translate.to_request(given)
            request.client_id, new[given.id] = given.id, OpenRequest.of(given, request)
            if (total := total + num_returned(request)) > MAX_OPEN_SEQUENCES:
                raise QueueFullError(f"A connection may have {MAX_OPEN_SEQUENCES} sequences open")
            return request

        requests = await paced_map(to_request, submissions)
        self.open |= new
        self._num_sequences += sum(each.num_sequences for each in new.values())
        try:
            ids = await self._executor.enqueue_requests(requests, respond=self._relay, as_one_call=True)
        except TokenloomError:
            for request_id in new:
                self._forget(request_id)
            raise
        for each, executor_id in zip(new.values(), ids, strict=True):
            each.executor_id = executor_id

    def _relay(self, response: Response) -> None:
        """Sends one of the executor's responses to the client, as an event."""
        request_id = response.client_id
        assert request_id is not None
        try:
            result = response.result
        except RequestError as error:
            self._send(frames.Failed(request_id, str(error), is_refusal=isinstance(error, InvalidRequestError)))
        else:
            self._send_result(request_id, result)
        if response.is_last:
            self._forget(request_id)

    def _send_result(self, request_id: int, result: Result) -> None:
        if (request := self.open[request_id]).wants_tokens:
            if result.sequence_index in request.begun:
                self._send(translate.to_token(request_id, result, is_first=False))
            else:  # a sequence's first token brings all the prompt's log probs, so its frame is made late
                self._sender.send_late(partial(translate.to_token, request_id, result, is_first=True), RESULT_BYTES)
                request.begun.add(result.sequence_index)
        elif not request.log_probs_per_token:
            self._send(translate.to_outcome_without_log_probs(request_id, result))
        elif request.trimmer:
            self._send(request.trimmer.to_outcome(request_id, result))
        else:  # each result repeats all the log probs so far, and those must not pile up unread
            num_tokens = sum(map(len, result.output_token_ids))
            num_bytes = RESULT_BYTES + NUMBER_BYTES * num_tokens * request.log_probs_per_token
            self._sender.send_late(partial(translate.to_outcome, request_id, result), num_bytes)

    def _forget(self, request_id: int) -> None:
        self._num_sequences -= self.open.pop(request_id).num_sequences
