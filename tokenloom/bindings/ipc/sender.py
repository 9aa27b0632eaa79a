"""Writes a connection's frames, in order."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from tokenloom.bindings.ipc.frames import Frame
from tokenloom.bindings.ipc.framing import append_frame

MAX_UNREAD_BYTES = 64 * 2**20
MAX_AHEAD_BYTES = 2**20  # a frame that is made late is made only when less than this is unread


class Sender:
    """Sends all the frames of one turn of the event loop in one write, and drops a client that falls far behind."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer, self._transport = writer, writer.transport
        self._unsent = deque[bytearray | tuple[Callable[[], Frame], int]]()
        self._num_held = 0  # the bytes that `_unsent` takes
        self._newest = bytearray()  # frames of this turn, which come after `_unsent`
        self._is_flush_due = False
        self._catching_up: asyncio.Task[None] | None = None

    def send(self, frame: Frame) -> None:
        if not self._newest:
            self._flush_soon()
        append_frame(self._newest, frame)

    def send_late(self, make: Callable[[], Frame], num_bytes: int) -> None:
        """Queues a frame that is made only when the client is ready for it. Until then it takes `num_bytes`."""
        self._flush_soon()
        self._queue_newest()
        self._unsent.append((make, num_bytes))
        self._num_held += num_bytes

    async def close(self, timeout_s: float) -> None:
        """Gives the client a moment to read its last frames, and ends the connection."""
        with suppress(ConnectionError, TimeoutError):
            async with asyncio.timeout(timeout_s):
                self._flush()
                if self._catching_up:
                    await self._catching_up
                self._writer.close()
                await asyncio.shield(self._writer.wait_closed())
        self.abort()

    def abort(self) -> None:
        self._unsent.clear()
        if not self._transport.is_closing() or self._transport.get_write_buffer_size():  # or it has ended by itself
            self._transport.abort()

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _queue_newest(self) -> None:
        if self._newest:
            self._unsent.append(self._newest)
            self._num_held += len(self._newest)
            self._newest = bytearray()

    def _flush(self) -> None:
        """Writes what the client is ready for, and leaves the rest to a task."""
        self._is_flush_due = False
        self._queue_newest()
        if self._transport.is_closing():
            return self._unsent.clear()
        if max(self._transport.get_write_buffer_size(), self._num_held if self._catching_up else 0) > MAX_UNREAD_BYTES:
            return self.abort()  # which ends the connection's `serve`
        data = bytearray()
        while self._unsent:
            if isinstance(item := self._unsent[0], bytearray):
                data += item
                self._num_held -= len(item)
            elif len(data) + self._transport.get_write_buffer_size() < MAX_AHEAD_BYTES:
                append_frame(data, item[0]())
                self._num_held -= item[1]
            else:
                self._catching_up = self._catching_up or asyncio.create_task(self._catch_up())
                break
            self._unsent.popleft()
        return self._transport.write(data)

    async def _catch_up(self) -> None:
        with suppress(ConnectionError):
            while self._unsent:
                await asyncio.sleep(0)
                await self._writer.drain()
                self._flush()
        self._catching_up = None
