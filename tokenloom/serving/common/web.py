"""What the HTTP protocols share: the key, the body's limit, hang-ups, JSON and server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tokenloom.api.errors import InvalidArgumentError, TokenloomError
from tokenloom.serving.common.errors import TooLargeError, UnauthorizedError, status_of
from tokenloom.serving.common.service import Service

T = TypeVar("T")

Json = dict[str, Any]
Handler = Callable[[Service, Request, bytes], Awaitable[Response]]  # the bytes are the request's body
ErrorReply = Callable[[TokenloomError], tuple[int, Any]]  # a protocol's status and body for an error


@dataclass(frozen=True)
class Endpoint:
    """Serves one route: it checks the key, reads the body, runs the handler, and turns errors into replies."""

    service: Service
    handler: Handler
    error_reply: ErrorReply
    is_keyless: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answers one HTTP request.

        The handler runs in a task of its own, which is cancelled if the client hangs up.
        """
        request = Request(scope, receive)
        try:
            if not (self.is_keyless or self.service.is_authorized(request.headers.get("authorization", ""))):
                raise UnauthorizedError
            body = await self._read(request)
        except ClientDisconnect:
            return
        except TokenloomError as error:
            await self._refusal(error)(scope, receive, send)
            return
        replying, hanging_up = asyncio.ensure_future(self._reply(request, body, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([replying, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hanging_up.cancel()
            if not replying.cancel():
                replying.result()

    async def _read(self, request: Request) -> bytes:
        limit, body = self.service.settings.max_body_bytes, bytearray()
        too_large = TooLargeError(f"The body is over the limit of {limit} bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
            raise InvalidArgumentError(f"Content-Encoding={encoding!r}: the body must not be compressed")
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        return bytes(body)

    async def _reply(self, request: Request, body: bytes, send: Send) -> None:
        try:
            response = await self.handler(self.service, request, body)
        except TokenloomError as error:
            response = self._refusal(error)
        # `__call__` is using the real `receive` to watch for a hang-up, so the response gets one that never returns.
        await response(request.scope, asyncio.Future, send)

    def _refusal(self, error: TokenloomError) -> Response:
        status, body = self.error_reply(error)
        return json_response(body, status)


def routes(
    service: Service, error_reply: ErrorReply, handlers: dict[str, Handler], is_keyless: bool = False
) -> list[Route]:
    """Returns a route for each handler, whose key is "METHOD /path". Keyless routes do not ask for the API key."""
    return [
        Route(name.split()[1], Endpoint(service, handler, error_reply, is_keyless), methods=name.split()[:1])
        for name, handler in handlers.items()
    ]


def plain_error_reply(error: TokenloomError) -> tuple[int, Json]:
    """Returns an error's usual status, and a body with its message alone."""
    return status_of(error), {"error": str(error)}


def parse(body: bytes, kind: type[T]) -> T:
    """Decodes a JSON body as `kind`, or raises InvalidArgumentError with the field at fault."""
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(str(error)[:1000]) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidArgumentError(f"The body is not JSON in UTF-8, which has no NaN or Infinity: {error}") from None


def json_response(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def event_stream(events: AsyncIterator[Any], error_reply: ErrorReply) -> Response:
    """Returns a response that sends each item as a server-sent event. An error is sent as the last event."""

    async def lines() -> AsyncIterator[bytes]:
        try:
            async for event in events:
                yield b"data: %b\n\n" % msgspec.json.encode(event)
        except TokenloomError as error:
            yield b"data: %b\n\n" % msgspec.json.encode(error_reply(error)[1])

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"cache-control": "no-cache"})
