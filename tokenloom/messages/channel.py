"""Length-prefixed MessagePack over a stream socket."""

import asyncio
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

import msgspec

from tokenloom.messages.base import Message

HEADER = struct.Struct("<Q")
_encoder = msgspec.msgpack.Encoder()


class Closed(Message):
    """The last thing that a channel delivers."""


def frame(message: Message) -> bytearray:
    data = bytearray(HEADER.size)
    _encoder.encode_into(message, data, HEADER.size)
    HEADER.pack_into(data, 0, len(data) - HEADER.size)
    return data


def read_blocking(connection: socket.socket, kind: Any) -> Any:
    """Reads one message and not a byte more, so that a channel can take the socket over."""
    (size,) = HEADER.unpack(connection.recv(HEADER.size, socket.MSG_WAITALL))
    return msgspec.msgpack.decode(connection.recv(size, socket.MSG_WAITALL), type=kind)


class Channel(asyncio.Protocol):
    def __init__(self, kind: Any, deliver: Callable[["Channel", Any], None]) -> None:
        self._decode, self._deliver = msgspec.msgpack.Decoder(kind).decode, deliver
        self._buffer = bytearray()
        self._writable = asyncio.Event()

    def send(self, message: Message) -> None:
        """Does nothing once the channel has closed: its owner hears of that from `Closed`."""
        if not self._transport.is_closing():
            self._transport.write(frame(message))

    async def drain(self) -> None:
        await self._writable.wait()

    def set_reading(self, is_reading: bool) -> None:
        if not self._transport.is_closing():
            (self._transport.resume_reading if is_reading else self._transport.pause_reading)()

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= HEADER.size and len(buffer) >= (end := HEADER.size + HEADER.unpack_from(buffer)[0]):
            message = self._decode(buffer[HEADER.size : end])
            del buffer[:end]
            self._deliver(self, message)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._writable.set()
        self._deliver(self, Closed())
