"""Reads the tensors of a GGUF model for the loader: floats as they are, and blocks in the grid that they have."""

from dataclasses import dataclass
from pathlib import Path

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tokenloom.kernels.formats import StoredMatrix, WeightFormat
from tokenloom.models.checkpoint.encoded import EncodedTensor
from tokenloom.models.checkpoint.gguf_blocks import UNPACKERS
from tokenloom.storage.gguf.model import open_model
from tokenloom.storage.gguf.tensors import StoredTensor

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


class GgufWeights:
    """Has the `config`, `tensors`, `encoded` and `read` of a `Checkpoint`, for a GGUF model."""

    def __init__(self, first: Path) -> None:
        self.config, self._stored = open_model(first)
        self.tensors: dict[str, tuple[Path, Tensor]] = {}
        self.encoded: dict[str, EncodedTensor] = {}
        for name, stored in self._stored.items():
            if stored.type in UNPACKERS and len(stored.shape) == 2:
                self.encoded[name] = _Blocks(stored)
            else:
                dtype = torch.float32 if stored.added else FLOATS.get(stored.type, torch.float32)
                self.tensors[name] = stored.path, torch.empty(stored.shape, dtype=dtype, device="meta")

    def read(self, name: str, slices: tuple[slice, ...]) -> Tensor:
        stored, dtype = self._stored[name], self.tensors[name][1].dtype
        if stored.type in UNPACKERS:  # a vector, which llama.cpp's quantiser would have left as floats
            matrix = _unpack(stored, stored.read(), num_rows=1)
            return (matrix.format.dequantize(matrix)[0] - stored.added)[slices]
        rows = range(stored.shape[0])[slices[0] if slices else slice(None)]
        flat = torch.frombuffer(stored.read(rows), dtype=FLOATS[stored.type]) if rows else torch.empty(0)
        floats = flat.to(dtype).view(len(rows), *stored.shape[1:])[slice(None), *slices[1:]]
        return floats - stored.added if stored.added else floats


@dataclass(frozen=True, slots=True)
class _Blocks:
    """A quantised matrix."""

    stored: StoredTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def format(self) -> WeightFormat:
        return UNPACKERS[self.stored.type][0]

    def read(self, rows: range, expert: int | None = None) -> StoredMatrix:
        return _unpack(self.stored, self.stored.read(rows), len(rows))


def _unpack(stored: StoredTensor, data: bytearray, num_rows: int) -> StoredMatrix:
    (_, unpack), (_, block_bytes) = UNPACKERS[stored.type], GGML_QUANT_SIZES[stored.type]
    return unpack(torch.frombuffer(data, dtype=torch.uint8).view(num_rows, -1, block_bytes))
