"""Limits what one HTTP connection can take: the size of a request's head, time, and a place among the connections.

uvicorn's fast parser has no setting for the first two, and its `limit_concurrency` lets idle connections shut out
`/health`. So this extends its protocol class, through the callbacks of asyncio and httptools.
"""

import asyncio
import socket
import time
from collections import deque
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NoReturn, cast

import msgspec
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from tokenloom.serving.common.call_record import ID_HEADER
from tokenloom.serving.common.http_records import log_refusal
from tokenloom.serving.common.settings import IDLE_S, MAX_HEAD_BYTES

MAX_HEADERS = 256
MAX_CHUNKS = 2**21  # of a chunked body, since each costs a call however small it is
CHUNKS_PER_TURN = 1024  # after these, the rest of what has been read waits for the loop's next turn
PIECE_BYTES = 2**13  # that the parser is fed at a time
# The kernel would take megabytes of a reply, and no more until much of that has gone, so a slow reader would seem idle.
MAX_KERNEL_UNSENT_BYTES = 2**16
MAX_PIPELINED = 32  # requests that have been sent and not yet answered


class Connection(HttpToolsProtocol):
    """Serves one HTTP connection within the limits. The server calls `check_deadlines` about once a second."""

    def __init__(self, max_connections: int, timeout_s: float, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._max_connections, self._timeout_s = max_connections, timeout_s
        self._unanswered = deque[RequestResponseCycle]()
        self._is_receiving = False  # a request has begun, and is not yet whole
        self._head_bytes = self._num_chunks = self._unsent_bytes = 0
        self._unparsed, self._chunks_this_turn = bytearray(), 0
        self._active_s = self._flushed_s = time.monotonic()
        self._due_s = self._active_s + timeout_s  # when the wait for the client ends

    def check_deadlines(self, now_s: float) -> None:
        """Closes the connection if its client is late with a request, has been idle, or has stopped reading."""
        before, self._unsent_bytes = self._unsent_bytes, self.transport.get_write_buffer_size()
        if not self._unsent_bytes or self._unsent_bytes != before:
            self._flushed_s = now_s
        if self._unsent_bytes < before:
            self._active_s = now_s

        if now_s - self._flushed_s > self._timeout_s:
            self.abort()
        elif self._is_answering:
            self._restart_wait()
        elif now_s > self._due_s and not self._unsent_bytes:
            if self._is_receiving:
                self._refuse(HTTPStatus.REQUEST_TIMEOUT, f"The request was not sent within {self._timeout_s:g} s")
            self.transport.close()

    def abort(self) -> None:
        """Closes the connection at once, without waiting for the client to read."""
        self.connections.discard(self)
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Takes the new connection. Past the cap, it replaces the one whose client has been silent longest."""
        super().connection_made(transport)
        with suppress(AttributeError, OSError):  # not every system has the option
            client = transport.get_extra_info("socket")
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, MAX_KERNEL_UNSENT_BYTES)
        if len(self.connections) > self._max_connections:
            connections = cast(set[Connection], self.connections)
            waiting = (each for each in connections if each.flow.write_paused or not each._is_answering)
            min(waiting, key=lambda each: each._active_s).abort()

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._unanswered:  # uvicorn tells only the last of several pipelined requests
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._active_s, is_behind = time.monotonic(), bool(self._unparsed)
        self._unparsed += data
        if is_behind:  # uvicorn has resumed reading before the parser's next turn
            self.transport.pause_reading()
        else:
            self._parse()

    def _parse(self) -> None:
        """Feeds the parser no more at a time than a head may still grow, since it keeps a header until that ends."""
        while self._unparsed and not self.transport.is_closing():
            if self._chunks_this_turn >= CHUNKS_PER_TURN:
                self.transport.pause_reading()
                self.loop.call_soon(self._parse_next_turn)
                return
            piece = self._unparsed[: min(PIECE_BYTES, MAX_HEAD_BYTES - self._head_bytes)]
            del self._unparsed[: len(piece)]
            self._head_bytes += len(piece)  # the end of a head, or any part of a body, resets it
            super().data_received(bytes(piece))
            if self._head_bytes == MAX_HEAD_BYTES:
                why = f"The request line and headers are over the limit of {MAX_HEAD_BYTES} bytes"
                self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, why)

    def _parse_next_turn(self) -> None:
        self._chunks_this_turn = 0
        self._parse()
        if not (self._unparsed or self.flow.read_paused or self.transport.is_closing()):
            self.transport.resume_reading()

    def on_message_begin(self) -> None:
        if len(self._unanswered) == MAX_PIPELINED:
            self._stop_parsing(HTTPStatus.TOO_MANY_REQUESTS, f"Over {MAX_PIPELINED} requests are pipelined")
        super().on_message_begin()
        self._is_receiving, self._num_chunks = True, 0
        self._restart_wait()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == MAX_HEADERS:
            self._stop_parsing(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, f"There are over {MAX_HEADERS} headers")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._head_bytes = 0

    def on_chunk_header(self) -> None:
        self._num_chunks += 1
        self._chunks_this_turn += 1
        if self._num_chunks > MAX_CHUNKS:
            self._stop_parsing(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The body has over {MAX_CHUNKS} chunks")

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._head_bytes = 0

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_receiving, self._head_bytes = False, 0
        self._restart_wait()

    def on_response_complete(self) -> None:
        self._unanswered.popleft().body = bytearray()  # uvicorn would keep what the route has not read
        self._active_s = time.monotonic()
        if not self._is_receiving:
            self._restart_wait()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(HTTPStatus.BAD_REQUEST, msg)

    @property
    def _is_answering(self) -> bool:
        """Whether a whole request waits for the server."""
        return bool(self._unanswered) and not self._unanswered[0].more_body

    def _restart_wait(self) -> None:
        self._due_s = time.monotonic() + (self._timeout_s if self._is_receiving else IDLE_S)

    def _stop_parsing(self, status: HTTPStatus, why: str) -> NoReturn:
        """Refuses the request from inside one of the parser's callbacks, which only an exception stops."""
        self._refuse(status, why)
        raise ValueError(why)

    def _refuse(self, status: HTTPStatus, why: str) -> None:
        """Closes the connection, after an error unless that would be taken for a part of another reply."""
        if self.transport.is_closing():
            return
        is_answered = (
            self._is_receiving and self.cycle and self.cycle.scope is self.scope and self.cycle.response_started
        )
        if not (self._is_answering or is_answered):
            body = msgspec.json.encode({"error": why})
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\nconnection: close\r\n"
            head += f"{ID_HEADER}: {log_refusal(cast(Scope, self.scope) if self._is_receiving else {}, status)}\r\n"
            self.transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (head.encode(), len(body), body))
        for cycle in self._unanswered:
            cycle.disconnected = True  # so that nothing more is written
        self.transport.close()
