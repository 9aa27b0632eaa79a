"""The connection between the caller and a rank, which carries messages as frames over a stream socket."""

import asyncio
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

import msgspec

from tokenloom.messages.base import Message
from tokenloom.messages.framing import FrameSplitter, append_frame

HEADER = struct.Struct("<Q")  # 64 bits, since a message may hold all of a prompt's logits


class Closed(Message):
    """Tells a channel's owner that the connection has ended. It is the last message that a channel delivers."""


def frame(message: Message) -> bytearray:
    """Returns the bytes to send for a message."""
    return append_frame(HEADER, bytearray(), message)


def read_blocking(connection: socket.socket, kind: Any) -> Any:
    """Reads one message and not a byte more, so that a channel can take the socket over."""
    (size,) = HEADER.unpack(connection.recv(HEADER.size, socket.MSG_WAITALL))
    return msgspec.msgpack.decode(connection.recv(size, socket.MSG_WAITALL), type=kind)


class Channel(asyncio.Protocol):
    """Sends messages, and passes each that arrives to `deliver`, decoded as `kind`, a union of message classes."""

    def __init__(self, kind: Any, deliver: Callable[["Channel", Any], None]) -> None:
        self._decode, self._deliver = msgspec.msgpack.Decoder(kind).decode, deliver
        self._splitter = FrameSplitter(HEADER)
        self._writable = asyncio.Event()

    def send(self, message: Message) -> None:
        """Sends a message. On a closed channel it does nothing, since the owner learns of that from `Closed`."""
        self.write(frame(message))

    def write(self, data: bytearray) -> None:
        """Sends a message that `frame` has encoded."""
        if not self._transport.is_closing():
            self._transport.write(data)

    async def drain(self) -> None:
        """Waits until the transport's write buffer has room, or the connection has ended."""
        await self._writable.wait()

    def set_reading(self, is_reading: bool) -> None:
        """Pauses or resumes reading. A pause holds the sender back once the socket's buffer is full."""
        if not self._transport.is_closing():
            (self._transport.resume_reading if is_reading else self._transport.pause_reading)()

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        for body in self._splitter.feed(data):
            self._deliver(self, self._decode(body))

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._writable.set()
        self._deliver(self, Closed())
