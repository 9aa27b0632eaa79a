"""The executor for asyncio programs. It belongs to the event loop that starts it."""

import asyncio
import operator
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from datetime import timedelta
from typing import Any, Self, overload

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.enums import ModelType
from tokenloom.api.errors import (
    ModelError,
    RequestError,
    ShutdownError,
    TokenloomError,
    UnsupportedError,
    WorkerError,
)
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.request import Request
from tokenloom.api.response import Response, Result
from tokenloom.api.stats import DebugTensorsPerIteration, IterationStats, RequestStatsPerIteration
from tokenloom.executor.callbacks import Processor
from tokenloom.executor.delivery import Delivery, OpenRequest, Shutdown, Stop, Submit
from tokenloom.executor.intake import Intake
from tokenloom.executor.outbox import EventBuffer, deadline_after, drain
from tokenloom.executor.placement import place
from tokenloom.executor.protocol import Setup
from tokenloom.executor.supervisor import Supervisor
from tokenloom.executor.transcript import Transcript

Timeout = timedelta | float | None
ModelPath = str | os.PathLike[str]


class AsyncExecutor:
    """Runs a Hugging Face model, named by a hub id or a folder, in worker processes.

    `async with` starts it and shuts it down. Otherwise the first call starts it.
    """

    def __init__(
        self,
        model_path: ModelPath | None = None,
        model_type: ModelType | ExecutorConfig = ModelType.DECODER_ONLY,
        executor_config: ExecutorConfig | None = None,
        *engine_parts: Any,
        **named_engine_parts: Any,
    ) -> None:
        if unknown := named_engine_parts.keys() - _ENGINE_ARGUMENTS:
            raise TypeError(f"Executor() got an unexpected keyword argument {unknown.pop()!r}")
        if engine_parts or named_engine_parts or not isinstance(model_path, str | os.PathLike):
            raise ModelError("Tokenloom runs no TensorRT engines: pass the Hugging Face model's hub id or folder")
        if isinstance(model_type, ExecutorConfig):
            executor_config = model_type
        elif model_type != ModelType.DECODER_ONLY:
            raise UnsupportedError(f"model_type={model_type}: Tokenloom runs only ModelType.DECODER_ONLY models")
        self._config = ExecutorConfig.copy_of("executor_config", executor_config or ExecutorConfig())
        self._config.refuse_unbuilt()
        self._processors, self._config.logits_post_processor_config = self._config.logits_post_processor_config, None
        # Absolute, so that a restart finds the folder after the caller has changed directory.
        self._model = os.path.abspath(model_path) if os.path.isdir(model_path) else os.fspath(model_path)  # noqa: PTH100, PTH112
        self._ranks = place(self._config)
        self._is_leader = self._ranks is not None and self._ranks.is_leader
        self._delivery = Delivery(self._config)
        self._supervisor: Supervisor | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._intake: Intake | None = None
        self._is_shut_down = False

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            await self.shutdown()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown()

    async def start(self) -> None:
        """Returns once the model is loaded and its kernels are ready."""
        self._refuse_if_shut_down()
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise TokenloomError("An AsyncExecutor belongs to the event loop that started it; Executor serves any")
        if self._intake or self._ranks is None:
            return
        if self._supervisor is None:
            self._supervisor = Supervisor(Setup(self._model, self._config), self._ranks, self._delivery)
            self._delivering = asyncio.create_task(self._delivery.run(), name="tokenloom-delivery")
            self._supervising = asyncio.create_task(self._supervisor.run(), name="tokenloom-supervisor")
        outcomes: list[asyncio.Future[Any]] = [self._supervisor.started, self._supervising]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        self._refuse_if_shut_down()
        if not self._supervisor.started.done():
            self._supervising.result()
        self._intake = self._intake or Intake(self._config, self._supervisor.started.result())

    async def shutdown(self) -> None:
        """Cancels what is open, wakes every waiter and ends the workers. A second call does nothing.

        Under an MPI launcher, the other ranks go on serving in this call until the leader has made it too.
        """
        was_running, self._is_shut_down = not self._is_shut_down, True
        if self._supervisor is None:
            return
        if was_running:
            self._delivery.tell(Shutdown())
            self._supervising.cancel()
        if pending := [task for task in (self._delivering, self._supervising) if not task.done()]:
            await asyncio.wait(pending)

    @property
    def model_info(self) -> ModelInfo:
        if self._supervisor is None or self._intake is None:
            raise WorkerError("The executor has not started: use `async with`, or await `start()`")
        return self._supervisor.started.result().model

    @property
    def worker_pids(self) -> list[int]:
        """The current process id of every rank, in rank order."""
        return list(self._supervisor.pids) if self._supervisor else []

    async def can_enqueue_requests(self) -> bool:
        """Under an MPI launcher, true on the leader alone."""
        if not self._is_shut_down:
            await self.start()
        return self._is_leader and not self._is_shut_down and self._delivery.failure is None

    async def enqueue_request(self, request: Request) -> int:
        """Copies the request and returns its id. Ids count from 1."""
        return (await self.enqueue_requests([request]))[0]

    async def enqueue_requests(self, requests: Iterable[Request]) -> list[int]:
        """Takes all of them, or raises and takes none."""
        await self._lead()
        ids, submitted = self._submit([_checked(request) for request in requests], self._delivery.outbox.put)
        await submitted
        return ids

    def stream(self, request: Request) -> AsyncGenerator[Result, None]:
        """Streams a request's results, whatever its `streaming` says. Leaving early cancels it.

        An error response is raised as RequestError. `await_responses` sees nothing of this request.
        """
        request = _checked(request)
        request.streaming = True
        return self._stream(request)

    async def _stream(self, request: Request) -> AsyncGenerator[Result, None]:
        await self._lead()
        queue = asyncio.Queue[Response]()
        (request_id,), submitted = self._submit([request], queue.put_nowait)
        try:
            await submitted
            while not (response := await queue.get()).is_last:
                yield response.result
        except BaseException:
            self._delivery.tell(Stop(request_id))
            raise
        yield response.result

    @overload
    async def await_responses(self, id: int | Timeout = None, timeout: Timeout = None) -> list[Response]: ...
    @overload
    async def await_responses(self, id: Iterable[int], timeout: Timeout = None) -> list[list[Response]]: ...
    @overload
    async def await_responses(self, *, ids: Iterable[int], timeout: Timeout = None) -> list[list[Response]]: ...
    async def await_responses(self, id: Any = None, timeout: Timeout = None, *, ids: Any = None) -> Any:
        """Waits for responses to any request, to one id, or to each of several ids, and takes those that are ready.

        A timeout is a timedelta or float seconds, and gives `[]` where nothing came. A bare int is an id.
        """
        if isinstance(id, timedelta | float):
            id, timeout = None, id
        await self._lead()
        outbox = self._delivery.outbox
        deadline = deadline_after(timeout.total_seconds() if isinstance(timeout, timedelta) else timeout)
        if id is None and ids is None:
            if (failure := self._delivery.failure) and not outbox.num_ready(None):
                raise WorkerError(failure)
            return await outbox.take_all(deadline)
        given = ids if id is None else id
        given = given.tolist() if hasattr(given, "tolist") else given
        wanted = [operator.index(each) for each in ([given] if isinstance(given, int) else given)]
        for request_id in wanted:
            await outbox.wait_for(request_id, deadline)
        # Only now, so that a caller who is cancelled while it waits loses nothing.
        taken = [outbox.take(request_id) for request_id in wanted]
        return taken[0] if isinstance(given, int) else taken

    async def get_num_responses_ready(self, id: int | None = None) -> int:
        await self._lead()
        return self._delivery.outbox.num_ready(id)

    async def cancel_request(self, id: int, sequence_index: int | None = None) -> None:
        """Ends a request, or one of its sequences, with the tokens made so far. A finished id is left alone."""
        await self._lead()
        index = None if sequence_index is None else int(operator.index(sequence_index))
        self._delivery.tell(Stop(operator.index(id), sequence_index=index))
        await asyncio.sleep(0)  # the delivery actor is next in line, so the response is ready on return

    async def get_latest_iteration_stats(self) -> list[IterationStats]:
        await self._lead()
        return drain(self._delivery.stats)

    async def get_latest_request_stats(self) -> list[RequestStatsPerIteration]:
        await self._lead()
        return drain(self._delivery.request_stats)

    async def get_latest_debug_tensors(self) -> list[DebugTensorsPerIteration]:
        """Always empty: a config that asks for debug tensors is refused."""
        await self._lead()
        return []

    async def get_kv_cache_event_manager(self) -> EventBuffer:
        await self._lead()
        return self._delivery.cache_events

    async def _lead(self) -> None:
        await self.start()
        if not self._is_leader:
            raise WorkerError("Only the leader rank takes requests: ask can_enqueue_requests() first")

    def _refuse_if_shut_down(self) -> None:
        if self._is_shut_down:
            raise ShutdownError("Shutdown called: the executor takes no more calls")

    def _submit(
        self, requests: list[Request], respond: Callable[[Response], None]
    ) -> tuple[list[int], Awaitable[None]]:
        """The ids are known before anything is awaited, so that a caller who is interrupted can cancel them."""
        outbox = self._delivery.outbox
        outcomes = [self._prepare(i, request, respond) for i, request in enumerate(requests, outbox.last_id + 1)]
        ids = list(range(outbox.last_id + 1, outbox.last_id + 1 + len(outcomes)))
        outbox.last_id += len(ids)
        reply = asyncio.get_running_loop().create_future()
        self._delivery.tell(Submit([each for each in outcomes if isinstance(each, OpenRequest)], reply))

        async def submitted() -> None:
            if refusal := await reply:
                raise refusal
            for each in outcomes:
                if isinstance(each, Response):
                    respond(each)

        return ids, submitted()

    def _prepare(
        self, request_id: int, request: Request, respond: Callable[[Response], None]
    ) -> OpenRequest | Response:
        assert self._intake is not None
        try:
            processor = Processor.of(request, self._processors)
            job = self._intake.make_job(request_id, request, has_callback=processor is not None)
        except RequestError as error:
            return Response(request_id, str(error), request.client_id)
        allotted = request.allotted_time_ms
        allotted_s = allotted.total_seconds() if isinstance(allotted, timedelta) else allotted and allotted / 1000
        transcript = Transcript(request, job, self.model_info.vocab_size)
        return OpenRequest(request_id, request.client_id, transcript, processor, allotted_s, respond)


_ENGINE_ARGUMENTS = {
    f"{part}{name}"
    for part in ("", "encoder_", "decoder_")
    for name in ("model_path", "engine_buffer", "json_config_str")
} | {"managed_weights"}


def _checked(request: Request) -> Request:
    request = Request.copy_of("request", request)
    request.refuse_unbuilt()
    return request
