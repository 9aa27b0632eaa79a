"""Serves an AsyncExecutor on a Unix socket."""

import asyncio
import os
import resource
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from tokenloom.api.errors import ModelError, UnsupportedError
from tokenloom.bindings.ipc import frames, translate
from tokenloom.bindings.ipc.connection import MAX_OPEN_SEQUENCES, Connection
from tokenloom.bindings.ipc.framing import MAX_FRAME_BYTES, append_frame
from tokenloom.bindings.ipc.listener import BACKLOG, listening
from tokenloom.executor.async_executor import AsyncExecutor, ModelPath
from tokenloom.messages.identity import ModelIdentity
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.version import __version__

DRAIN_POLL_S = 0.02
MAX_CONNECTIONS = 1024


def max_connections() -> int:
    """Returns how many clients a server takes: few enough to leave the descriptors that a restart needs."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return MAX_CONNECTIONS if limit == resource.RLIM_INFINITY else min(MAX_CONNECTIONS, limit // 4)


class IpcServer:
    """Serves for the length of an `async with`. The executor is started if need be, and is not shut down.

    The path is taken first, so a conflict shows before the model loads. Clients that connect meanwhile wait.
    """

    def __init__(
        self,
        executor: AsyncExecutor,
        path: ModelPath,
        *,
        tokenizer: ModelPath | None = None,
        adapters: Mapping[str, int] | None = None,
        prepare: Callable[[], Awaitable[object]] | None = None,
        kv_events: bool = False,
    ) -> None:
        """Sets up a server that tells its clients the task ids of `adapters` by name.

        `prepare` is awaited before the first client is greeted, so it is the place to load those adapters.

        With `kv_events`, clients may subscribe to the executor's KV cache events, which show the tokens of all of them.
        """
        self._executor, self._path = executor, Path(path)
        self._adapters, self._prepare = dict(adapters or {}), prepare
        self._extensions = frames.EXTENSIONS + [frames.KV_EVENTS] * kv_events
        self._named_tokenizer: ModelIdentity | str | None = os.fspath(tokenizer) if tokenizer else None
        self._connections: dict[Connection, asyncio.Task[None]] = {}
        self._tokenizer: asyncio.Future[str] | None = None

    async def __aenter__(self) -> Self:
        with ExitStack() as stack:
            listener = stack.enter_context(listening(self._path))
            if isinstance(self._named_tokenizer, str):
                self._named_tokenizer = await asyncio.to_thread(_pin, self._named_tokenizer)
            if self._prepare:
                await self._prepare()
            await self._executor.start()
            if frames.KV_EVENTS in self._extensions:
                (await self._executor.get_kv_cache_event_manager()).require_events()
            self._server = await asyncio.start_unix_server(self._accept, sock=listener.dup(), backlog=BACKLOG)
            self._cleanup = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Closes every connection, which cancels its open requests."""
        await self.drain(0)
        for connection in self._connections:
            connection.hang_up()
        await asyncio.gather(*self._connections.values(), return_exceptions=True)

    async def drain(self, timeout_s: float) -> None:
        """Takes no more connections or requests, and waits up to this long for those that are open to end."""
        self._server.close()
        self._cleanup.close()
        for connection in self._connections:
            connection.is_draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while any(connection.open for connection in self._connections):
                    await asyncio.sleep(DRAIN_POLL_S)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not self._server.is_serving():
            return writer.close()
        if len(self._connections) >= (limit := max_connections()):
            writer.write(append_frame(bytearray(), frames.Error("overloaded", f"A server takes {limit} connections")))
            return writer.close()
        connection = Connection(self._executor, self._welcome(), self._get_tokenizer, reader, writer)
        self._connections[connection] = task = asyncio.create_task(connection.serve())
        return task.add_done_callback(lambda _: self._connections.pop(connection))

    def _welcome(self) -> frames.Welcome:
        return translate.to_welcome(
            self._executor.model_info,
            version=frames.VERSION,
            release=__version__,
            max_frame_bytes=MAX_FRAME_BYTES,
            max_open_sequences=MAX_OPEN_SEQUENCES,
            extensions=self._extensions,
            adapters=self._adapters,
        )

    async def _get_tokenizer(self) -> str:
        """Returns the tokenizer's JSON.

        It is loaded on first use: that takes seconds, and a router may have its own.
        """
        self._tokenizer = self._tokenizer or asyncio.ensure_future(asyncio.to_thread(self._load_tokenizer))
        try:
            return await asyncio.shield(self._tokenizer)
        except ModelError as error:
            self._tokenizer = None
            raise UnsupportedError(str(error)) from None

    def _load_tokenizer(self) -> str:
        source = self._named_tokenizer or self._executor.model_identity or self._executor.model_info.name
        return Tokenizer.load(source).to_json()


def _pin(tokenizer: str) -> ModelIdentity | str:
    """Fixes which files a tokenizer's name means, as far as that takes no download. A fault shows at its first use."""
    from tokenloom.storage.identity import pin_tokenizer  # which imports the hub's client

    with suppress(ModelError):
        return pin_tokenizer(tokenizer) or tokenizer
    return tokenizer
