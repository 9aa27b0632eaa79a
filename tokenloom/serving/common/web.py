"""What the HTTP protocols share: the key, the body's limit, hang-ups, JSON and server-sent events."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from tokenloom.api.errors import InvalidArgumentError, TokenloomError
from tokenloom.serving.common import json_output
from tokenloom.serving.common.admission import Admission, Ticket
from tokenloom.serving.common.call_record import current_record
from tokenloom.serving.common.errors import ContextLengthError, TooLargeError, UnauthorizedError, status_of
from tokenloom.serving.common.json_input import ValueBudget, parse
from tokenloom.serving.common.service import Service

T = TypeVar("T")

Json = dict[str, Any]
Handler = Callable[[Service, Request, bytes], Awaitable[Response]]  # the bytes are the request's body
ErrorReply = Callable[[TokenloomError], tuple[int, Any]]  # a protocol's status and body for an error


@dataclass(frozen=True)
class Endpoint:
    """Serves one route: it checks the key, reads the body, runs the handler, and turns errors into replies.

    A GET, such as a probe, reads no body and is answered however many calls are open.
    """

    service: Service
    name: str  # "METHOD /path", as a pattern
    handler: Handler
    error_reply: ErrorReply
    is_keyless: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, writer, record = Request(scope, receive), _Writer(self.service, send), current_record()
        record.route = self.name
        try:
            keys = (request.headers.get(name, "") for name in ("authorization", "x-api-key"))
            if not (self.is_keyless or self.service.is_authorized(*keys)):
                raise UnauthorizedError
            if self.is_keyless or request.method in ("GET", "HEAD"):
                await self._reply(request, b"", writer)
            else:
                async with (admission := request.app.state.admission).admit() as ticket:
                    await self._reply_while_connected(request, await self._read(request, admission, ticket), writer)
        except ClientDisconnect:
            pass
        except TokenloomError as error:
            if not writer.has_ended:
                record.fail(error)
            if writer.response is None:
                await error_response(self.service, self.error_reply, error)(scope, receive, send)
            elif isinstance(writer.response, EventStream) and not writer.has_ended:
                await writer.response.end_with(error, send)

    async def _read(self, request: Request, admission: Admission, ticket: Ticket) -> bytes:
        limit, chunks = self.service.settings.max_body_bytes, []
        too_large = f"The body is over the limit of {limit} bytes"
        if int(request.headers.get("content-length", 0)) > limit:
            raise TooLargeError(too_large)
        if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
            raise InvalidArgumentError(f"Content-Encoding={encoding!r:.100}: the body must not be compressed")
        admission.set_waiting(ticket, True)
        try:
            async for chunk in request.stream():
                if ticket.num_bytes + len(chunk) > limit:
                    raise TooLargeError(too_large)
                admission.hold(ticket, len(chunk))
                admission.set_waiting(ticket, True)
                chunks.append(chunk)
                await self.service.pacer.pause()
            admission.set_waiting(ticket, False)
            return await self.service.pacer.offload(ticket.num_bytes // 256, partial(b"".join, chunks))
        except BaseException:
            del chunks  # the error's traceback would keep them
            raise

    async def _reply_while_connected(self, request: Request, body: bytes, writer: "_Writer") -> None:
        """Replies from a task of its own, which is cancelled if the client hangs up."""
        replying = asyncio.ensure_future(self._reply(request, body, writer))
        hanging_up = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([replying, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hanging_up.cancel()
            if not replying.cancel():
                replying.result()

    async def _reply(self, request: Request, body: bytes, writer: "_Writer") -> None:
        await writer.write(await self.handler(self.service, request, body), request.scope)


class _Writer:
    """Sends one response, with pauses between its parts, and knows how far it has come."""

    def __init__(self, service: Service, send: Send) -> None:
        self._pacer, self._send = service.pacer, send
        self.response: Response | None = None  # once its status has been sent
        self.has_ended = False

    async def write(self, response: Response, scope: Scope) -> None:
        async def send(message: Message) -> None:
            if message.get("more_body"):
                await self._pacer.pause()
            await self._send(message)
            self.response = response

        # The real `receive` is in use to watch for a hang-up, so the response gets one that never returns.
        await response(scope, asyncio.Future, send)
        self.has_ended = True


class PartsResponse(Response):
    """A response whose body is sent in the parts that it was made in."""

    def __init__(self, parts: list[bytes], status: int, media_type: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(b"", status, {"content-length": str(sum(map(len, parts))), **(headers or {})}, media_type)
        self.parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for count, part in enumerate(self.parts, 1):
            await send({"type": "http.response.body", "body": part, "more_body": count < len(self.parts)})


class EventStream(Response):
    """A response that sends each item as a server-sent event. Its endpoint sends an error as the last event.

    If the events are named, each has the name of its "type".
    """

    media_type = "text/event-stream"

    def __init__(self, events: AsyncIterator[Any], error_reply: ErrorReply, are_named: bool) -> None:
        self._events, self._error_reply, self._are_named = events, error_reply, are_named
        self._unsent = deque[bytes]()  # the rest of the event that is being sent
        self.init_headers({"cache-control": "no-cache"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for event in self._events:
            await self._send_event(event, send)
        await send({"type": "http.response.body"})

    async def end_with(self, error: TokenloomError, send: Send) -> None:
        await self._send_event(self._error_reply(error)[1], send)
        await send({"type": "http.response.body"})

    async def _send_event(self, event: Any, send: Send) -> None:
        name = f"event: {event['type']}\n".encode() if self._are_named else b""
        self._unsent += json_output.joined([name + b"data: ", *json_output.encode(event), b"\n\n"])
        while self._unsent:
            await send({"type": "http.response.body", "body": self._unsent[0], "more_body": True})
            self._unsent.popleft()


def routes(
    service: Service, error_reply: ErrorReply, handlers: dict[str, Handler], is_keyless: bool = False
) -> list[Route]:
    """Returns a route for each handler, whose key is "METHOD /path". Keyless routes do not ask for the API key."""
    return [
        Route(name.split()[1], Endpoint(service, name, handler, error_reply, is_keyless), methods=name.split()[:1])
        for name, handler in handlers.items()
    ]


def error_response(service: Service, error_reply: ErrorReply, error: TokenloomError) -> Response:
    """Returns the reply to a call that has failed before its reply began."""
    status, body = error_reply(error)
    response = json_response(body, status)
    if service.is_draining:  # so that a client behind a balancer of connections gets another server next
        response.headers["connection"] = "close"
    return response


def plain_error_reply(error: TokenloomError) -> tuple[int, Json]:
    """Returns an error's usual status, and a body with its message alone."""
    return status_of(error), {"error": str(error)}


def openai_error_reply(error: TokenloomError) -> tuple[int, Json]:
    """Returns an error's status, and its body in OpenAI's form."""
    status = status_of(error)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    code = "context_length_exceeded" if isinstance(error, ContextLengthError) else status.name.lower()
    return status, {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


async def read_json(
    service: Service, body: bytes, kind: type[T], *, has_token_ids: bool = False, budget: ValueBudget | None = None
) -> T:
    """Returns what `parse` makes of a body, on a thread if it is large."""
    read = partial(parse, body, kind, has_token_ids=has_token_ids, budget=budget)
    return await service.pacer.offload(len(body) // 4, read)


def json_response(value: Any, status: int = 200) -> Response:
    return PartsResponse(json_output.joined(json_output.encode(value)), status, "application/json")


def event_stream(events: AsyncIterator[Any], error_reply: ErrorReply, *, are_named: bool = False) -> Response:
    return EventStream(events, error_reply, are_named)
