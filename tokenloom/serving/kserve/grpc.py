"""KServe v2 over gRPC, on the messages that tritonclient ships."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, TypeAlias

import grpc
from tritonclient.grpc import service_pb2

from tokenloom.api.errors import InvalidArgumentError, TokenloomError
from tokenloom.serving.common.admission import Admission
from tokenloom.serving.common.call_record import CallRecord, current_record
from tokenloom.serving.common.errors import TimedOutError
from tokenloom.serving.common.service import Service
from tokenloom.serving.kserve import models, tensors
from tokenloom.serving.kserve.forms import MAX_ID_LENGTH, UNBUILT_PARAMETERS, check_id, check_parameters
from tokenloom.serving.kserve.grpc_transport import GrpcCall, guarded, recorded, recording, server_options
from tokenloom.serving.kserve.inference import Inference
from tokenloom.serving.kserve.models import VERSION, Model, UnbuiltCallError, server_metadata

Server: TypeAlias = grpc.aio.Server

SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
MAX_OPEN_ON_STREAM = 1024
FINAL = "triton_final_response"


async def start(service: Service, admission: Admission, max_connections: int, address: str) -> tuple[Server, int]:
    """Starts listening, and returns the server and its port."""
    methods: dict[str, Callable[[Service, GrpcCall], Awaitable[None]]] = {
        **{name: partial(_refuse, name) for name in SERVICE.methods_by_name},
        **{name: partial(_unary, getattr(service_pb2, f"{name}Request"), answer) for name, answer in UNARY.items()},
        "ModelInfer": _model_infer,
        "ModelStreamInfer": _model_stream_infer,
    }
    handlers = {name: recorded(name, partial(guarded, service, admission, each)) for name, each in methods.items()}
    probes = {"ServerLive": _server_live, "ServerReady": _server_ready}
    handlers |= {name: recorded(name, partial(each, service), is_probe=True) for name, each in probes.items()}
    server = grpc.aio.server(options=server_options(service.settings, max_connections))
    # All are declared as streams, which is the same on the wire. gRPC would take in a unary call's message, for as long
    # as the client likes, before its handler could check anything.
    streams = {name: grpc.stream_stream_rpc_method_handler(handler) for name, handler in handlers.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE.full_name, streams)])
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise InvalidArgumentError(f"Cannot listen on {address} for --grpc-port") from None
    await server.start()
    return server, port


async def _server_live(_: Service, context: Any) -> None:
    """Answers the liveness probe. A probe needs no API key, and its message is not read."""
    await context.write(service_pb2.ServerLiveResponse(live=True).SerializeToString())


async def _server_ready(service: Service, context: Any) -> None:
    await context.write(service_pb2.ServerReadyResponse(ready=await service.is_ready()).SerializeToString())


async def _refuse(name: str, *_: object) -> None:
    raise UnbuiltCallError(name)


async def _unary(kind: Any, answer: Callable[[Service, Any], Awaitable[Any]], service: Service, call: GrpcCall) -> None:
    await call.write(await answer(service, await call.read_only_message(kind)))


async def _model_ready(service: Service, request: Any) -> Any:
    with suppress(TokenloomError):
        Model.find(service, request.name, request.version)
        return service_pb2.ModelReadyResponse(ready=await service.is_ready())
    return service_pb2.ModelReadyResponse(ready=False)


async def _server_metadata(*_: object) -> Any:
    return service_pb2.ServerMetadataResponse(**server_metadata())


async def _model_metadata(service: Service, request: Any) -> Any:
    return service_pb2.ModelMetadataResponse(**Model.find(service, request.name, request.version).metadata())


async def _model_config(service: Service, request: Any) -> Any:
    return service_pb2.ModelConfigResponse(config=Model.find(service, request.name, request.version).config())


async def _model_statistics(service: Service, request: Any) -> Any:
    return service_pb2.ModelStatisticsResponse(**models.statistics(service, request.name, request.version))


async def _repository_index(service: Service, request: Any) -> Any:
    if request.repository_name:
        raise InvalidArgumentError(f"repository_name={request.repository_name!r:.100}: the one repository has no name")
    return service_pb2.RepositoryIndexResponse(models=await models.index(service, only_ready=request.ready))


UNARY: dict[str, Callable[[Service, Any], Awaitable[Any]]] = {
    "ModelReady": _model_ready,
    "ServerMetadata": _server_metadata,
    "ModelMetadata": _model_metadata,
    "ModelConfig": _model_config,
    "ModelStatistics": _model_statistics,
    "RepositoryIndex": _repository_index,
}


async def _model_infer(service: Service, call: GrpcCall) -> None:
    request = await call.read_only_message(service_pb2.ModelInferRequest)
    inference = Inference(service, request.id, ("grpc", call.peer), is_decoupled=False)
    (response,) = [each async for each in _responses(inference, request, await _inputs_of(service, request))]
    await call.write(response)


async def _model_stream_infer(service: Service, call: GrpcCall) -> None:
    """Answers a stream's requests side by side.

    When the client closes its half of the stream, the requests that it has sent still run to their ends. Each
    has a line in the log, under the stream's id and its own number.
    """
    room, sender = asyncio.Semaphore(MAX_OPEN_ON_STREAM), ("grpc", call.peer, id(call))
    in_order = asyncio.Lock()  # so that a `stop` cannot overtake a request that takes longer to decode
    stream, numbers = current_record(), count(1)

    async def answer(data: bytes) -> None:
        request_id = ""
        try:
            with recording(CallRecord(f"{stream.id}/{next(numbers)}", stream.route)), call.answering(data):
                async with in_order:
                    request = await call.parse(data, service_pb2.ModelInferRequest)
                    request_id = request.id[:MAX_ID_LENGTH]
                    given = await _inputs_of(service, request)
                inference = Inference(service, request.id, sender, is_decoupled=True)
                async for response in _responses(inference, request, given):
                    await call.write(service_pb2.ModelStreamInferResponse(infer_response=response))
        except TimedOutError:
            raise
        except TokenloomError as error:
            failed = {"id": request_id, "parameters": {FINAL: {"bool_param": True}}}
            await call.write(service_pb2.ModelStreamInferResponse(error_message=str(error), infer_response=failed))
        finally:
            room.release()

    try:
        async with asyncio.TaskGroup() as group:
            while (data := await call.read()) is not None:
                await room.acquire()
                group.create_task(answer(data))
    except* (TimedOutError, grpc.aio.InternalError) as errors:
        raise errors.exceptions[0] from None


async def _responses(inference: Inference, request: Any, given: tensors.Tensors) -> AsyncIterator[Any]:
    service, wanted = inference.service, [each.name for each in request.outputs]
    model = Model.find(service, request.model_name, request.model_version)
    async for outputs, is_final in model.infer(inference, given, wanted):
        response = service_pb2.ModelInferResponse(
            model_name=model.name,
            model_version=VERSION,
            id=request.id,
            parameters={FINAL: {"bool_param": is_final}} if inference.is_decoupled else {},
        )
        for name, array in outputs.items():
            response.outputs.add(name=name, datatype=tensors.datatype_of(array), shape=array.shape)
            await service.pacer.pause()
            raw = tensors.to_bytes(array)
            await service.pacer.pause()
            response.raw_output_contents.append(raw)
        await service.pacer.pause()
        yield response


async def _inputs_of(service: Service, request: Any) -> tensors.Tensors:
    check_id(request.id)
    return await service.pacer.offload(request.ByteSize() // 4, partial(_read_inputs, request))


def _read_inputs(request: Any) -> tensors.Tensors:
    for each in request, *request.inputs, *request.outputs:
        named = filter(each.parameters.__contains__, UNBUILT_PARAMETERS)
        check_parameters({name: value for name in named for _, value in each.parameters[name].ListFields()})
    raw, given = request.raw_input_contents, {}
    if raw and len(raw) != len(request.inputs):
        raise InvalidArgumentError(f"raw_input_contents has {len(raw)} entries for {len(request.inputs)} inputs")
    for i, each in enumerate(request.inputs):
        if each.name in given:
            raise InvalidArgumentError(f"input {each.name!r:.100} is given twice")
        if raw:
            given[each.name] = tensors.from_bytes(each.name, each.datatype, each.shape, raw[i])
            continue
        values, *others = [contents for _, contents in each.contents.ListFields()] or [[]]
        if others:
            raise InvalidArgumentError(f"input {each.name!r:.100} has contents of {1 + len(others)} types")
        given[each.name] = tensors.from_flat_values(each.name, each.datatype, each.shape, values)
    return given
