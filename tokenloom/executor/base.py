"""The calls that an executor and a client of a remote one have in common."""

import asyncio
import operator
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable
from datetime import timedelta
from typing import Any, Self, overload

from tokenloom.api.errors import WorkerError
from tokenloom.api.request import Request
from tokenloom.api.response import Response, Result
from tokenloom.executor.outbox import Outbox
from tokenloom.executor.pacing import paced_map
from tokenloom.executor.waiting import Timeout, deadline_after

Respond = Callable[[Response], None]


class ExecutorBase(ABC):
    """Implements the request calls on top of `_submit`, `_stop` and `_settle`, which a subclass provides."""

    _outbox: Outbox

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            await self.shutdown()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown()

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def shutdown(self) -> None: ...

    async def enqueue_request(self, request: Request) -> int:
        """Copies the request and returns its id. Ids count from 1."""
        return (await self.enqueue_requests([request]))[0]

    async def enqueue_requests(
        self, requests: Iterable[Request], *, respond: Respond | None = None, as_one_call: bool = False
    ) -> list[int]:
        """Enqueues all the requests and returns their ids. If it raises or is cancelled, it enqueues none.

        With `respond`, their responses go to that function and not to `await_responses`. It is called on the event
        loop, perhaps before this returns, and must neither block nor raise.

        With `as_one_call`, they have one share of the batch between them, so that they cannot keep later ones waiting.
        """
        await self._start_as_leader()
        copies = await paced_map(_validated_copy, requests)
        return await self._submit(copies, respond or self._outbox.put, as_one_call)

    def stream(self, request: Request) -> AsyncGenerator[Result, None]:
        """Streams a request's results, whatever its `streaming` says. Leaving early cancels it.

        An error response is raised as RequestError. `await_responses` sees nothing of this request.
        """
        request = _validated_copy(request)
        request.streaming = True
        return self._stream(request)

    async def _stream(self, request: Request) -> AsyncGenerator[Result, None]:
        await self._start_as_leader()
        queue = asyncio.Queue[Response]()
        (request_id,) = await self._submit([request], queue.put_nowait, as_one_call=False)
        try:
            while not (response := await queue.get()).is_last:
                yield response.result
        except BaseException:
            self._stop(request_id, None)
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
        await self._start_as_leader()
        outbox = self._outbox
        deadline = deadline_after(timeout)
        if id is None and ids is None:
            if outbox.failure and not outbox.num_ready(None):
                raise WorkerError(outbox.failure)
            return await outbox.take_all(deadline)
        given = ids if id is None else id
        given = given.tolist() if hasattr(given, "tolist") else given
        wanted = [operator.index(each) for each in ([given] if isinstance(given, int) else given)]
        for request_id in wanted:
            await outbox.wait_for(request_id, deadline)
        # Nothing is taken until all waits are over, so that a caller who is cancelled while it waits loses nothing.
        taken = [outbox.take(request_id) for request_id in wanted]
        return taken[0] if isinstance(given, int) else taken

    async def get_num_responses_ready(self, id: int | None = None) -> int:
        """Counts the responses that wait to be taken, for one request or for all."""
        await self._start_as_leader()
        return self._outbox.num_ready(id)

    async def cancel_request(self, id: int, sequence_index: int | None = None) -> None:
        """Ends a request, or one of its sequences, with the tokens made so far. A finished id is left alone."""
        await self._start_as_leader()
        self._stop(operator.index(id), None if sequence_index is None else int(operator.index(sequence_index)))
        await self._settle()

    async def _start_as_leader(self) -> None:
        """Starts the executor if need be, and raises if this process is not the one that takes requests."""
        await self.start()

    @abstractmethod
    async def _submit(self, requests: list[Request], respond: Respond, as_one_call: bool) -> list[int]:
        """Hands requests over, and returns their ids. A caller that does not get those leaves nothing running."""

    @abstractmethod
    def _stop(self, request_id: int, sequence_index: int | None) -> None:
        """Asks for a request, or one of its sequences, to be cancelled. It does not wait."""

    @abstractmethod
    async def _settle(self) -> None:
        """Waits until everything that `_stop` was called for has its last response."""


def _validated_copy(request: Request) -> Request:
    request = Request.copy_of("request", request)
    request.refuse_unbuilt()
    return request
