"""Reads the header of one GGUF file: its metadata, and where its tensors lie.

`gguf.GGUFReader` makes two arrays of every token and merge, which takes many seconds and hundreds of megabytes for a
large vocabulary. Here a list is passed over, and read only by whoever needs it.
"""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gguf import GGUF_DEFAULT_ALIGNMENT
from gguf import GGUFValueType as Kind

from tokenloom.api.errors import ModelError
from tokenloom.storage.reading import reading

MAGIC, VERSIONS, MAX_DIMENSIONS = b"GGUF", (2, 3), 4
MAX_STRINGS, MAX_STRING_BYTES = 2**22, 2**27  # several times those of the largest tokenizers
LENGTH = struct.Struct("<Q")  # of a string or a list
LFS_POINTER = b"version https://git-lfs"
NUMBERS = {  # as `struct` spells them
    Kind.UINT8: "B",
    Kind.UINT16: "H",
    Kind.UINT32: "I",
    Kind.UINT64: "Q",
    Kind.BOOL: "?",
    Kind.INT8: "b",
    Kind.INT16: "h",
    Kind.INT32: "i",
    Kind.INT64: "q",
    Kind.FLOAT32: "f",
    Kind.FLOAT64: "d",
}


@dataclass(frozen=True, repr=False)
class StoredList:
    """A list in a file's metadata, which is read each time that it is iterated."""

    path: Path
    offset: int
    num_bytes: int
    kind: Kind
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        with reading(self.path), self.path.open("rb") as stream:
            stream.seek(self.offset)
            data, end = stream.read(self.num_bytes), 0
            if self.kind in NUMBERS:
                yield from struct.unpack(f"<{self.length}{NUMBERS[self.kind]}", data)
                return
            for _ in range(self.length):
                start = end + LENGTH.size
                end = start + LENGTH.unpack_from(data, end)[0]
                yield data[start:end].decode(errors="replace")

    def __repr__(self) -> str:
        return f"<a list of {self.length}>"


class Listing(NamedTuple):
    """What a header says of a tensor."""

    name: str
    shape: tuple[int, ...]  # in torch's order
    type: int
    offset: int  # from the start of the file


def read_header(path: Path) -> tuple[dict[str, Any], list[Listing]]:
    """Returns a file's metadata and its tensors, or raises a ModelError that says what the file is instead."""
    with reading(path), path.open("rb") as stream:
        _check_kind(path)
        cursor = _Cursor(path, stream)
        cursor.skip(len(MAGIC) + 4)
        num_tensors, num_keys = cursor.numbers("QQ")
        metadata: dict[str, Any] = {}
        for _ in range(num_keys):
            key = cursor.name()
            metadata[key] = cursor.value(cursor.kind())
        listed = [cursor.listing() for _ in range(num_tensors)]
        start = cursor.offset + -cursor.offset % metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        return metadata, [each._replace(offset=start + each.offset) for each in listed]


def _check_kind(path: Path) -> None:
    with path.open("rb") as stream:
        start = stream.read(len(LFS_POINTER))
    if start == LFS_POINTER:
        raise ModelError(f"{path} is a Git LFS pointer, and not the file itself: run `git lfs pull`")
    if not start.startswith(MAGIC):
        raise ModelError(
            f"{path} is neither a folder nor a GGUF file: it {f'starts with {start[:8]!r}' if start else 'is empty'}"
        )
    if struct.unpack_from(">I", start, len(MAGIC))[0] in VERSIONS:
        raise ModelError(f"{path} is big-endian, which is not supported: convert it with `gguf-convert-endian`")
    if (version := struct.unpack_from("<I", start, len(MAGIC))[0]) not in VERSIONS:
        raise ModelError(f"{path} has GGUF version {version}, which is not supported; these are: 2, 3")


class _Cursor:
    """Reads a header's values in turn. It checks each length first, so a damaged one costs neither time nor memory."""

    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self._path, self._stream, self._size, self.offset = path, stream, path.stat().st_size, 0

    def skip(self, count: int) -> None:
        self._advance(count)
        self._stream.seek(count, os.SEEK_CUR)

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def kind(self) -> Kind:
        return Kind(*self.numbers("I"))

    def name(self) -> str:
        if not (name := self._text()):  # a download that has stopped may leave gigabytes of zeros
            raise ValueError(f"an empty name at byte {self.offset}")
        return name

    def value(self, kind: Kind) -> Any:
        if kind == Kind.ARRAY:
            return self._list()
        return self._text() if kind == Kind.STRING else self.numbers(NUMBERS[kind])[0]

    def listing(self) -> Listing:
        name, (num_dimensions,) = self.name(), self.numbers("I")
        if not 1 <= num_dimensions <= MAX_DIMENSIONS:
            raise ValueError(f"a tensor of {num_dimensions} dimensions")
        return Listing(name, self.numbers(f"{num_dimensions}Q")[::-1], *self.numbers("IQ"))

    def _list(self) -> StoredList:
        kind, length, start = self.kind(), self._length(), self.offset
        if kind in NUMBERS:
            self.skip(length * struct.calcsize(NUMBERS[kind]))
        elif kind == Kind.STRING and length <= MAX_STRINGS:
            for _ in range(length):
                self.skip(self._length())
        else:
            raise ValueError(f"a list of {length} values of type {kind.name}")
        return StoredList(self._path, start, self.offset - start, kind, length)

    def _text(self) -> str:
        if (length := self._length()) > MAX_STRING_BYTES:
            raise ValueError(f"a string of {length} bytes")
        return self._take(length).decode(errors="replace")

    def _length(self) -> int:
        return int.from_bytes(self._take(LENGTH.size), "little")

    def _take(self, count: int) -> bytes:
        self._advance(count)
        return self._stream.read(count)

    def _advance(self, count: int) -> None:
        self.offset += count
        if self.offset > self._size:
            raise ValueError(f"its header goes on past its {self._size} bytes")
