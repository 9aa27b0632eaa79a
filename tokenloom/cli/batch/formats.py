"""Tells the format of a batch file, and reads its entries."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.cli.batch import tables
from tokenloom.cli.batch.entries import HAS_ZEROS, NOT_UTF_8, Entry, is_text, keys_of, parse_json

logger = logging.getLogger("tokenloom")


def read_entries(path: Path, text: str, chosen: str | None) -> tuple[str, list[Entry]]:
    """Returns a file's format and entries. It raises if the file as a whole cannot be read."""
    named = EXTENSIONS.get(path.suffix.lower())
    try:
        if chosen:
            return chosen, READERS[chosen](text)
        name, entries = _read_as_it_seems(text, named or "jsonl")
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None
    if named not in (None, name):
        logger.info("Reading %s as %s, which it seems to be. --format overrides that", path, name)
    return "openai" if _are_openai_calls(entries) else name, entries


def _read_as_it_seems(text: str, named: str) -> tuple[str, list[Entry]]:
    """Reads the format that the extension has named, unless the file is JSON, which may go under any name."""
    if named in ("csv", "tsv") and tables.find_header(text):
        return named, READERS[named](text)  # before JSON, since a column of quoted cells is JSON Lines too
    if named == "text" and (header := tables.find_header(text, "\t")) and header.delimiter == "\t":
        return "tsv", READERS["tsv"](text)  # as Excel names it
    if text.lstrip().startswith("["):
        with suppress(InvalidArgumentError):
            return "json", _json_array(text)
    lines = _json_lines(text)
    num_json = sum(isinstance(each.value, str | dict) for each in lines)
    if named == "jsonl" or 2 * num_json >= len(lines) + (named == "text"):
        return "jsonl", lines
    return named, READERS[named](text)


def _are_openai_calls(entries: list[Entry]) -> bool:
    """Whether some entry is a call in OpenAI's batch format, and none is a prompt."""
    keys = keys_of(entries)
    has_prompts = keys & {"prompt", "messages"} or any(isinstance(each.value, str) for each in entries)
    return "body" in keys and bool(keys & {"custom_id", "url"}) and not has_prompts


def _lines(text: str) -> list[tuple[int, str]]:
    """Returns the lines that are not blank, with their numbers. A prompt may hold Unicode's other line breaks."""
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _json_lines(text: str) -> list[Entry]:
    entries = []
    for number, line in _lines(text):
        try:
            entries.append(Entry(number, parse_json(line)))
        except InvalidArgumentError as error:
            entries.append(Entry(number, error=str(error)))
    return entries


def _json_array(text: str) -> list[Entry]:
    value = parse_json(text)
    return [Entry(number, item) for number, item in enumerate(value if isinstance(value, list) else [value], 1)]


def _plain_text(text: str) -> list[Entry]:
    if "\0" in text:
        raise InvalidArgumentError(HAS_ZEROS)
    return [Entry(i, line.rstrip()) if is_text(line) else Entry(i, error=NOT_UTF_8) for i, line in _lines(text)]


EXTENSIONS = {".json": "json", ".csv": "csv", ".tsv": "tsv", ".txt": "text"}
READERS: dict[str, Callable[[str], list[Entry]]] = {
    "jsonl": _json_lines,
    "json": _json_array,
    "csv": tables.read,
    "tsv": lambda text: tables.read(text, "\t"),
    "text": _plain_text,
    "openai": _json_lines,
}
