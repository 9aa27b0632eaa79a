"""Answers with DJL's `Output`, in one of three forms: for one client, for a batch of them, or in async mode.

`djl_python` exists only in DJL's own Python process, so it is imported when it is first needed.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any

from tokenloom.api.errors import TokenloomError
from tokenloom.bindings.djl.body import Body
from tokenloom.bindings.djl.completion import Completion, Step
from tokenloom.text.llm import LLM

FAILED = 424  # DJL's status for every error of a handler
JSON, JSON_LINES = "application/json", "application/jsonlines"

logger = logging.getLogger(__name__)


def answer_one(llm: LLM, inputs: Any, *, streams: bool) -> Any:
    """Answers a client that is alone in its call, and so has a status and a stream of its own."""
    from djl_python import Output

    try:
        completion = Completion(llm, Body.read(inputs, streams=streams))
        if not completion.is_streamed:
            with completion:
                (output := _output(JSON)).add(completion.whole())
            return output
        steps = _steps_to_end(completion)
        first = next(steps)  # so that a refusal still has its status
        (output := _output(JSON_LINES)).add_stream_content(chain([first], steps))
        return output
    except TokenloomError as error:
        return Output().error(str(error))


def answer_batch(llm: LLM, inputs: Any, *, streams: bool) -> Any:
    """Answers a batch with the status 200 and exactly one entry for each client: its whole reply, or its error.

    DJL would copy an error status to all clients, and cannot deal a stream out to them. So a stream's lines come in
    one piece.
    """
    clients = inputs.get_batches()
    completions: dict[int, Completion] = {}
    entries: dict[int, str] = {}
    with ExitStack() as started:
        for index, client in enumerate(clients):
            try:
                completions[index] = started.enter_context(Completion(llm, Body.read(client, streams=streams)))
            except Exception as error:
                entries[index] = _error_line(error)
        for index, completion in completions.items():
            try:
                entries[index] = _entry(completion)
            except Exception as error:
                entries[index] = _error_line(error)
    output = _output(JSON_LINES if any(each.is_streamed for each in completions.values()) else JSON)
    for index in range(len(clients)):
        output.add(entries[index], key="data", batch_index=index)
    return output


async def answer_async(llm: LLM, inputs: Any, *, streams: bool) -> Any:
    """Answers one of the many calls that run at once in async mode: with an output, or with a generator of them."""
    if inputs.is_empty():
        return None
    try:
        completion = await asyncio.to_thread(lambda: Completion(llm, Body.read(inputs, streams=streams)))
        if completion.is_streamed:
            return _chunks(completion)
        with completion:
            return _chunk(JSON, _line(await completion.whole_async()), is_last=True)
    except TokenloomError as error:
        return _error_chunk(error)


def _steps_to_end(completion: Completion) -> Iterator[Step]:
    with completion:
        yield from completion.steps()


def _entry(completion: Completion) -> str:
    with completion:
        if completion.is_streamed:
            return "".join(_line({"outputs": step}) for step in completion.steps())
        return _line(completion.whole())


def _error_line(error: Exception) -> str:
    """Returns the body of `Output.error`. Any error is one client's alone, even one that is a fault of ours."""
    if not isinstance(error, TokenloomError):
        logger.error("A request of a batch has failed", exc_info=error)
    return _line({"code": FAILED, "message": "prediction failure", "error": str(error)})


async def _chunks(completion: Completion) -> AsyncIterator[Any]:
    """Yields a stream's outputs. It never raises, since DJL would then keep the client waiting."""
    try:
        with completion:
            async for step in completion.steps_async():
                yield _chunk(JSON_LINES, _line({"outputs": step}), is_last=completion.is_finished)
    except Exception as error:
        yield _error_chunk(error)


def _chunk(content_type: str, data: str, *, is_last: bool, **fields: str) -> Any:
    """Returns an output of async mode, whose content is a record that DJL's front end reads."""
    output = _output(content_type)
    output.add(output.binary_encode({"data": data, "last": str(is_last).lower(), **fields}))
    return output


def _error_chunk(error: Exception) -> Any:
    return _chunk(JSON, "", is_last=True, code=str(FAILED), error=str(error))


def _output(content_type: str) -> Any:
    from djl_python import Output

    (output := Output()).add_property("content-type", content_type)
    return output


def _line(value: Any) -> str:
    return json.dumps(value) + "\n"
