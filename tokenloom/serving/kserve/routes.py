"""KServe v2 over HTTP, with Triton's extensions for binary tensors, `generate`, statistics and the index."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common import json_output, web
from tokenloom.serving.common.errors import NotFoundError
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.web import Json
from tokenloom.serving.kserve import models, tensors
from tokenloom.serving.kserve.forms import check_id, check_parameters
from tokenloom.serving.kserve.inference import Inference
from tokenloom.serving.kserve.models import VERSION, Model, UnbuiltCallError, server_metadata

HEADER_LENGTH = "Inference-Header-Content-Length"
UNBUILT_PATHS = [
    "/v2/repository/models/{name}/load",
    "/v2/repository/models/{name}/unload",
    "/v2/models/{name}/trace/setting",
    "/v2/trace/setting",
    "/v2/logging",
    "/v2/systemsharedmemory/{rest:path}",
    "/v2/cudasharedmemory/{rest:path}",
]


class Parameters(Struct):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None  # of an input
    binary_data: bool | None = None  # of an output
    binary_data_output: bool = False  # of the request
    request_type: str = ""  # this and the next two are read only to be refused
    shared_memory_region: str = ""
    classification: int = 0


class Output(Struct):
    name: str
    parameters: Parameters = field(default_factory=Parameters)


class Input(Struct):
    name: str
    datatype: str
    shape: list[int]
    data: Any = None
    parameters: Parameters = field(default_factory=Parameters)


class Infer(Struct):
    """The JSON part of the body of `/infer`."""

    inputs: Annotated[list[Input], Meta(max_length=100)]
    outputs: Annotated[list[Output], Meta(max_length=100)] = []
    id: str = ""
    parameters: Parameters = field(default_factory=Parameters)


class Index(Struct):
    """The body of `/v2/repository/index`."""

    ready: bool = False


def routes(service: Service) -> list[Route]:
    of_model: dict[str, web.Handler] = {
        "GET ": partial(_describe, Model.metadata),
        "GET /config": partial(_describe, Model.config),
        "GET /ready": _model_ready,
        "GET /stats": _statistics,
        "POST /infer": _infer,
        "POST /generate": _generate,
        "POST /generate_stream": _generate_stream,
    }
    handlers: dict[str, web.Handler] = {
        "GET /v2": _metadata,
        "GET /v2/models/stats": _statistics,  # before the routes that would take "stats" for a model's name
        "POST /v2/repository/index": _index,
    }
    handlers |= {f"{method} {path}": _refuse for path in UNBUILT_PATHS for method in ("GET", "POST")}
    handlers |= {
        name.replace(" ", f" /v2/models/{{name}}{version}"): handler
        for name, handler in of_model.items()
        for version in ("", "/versions/{version}")
    }
    probes: dict[str, web.Handler] = {"GET /v2/health/live": _live, "GET /v2/health/ready": _ready}
    error_reply = web.plain_error_reply
    return web.routes(service, error_reply, handlers) + web.routes(service, error_reply, probes, is_keyless=True)


def _model(service: Service, request: Request) -> Model:
    return Model.find(service, request.path_params["name"], request.path_params.get("version", ""))


async def _live(*_: object) -> Response:
    return Response()


async def _ready(service: Service, *_: object) -> Response:
    return Response(status_code=200 if await service.is_ready() else 503)


async def _metadata(*_: object) -> Response:
    return web.json_response(server_metadata())


async def _index(service: Service, _: Request, data: bytes) -> Response:
    body = await web.read_json(service, data or b"{}", Index)
    return web.json_response(await models.index(service, only_ready=body.ready))


async def _statistics(service: Service, request: Request, _: bytes) -> Response:
    name, version = (request.path_params.get(key, "") for key in ("name", "version"))
    return web.json_response(models.statistics(service, name, version))


async def _refuse(_: Service, request: Request, __: bytes) -> Response:
    raise UnbuiltCallError(f"{request.method} {request.scope['path']:.200}")


async def _model_ready(service: Service, request: Request, _: bytes) -> Response:
    """Answers a model's readiness probe. As in Triton, an unknown model gets a 400 here, not a 404."""
    try:
        _model(service, request)
    except NotFoundError as error:
        raise InvalidArgumentError(str(error)) from None
    return await _ready(service)


async def _describe(describe: Any, service: Service, request: Request, _: bytes) -> Response:
    return web.json_response(describe(_model(service, request)))


