"""The routes that belong to no protocol: `/metrics` and `/version`."""

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response
from starlette.routing import Route

from tokenloom.serving.common import web
from tokenloom.serving.common.service import Service
from tokenloom.version import __version__


def routes(service: Service) -> list[Route]:
    is_public = service.settings.public_metrics
    return [
        *web.routes(service, web.plain_error_reply, {"GET /metrics": _metrics}, is_keyless=is_public),
        *web.routes(service, web.plain_error_reply, {"GET /version": _version}),
    ]


async def _metrics(service: Service, *_: object) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _version(*_: object) -> Response:
    return web.json_response({"version": __version__})
