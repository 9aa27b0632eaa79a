"""Frames on a byte stream: a 32-bit big-endian length, then that many bytes of MessagePack."""

import struct
from collections.abc import Iterator
from typing import Any

import msgspec

from tokenloom.api.errors import InvalidArgumentError, TokenloomError
from tokenloom.bindings.ipc.frames import Frame

HEADER = struct.Struct(">I")
MAX_FRAME_BYTES = 8 * 2**20  # from a client
READ_BYTES = 2**16

_encoder = msgspec.msgpack.Encoder()
_skipper = msgspec.msgpack.Decoder(msgspec.Raw)


class ProtocolError(TokenloomError):
    """The other end is not speaking this protocol, and the connection cannot go on."""


def append_frame(buffer: bytearray, frame: Frame) -> bytearray:
    start = len(buffer)
    _encoder.encode_into(frame, buffer, start + HEADER.size)
    HEADER.pack_into(buffer, start, len(buffer) - start - HEADER.size)
    return buffer


class Splitter:
    """Holds no more than one frame and one read, and refuses an oversized frame on seeing its length."""

    def __init__(self, max_bytes: int = 2**32) -> None:
        self._buffer, self._max_bytes = bytearray(), max_bytes

    def feed(self, data: bytes) -> Iterator[bytearray]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= HEADER.size:
            if (size := HEADER.unpack_from(buffer)[0]) > self._max_bytes:
                raise ProtocolError(f"A frame of {size} bytes is over the limit of {self._max_bytes}")
            if len(buffer) < HEADER.size + size:
                return
            body = buffer[HEADER.size : HEADER.size + size]
            del buffer[: HEADER.size + size]
            yield body


def decode_untrusted(decoder: "msgspec.msgpack.Decoder[Any]", body: bytes | bytearray) -> Any:
    """Raises InvalidArgumentError for sound MessagePack of the wrong shape, after which the stream is still in step."""
    try:
        _skipper.decode(body)  # which allocates nothing, so an array cannot claim more items than it has
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(str(error)[:1000]) from None
    except RecursionError:
        raise ProtocolError("A frame is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ProtocolError(f"A frame is not MessagePack: {error}") from None
