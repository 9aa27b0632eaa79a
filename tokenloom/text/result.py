"""`GenerationResult`, through which a caller follows a generation from any thread or event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self

from tokenloom.text.chat.parts import Part, as_tool_call, calls_of, text_of
from tokenloom.text.generation import Delta, Generation, Logprobs, Update


@dataclass
class CompletionOutput:
    """Holds what one sequence or beam has generated so far."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # without the end token
    logprobs: list[Logprobs] | None = None
    cumulative_logprob: float | None = None
    finish_reason: str | None = None  # "stop", "length", "timeout" or "cancelled"
    stop_reason: str | int | None = None  # the stop string or stop token, if that ended it
    text_diff: str = ""  # what the last step added; for a beam, which may change as a whole, all of it
    token_ids_diff: list[int] = field(default_factory=list)
    parts: Sequence[Part] = field(default=(), repr=False, compare=False)  # of a chat's reply

    @property
    def content(self) -> str:
        """Returns what a chat's reply says, without its reasoning and calls. `text` has all that the model wrote."""
        return text_of(self.parts, "content")

    @property
    def reasoning(self) -> str:
        return text_of(self.parts, "reasoning")

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Returns a chat's calls in OpenAI's form, in which the arguments are JSON text."""
        return [as_tool_call(*each) for each in calls_of(self.parts)]

    @property
    def message(self) -> dict[str, Any]:
        """Returns a chat's reply as the message with which the conversation goes on."""
        optional = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {key: x for key, x in optional.items() if x}

    def extend(self, delta: Delta) -> None:
        # CPython grows a string in place only while a local variable is all that refers to it.
        text, self.text = self.text, ""
        text += delta.text
        self.text = text
        self.token_ids += delta.token_ids
        if delta.parts:
            self.parts = self.parts if isinstance(self.parts, list) else []
            self.parts += delta.parts
        self.text_diff, self.token_ids_diff = delta.text, delta.token_ids
        self.finish_reason, self.stop_reason = delta.finish_reason, delta.stop_reason
        self.cumulative_logprob = delta.cumulative_logprob
        if delta.cumulative_logprob is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += delta.logprobs


class UpdateFuture(Future[tuple[Update, "UpdateFuture"]]):
    """Resolves to the next update, and to the future of the one after it.

    Updates cross threads as such a chain, because a thread can block on a future and any loop can await one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # a waiter that gives up must not cancel it


class GenerationResult:
    """Holds a generation's outputs so far. `for` and `async for` yield this same object after each step.

    It changes only while the caller iterates it or waits for it, so reading it needs no lock.
    """

    _new_output: Callable[[int], CompletionOutput] = CompletionOutput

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
        self.context_logits: Any = None  # only TensorRT-LLM's params can ask for them
        self.outputs = [self._new_output(index) for index in range(generation.params.n)]
        self.finished = False
        self._has_beams = generation.params.beam_width > 1
        self._changed: list[CompletionOutput] = []  # by the last update
        self._next_update, self._cancel, self._is_aborted = first, cancel, False

    def __repr__(self) -> str:
        return f"GenerationResult(request_id={self.request_id}, outputs={self.outputs}, finished={self.finished})"

    def __iter__(self) -> Iterator[Self]:
        while not self.finished:
            yield self._step(None)

    async def __aiter__(self) -> AsyncIterator[Self]:
        while not self.finished:
            if not self._next_update.done():
                await asyncio.wrap_future(self._next_update)
            yield self._step(None)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def result(self, timeout: float | None = None) -> Self:
        """Waits for the end. After `timeout` seconds it raises TimeoutError, and the generation goes on."""
        started_s = time.monotonic()
        while not self.finished:
            self._step(None if timeout is None else max(0, started_s + timeout - time.monotonic()))
        return self

    async def aresult(self) -> Self:
        async for _ in self:
            pass
        return self

    def abort(self) -> None:
        """Ends the generation. It keeps the text so far, and its finish reason is "cancelled"."""
        self._is_aborted = True
        self._cancel()

    def aborted(self) -> bool:
        return self._is_aborted

    def _step(self, timeout_s: float | None) -> Self:
        """Waits for the next update, and applies it to the outputs."""
        update, self._next_update = self._next_update.result(timeout_s)
        self._apply(update)
        return self

    def _apply(self, update: Update) -> None:
        if self._has_beams:
            self.outputs[:] = [self._new_output(delta.index) for delta in update.deltas]
        for output in self._changed:
            output.text_diff, output.token_ids_diff = "", []
        self._changed = [self.outputs[delta.index] for delta in update.deltas]
        for output, delta in zip(self._changed, update.deltas, strict=True):
            output.extend(delta)
        self.prompt_logprobs, self.finished = update.prompt_logprobs, update.is_final
