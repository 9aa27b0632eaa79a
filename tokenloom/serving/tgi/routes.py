"""The routes of Hugging Face's Text Generation Inference."""

from collections.abc import AsyncIterator
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenloom.api.errors import TokenloomError
from tokenloom.serving.common import web
from tokenloom.serving.common.call_record import current_record
from tokenloom.serving.common.errors import status_of
from tokenloom.serving.common.pacing import LANE_SIZES
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.web import Json
from tokenloom.serving.tgi import headers, replies
from tokenloom.serving.tgi.requests import MAX_BEST_OF, MAX_STOP_SEQUENCES, Body
from tokenloom.serving.tgi.tokenizing import tokens_of
from tokenloom.text.prompts import continues_prompt
from tokenloom.version import __version__

GUIDE_FIELD = "guided_decoding_params:"  # with which the executor begins an error in a grammar
ERRORS = {
    HTTPStatus.BAD_REQUEST: (422, "validation"),
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: (413, "validation"),
    HTTPStatus.UNAUTHORIZED: (401, "unauthorized"),
    HTTPStatus.TOO_MANY_REQUESTS: (429, "overloaded"),
    HTTPStatus.SERVICE_UNAVAILABLE: (503, "healthcheck"),
}


def routes(service: Service) -> list[Route]:
    handlers: dict[str, web.Handler] = {
        "POST /": _inference_api,
        "POST /generate": _generate,
        "POST /generate_stream": _generate_stream,
        "POST /tokenize": _tokenize,
        "GET /info": _info,
    }
    probes: dict[str, web.Handler] = dict.fromkeys(["GET /", "GET /health", "GET /ping"], _health)
    return web.routes(service, _error_reply, handlers) + web.routes(service, _error_reply, probes, is_keyless=True)


def _error_reply(error: TokenloomError) -> tuple[int, Json]:
    """Returns an error's status and body as TGI gives them. Its clients choose their exception by `error_type`."""
    status, kind = ERRORS.get(status_of(error), (424, "generation"))
    why = str(error).replace(GUIDE_FIELD, "`grammar`:", 1)
    return status, {"error": f"{'Input validation error: ' * (status == 422)}{why}", "error_type": kind}


async def _health(service: Service, *_: object) -> Response:
    unhealthy = {"error": "unhealthy", "error_type": "healthcheck"}
    return Response() if await service.is_ready() else web.json_response(unhealthy, 503)


async def _info(service: Service, *_: object) -> Response:
    model = service.model
    info = {
        "model_id": service.settings.name,
        "model_sha": model.commit,
        "model_pipeline_tag": "text-generation" if continues_prompt(model) else "text2text-generation",
        "max_concurrent_requests": service.settings.max_queue_size,
        "max_best_of": MAX_BEST_OF,
        "max_stop_sequences": MAX_STOP_SEQUENCES,
        "max_input_tokens": model.max_seq_len - 1,
        "max_total_tokens": model.max_seq_len,
        "validation_workers": len(LANE_SIZES) + 1,  # the threads that tokenize
        "max_client_batch_size": service.settings.max_rows,  # the prompts of one call to /v1/completions
        "router": "tokenloom",
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }
    return web.json_response(info)


async def _tokenize(service: Service, _: Request, data: bytes) -> Response:
    return web.json_response(await tokens_of(service, (await web.read_json(service, data, Body)).inputs))


async def _generate(service: Service, _: Request, data: bytes) -> Response:
    reply, more_headers = await replies.whole_reply(service, await web.read_json(service, data, Body))
    return _with_headers(web.json_response(reply), more_headers)


async def _generate_stream(service: Service, _: Request, data: bytes) -> Response:
    """Streams an event for each token. As in TGI, even a refusal is an event under status 200."""
    try:
        body = await web.read_json(service, data, Body)
    except TokenloomError as error:
        return _stream(service, _refusal(error), None)
    return _stream(service, replies.events(service, body), body.inputs)


async def _inference_api(service: Service, _: Request, data: bytes) -> Response:
    """Answers `POST /` as Hugging Face's inference API does: with a stream, or with an array of one reply.

    By default it echoes the input, unless the model has an encoder.
    """
    body = await web.read_json(service, data, Body)
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = continues_prompt(service.model)
    if body.stream:
        return _stream(service, replies.events(service, body), body.inputs)
    reply, more_headers = await replies.whole_reply(service, body)
    return _with_headers(web.json_response([reply]), more_headers)


def _stream(service: Service, events: AsyncIterator[Json], inputs: str | None) -> Response:
    service.require_ready()  # a router takes the call elsewhere for a 503, and not for an event
    return _with_headers(web.event_stream(events, _error_reply), headers.of_stream(service, inputs))


async def _refusal(error: TokenloomError) -> AsyncIterator[Json]:
    current_record().fail(error)
    yield _error_reply(error)[1]


def _with_headers(response: Response, more: dict[str, str]) -> Response:
    response.headers.update(more)
    return response
