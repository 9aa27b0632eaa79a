"""Encodes large JSON bit by bit, so that no step handles all of it."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

PART_BYTES = 2**15
GAP = b"\0"  # JSON never has this byte, so it can mark where an array goes


class JsonArray:
    """An array that keeps its items as JSON, which takes far less memory than their objects. `encode` takes it."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []  # without the brackets

    def extend(self, items: Sequence[Any]) -> None:
        if items:
            parts = encode(items)
            parts[0] = parts[0][1:]
            parts[-1] = parts[-1][:-1]
            self.parts[-1:] = joined([self.parts[-1], b",", *parts] if self.parts else parts)


def encode(value: Any) -> list[bytes]:
    """Returns a value's JSON in parts. Those of a `JsonArray` inside it are not encoded again."""
    arrays: list[JsonArray] = []

    def leave_gap(array: JsonArray) -> msgspec.Raw:
        arrays.append(array)
        return msgspec.Raw(GAP)

    encoded = msgspec.json.encode(value, enc_hook=leave_gap)
    if not arrays:
        return [encoded]
    first, *rest = encoded.split(GAP)
    parts: list[bytes] = [first]
    for array, after in zip(arrays, rest, strict=True):
        parts += [b"[", *array.parts, b"]", after]
    return parts


def joined(parts: Iterable[bytes]) -> list[bytes]:
    """Returns the same bytes, with small parts joined to their neighbours."""
    fewer: list[bytes] = []
    for part in parts:
        if fewer and len(fewer[-1]) + len(part) <= PART_BYTES:
            fewer[-1] += part
        else:
            fewer.append(part)
    return fewer
