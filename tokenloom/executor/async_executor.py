"""The executor for asyncio programs. It belongs to the event loop that starts it."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.enums import ModelType
from tokenloom.api.errors import (
    InvalidArgumentError,
    ModelError,
    RequestError,
    ShutdownError,
    TokenloomError,
    UnsupportedError,
    WorkerError,
)
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.request import Request
from tokenloom.api.response import Refusal
from tokenloom.api.stats import DebugTensorsPerIteration, IterationStats, RequestStatsPerIteration
from tokenloom.executor.base import ExecutorBase, Respond
from tokenloom.executor.callbacks import Processor
from tokenloom.executor.delivery import Delivery
from tokenloom.executor.intake import Intake
from tokenloom.executor.kv_event_log import KvEventLog
from tokenloom.executor.launch.placement import Ranks, place
from tokenloom.executor.launch.supervisor import Supervisor
from tokenloom.executor.lora_registry import RegisteredAdapter
from tokenloom.executor.mail import Shutdown, Stop
from tokenloom.executor.open_request import OpenRequest, RefusedRequest
from tokenloom.executor.pacing import paced_map
from tokenloom.executor.transcript import Transcript
from tokenloom.executor.updates import WeightSource
from tokenloom.executor.weights import WeightChanger
from tokenloom.messages.commands import Setup
from tokenloom.messages.control import ResetPrefixCache
from tokenloom.messages.identity import ModelIdentity
from tokenloom.storage.gguf import naming

ModelPath = str | os.PathLike[str]
Registration = RegisteredAdapter | RequestError | None  # what has come of a request's `lora_config`

# The keywords with which TensorRT-LLM's constructor takes an engine.
_ENGINE_ARGUMENTS = {
    f"{part}{name}"
    for part in ("", "encoder_", "decoder_")
    for name in ("model_path", "engine_buffer", "json_config_str")
} | {"managed_weights"}


class AsyncExecutor(ExecutorBase):
    """Runs a Hugging Face model, named by a hub id or a folder, in worker processes.

    `async with` starts it and shuts it down. Otherwise the first call starts it.
    """

    def __init__(
        self,
        model_path: ModelPath | None = None,
        model_type: ModelType | ExecutorConfig | None = None,
        executor_config: ExecutorConfig | None = None,
        *engine_parts: Any,
        **named_engine_parts: Any,
    ) -> None:
        if unknown := named_engine_parts.keys() - _ENGINE_ARGUMENTS:
            raise TypeError(f"Executor() got an unexpected keyword argument {unknown.pop()!r}")
        if engine_parts or named_engine_parts or not isinstance(model_path, str | os.PathLike):
            raise ModelError("Tokenloom runs no TensorRT engines: pass the Hugging Face model's hub id or folder")
        if isinstance(model_type, ExecutorConfig):
            model_type, executor_config = None, model_type
        if model_type not in (None, *ModelType):
            raise UnsupportedError(f"model_type={model_type!r}: expected a ModelType")
        self._model_type = model_type
        self._config = ExecutorConfig.copy_of("executor_config", executor_config or ExecutorConfig())
        self._config.refuse_unbuilt()
        self._processors = self._config.logits_post_processor_config
        self._config.logits_post_processor_config = None  # the config goes to the ranks, and callbacks stay here
        # Absolute, so that a restart finds the folder after the caller has changed directory.
        self._model = naming.absolute(os.fspath(model_path))
        self._config.draft_model = self._config.draft_model and naming.absolute(self._config.draft_model)
        self._ranks = place(self._config)  # None in a launched process that takes no part
        self._is_leader = self._ranks is not None and self._ranks.is_leader
        self._delivery = Delivery(self._config)
        self._outbox, self.load_meter = self._delivery.outbox, self._delivery.load_meter
        self._supervisor: Supervisor | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._intake: Intake | None = None  # is made once the model is ready
        self._adapter_thread = ThreadPoolExecutor(1, "tokenloom-adapters")  # one, so that calls keep their order
        self._is_shut_down = False

    async def start(self) -> None:
        """Returns once the model is loaded and its kernels are ready."""
        self._refuse_if_shut_down()
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise TokenloomError("An AsyncExecutor belongs to the event loop that started it; Executor serves any")
        if self._intake or self._ranks is None:
            return
        if self._supervisor is None:
            self._supervisor = self._start_actors(self._ranks)
        awaited: list[asyncio.Future[Any]] = [self._supervisor.started, self._supervising]
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        self._refuse_if_shut_down()
        if not self._supervisor.started.done():
            self._supervising.result()  # raises what has ended the supervisor
        limits = self._supervisor.started.result()
        if self._model_type not in (None, limits.model.model_type):
            raise InvalidArgumentError(f"model_type={self._model_type}: {self._model} is {limits.model.model_type}")
        self._intake = self._intake or Intake(self._config, limits)

    async def shutdown(self) -> None:
        """Cancels what is open, wakes every waiter and ends the workers. A second call does nothing.

        Under an MPI launcher, the other ranks go on serving in this call until the leader has made it too.
        """
        was_running = not self._is_shut_down
        self._is_shut_down = True
        if self._supervisor is None:
            return
        if was_running:
            self._adapter_thread.shutdown(wait=False)
            self._delivery.tell(Shutdown())
            self._supervising.cancel()
        if pending := [task for task in (self._delivering, self._supervising) if not task.done()]:
            await asyncio.wait(pending)

    @property
    def model_info(self) -> ModelInfo:
        """Describes the loaded model. It raises WorkerError until the executor has started."""
        if self._supervisor is None or self._intake is None:
            raise WorkerError("The executor has not started: use `async with`, or await `start()`")
        return self._supervisor.started.result().model

    @property
    def model_identity(self) -> ModelIdentity | None:
        """Says exactly which files were loaded, for loading the tokenizer to match. It is None until the start."""
        return self._supervisor.started.result().identity if self._supervisor and self._intake else None

    @property
    def worker_pids(self) -> list[int]:
        """Lists the current process id of every rank, in rank order."""
        return list(self._supervisor.pids) if self._supervisor else []

    @property
    def is_leader(self) -> bool:
        """Says whether this rank takes requests. It is known before the start."""
        return self._is_leader

    @property
    def is_sleeping(self) -> bool:
        """Says whether the executor is between `sleep` and `wake_up`."""
        return self._delivery.is_sleeping

    @property
    def last_iteration_stats(self) -> IterationStats | None:
        """Returns the newest step's stats, even if `get_latest_iteration_stats` has already taken them."""
        return self._delivery.stats.newest

    @property
    def num_restarts(self) -> int:
        """Counts how often the ranks have been started again after one died or froze."""
        return self._supervisor.num_restarts if self._supervisor else 0

    async def can_enqueue_requests(self) -> bool:
        """Starts the executor if need be, and says whether it takes requests. Under a launcher only the leader does."""
        if not self._is_shut_down:
            await self.start()
        return self._is_leader and not self._is_shut_down and self._outbox.failure is None

    async def wait_stopped(self) -> None:
        """Returns after a shutdown, and raises WorkerError once the workers are lost for good."""
        await self._start_as_leader()
        await asyncio.wait([self._supervising])
        await self._settle()
        if self._outbox.failure:
            raise WorkerError(self._outbox.failure)

    async def get_latest_iteration_stats(self) -> list[IterationStats]:
        """Takes the stats of the steps since the last call, oldest first."""
        await self._start_as_leader()
        return self._delivery.stats.take_iteration_stats()

    async def get_latest_request_stats(self) -> list[RequestStatsPerIteration]:
        """Takes the per-request stats of the steps since the last call, oldest first."""
        await self._start_as_leader()
        return self._delivery.stats.take_request_stats()

    async def get_latest_debug_tensors(self) -> list[DebugTensorsPerIteration]:
        """Returns an empty list, because a config that asks for debug tensors is refused."""
        await self._start_as_leader()
        return []

    async def get_kv_cache_event_manager(self) -> KvEventLog:
        """Returns the buffer of KV cache events. `KvCacheConfig.event_buffer_max_size` turns them on."""
        await self._start_as_leader()
        return self._delivery.cache_events

    async def reset_prefix_cache(self) -> None:
        """Empties the prefix cache: once this returns, no request reuses anything that was computed before the call.

        Running requests go on unchanged.
        """
        await self._start_as_leader()
        await self._delivery.control(ResetPrefixCache())

    async def update_weights(self, source: WeightSource) -> None:
        """Replaces the model's weights by those in a folder, or by (name, tensor) pairs under transformers' names.

        Open requests first end on the old weights, and new ones wait for the new. If it raises, the old ones stay.
        An executor that is asleep stays so, and wakes up with the new weights.
        """
        await self._start_as_leader()
        await self._weights.update(source)

    async def sleep(self) -> None:
        """Lets open requests end, and gives back the memory of the weights and the KV cache.

        Until `wake_up`, every request gets an error response.
        """
        await self._start_as_leader()
        await self._weights.sleep()

    async def wake_up(self) -> None:
        """Loads the weights and takes the KV cache's memory again. If it raises, the executor sleeps on."""
        await self._start_as_leader()
        await self._weights.wake_up()

    def _start_actors(self, ranks: Ranks) -> Supervisor:
        """Starts the tasks of delivery and of the supervisor, which starts the ranks."""
        supervisor = Supervisor(Setup(self._model, self._config), ranks, self._delivery)
        self._weights = WeightChanger(self._delivery, supervisor.keeper)
        self._delivering = asyncio.create_task(self._delivery.run(), name="tokenloom-delivery")
        self._supervising = asyncio.create_task(supervisor.run(), name="tokenloom-supervisor")
        self._delivery.on_failure = self._supervising.cancel
        return supervisor

    async def _start_as_leader(self) -> None:
        await self.start()
        if not self._is_leader:
            raise WorkerError("Only the leader rank takes requests: ask can_enqueue_requests() first")

    def _refuse_if_shut_down(self) -> None:
        if self._is_shut_down:
            raise ShutdownError("Shutdown called: the executor takes no more calls")

    def _stop(self, request_id: int, sequence_index: int | None) -> None:
        self._delivery.tell(Stop(request_id, sequence_index=sequence_index))

    async def _settle(self) -> None:
        await self._delivery.caught_up()

    async def _submit(self, requests: list[Request], respond: Respond, as_one_call: bool) -> list[int]:
        adapters = await self._register_adapters(requests)
        prepared = await paced_map(lambda i: self._prepare(requests[i], adapters[i], respond), range(len(requests)))
        await asyncio.sleep(0)  # a loop of calls must not hold the event loop either
        self._refuse_if_shut_down()
        # Nothing is awaited from here on, so a cancel cannot come between the requests' start and the caller's ids.
        return self._delivery.open(prepared, as_one_call=as_one_call)

    async def _register_adapters(self, requests: list[Request]) -> list[Registration]:
        """Registers the requests' adapters on a thread, since that may read or write hundreds of megabytes."""
        if not any(request.lora_config for request in requests):
            return [None] * len(requests)
        self._refuse_if_shut_down()
        registering = self._adapter_thread.submit(lambda: [self._register_adapter(request) for request in requests])
        return await asyncio.wrap_future(registering)

    def _register_adapter(self, request: Request) -> Registration:
        assert self._intake is not None
        try:
            return self._intake.register_adapter(request)
        except RequestError as error:
            return error

    def _prepare(self, request: Request, adapter: Registration, respond: Respond) -> OpenRequest | RefusedRequest:
        """Turns a request into the record that delivery keeps, or into the error that refuses it."""
        assert self._intake is not None
        try:
            if isinstance(adapter, RequestError):
                raise adapter
            processor = Processor.of(request, self._processors)
            job = self._intake.make_job(0, request, processor is not None, adapter)  # delivery gives it its id
        except RequestError as error:
            return RefusedRequest(request.client_id, respond, Refusal(error))
        transcript = Transcript(request, job, self.model_info.vocab_size)
        return OpenRequest(request.client_id, respond, transcript, processor, _allotted_s(request), adapter)


def _allotted_s(request: Request) -> float | None:
    if (allotted := request.allotted_time_ms) is None:
        return None
    return allotted.total_seconds() if isinstance(allotted, timedelta) else allotted / 1000
