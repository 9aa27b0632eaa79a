"""Decodes a client's JSON within limits, and never holds the GIL for long."""

import json
from codecs import BOM_UTF8
from typing import Any, TypeVar

import msgspec

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common.errors import TooLargeError

T = TypeVar("T")

MAX_AT_ONCE_BYTES = 2**16  # whatever these hold takes msgspec a few milliseconds
MAX_CONTAINERS, MAX_STRINGS, MAX_VALUES = 2**16, 2**17, 2**18
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[{,'))


class ValueBudget:
    """Counts the values in all the JSON of one call. With `has_token_ids`, only its size limits its numbers."""

    def __init__(self, *, has_token_ids: bool = False) -> None:
        self._has_token_ids = has_token_ids
        self._num_strings = self._num_containers = self._num_values = 0

    def spend(self, body: bytes) -> int:
        """Returns about how many values the JSON has, or raises if the call now has too many of a kind."""
        num_strings, num_containers, num_values = _count_values(body)
        self._num_strings += num_strings
        self._num_containers += num_containers
        self._num_values += num_values
        _check(self._num_strings, MAX_STRINGS, "strings and keys")
        _check(self._num_containers, MAX_CONTAINERS, "arrays and objects")
        if not self._has_token_ids:
            _check(self._num_values, MAX_VALUES, "values")
        return num_values


def parse(body: bytes, kind: type[T], *, has_token_ids: bool = False, budget: ValueBudget | None = None) -> T:
    """Decodes JSON as `kind`, or raises InvalidArgumentError with the field at fault.

    A call with several pieces of JSON gives all of them one `budget`. Otherwise the body has its own, to which
    `has_token_ids` applies.
    """
    body = body.removeprefix(BOM_UTF8)
    try:
        if budget is None and len(body) <= MAX_AT_ONCE_BYTES:
            return msgspec.json.decode(body, type=kind)
        msgspec.json.decode(body, type=msgspec.Raw)  # checks the syntax, and makes nothing
        if (budget or ValueBudget(has_token_ids=has_token_ids)).spend(body) <= MAX_AT_ONCE_BYTES // 4:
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


def _count_values(body: bytes) -> tuple[int, int, int]:
    """Returns about how many strings, containers and values of any kind the JSON has."""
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
    return num_quotes // 2, num_containers, num_values


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooLargeError(f"The JSON has {count} {what}, and the limit is {limit}")
