"""Reads rows of a GGUF file's tensors as bytes. Nothing is mapped, so what has been read does not stay in memory."""

from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from tokenloom.api.errors import ModelError
from tokenloom.storage.gguf.header import Listing
from tokenloom.storage.reading import reading

TYPES = (
    *(Type.F32, Type.F16, Type.BF16),
    *(Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.MXFP4),
)


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor in a file, and what llama.cpp's converter has done to it."""

    path: Path
    offset: int
    type: Type
    shape: tuple[int, ...]
    paired_head_size: int = 0  # in each head of this size, row r has gone to 2r, and row r + half to 2r + 1
    added: float = 0.0  # to every element

    @classmethod
    def of(cls, path: Path, listing: Listing) -> "StoredTensor":
        """Returns a tensor that a header lists, or raises a ModelError if its type or its shape cannot be read."""
        name, shape, number, offset = listing
        if number not in TYPES:
            found = next((each.name for each in Type if each == number), number)
            known = ", ".join(each.name for each in TYPES)
            raise ModelError(f"{name} in {path} has the type {found}, which is not supported; these are: {known}")
        if shape[-1] % GGML_QUANT_SIZES[type := Type(number)][0]:
            raise ModelError(f"{name} in {path} has rows of {shape[-1]}, which are not whole blocks of {type.name}")
        return cls(path, offset, type, shape)

    @property
    def num_bytes(self) -> int:
        num_weights, num_bytes = GGML_QUANT_SIZES[self.type]
        return prod(self.shape) // num_weights * num_bytes

    def part(self, index: int) -> "StoredTensor":
        """Returns the tensor at one index of the first axis, such as one expert's matrix."""
        return replace(self, offset=self.offset + index * self.num_bytes // self.shape[0], shape=self.shape[1:])

    def read(self, rows: range | None = None) -> bytearray:
        """Returns a run of the first axis, or all of it, in the original model's order. `added` is still in it."""
        rows = range(self.shape[0]) if rows is None else rows
        if not (size := self.paired_head_size):
            return self._read_stored(rows)
        heads = range(rows.start - rows.start % size, rows.stop + -rows.stop % size)
        stored = memoryview(self._read_stored(heads))  # whole heads, since a row may lie anywhere in its own
        width, half = self.num_bytes // self.shape[0], size // 2
        places = (row - row % size + row % half * 2 + row % size // half - heads.start for row in rows)
        return bytearray().join(stored[place * width : (place + 1) * width] for place in places)

    def _read_stored(self, rows: range) -> bytearray:
        data = bytearray(len(rows) * self.num_bytes // self.shape[0])
        with reading(self.path), self.path.open("rb") as stream:
            stream.seek(self.offset + rows.start * self.num_bytes // self.shape[0])
            if stream.readinto(data) != len(data):
                raise ValueError("it ends within a tensor")
        return data
