"""The blocking executor: an AsyncExecutor on a loop of its own, which any thread may call."""

import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any, Self, overload

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.enums import ModelType
from tokenloom.api.errors import ShutdownError
from tokenloom.api.kv_events import KVCacheEvent
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.request import Request
from tokenloom.api.response import Response, Result
from tokenloom.api.stats import DebugTensorsPerIteration, IterationStats, RequestStatsPerIteration
from tokenloom.executor.async_executor import AsyncExecutor, ModelPath
from tokenloom.executor.kv_event_log import KvEventLog
from tokenloom.executor.loop_thread import LoopThread, T
from tokenloom.executor.updates import WeightSource, WeightUpdate
from tokenloom.executor.waiting import Timeout
from tokenloom.messages.identity import ModelIdentity


class KVCacheEventManager:
    """Gives a blocking caller the executor's KV cache events."""

    def __init__(self, loop: LoopThread, events: KvEventLog) -> None:
        self._loop, self._events = loop, events

    def get_latest_events(
        self, timeout_ms: float | timedelta | None = None, *, timeout: timedelta | None = None
    ) -> list[KVCacheEvent]:
        """Waits for at least one event, or for the timeout, and empties the buffer."""
        return self._loop.call(self._events.get_latest_events(timeout if timeout_ms is None else timeout_ms))


class Executor:
    """Runs a Hugging Face model behind TensorRT-LLM's Executor API. `AsyncExecutor` documents each method.

    The constructor returns once the model is ready. An executor that is dropped, or still open at exit, shuts down.
    """

    def __init__(
        self,
        model_path: ModelPath | None = None,
        model_type: ModelType | ExecutorConfig | None = None,
        executor_config: ExecutorConfig | None = None,
        *engine_parts: Any,
        **named_engine_parts: Any,
    ) -> None:
        self._core = AsyncExecutor(model_path, model_type, executor_config, *engine_parts, **named_engine_parts)
        self._loop = LoopThread()
        weakref.finalize(self, _shut_down, self._loop, self._core)
        try:
            self._loop.call(self._core.start())
        except BaseException:
            self.shutdown()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        self._loop.stop(self._core.shutdown())

    @property
    def model_info(self) -> ModelInfo:
        return self._core.model_info

    @property
    def model_identity(self) -> ModelIdentity | None:
        return self._core.model_identity

    @property
    def worker_pids(self) -> list[int]:
        return self._core.worker_pids

    @property
    def is_sleeping(self) -> bool:
        return self._core.is_sleeping

    def run_task(self, task: Callable[[AsyncExecutor], Coroutine[Any, Any, T]]) -> Future[T]:
        """Runs `task(async_executor)` on the executor's own loop, which it must not block."""
        return self._loop.submit(task(self._core))

    def can_enqueue_requests(self) -> bool:
        with suppress(ShutdownError):
            return self._loop.call(self._core.can_enqueue_requests())
        return False

    def enqueue_request(self, request: Request) -> int:
        return self._loop.call(self._core.enqueue_request(request))

    def enqueue_requests(self, requests: Iterable[Request], *, as_one_call: bool = False) -> list[int]:
        return self._loop.call(self._core.enqueue_requests(list(requests), as_one_call=as_one_call))

    def stream(self, request: Request) -> Iterator[Result]:
        return self._read(self._core.stream(request))

    def _read(self, results: AsyncGenerator[Result, None]) -> Iterator[Result]:
        """Yields an asynchronous stream's results on the calling thread, and closes it if the reader leaves early."""
        try:
            while (result := self._loop.call(_next(results))) is not None:
                yield result
        finally:
            with suppress(ShutdownError):
                self._loop.submit(_close(results))

    @overload
    def await_responses(self, id: int | Timeout = None, timeout: Timeout = None) -> list[Response]: ...
    @overload
    def await_responses(self, id: Iterable[int], timeout: Timeout = None) -> list[list[Response]]: ...
    @overload
    def await_responses(self, *, ids: Iterable[int], timeout: Timeout = None) -> list[list[Response]]: ...
    def await_responses(self, *args: Any, **kwargs: Any) -> Any:
        return self._loop.call(self._core.await_responses(*args, **kwargs))

    def get_num_responses_ready(self, id: int | None = None) -> int:
        return self._loop.call(self._core.get_num_responses_ready(id))

    def cancel_request(self, id: int, sequence_index: int | None = None) -> None:
        self._loop.call(self._core.cancel_request(id, sequence_index))

    def reset_prefix_cache(self) -> None:
        self._loop.call(self._core.reset_prefix_cache())

    def update_weights(self, source: WeightSource) -> None:
        # Pairs are read on this thread, since a trainer's generator may depend on its CUDA device or its collectives.
        self._loop.call(self._core.update_weights(WeightUpdate(source)))

    def sleep(self) -> None:
        self._loop.call(self._core.sleep())

    def wake_up(self) -> None:
        self._loop.call(self._core.wake_up())

    def get_latest_iteration_stats(self) -> list[IterationStats]:
        return self._loop.call(self._core.get_latest_iteration_stats())

    def get_latest_request_stats(self) -> list[RequestStatsPerIteration]:
        return self._loop.call(self._core.get_latest_request_stats())

    def get_latest_debug_tensors(self) -> list[DebugTensorsPerIteration]:
        return self._loop.call(self._core.get_latest_debug_tensors())

    def get_kv_cache_event_manager(self) -> KVCacheEventManager:
        return KVCacheEventManager(self._loop, self._loop.call(self._core.get_kv_cache_event_manager()))


def _shut_down(loop: LoopThread, core: AsyncExecutor) -> None:
    loop.stop(core.shutdown())


async def _next(results: AsyncGenerator[Result, None]) -> Result | None:
    return await anext(results, None)


async def _close(results: AsyncGenerator[Result, None]) -> None:
    with suppress(RuntimeError):  # an interrupted `_next` is still unwinding it, which cancels the request too
        await results.aclose()
