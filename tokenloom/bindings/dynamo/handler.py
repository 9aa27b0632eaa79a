"""Answers the requests that reach a worker's endpoint."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from dynamo.llm.exceptions import EngineShutdown, HttpError, InvalidArgument
from dynamo.runtime import Context

from tokenloom.api.enums import FinishReason
from tokenloom.api.errors import InvalidArgumentError, QueueFullError, ShutdownError, TokenloomError
from tokenloom.api.request import Request
from tokenloom.api.response import Response
from tokenloom.bindings.dynamo.kv_publisher import KvPublisher
from tokenloom.bindings.dynamo.protocol import read_request
from tokenloom.bindings.dynamo.replies import Chunk, Reply
from tokenloom.bindings.dynamo.requests import RequestBuilder
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.executor.load_meter import Start

OVERLOADED = 529  # the status by which Dynamo knows a full queue


class Handler:
    """Runs Dynamo's requests on an executor that has started.

    Dynamo drops the generator of a cancelled request without closing it. So each request has a task that watches it.
    """

    def __init__(self, executor: AsyncExecutor, builder: RequestBuilder, kv_publisher: KvPublisher) -> None:
        self._executor, self._builder, self._kv_publisher = executor, builder, kv_publisher
        self._watchers: set[asyncio.Task[None]] = set()
        self._replies: dict[int, Reply] = {}  # by the id of an open request
        executor.load_meter.start_listeners.append(self._note_start)

    async def generate(self, request: dict[str, Any], context: Context) -> AsyncGenerator[Chunk, None]:
        """Streams a request's chunks. The class of an error decides its status, and whether the request migrates."""
        try:
            given = read_request(request)
            built, reply = self._builder.build(given), Reply(given, self._builder.tokenizer)
            if given.cache_salt and built.cache_salt_id is not None:
                self._kv_publisher.note_salt(given.cache_salt, built.cache_salt_id)
            responses = await self._enqueue(built, reply, context)
            while (result := (await responses.get()).result).finish_reasons[0] != FinishReason.CANCELLED:
                yield reply.chunk_for(result)
                if result.is_final:
                    return
            if not (context.is_stopped() or context.is_killed()):
                raise ShutdownError("The worker is shutting down")
        except InvalidArgumentError as error:
            raise InvalidArgument(str(error)) from None
        except QueueFullError as error:
            raise HttpError(OVERLOADED, str(error)) from None
        except TokenloomError as error:
            if await self._executor.can_enqueue_requests():
                raise
            raise EngineShutdown(str(error)) from None

    async def drain(self, timeout_s: float) -> None:
        """Waits up to this long for the open requests to end."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._watchers:
                    await asyncio.wait(self._watchers)

    async def _enqueue(self, request: Request, reply: Reply, context: Context) -> asyncio.Queue[Response]:
        """Starts a request, and returns the queue of its responses."""
        responses, ended = asyncio.Queue[Response](), asyncio.get_running_loop().create_future()

        def respond(response: Response) -> None:
            responses.put_nowait(response)
            if response.is_last:
                ended.set_result(None)

        (request_id,) = await self._executor.enqueue_requests([request], respond=respond)
        self._replies[request_id] = reply
        self._watchers.add(watcher := asyncio.create_task(self._watch(request_id, context, ended)))
        watcher.add_done_callback(self._watchers.remove)
        return responses

    def _note_start(self, start: Start) -> None:
        if reply := self._replies.get(start.request_id):
            reply.num_cached_tokens = start.num_cached_tokens

    async def _watch(self, request_id: int, context: Context, ended: asyncio.Future[None]) -> None:
        """Returns when a request has ended, and cancels it if Dynamo does, even while it waits in the queue."""
        stopped = asyncio.ensure_future(context.async_killed_or_stopped())
        await asyncio.wait([stopped, ended], return_when=asyncio.FIRST_COMPLETED)
        stopped.cancel()
        del self._replies[request_id]
        if not ended.done():
            with suppress(ShutdownError):
                await self._executor.cancel_request(request_id)
