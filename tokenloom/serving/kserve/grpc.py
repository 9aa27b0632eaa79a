"""KServe v2 over gRPC, on the stubs that tritonclient ships."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, TypeAlias

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tokenloom.api.errors import InvalidArgumentError, TokenloomError
from tokenloom.serving.common.errors import UnauthorizedError, status_of
from tokenloom.serving.common.service import Service
from tokenloom.serving.kserve import tensors
from tokenloom.serving.kserve.models import VERSION, Model, server_metadata

Server: TypeAlias = grpc.aio.Server
Method = Callable[["Servicer", Any, Any], Awaitable[Any]]

MAX_OPEN_ON_STREAM = 1024
CODES = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.TOO_MANY_REQUESTS: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}
FINAL = "triton_final_response"


async def start(service: Service, address: str) -> tuple[Server, int]:
    """Starts listening, and returns the server and its port."""
    options = {"grpc.max_receive_message_length": service.settings.max_body_bytes, "grpc.so_reuseport": 0}
    server = grpc.aio.server(options=list(options.items()))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Servicer(service), server)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise InvalidArgumentError(f"Cannot listen on {address} for --grpc-port") from None
    await server.start()
    return server, port


def _guarded(method: Method) -> Method:
    """Wraps a method so that it checks the API key first, and turns our errors into gRPC statuses."""

    @functools.wraps(method)
    async def call(self: "Servicer", request: Any, context: Any) -> Any:
        try:
            if not self.service.is_authorized(dict(context.invocation_metadata()).get("authorization", "")):
                raise UnauthorizedError
            return await method(self, request, context)
        except TokenloomError as error:
            await context.abort(CODES.get(status_of(error), grpc.StatusCode.INTERNAL), str(error))

    return call


class Servicer(service_pb2_grpc.GRPCInferenceServiceServicer):  # type: ignore[misc]
    """Implements the calls of KServe's gRPC service. The two health probes need no API key."""

    def __init__(self, service: Service) -> None:
        self.service = service

    async def ServerLive(self, *_: object) -> Any:
        return service_pb2.ServerLiveResponse(live=True)

    async def ServerReady(self, *_: object) -> Any:
        return service_pb2.ServerReadyResponse(ready=await self.service.is_ready())

    @_guarded
    async def ModelReady(self, request: Any, _: Any) -> Any:
        with suppress(TokenloomError):
            Model.find(self.service, request.name, request.version)
            return service_pb2.ModelReadyResponse(ready=await self.service.is_ready())
        return service_pb2.ModelReadyResponse(ready=False)

    @_guarded
    async def ServerMetadata(self, request: Any, _: Any) -> Any:
        return service_pb2.ServerMetadataResponse(**server_metadata())

    @_guarded
    async def ModelMetadata(self, request: Any, _: Any) -> Any:
        return service_pb2.ModelMetadataResponse(**Model.find(self.service, request.name, request.version).metadata())

    @_guarded
    async def ModelConfig(self, request: Any, _: Any) -> Any:
        return service_pb2.ModelConfigResponse(config=Model.find(self.service, request.name, request.version).config())

    @_guarded
    async def ModelInfer(self, request: Any, _: Any) -> Any:
        (response,) = [each async for each in self._responses(request, is_decoupled=False)]
        return response

    @_guarded
    async def ModelStreamInfer(self, requests: AsyncIterator[Any], context: Any) -> None:
        """Answers a stream's requests side by side.

        When the client closes its half of the stream, the requests that it has sent still run to their ends.
        """
        turn, room = asyncio.Lock(), asyncio.Semaphore(MAX_OPEN_ON_STREAM)

        async def answer(request: Any) -> None:
            try:
                async for response in self._responses(request, is_decoupled=True):
                    async with turn:
                        await context.write(service_pb2.ModelStreamInferResponse(infer_response=response))
            except TokenloomError as error:
                failed = {"id": request.id, "parameters": {FINAL: {"bool_param": True}}}
                async with turn:
                    await context.write(
                        service_pb2.ModelStreamInferResponse(error_message=str(error), infer_response=failed)
                    )
            finally:
                room.release()

        try:
            async with asyncio.TaskGroup() as group:
                async for request in requests:
                    await room.acquire()
                    group.create_task(answer(request))
        except* grpc.aio.InternalError:  # a write can meet the client's hang-up before gRPC cancels this call
            raise asyncio.CancelledError from None

    async def _responses(self, request: Any, *, is_decoupled: bool) -> AsyncIterator[Any]:
        model = Model.find(self.service, request.model_name, request.model_version)
        given = await self.service.offload(request.ByteSize() // 4, functools.partial(_read_inputs, request))
        async for outputs, is_final in model.infer(
            given, [each.name for each in request.outputs], is_decoupled=is_decoupled
        ):
            yield service_pb2.ModelInferResponse(
                model_name=model.name,
                model_version=VERSION,
                id=request.id,
                parameters={FINAL: {"bool_param": is_final}} if is_decoupled else {},
                outputs=[
                    {"name": name, "datatype": tensors.datatype_of(x), "shape": x.shape} for name, x in outputs.items()
                ],
                raw_output_contents=list(map(tensors.to_bytes, outputs.values())),
            )


def _read_inputs(request: Any) -> tensors.Tensors:
    raw, given = request.raw_input_contents, {}
    if raw and len(raw) != len(request.inputs):
        raise InvalidArgumentError(f"raw_input_contents has {len(raw)} entries for {len(request.inputs)} inputs")
    for i, each in enumerate(request.inputs):
        if each.name in given:
            raise InvalidArgumentError(f"input {each.name!r:.100} is given twice")
        if raw:
            given[each.name] = tensors.from_bytes(each.name, each.datatype, each.shape, raw[i])
        else:
            values = [list(contents) for _, contents in each.contents.ListFields()]
            given[each.name] = tensors.from_values(each.name, each.datatype, each.shape, values)
    return given
