"""Reads CSV and TSV as spreadsheets and pandas save them, into the objects that a line of JSON would be."""

import ast
import csv
import io
import json
import re
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import islice, pairwise
from typing import Any, NamedTuple

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.cli.batch.entries import HAS_ZEROS, NOT_UTF_8, Entry, Record, is_text, parse_json
from tokenloom.cli.batch.prompts import KEYS

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # for a table of one column, in which spreadsheets quote only their own delimiter
MAX_ROWS_ABOVE_HEADER = 100
TEXT_KEYS = "stop", "guided_json", "guided_regex", "guided_grammar", "cache_salt", "tool_choice", "reasoning_effort"
UNSET = "", "nan", "null"
UNSET_UNLESS_TEXT = "none", "na", "n/a", "#n/a", "<na>"
NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]{1,2})?", re.IGNORECASE)
MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]  # a setting's as JSON spells it, and any other as it is
    is_spaced: bool  # with a space after each delimiter, as people type it


def find_header(text: str, usual: str = ",") -> Header | None:
    """Returns the first row that has a `prompt` or `messages` column, with any of the delimiters."""
    found = [
        Header(line, delimiter if len(cells) > 1 else NO_DELIMITER, names, cells[-1].startswith(" "))
        for delimiter in usual + DELIMITERS
        for line, cells in islice(_rows(text, delimiter), MAX_ROWS_ABOVE_HEADER)
        if isinstance(cells, list) and {"prompt", "messages"} & set(names := list(map(_name_of, cells)))
    ]
    if not found:
        return None
    first, *later = sorted(found, key=lambda header: (header.line, -len(header.names)))
    if sum(map(bool, first.names)) > 1:
        return first
    # A lone "Prompt" is only a title, if the very next row is a header too.
    lines = [line for line, _ in islice(_rows(text, first.delimiter), MAX_ROWS_ABOVE_HEADER) if line > first.line]
    return next((header for header in later if header.line in lines[:1]), first)


def read(text: str, usual: str = ",") -> list[Entry]:
    """Returns an entry for each row below the header."""
    if "\0" in text:
        raise InvalidArgumentError(f"{HAS_ZEROS}, which Excel calls CSV UTF-8")
    if (header := find_header(text, usual)) is None:
        start = text.lstrip().partition("\n")[0]
        raise InvalidArgumentError(f"no header has a column named prompt or messages; the file starts {start!r:.80}")
    if not is_text("".join(header.names)):
        raise InvalidArgumentError(f"line {header.line}: {NOT_UTF_8}")
    if twice := [name for name in KEYS if header.names.count(name) > 1]:
        raise InvalidArgumentError(f"line {header.line}: there are two columns named {twice[0]}")
    below = "\n" * header.line + "".join(text.split("\n", header.line)[header.line :])  # lines keep their numbers
    entries = []
    for line, cells in _rows(below, header.delimiter, header.is_spaced):
        try:
            if isinstance(cells, csv.Error):
                raise InvalidArgumentError(f"a cell's quotes do not pair up, so {cells}. Double those within a cell")
            if list(map(_name_of, cells)) != header.names:  # files that were joined repeat their header
                entries.append(Entry(line, _fields_of(cells, header)))
        except InvalidArgumentError as error:
            entries.append(Entry(line, error=str(error)))
    return entries


def _rows(text: str, delimiter: str, is_spaced: bool = False) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Yields each row that is not empty, or its error, with the number of its first line."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            if (cells := next(reader, None)) is None:
                return
            if any(map(str.strip, cells)):
                yield line, cells
        except csv.Error:
            lost = "this line is" if reader.line_num == line else f"lines {line} to {reader.line_num} are"
            yield line, csv.Error(f"{lost} not answered")


def _name_of(cell: str) -> str:
    key = re.sub(r"[\s-]+", "_", cell.replace("\ufeff", "").strip().lower())
    return key if key in KEYS else cell.strip()


def _fields_of(cells: list[str], header: Header) -> Record:
    if not is_text("".join(cells)):
        raise InvalidArgumentError(NOT_UTF_8)
    if any(map(str.strip, cells[len(header.names) :])):
        why = f"it has {len(cells)} cells, and the header {len(header.names)}"
        raise InvalidArgumentError(f"{why}: put quotes around a cell that holds {header.delimiter!r}")
    fields = {
        name: _value_of(name, cell, header) for name, cell in zip(header.names, cells, strict=False) if name or cell
    }
    if fields.get("messages") is not None and str(fields.get("prompt")).lower() in UNSET:
        fields["prompt"] = None  # only beside a chat is NaN no prompt
    elif fields.get("prompt") is None and fields.get("messages") is None:
        raise InvalidArgumentError("its prompt is empty")
    return fields


def _value_of(name: str, cell: str, header: Header) -> Any:
    """Returns a cell as the JSON value that its column takes. The user's own columns stay text."""
    word = cell.strip().lower()
    if name not in KEYS:
        return cell
    if name == "prompt":
        return cell if word else None
    if cell.lower() in UNSET if name in TEXT_KEYS else word in UNSET + UNSET_UNLESS_TEXT:
        return None
    if word.startswith(("[", "{")) and name not in ("guided_regex", "guided_grammar", "cache_salt"):
        return _nested(name, cell.strip())
    if name in TEXT_KEYS:
        return cell
    if word in ("true", "false"):
        return word == "true"
    return _number(name, word, header) if NUMBER.fullmatch(word) else cell


def _nested(name: str, text: str) -> Any:
    """Returns a list or an object that is written as JSON, or as pandas writes Python's. Anything else stays text."""
    with suppress(InvalidArgumentError):
        return parse_json(text)
    try:
        value = parse_json(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    tokens = [each.type for each in tokenize.generate_tokens(io.StringIO(text).readline) if each.type != tokenize.NL]
    if (tokenize.STRING, tokenize.STRING) in pairwise(tokens):  # which Python would join
        raise InvalidArgumentError(f"{name}={text!r:.100} has no commas, as NumPy prints an array: save it as a list")
    return value


def _number(name: str, text: str, header: Header) -> int | float:
    """Reads a number with a decimal point or comma. Where commas part the cells, a point is sure to be decimal."""
    if MAYBE_THOUSANDS.fullmatch(text) and ("," in text or header.delimiter == ";"):
        raise InvalidArgumentError(f"{name}={text} could be in thousands or have decimals: write it another way")
    number = Decimal(text.replace(",", "."))
    return int(number) if number == number.to_integral_value() else float(number)
