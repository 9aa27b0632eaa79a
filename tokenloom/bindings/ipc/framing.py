"""The IPC protocol's framing: a 32-bit big-endian length, a limit on a client's frames, and wary decoding."""

import struct
from typing import Any

import msgspec

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.bindings.ipc.frames import Frame
from tokenloom.messages import framing
from tokenloom.messages.framing import ProtocolError as ProtocolError

HEADER = struct.Struct(">I")
MAX_FRAME_BYTES = 8 * 2**20  # from a client
READ_BYTES = 2**16

_skipper = msgspec.msgpack.Decoder(msgspec.Raw)


def append_frame(buffer: bytearray, frame: Frame) -> bytearray:
    """Encodes a frame at the end of the buffer, and returns the buffer."""
    return framing.append_frame(HEADER, buffer, frame)


class Splitter(framing.FrameSplitter):
    """Cuts a stream of this protocol into the bodies of its frames."""

    def __init__(self, max_bytes: int = 2**32) -> None:
        super().__init__(HEADER, max_bytes)


def decode_untrusted(decoder: "msgspec.msgpack.Decoder[Any]", body: bytes | bytearray) -> Any:
    """Decodes the body of a client's frame.

    Sound MessagePack of the wrong shape raises InvalidArgumentError, after which the connection can go on. Anything
    else that cannot be decoded raises ProtocolError.
    """
    try:
        _skipper.decode(body)  # A first pass that allocates nothing, so an array cannot claim more items than it has.
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(str(error)[:1000]) from None
    except RecursionError:
        raise ProtocolError("A frame is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ProtocolError(f"A frame is not MessagePack: {error}") from None
