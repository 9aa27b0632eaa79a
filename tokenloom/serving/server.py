"""Listens for HTTP and gRPC, from before the model is loaded until its last call has ended."""

import asyncio
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.responses import Response

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common import web
from tokenloom.serving.common.service import Service
from tokenloom.serving.kserve import grpc
from tokenloom.serving.kserve import routes as kserve
from tokenloom.serving.openai import routes as openai
from tokenloom.serving.tgi import routes as tgi

PROTOCOLS = openai.routes, tgi.routes, kserve.routes  # each takes the service, and returns its HTTP routes

BACKLOG = 2048
KEEP_ALIVE_S = 75  # longer than clients keep an idle connection, so that it is they who close it


class _Uvicorn(uvicorn.Server):
    """Leaves signals alone, since the command handles SIGTERM for all its servers together."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class NetworkServer:
    """Serves every protocol for the length of an `async with`. A port of None turns HTTP or gRPC off.

    Until the service has started, the liveness probe passes and the calls that need the model get a 503.
    """

    def __init__(self, service: Service, host: str, port: int | None, grpc_port: int | None) -> None:
        self._service, self._host, self._port, self._grpc_port = service, host, port, grpc_port
        self._http: _Uvicorn | None = None
        self._grpc: grpc.Server | None = None
        self.addresses: list[str] = []

    async def __aenter__(self) -> Self:
        # Each client takes a file descriptor. The call fails where the hard limit is infinite.
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        host = f"[{self._host}]" if ":" in self._host else self._host
        listener = None if self._port is None else self._listen(self._port)
        if self._grpc_port is not None:
            self._grpc, port = await grpc.start(self._service, f"{host}:{self._grpc_port}")
            self.addresses.append(f"gRPC on {host}:{port}")
        if listener:
            options = {"lifespan": "off", "log_config": None, "access_log": False, "server_header": False}
            self._http = _Uvicorn(uvicorn.Config(_app(self._service), timeout_keep_alive=KEEP_ALIVE_S, **options))  # type: ignore[arg-type]
            self.addresses.insert(0, f"HTTP on http://{host}:{listener.getsockname()[1]}")
            self._serving = asyncio.create_task(self._http.serve([listener]))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.drain(0)

    async def drain(self, timeout_s: float) -> None:
        """Takes no more connections or calls, and waits up to this long for those that are open to end."""
        self._service.stop_taking_calls()
        stopping = asyncio.ensure_future(self._grpc.stop(timeout_s)) if self._grpc else None
        if self._http:
            self._http.config.timeout_graceful_shutdown, self._http.should_exit = timeout_s, True  # type: ignore[assignment]
            await self._serving
        if stopping:
            await stopping

    def _listen(self, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        try:
            return socket.create_server((self._host, port), family=family, backlog=BACKLOG)
        except (OSError, OverflowError) as error:
            raise InvalidArgumentError(f"Cannot listen on {self._host} at --port {port}: {error}") from None


def _app(service: Service) -> Starlette:
    """Returns the HTTP application, which has the routes of all protocols and `/metrics`."""

    async def metrics(*_: object) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [route for routes_of in PROTOCOLS for route in routes_of(service)]
    return Starlette(routes=routes + web.routes(service, web.plain_error_reply, {"GET /metrics": metrics}))
