"""What every gRPC call shares: its id, the key, the limits on sizes and on time, and the statuses of errors."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

import grpc

from tokenloom.api.errors import InvalidArgumentError, TokenloomError
from tokenloom.api.validation import INT32_MAX
from tokenloom.serving.common.admission import Admission, Ticket
from tokenloom.serving.common.call_record import ID_HEADER, CallRecord, current_record, id_for
from tokenloom.serving.common.errors import TimedOutError, UnauthorizedError, status_of
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.settings import IDLE_S, MAX_HEAD_BYTES, Settings
from tokenloom.serving.kserve import protobuf_input
from tokenloom.serving.kserve.models import UnbuiltCallError

MAX_STREAMS = 1024  # on one connection; a client queues the rest
HANDSHAKE_S = 10
CODES = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.TOO_MANY_REQUESTS: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}


def server_options(settings: Settings, max_connections: int) -> list[tuple[str, int]]:
    """Returns the limits that gRPC keeps by itself, as its channel arguments."""
    timeout_ms = settings.client_timeout_seconds * 1000
    options = {
        "so_reuseport": 0,
        "max_allowed_incoming_connections": max_connections,
        "max_concurrent_streams": MAX_STREAMS,
        "max_metadata_size": MAX_HEAD_BYTES,  # between this and the next, gRPC would refuse calls at random
        "absolute_max_metadata_size": MAX_HEAD_BYTES,
        "max_receive_message_length": settings.max_body_bytes,
        # A reply's size is checked before it is made, but by a count in which all tokens are of one length.
        "max_send_message_length": 2 * settings.max_reply_bytes + 2**16,
        "http2.bdp_probe": 0,  # it would let a client send megabytes on each stream before they are asked for
        "server_handshake_timeout_ms": min(HANDSHAKE_S * 1000, timeout_ms),
        "max_connection_idle_ms": IDLE_S * 1000,
        # Pings find a client that has stopped reading its socket, or has vanished.
        "keepalive_time_ms": timeout_ms,
        "keepalive_timeout_ms": timeout_ms,
        "http2.ping_timeout_ms": timeout_ms,
    }
    return [(f"grpc.{name}", min(int(value), INT32_MAX)) for name, value in options.items()]


class GrpcCall:
    """Reads and writes the messages of one admitted call."""

    def __init__(self, service: Service, admission: Admission, ticket: Ticket, context: Any) -> None:
        self._pacer, self._timeout_s = service.pacer, service.settings.client_timeout_seconds
        self._admission, self._ticket, self._context = admission, ticket, context
        self._turn, self._num_answering = asyncio.Lock(), 0
        admission.set_waiting(ticket, True)

    @property
    def peer(self) -> str:
        """Returns the client's address and port, which tell its connection from all others."""
        return str(self._context.peer())

    async def read(self) -> bytes | None:
        """Returns the next message, or None after the last. It has no deadline, since clients keep streams open."""
        data = await self._context.read()
        return None if data is grpc.aio.EOF else data

    async def read_only_message(self, kind: Any) -> Any:
        """Returns the request of a unary call."""
        try:
            data = await asyncio.wait_for(self.read(), self._timeout_s)
        except TimeoutError:
            raise TimedOutError(f"The request was not sent within {self._timeout_s:g} s") from None
        if data is None:
            raise InvalidArgumentError("The call has no request")
        self._admission.set_waiting(self._ticket, False)
        self._admission.hold(self._ticket, len(data))
        return await self.parse(data, kind)

    @contextmanager
    def answering(self, data: bytes) -> Iterator[None]:
        """Counts one request of a stream while it is answered. With none, the stream waits for its client."""
        self._admission.hold(self._ticket, len(data))
        self._num_answering += 1
        self._admission.set_waiting(self._ticket, False)
        try:
            yield
        finally:
            self._admission.release(self._ticket, len(data))
            self._num_answering -= 1
            self._admission.set_waiting(self._ticket, not self._num_answering)

    async def parse(self, data: bytes, kind: Any) -> Any:
        return await self._pacer.offload(len(data) // 16, partial(protobuf_input.parse, data, kind))

    async def write(self, message: Any) -> None:
        await self._pacer.pause()
        data = message.SerializeToString()
        await self._pacer.pause()
        try:
            async with self._turn, asyncio.timeout(self._timeout_s):
                await self._context.write(data)
        except TimeoutError:
            raise TimedOutError(f"The client has read no response for {self._timeout_s:g} s") from None


async def guarded(
    service: Service, admission: Admission, method: Callable[[Service, GrpcCall], Awaitable[None]], context: Any
) -> None:
    """Checks the API key, admits the call and runs it."""
    if not service.is_authorized(dict(context.invocation_metadata()).get("authorization", "")):
        raise UnauthorizedError
    async with admission.admit() as ticket:
        # The call has a task of its own, whose end cancels its requests: a status waits for the client to read.
        await asyncio.ensure_future(method(service, GrpcCall(service, admission, ticket, context)))


def recorded(name: str, method: Callable[[Any], Awaitable[None]], *, is_probe: bool = False) -> Any:
    """Returns a handler that echoes or makes a call's id, runs it, turns our errors into statuses, and logs it."""

    async def handler(_: object, context: Any) -> None:
        given = dict(context.invocation_metadata()).get(ID_HEADER)
        try:
            with recording(CallRecord(id_for(given), f"gRPC {name}", is_routine=is_probe)):
                await context.send_initial_metadata([(ID_HEADER, current_record().id)])
                await method(context)
            return
        except TokenloomError as error:
            status = _code_of(error), str(error)
        except grpc.aio.InternalError:
            raise asyncio.CancelledError from None
        await context.abort(*status)

    return handler


@contextmanager
def recording(record: CallRecord) -> Iterator[None]:
    """Logs a call, or one request of a stream, with the status that the code within comes to."""
    with record.as_current():
        record.status = grpc.StatusCode.CANCELLED.name
        try:
            yield
        except grpc.aio.InternalError:  # a write can meet the client's hang-up before gRPC cancels this call
            record.log()
            raise
        except Exception as error:
            record.status = _code_of(error).name
            raise
        record.status, record.is_answered = grpc.StatusCode.OK.name, True


def _code_of(error: Exception) -> grpc.StatusCode:
    if isinstance(error, UnbuiltCallError):
        return grpc.StatusCode.UNIMPLEMENTED
    return CODES.get(status_of(error), grpc.StatusCode.INTERNAL)
