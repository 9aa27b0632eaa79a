"""`IpcClient`, the Python client of the IPC protocol."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from tokenloom.api.errors import InvalidArgumentError, ShutdownError, UnsupportedError, WorkerError
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.request import Request
from tokenloom.api.response import Response, Result
from tokenloom.api.stats import IterationStats
from tokenloom.bindings.ipc import frames, translate
from tokenloom.bindings.ipc.framing import HEADER, MAX_FRAME_BYTES, READ_BYTES, Splitter, append_frame
from tokenloom.bindings.ipc.increments import Joiner
from tokenloom.executor.base import ExecutorBase, Respond
from tokenloom.executor.kv_event_log import KvEventLog
from tokenloom.executor.outbox import Outbox

MAX_KV_EVENTS = 2**16  # that wait for `get_latest_events`

_decoder = msgspec.msgpack.Decoder(frames.FromServer)


class _OpenRequest(NamedTuple):
    respond: Respond
    client_id: int | None
    to_result: Callable[[frames.Outcome], Result]


class IpcClient(ExecutorBase):
    """Offers AsyncExecutor's methods for an executor in another process.

    `async with` connects and disconnects. If the server goes away, each open request gets an error response.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self._outbox = os.fspath(path), Outbox()
        self._open: dict[int, _OpenRequest] = {}
        self._replies = deque[asyncio.Future[frames.Reply]]()
        self._connecting: asyncio.Task[None] | None = None
        self._reading: asyncio.Task[None] | None = None
        self._welcome: frames.Welcome | None = None
        self._last_stats: IterationStats | None = None
        self._subscribing: asyncio.Future[frames.Reply] | None = None
        self._kv_events: KvEventLog | None = None
        self._is_shut_down = False

    async def start(self) -> None:
        """Connects, and returns once the server's model is ready."""
        if self._is_shut_down:
            raise ShutdownError("Shutdown called: the client takes no more calls")
        self._connecting = self._connecting or asyncio.create_task(self._connect())
        await asyncio.shield(self._connecting)

    async def shutdown(self) -> None:
        """Cancels what this client has open, and disconnects. The server goes on."""
        was_running, self._is_shut_down = not self._is_shut_down, True
        if self._reading:
            if was_running and not self._writer.is_closing():
                self._writer.write_eof()  # the server answers this with each open request's last result
            await asyncio.wait([self._reading], timeout=5 if self._welcome else 0)
            self._writer.transport.abort()
            await asyncio.wait([self._reading])

    @property
    def model_info(self) -> ModelInfo:
        if (welcome := self._welcome) is None:
            raise WorkerError("The client has not connected: use `async with`, or await `start()`")
        return translate.to_model_info(welcome)

    async def can_enqueue_requests(self) -> bool:
        with suppress(ShutdownError, WorkerError):
            await self.start()
            return bool((await _checked(self._call(frames.GetHealth()))).healthy)
        return False

    async def get_tokenizer(self) -> str:
        """Returns the server's tokenizer, as the text of a `tokenizer.json`."""
        await self.start()
        return str((await _checked(self._call(frames.GetTokenizer()))).json)

    async def get_latest_iteration_stats(self) -> list[IterationStats]:
        """Returns a list with the newest step's stats, or an empty one if those have been returned before."""
        await self.start()
        previous, self._last_stats = self._last_stats, (await _checked(self._call(frames.GetStats()))).stats
        return [self._last_stats] if self._last_stats and self._last_stats != previous else []

    async def get_latest_request_stats(self) -> Any:
        raise UnsupportedError("Request stats are not sent over IPC: they would show other clients' requests")

    async def get_kv_cache_event_manager(self) -> KvEventLog:
        """Subscribes to the server's KV cache events, if it offers them. They start with a snapshot of the cache."""
        await self.start()
        assert self._welcome is not None
        if frames.KV_EVENTS not in self._welcome.extensions:  # an older server would call it an invalid call
            raise UnsupportedError(translate.NO_KV_EVENTS)
        self._subscribing = self._subscribing or self._call(frames.Subscribe())
        await _checked(self._subscribing)
        assert self._kv_events is not None
        return self._kv_events

    async def _connect(self) -> None:
        try:
            reader, self._writer = await asyncio.open_unix_connection(self._path)
        except OSError as error:
            self._connecting = None  # the next call tries again
            raise WorkerError(f"Cannot connect to {self._path}: {error.strerror or error}") from None
        self._reading = asyncio.create_task(self._read(reader))
        self._welcome = await _checked(self._call(frames.Hello(frames.VERSION)))

    async def _submit(self, requests: list[Request], respond: Respond, as_one_call: bool) -> list[int]:
        """Sends the requests in one frame, which the server always takes as one call."""
        assert self._welcome is not None
        numbered = dict(enumerate(requests, self._outbox.last_id + 1))
        submissions = [translate.to_submission(*each, self._welcome) for each in numbered.items()]
        reply = self._call(frames.Enqueue(submissions))
        self._outbox.last_id += len(numbered)
        for given, request in zip(submissions, requests, strict=True):
            joiner = Joiner(has_beams=request.sampling_config.beam_width > 1) if given.incremental else None
            to_result = joiner.to_result if joiner else translate.to_result
            self._open[given.id] = _OpenRequest(respond, request.client_id, to_result)

        def settle(_: object) -> None:
            for request_id in numbered.keys() & self._open.keys():
                if isinstance(reply.result(), frames.Error):
                    del self._open[request_id]
                elif self._open[request_id].respond == self._outbox.put:
                    self._outbox.expect(request_id)

        reply.add_done_callback(settle)
        try:
            await _checked(reply)
        except asyncio.CancelledError:
            for request_id in numbered:
                self._withdraw(request_id)
            raise
        return list(numbered)

    def _withdraw(self, request_id: int) -> None:
        """Cancels a request whose id nobody has got, and drops its responses."""
        self._stop(request_id, None)
        self._outbox.discard(request_id)
        if request := self._open.get(request_id):
            self._open[request_id] = request._replace(respond=lambda _: None)

    def _stop(self, request_id: int, sequence_index: int | None) -> None:
        if request_id in self._open and (sequence_index or 0) >= 0 and not self._is_shut_down:
            self._call(frames.Cancel(request_id, sequence_index))

    async def _settle(self) -> None:
        if self._replies:
            await asyncio.shield(self._replies[-1])

    def _call(self, frame: frames.Frame) -> asyncio.Future[frames.Reply]:
        """Sends a call, and returns the future of its reply. The server replies in the order of the calls."""
        try:
            data = append_frame(bytearray(), frame)
        except OverflowError as error:
            raise InvalidArgumentError(f"A number is too large to send: {error}") from None
        if len(data) - HEADER.size > MAX_FRAME_BYTES:
            raise InvalidArgumentError(
                f"These requests take {len(data)} bytes, and one call may have {MAX_FRAME_BYTES}"
            )
        reply = asyncio.get_running_loop().create_future()
        if self._outbox.failure or self._is_shut_down:
            reply.set_result(frames.Error("unavailable", self._outbox.failure or "Shutdown called"))
        else:
            self._replies.append(reply)
            if not self._writer.is_closing():
                self._writer.write(data)
        return reply

    async def _read(self, reader: asyncio.StreamReader) -> None:
        """Receives frames until the connection ends, and then fails every call and request that is still open."""
        splitter, cause = Splitter(), "was closed"
        try:
            while data := await reader.read(READ_BYTES):
                for body in splitter.feed(data):
                    self._receive(_decoder.decode(body))
        except (OSError, msgspec.DecodeError) as error:
            cause = f"failed: {error}"
        finally:
            self._writer.transport.abort()
            self._outbox.failure = failure = f"The connection to {self._path} {cause}"
            while self._replies:
                self._receive(frames.Error("unavailable", failure))
            await asyncio.sleep(0)  # the requests that those replies refuse are no longer open after this
            for request_id in list(self._open):
                self._receive(frames.Failed(request_id, failure))
            self._outbox.close()
            if self._kv_events:
                self._kv_events.close()

    def _receive(self, frame: Any) -> None:
        """Passes an event to its request or to the KV events' log, or a reply to the oldest call that is waiting."""
        if isinstance(frame, frames.Outcome | frames.Failed):
            respond, client_id, to_result = self._open[frame.id]
            outcome = translate.to_message(frame) if isinstance(frame, frames.Failed) else to_result(frame)
            respond(response := Response(frame.id, outcome, client_id))
            if response.is_last:
                del self._open[frame.id]
        elif isinstance(frame, frames.KvEvents):
            assert self._kv_events is not None
            for event in frame.events:
                self._kv_events.put(event)
        else:
            if isinstance(frame, frames.Subscribed):  # here, since events may come before its caller wakes
                self._kv_events = KvEventLog(MAX_KV_EVENTS, frame.tokens_per_block)
            self._replies.popleft().set_result(frame)


async def _checked(reply: asyncio.Future[frames.Reply]) -> Any:
    """Waits for a reply and returns it, or raises it if it is an error."""
    if isinstance(frame := await asyncio.shield(reply), frames.Error):
        raise translate.ERRORS[frame.kind](frame.message)
    return frame
