"""Listens for HTTP and gRPC, from before the model is loaded until its last call has ended."""

import asyncio
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenloom.api.errors import InvalidArgumentError, TokenloomError
from tokenloom.serving.anthropic import routes as anthropic
from tokenloom.serving.common import monitoring, web
from tokenloom.serving.common.admission import Admission, Ticket
from tokenloom.serving.common.call_record import ID_HEADER, current_record
from tokenloom.serving.common.connection import Connection
from tokenloom.serving.common.descriptors import share_connections
from tokenloom.serving.common.http_records import Recorded
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.settings import IDLE_S
from tokenloom.serving.kserve import routes as kserve
from tokenloom.serving.openai import routes as openai
from tokenloom.serving.openai import tokenizing
from tokenloom.serving.retrieval import routes as retrieval
from tokenloom.serving.tgi import routes as tgi

if TYPE_CHECKING:
    from tokenloom.serving.kserve.grpc import Server as GrpcServer

# Each takes the service, and returns its HTTP routes.
PROTOCOLS = openai.routes, anthropic.routes, retrieval.routes, tgi.routes, kserve.routes

BACKLOG = 2048
LAST_WORDS_S = 1.0  # for the errors of the calls that a shutdown ends to reach their clients
TICKS_PER_SECOND = 10  # of uvicorn's main loop


class _Uvicorn(uvicorn.Server):
    """Watches its connections' deadlines. It leaves signals alone, since the command handles SIGTERM."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    @property
    def connections(self) -> list[Connection]:
        return cast(list[Connection], list(self.server_state.connections))

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_PER_SECOND == 0:
            now_s = time.monotonic()
            for connection in self.connections:
                connection.check_deadlines(now_s)
        return await super().on_tick(counter)


class NetworkServer:
    """Serves every protocol for the length of an `async with`. A port of None turns HTTP or gRPC off.

    Until the service has started, the liveness probe passes and the calls that need the model get a 503.
    """

    def __init__(
        self, service: Service, host: str, port: int | None, grpc_port: int | None, num_other_connections: int = 0
    ) -> None:
        self._service, self._host, self._port, self._grpc_port = service, host, port, grpc_port
        self._num_other_connections = num_other_connections
        self._http: _Uvicorn | None = None
        self._grpc: GrpcServer | None = None
        self._admissions: list[Admission] = []
        self._drained_s = 0.0  # when the time of a drain is up
        self.addresses: list[str] = []

    async def __aenter__(self) -> Self:
        settings, host = self._service.settings, f"[{self._host}]" if ":" in self._host else self._host
        max_http, max_grpc = share_connections(
            settings.max_connections,
            self._num_other_connections,
            has_http=self._port is not None,
            has_grpc=self._grpc_port is not None,
        )
        listener = None if self._port is None else self._listen(self._port)
        if self._grpc_port is not None:
            from tokenloom.serving.kserve import grpc  # which needs the extra "serve"

            admission = self._admission(settings.max_connections)
            self._grpc, port = await grpc.start(self._service, admission, max_grpc, f"{host}:{self._grpc_port}")
            self.addresses.append(f"gRPC on {host}:{port}")
        if listener:
            self._http = _Uvicorn(self._http_config(max_http))
            self.addresses.insert(0, f"HTTP on http://{host}:{listener.getsockname()[1]}")
            self._serving = asyncio.create_task(self._http.serve([listener]))
        return self

    async def __aexit__(self, *_: object) -> None:
        """Stops listening. Replies that have been written get the rest of the drain's time to be read."""
        await self.drain(0)
        timeout_s = max(0, self._drained_s - time.monotonic()) + LAST_WORDS_S
        stopping = [asyncio.ensure_future(self._grpc.stop(timeout_s))] if self._grpc else []
        if self._http:
            self._http.should_exit = True
            stopping.append(self._serving)
        await asyncio.wait(stopping, timeout=timeout_s)
        for connection in self._http.connections if self._http else ():
            connection.abort()
        await asyncio.gather(*stopping)

    async def drain(self, timeout_s: float) -> None:
        """Refuses new calls, and gives open ones this long. The rest then end with an error.

        It goes on listening, so that the probes and the metrics are answered until the server is closed.
        """
        self._service.stop_taking_calls()
        self._drained_s = max(self._drained_s, time.monotonic() + timeout_s)
        calls = [ticket for admission in self._admissions for ticket in admission.open_calls]
        await _wait_for(calls, timeout_s)
        for admission in self._admissions:
            admission.end_all()
        await _wait_for(calls, LAST_WORDS_S)

    def _admission(self, max_calls: int) -> Admission:
        self._admissions.append(Admission(max_calls, self._service.settings.max_upload_bytes))
        return self._admissions[-1]

    def _http_config(self, max_connections: int) -> uvicorn.Config:
        app = _app(self._service)
        # Calls leave an eighth of the connections to the probes, and to the refusals of further calls.
        app.state.admission = self._admission(max(1, max_connections * 7 // 8))
        connection = partial(Connection, max_connections, self._service.settings.client_timeout_seconds)
        return uvicorn.Config(
            Recorded(app),
            http=cast(type[Connection], connection),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=IDLE_S,
        )

    def _listen(self, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        try:
            return socket.create_server((self._host, port), family=family, backlog=BACKLOG)
        except (OSError, OverflowError) as error:
            raise InvalidArgumentError(f"Cannot listen on {self._host} at --port {port}: {error}") from None


async def _wait_for(calls: list[Ticket], timeout_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            for call in calls:
                await call.has_ended.wait()


def _app(service: Service) -> Starlette:
    """Returns the HTTP application, which has the routes of all protocols and those for monitoring."""
    routes = [route for routes_of in (*PROTOCOLS, monitoring.routes) for route in routes_of(service)]
    routes = [_with_vllms_shape(route) if route.path == "/tokenize" else route for route in routes]
    origins = service.settings.allowed_origins
    allowed: dict[str, Any] = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"], "expose_headers": [ID_HEADER]}
    return Starlette(routes=routes, middleware=[Middleware(CORSMiddleware, origins, **allowed)] if origins else [])


def _with_vllms_shape(of_tgi: Route) -> Route:
    """Returns the one `/tokenize` that TGI and vLLM must share. A body gets the reply and the errors of its shape."""
    endpoint = cast(web.Endpoint, of_tgi.endpoint)

    async def tokenize(service: Service, request: Request, data: bytes) -> Response:
        if (field := await tokenizing.text_field(service, data)) is None:
            return await endpoint.handler(service, request, data)
        try:
            return await tokenizing.tokenize(service, field, data)
        except TokenloomError as error:
            current_record().fail(error)
            return web.error_response(service, web.openai_error_reply, error)

    return Route(of_tgi.path, replace(endpoint, handler=tokenize), methods=of_tgi.methods)
