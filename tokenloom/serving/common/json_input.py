"""Decodes a client's JSON within limits, and never holds the GIL for long."""

import json
from typing import Any, TypeVar

import msgspec

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common.errors import TooLargeError

T = TypeVar("T")

MAX_AT_ONCE_BYTES = 2**16  # whatever these hold takes msgspec a few milliseconds
MAX_CONTAINERS, MAX_STRINGS, MAX_VALUES = 2**16, 2**17, 2**18
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[{,'))


def parse(body: bytes, kind: type[T], *, has_token_ids: bool = False) -> T:
    """Decodes JSON as `kind`, or raises InvalidArgumentError with the field at fault.

    With `has_token_ids`, only the size of the body limits how many numbers it has.
    """
    body = body.removeprefix(b"\xef\xbb\xbf")
    try:
        if len(body) <= MAX_AT_ONCE_BYTES:
            return msgspec.json.decode(body, type=kind)
        msgspec.json.decode(body, type=msgspec.Raw)  # checks the syntax, and makes nothing
        if _count_values(body, has_token_ids) <= MAX_AT_ONCE_BYTES // 4:
            return msgspec.json.decode(body, type=kind)
        # msgspec would make all the values in one call. The standard decoder calls back, which lets other threads in.
        values = json.loads(body.decode(), parse_int=_number, parse_float=_number, object_hook=lambda each: each)
        return msgspec.convert(values, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(str(error)[:1000]) from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"The body is not JSON in UTF-8, which has no NaN or Infinity: {error}") from None


def _number(text: str) -> Any:
    return msgspec.json.decode(text)


def _count_values(body: bytes, has_token_ids: bool) -> int:
    """Returns about how many values the JSON has, or raises if it has too many of a kind."""
    num_quotes = num_containers = num_values = 0
    escape = b""  # a backslash at the end of a slice, whose character is in the next
    for start in range(0, len(body), MAX_AT_ONCE_BYTES):
        text = (escape + body[start : start + MAX_AT_ONCE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        between_quotes = text.translate(None, NOT_STRUCTURE).split(b'"')
        marks = b"".join(between_quotes[num_quotes % 2 :: 2])  # those outside the strings
        num_quotes += len(between_quotes) - 1
        num_containers += len(marks) - marks.count(b",")
        num_values += len(marks)
    _check(num_quotes // 2, MAX_STRINGS, "strings and keys")
    _check(num_containers, MAX_CONTAINERS, "arrays and objects")
    if not has_token_ids:
        _check(num_values, MAX_VALUES, "values")
    return num_values


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooLargeError(f"The JSON has {count} {what}, and the limit is {limit}")
