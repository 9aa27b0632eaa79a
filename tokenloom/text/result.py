"""A generation in progress, as its caller sees it from any thread or event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self

from tokenloom.text.generation import Delta, Generation, Logprobs, Update


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # without the end token
    logprobs: list[Logprobs] | None = None
    cumulative_logprob: float | None = None
    finish_reason: str | None = None  # "stop", "length", "timeout" or "cancelled"
    stop_reason: str | int | None = None  # the stop string or stop token, if that ended it
    text_diff: str = ""  # what the last step added; for a beam, which may change as a whole, all of it
    token_ids_diff: list[int] = field(default_factory=list)

    def extend(self, delta: Delta) -> None:
        self.text += delta.text
        self.token_ids += delta.token_ids
        self.text_diff, self.token_ids_diff = delta.text, delta.token_ids
        self.finish_reason, self.stop_reason = delta.finish_reason, delta.stop_reason
        self.cumulative_logprob = delta.cumulative_logprob
        if delta.cumulative_logprob is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += delta.logprobs


class UpdateFuture(Future[tuple[Update, "UpdateFuture"]]):
    """Updates cross threads as a chain of futures, which a thread can block on and any loop can await."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # a waiter that gives up must not cancel it


class GenerationResult:
    """`for` and `async for` yield this same object, changed by one more step each time.

    It changes only inside the caller's own calls, never behind its back.
    """

    def __init__(
        self,
        request_id: int,
        prompt: str | None,
        generation: Generation,
        first: UpdateFuture,
        cancel: Callable[[], None],
    ) -> None:
        self.request_id, self.prompt = request_id, prompt
        self.prompt_token_ids = generation.prompt
        self.prompt_logprobs: list[Logprobs | None] | None = None
        self.context_logits = None  # the text layer never asks for them
        self.outputs = [CompletionOutput(index) for index in range(generation.params.n)]
        self.finished = False
        self._has_beams = generation.params.beam_width > 1
        self._link, self._cancel, self._is_aborted = first, cancel, False

    def __repr__(self) -> str:
        return f"GenerationResult(request_id={self.request_id}, outputs={self.outputs}, finished={self.finished})"

    def __iter__(self) -> Iterator[Self]:
        while not self.finished:
            yield self._step(None)

    async def __aiter__(self) -> AsyncIterator[Self]:
        while not self.finished:
            if not self._link.done():
                await asyncio.wrap_future(self._link)
            yield self._step(None)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def result(self, timeout: float | None = None) -> Self:
        """Waits for the end. Raises TimeoutError after `timeout` seconds, and the generation goes on."""
        started_s = time.monotonic()
        while not self.finished:
            self._step(None if timeout is None else max(0, started_s + timeout - time.monotonic()))
        return self

    async def aresult(self) -> Self:
        async for _ in self:
            pass
        return self

    def abort(self) -> None:
        """Ends it with what it has, and the reason "cancelled"."""
        self._is_aborted = True
        self._cancel()

    def aborted(self) -> bool:
        return self._is_aborted

    def _step(self, timeout_s: float | None) -> Self:
        update, self._link = self._link.result(timeout_s)
        if self._has_beams:
            self.outputs[:] = [CompletionOutput(delta.index) for delta in update.deltas]
        for output in self.outputs:
            output.text_diff, output.token_ids_diff = "", []
        for delta in update.deltas:
            self.outputs[delta.index].extend(delta)
        self.prompt_logprobs, self.finished = update.prompt_logprobs, update.is_final
        return self