async def _infer(service: Service, request: Request, data: bytes) -> Response:
    """Answers `/infer`. In both directions, binary tensors follow the JSON, whose length is in a header."""
    model, length = _model(service, request), request.headers.get(HEADER_LENGTH, str(len(data)))
    if not (length.isdecimal() and len(length) < 20 and int(length) <= len(data)):
        raise InvalidArgumentError(f"{HEADER_LENGTH}={length!r:.100}: the body has {len(data)} bytes")
    body = await web.read_json(service, data[: int(length)], Infer, has_token_ids=True)
    inference = _inference(service, request, body.id, is_decoupled=False)
    given = await service.pacer.offload(len(data) // 4, partial(_read_inputs, body, data[int(length) :]))
    replies = model.infer(inference, given, [each.name for each in body.outputs])
    (response,) = [await _infer_response(service, model, body, reply.outputs) async for reply in replies]
    return response


async def _infer_response(service: Service, model: Model, body: Infer, arrays: tensors.Tensors) -> Response:
    choices = {each.name: each.parameters.binary_data for each in body.outputs}
    outputs, raw = list[Json](), list[bytes]()
    for name, array in arrays.items():
        outputs.append({"name": name, "datatype": tensors.datatype_of(array), "shape": array.shape})
        if body.parameters.binary_data_output if choices.get(name) is None else choices[name]:
            raw.append(await service.pacer.offload(array.size // 100, partial(tensors.to_bytes, array)))
            outputs[-1]["parameters"] = {"binary_data_size": len(raw[-1])}
        else:
            outputs[-1]["data"] = await tensors.to_json(service.pacer, array)
    if not raw:
        return web.json_response(_head(model, body.id) | {"outputs": outputs})
    header = json_output.encode(_head(model, body.id) | {"outputs": outputs})
    headers = {HEADER_LENGTH: str(sum(map(len, header)))}
    return web.PartsResponse(json_output.joined(header + raw), 200, "application/octet-stream", headers)


def _read_inputs(body: Infer, raw: bytes) -> tensors.Tensors:
    for parameters in body.parameters, *(x.parameters for x in body.inputs), *(x.parameters for x in body.outputs):
        check_parameters(asdict(parameters))
    given, at = {}, 0
    for each in body.inputs:
        if each.name in given:
            raise InvalidArgumentError(f"input {each.name!r:.100} is given twice")
        if (size := each.parameters.binary_data_size) is None:
            given[each.name] = tensors.from_values(each.name, each.datatype, each.shape, each.data)
        else:
            given[each.name] = tensors.from_bytes(each.name, each.datatype, each.shape, raw[at : at + size])
            at += size
    if at != len(raw):
        raise InvalidArgumentError(f"binary_data_size adds up to {at}, and {len(raw)} bytes follow the JSON")
    return given


async def _generate(service: Service, request: Request, data: bytes) -> Response:
    (reply,) = [each async for each in _flat_replies(service, request, data, is_decoupled=False)]
    return web.json_response(reply)


async def _generate_stream(service: Service, request: Request, data: bytes) -> Response:
    replies = _flat_replies(service, request, data, is_decoupled=True)
    first = await anext(replies)  # so that a refusal still has its status

    async def events() -> AsyncIterator[Json]:
        yield first
        async for reply in replies:
            yield reply

    return web.event_stream(events(), web.plain_error_reply)


async def _flat_replies(service: Service, request: Request, data: bytes, *, is_decoupled: bool) -> AsyncIterator[Json]:
    """Runs a call of the `generate` extension, and yields replies that have a key for each output.

    An output with one value is sent without a list around it.
    """
    model, body = _model(service, request), await web.read_json(service, data, Json, has_token_ids=True)
    if isinstance(request_id := body.get("id") or "", list | dict):
        raise InvalidArgumentError("id is an array or an object, and must be a string")
    inference = _inference(service, request, str(request_id), is_decoupled=is_decoupled)
    given = await service.pacer.offload(len(data) // 4, partial(_read_flat_inputs, model, body))
    async for outputs, _ in model.infer(inference, given, []):
        yield _head(model, inference.id) | {
            name: tensors.to_values(array)[0] if array.size == 1 else await tensors.to_json(service.pacer, array)
            for name, array in outputs.items()
        }


def _read_flat_inputs(model: Model, body: Json) -> tensors.Tensors:
    """Returns the batch of one row that the body's keys make.

    As in Triton, other keys are ignored, unless they constrain the output: those are refused, if they are not off.
    """
    values = parameters | body if isinstance(parameters := body.get("parameters"), dict) else body
    check_parameters(values)
    form = model.form_for(values)
    names = {each.name for each in form.inputs}
    if "stop_words" in names and isinstance(values.get("stop"), str | list):  # as OpenAI's and vLLM's clients spell it
        values = values | {"stop_words": _listed(values.get("stop_words")) + _listed(values["stop"])}
    for name, value in values.items():
        if value and name not in names and name in models.CONSTRAINTS:
            raise form.refusal_of(name)
    switches = (each.name for each in form.inputs if each.datatype == "BOOL")
    values = values | {name: bool(values[name]) for name in switches if values.get(name) in (0, 1)}
    inputs = [each for each in form.inputs if values.get(each.name) is not None]
    return {name: tensors.row_from_values(name, datatype, dims, values[name]) for name, datatype, dims, _ in inputs}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _inference(service: Service, request: Request, request_id: str, *, is_decoupled: bool) -> Inference:
    """Returns a call's inference. Its sender is a host, since a `stop` cannot come on the connection that is busy."""
    check_id(request_id)
    return Inference(service, request_id, ("http", request.client and request.client.host), is_decoupled=is_decoupled)


def _head(model: Model, request_id: str) -> Json:
    return ({"id": request_id} if request_id else {}) | {"model_name": model.name, "model_version": VERSION}
