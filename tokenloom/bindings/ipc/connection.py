"""The server's side of one client's connection."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from tokenloom.api.errors import InvalidArgumentError, QueueFullError, ShutdownError, TokenloomError
from tokenloom.api.response import Response
from tokenloom.bindings.ipc import frames, translate
from tokenloom.bindings.ipc.framing import (
    MAX_FRAME_BYTES,
    READ_BYTES,
    ProtocolError,
    Splitter,
    append_frame,
    decode_untrusted,
)
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.executor.intake import num_returned

MAX_OPEN_SEQUENCES = 16_384
MAX_UNREAD_BYTES = 64 * 2**20
LINGER_S = 1.0  # for a client to read its last frames

_decoder = msgspec.msgpack.Decoder(frames.FromClient)


@dataclass(slots=True)
class OpenRequest:
    """Holds what the connection needs to know of a request until it ends."""

    wants_tokens: bool
    num_sequences: int
    executor_id: int = 0
    begun: set[int] = field(default_factory=set)  # the sequences that have had a token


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
        self._unsent = bytearray()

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
        asyncio.get_running_loop().call_later(2 * LINGER_S, self._drop_unread)

    async def _close(self) -> None:
        """Cancels the open requests, and gives the client a moment to read their last frames."""
        with suppress(ShutdownError):
            await asyncio.gather(*(self._executor.cancel_request(each.executor_id) for each in self.open.values()))
        self._flush()
        self._writer.close()
        with suppress(ConnectionError, TimeoutError):
            await asyncio.wait_for(asyncio.shield(self._writer.wait_closed()), LINGER_S)
        self._drop_unread()

    def _drop_unread(self) -> None:
        if self._writer.transport.get_write_buffer_size():
            self._writer.transport.abort()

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
        return frames.Ok()

    async def _enqueue(self, submissions: list[frames.Submission]) -> None:
        """Enqueues all the requests of a call, or none."""
        if self.is_draining:
            raise ShutdownError("The server is shutting down")
        requests, new, total = [], {}, self._num_sequences
        for given in submissions:
            if given.id in self.open or given.id in new:
                raise InvalidArgumentError(f"id={given.id} is in use on this connection")
            requests.append(request := translate.to_request(given))
            request.client_id, new[given.id] = given.id, OpenRequest(given.reply == "tokens", num_returned(request))
            if (total := total + num_returned(request)) > MAX_OPEN_SEQUENCES:
                raise QueueFullError(f"A connection may have {MAX_OPEN_SEQUENCES} sequences open")
        self.open |= new
        self._num_sequences = total
        try:
            ids = await self._executor.enqueue_requests(requests, respond=self._relay)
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
        if response.has_error():
            self._send(frames.Failed(request_id, response.error_msg))
        elif (request := self.open[request_id]).wants_tokens:
            result = response.result
            self._send(translate.to_token(request_id, result, is_first=result.sequence_index not in request.begun))
            request.begun.add(result.sequence_index)
        else:
            self._send(translate.to_outcome(request_id, response.result))
        if response.is_last:
            self._forget(request_id)

    def _forget(self, request_id: int) -> None:
        self._num_sequences -= self.open.pop(request_id).num_sequences

    def _send(self, frame: frames.Frame) -> None:
        """Queues a frame. All the frames of one turn of the event loop go out in one write."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        append_frame(self._unsent, frame)

    def _flush(self) -> None:
        """Writes the queued frames, or drops the connection if the client has left too much unread."""
        data, self._unsent, transport = self._unsent, bytearray(), self._writer.transport
        if transport.is_closing():
            return
        if transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
            transport.abort()  # this ends `serve`
        else:
            transport.write(data)
