"""Runs logits post-processors, one at a time, on a thread of the caller's process, so closures keep their state."""

import inspect
import logging
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from queue import SimpleQueue
from typing import Any

from tokenloom.api.config import LogitsPostProcessorConfig
from tokenloom.api.errors import InvalidArgumentError, RequestError
from tokenloom.api.request import Request

logger = logging.getLogger("tokenloom")

NO_STREAM = 0


@dataclass(frozen=True)
class Processor:
    """Holds a user's logits post-processor, and how it is to be called."""

    function: Callable[..., Any]
    is_batched: bool
    takes_client_id: bool

    @classmethod
    def of(cls, request: Request, config: LogitsPostProcessorConfig | None) -> "Processor | None":
        """Returns the processor that a request carries or names, or None if it has none."""
        name, config = request.logits_post_processor_name, config or LogitsPostProcessorConfig()
        is_batched = name == Request.BATCHED_POST_PROCESSOR_NAME
        if name is None:
            function = request.logits_post_processor
        elif is_batched:
            if (function := config.processor_batched) is None:
                raise RequestError(f"logits_post_processor_name={name!r}, but the executor has no processor_batched")
        elif (function := (config.processor_map or {}).get(name)) is None:
            raise request.invalid("logits_post_processor_name", "not in the executor's processor_map")
        if inspect.iscoroutinefunction(function):
            raise InvalidArgumentError(
                f"logits_post_processor={function!r}: it runs on a thread, so it cannot be async"
            )
        return None if function is None else cls(function, is_batched, _takes_client_id(function))


@dataclass
class ProcessorCall:
    """Carries the logits of one sequence, or of one request's beams, through a processor."""

    processor: Processor
    request_id: int
    client_id: int | None
    ids: list[list[int]]  # by beam: its prompt and output
    entries: list[int]  # by beam: its entry in the step
    logits: bytearray  # [1, beams, vocab], edited in place
    error: str | None = None

    def edited(self) -> dict[int, bytes]:
        """Returns each row of the logits by its entry in the step."""
        size = len(self.logits) // len(self.entries)
        return {entry: bytes(self.logits[i * size : (i + 1) * size]) for i, entry in enumerate(self.entries)}


class CallbackThread:
    """Runs processors in order. It is a daemon, so that one which never returns cannot keep the process alive."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._inbox = SimpleQueue[tuple[list[ProcessorCall], Callable[[], None]] | None]()
        threading.Thread(target=self._serve, name="tokenloom-callbacks", daemon=True).start()

    def submit(self, calls: list[ProcessorCall], when_done: Callable[[], None]) -> None:
        self._inbox.put((calls, when_done))

    def close(self) -> None:
        self._inbox.put(None)

    def _serve(self) -> None:
        for calls, when_done in iter(self._inbox.get, None):
            for call in calls:
                if not call.processor.is_batched:
                    _invoke([call], self._device)
            if batched := [call for call in calls if call.processor.is_batched]:
                _invoke(batched, self._device)
            when_done()


def _invoke(calls: list[ProcessorCall], device: str) -> None:
    """Calls a processor once: for a single call, or for all calls of the batched one. A failure is put in each."""
    processor = calls[0].processor
    try:
        with _logits_on(device, calls) as (logits, stream):
            arguments = _arguments(calls, logits, stream)
            processor.function(*(arguments if processor.takes_client_id else arguments[:-1]))
    except BaseException as error:  # even sys.exit() must not end the thread that other requests wait for
        logger.exception("A logits post-processor failed")
        text = "".join(traceback.format_exception_only(error)).strip()  # which survives a `__str__` that raises
        cause = text.encode(errors="backslashreplace").decode()  # a lone surrogate could not be sent on
        for call in calls:
            call.error = f"The logits post-processor raised {cause}"


def _arguments(calls: list[ProcessorCall], logits: list[Any], stream: int) -> tuple[Any, ...]:
    """Returns a processor's five arguments. The batched one gets a list for each, except for the stream."""
    if not (first := calls[0]).processor.is_batched:
        return first.request_id, logits[0], first.ids, stream, first.client_id
    request_ids, client_ids = [call.request_id for call in calls], [call.client_id for call in calls]
    return request_ids, logits, [call.ids for call in calls], stream, client_ids


@contextmanager
def _logits_on(device: str, calls: list[ProcessorCall]) -> Iterator[tuple[list[Any], int]]:
    """Yields each call's logits as a tensor on `device`, and the CUDA stream to edit them on. Edits reach the calls."""
    import torch

    logits = [torch.frombuffer(call.logits, dtype=torch.float32).view(1, len(call.entries), -1) for call in calls]
    if device == "cpu":
        yield logits, NO_STREAM
        return
    with torch.cuda.device(device), torch.cuda.stream(stream := _stream_on(device)):
        copies = [each.to(device) for each in logits]
        yield copies, stream.cuda_stream
        for original, copy in zip(logits, copies, strict=True):
            original.copy_(copy)


@cache
def _stream_on(device: str) -> Any:
    """Returns the CUDA stream for callbacks. On the model's own stream they would wait for the next step."""
    import torch

    return torch.cuda.Stream(device)


def _takes_client_id(function: Callable[..., Any]) -> bool:
    """Says whether a callback takes the client id as its fifth argument.

    Callbacks written for TensorRT-LLM 0.10 and 0.11 take four, and a fifth parameter with a default is their own.
    """
    try:
        signature = inspect.signature(function)
        fifth = signature.parameters[list(signature.bind(*range(5)).arguments)[-1]]
    except TypeError:
        return False
    except ValueError:  # it has no signature to read
        return True
    return fifth.default is fifth.empty or fifth.default is None or "client" in fifth.name
