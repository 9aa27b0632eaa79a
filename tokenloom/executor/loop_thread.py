"""An event loop on a thread of its own, for blocking callers."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

from tokenloom.api.errors import ShutdownError, TokenloomError

T = TypeVar("T")

GRACE_S = 1.0  # how long calls that are in progress get to return, once the loop is stopping


class LoopThread:
    """Runs coroutines for other threads. It neither uses nor changes the process's event loop policy."""

    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        self._stopping = asyncio.Event()
        self._lock = threading.RLock()  # nothing may be handed to the loop after it has been told to stop
        self._is_stopped = False
        self._owner_pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="tokenloom", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Schedules a coroutine on the loop. It raises after `stop`, and in a fork of the process."""
        if os.getpid() != self._owner_pid:
            coroutine.close()
            raise TokenloomError("An executor cannot be used in a fork of the process that made it")
        with self._lock:
            if self._is_stopped:
                coroutine.close()
                raise ShutdownError("Shutdown called: the executor takes no more calls")
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on the loop, and blocks until it has its result."""
        return wait_or_cancel(self.submit(coroutine))

    def stop(self, last: Coroutine[Any, Any, None]) -> None:
        """Runs one last coroutine, lets the calls in progress return, and ends the thread."""

        async def finish() -> None:
            try:
                await last
            finally:
                self._stopping.set()

        if os.getpid() != self._owner_pid:  # a fork has the objects, but neither the thread nor the workers
            last.close()
            return
        with self._lock:
            if self._is_stopped:
                last.close()
            else:
                self.submit(finish())
                self._is_stopped = True
        if threading.current_thread() is not self._thread:  # the garbage collector may call from anywhere
            self._thread.join()

    def _run(self) -> None:
        async def serve() -> None:
            await self._stopping.wait()
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others, timeout=GRACE_S)  # the runner then cancels what is left

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())


def wait_or_cancel(future: Future[T]) -> T:
    """Blocks until a task has its result. After Ctrl-C it cancels the task, which would take responses for nobody."""
    try:
        return future.result()
    finally:
        future.cancel()
