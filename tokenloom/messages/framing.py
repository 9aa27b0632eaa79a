"""Frames on a byte stream: each is a length, and then that many bytes of MessagePack.

The channel to the ranks and the public IPC protocol both use them, each with its own `header`, the format of the
length.
"""

import sys
from collections.abc import Iterator
from struct import Struct

import msgspec

from tokenloom.api.errors import TokenloomError

_encoder = msgspec.msgpack.Encoder()


class ProtocolError(TokenloomError):
    """The other end is not speaking this protocol, and the connection cannot go on."""


def append_frame(header: Struct, buffer: bytearray, message: object) -> bytearray:
    """Encodes a message as a frame at the end of the buffer, and returns the buffer."""
    start = len(buffer)
    _encoder.encode_into(message, buffer, start + header.size)
    header.pack_into(buffer, start, len(buffer) - start - header.size)
    return buffer


class FrameSplitter:
    """Cuts a byte stream into the bodies of its frames.

    It holds no more than one frame and one read, since it refuses an oversized frame on seeing its length.
    """

    def __init__(self, header: Struct, max_bytes: int = sys.maxsize) -> None:
        self._header, self._max_bytes, self._buffer = header, max_bytes, bytearray()

    def feed(self, data: bytes) -> Iterator[bytearray]:
        """Takes the next bytes of the stream, and yields the body of each frame that they complete."""
        buffer, header, start = self._buffer, self._header, self._header.size
        buffer += data
        while len(buffer) >= start:
            if (size := header.unpack_from(buffer)[0]) > self._max_bytes:
                raise ProtocolError(f"A frame of {size} bytes is over the limit of {self._max_bytes}")
            if len(buffer) < (end := start + size):
                return
            body = buffer[start:end]
            del buffer[:end]
            yield body
