"""Decodes a client's protobuf message, after counting its fields.

A field can take two bytes to send and a hundred to hold, and protobuf makes them all in one call that holds the GIL.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from google.protobuf.message import DecodeError

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common.errors import TooLargeError

MAX_FIELDS = 2**15  # a packed list of numbers is one
VARINT, LENGTH_DELIMITED = 0, 2  # wire types
FIXED_SIZES = {1: 8, 5: 4}  # by wire type


def parse(data: bytes, kind: Any) -> Any:
    """Decodes a message of this class, or raises if it is malformed or has too many fields."""
    try:
        if len(data) > 2 * MAX_FIELDS and any(islice(_fields(memoryview(data), kind.DESCRIPTOR), MAX_FIELDS, None)):
            raise TooLargeError(f"The message has over {MAX_FIELDS} fields, which is the limit")
        return kind.FromString(data)
    except (DecodeError, KeyError):
        raise InvalidArgumentError(f"The message is not a {kind.DESCRIPTOR.name}") from None


def _fields(data: memoryview, descriptor: Any) -> Iterator[bool]:
    """Yields True for each field of a message, and of the messages inside it."""
    while data:
        yield True
        tag, data = _varint(data)
        number, wire_type = divmod(tag, 8)
        if wire_type == VARINT:
            _, data = _varint(data)
        elif wire_type == LENGTH_DELIMITED:
            length, data = _varint(data)
            if number < 2**29 and (field := descriptor.fields_by_number.get(number)) and field.message_type:
                yield from _fields(data[:length], field.message_type)
            data = data[length:]
        else:
            data = data[FIXED_SIZES[wire_type] :]


def _varint(data: memoryview) -> tuple[int, memoryview]:
    """Returns the number at the start of the data, and the rest."""
    value = 0
    for i, byte in enumerate(data[:10]):
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, data[i + 1 :]
    raise DecodeError
