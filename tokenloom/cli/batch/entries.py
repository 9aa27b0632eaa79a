"""An entry of a batch file, and how its values are read: as JSON, and as pandas and spreadsheets write them."""

import json
import math
from collections.abc import Iterable, KeysView
from typing import Any, NamedTuple

import msgspec

from tokenloom.api.errors import InvalidArgumentError

Record = dict[str, Any]

NOT_UTF_8 = "not UTF-8: save the file as UTF-8"
HAS_ZEROS = "it has zero bytes, as UTF-16 and workbooks do: save the file as UTF-8"


class Entry(NamedTuple):
    """Holds one line, row or item of a file: its value, or why that cannot be read."""

    number: int  # of the line on which it starts, or of the item in an array
    value: Any = None
    error: str | None = None


class Answer(NamedTuple):
    """Holds the output's line for an entry."""

    record: Record
    num_tokens: int = 0
    is_repeatable: bool = True  # false if the fault was the workers' and not the entry's


def keys_of(entries: list[Entry]) -> KeysView[str]:
    """Returns the keys that the entries have between them, in the order in which they first come."""
    return dict.fromkeys(key for each in entries if isinstance(each.value, dict) for key in each.value).keys()


def is_text(text: str) -> bool:
    """Whether this came from UTF-8. Other bytes are read as lone surrogates, and UTF-16 is full of zeros."""
    try:
        return b"\0" not in text.encode()
    except UnicodeError:
        return False


def parse_json(text: str) -> Any:
    """Returns the value of JSON text, in which NaN may stand as Python writes it."""
    if not is_text(text):
        raise InvalidArgumentError(NOT_UTF_8)
    try:
        value = json.loads(text)
        msgspec.json.encode(value)  # which refuses half a surrogate pair, and the output has to echo the value
    except (ValueError, RecursionError, OverflowError) as error:
        raise InvalidArgumentError(f"not JSON: {error}") from None
    return value


def settings_in(fields: Record, names: Iterable[str]) -> Record:
    """Returns those of the named fields that are neither null nor NaN. A whole number such as 2.0 becomes an int."""
    given = {name: fields[name] for name in names if fields.get(name) is not None}
    return {name: _whole(x) for name, x in given.items() if not (isinstance(x, float) and math.isnan(x))}


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return [_whole(each) if isinstance(each, float) else each for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**64 else value
