"""Reads the tensors of checkpoints and adapters without running code from them, and names a damaged file."""

import math
import zipfile
from collections.abc import Callable
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.storage.reading import reading

# What has been read of a mapped file stays resident, so a file is mapped anew this many times as it is read. Each time
# costs a pass over its list of tensors, which is long in a mixture of experts, and slower to read in a pickle.
MAPPINGS_PER_SAFETENSORS, MAPPINGS_PER_PICKLE = 64, 16


class MappedFile:
    """One mapping of a file of tensors. It ends when this object and the tensors from it are dropped."""

    def __init__(self, path: Path) -> None:
        self.path, size = path, path.stat().st_size
        self.tensor: Callable[[str], Tensor]
        if path.suffix == ".safetensors":
            file = safe_open(path, "pt")
            self.names, self.tensor, self._bytes_left = file.keys(), file.get_tensor, size / MAPPINGS_PER_SAFETENSORS
        else:
            tensors = unpickle(path)
            self.names, self.tensor = list(tensors), tensors.__getitem__
            # The older form of pickle is read whole, so opening it again would free nothing.
            self._bytes_left = size / MAPPINGS_PER_PICKLE if zipfile.is_zipfile(path) else math.inf

    @property
    def is_spent(self) -> bool:
        """Whether so much has been read that a new mapping should take this one's place."""
        return self._bytes_left < 0

    def read(self, name: str, slices: tuple[slice, ...]) -> Tensor:
        tensor = self.tensor(name)
        self._bytes_left -= tensor[slices[:1]].nbytes  # a few columns bring in the pages of whole rows
        return tensor[slices]


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Loads all tensors of a file, which is in the safetensors format or in torch's own."""
    with reading(path):
        return load_file(path) if path.suffix == ".safetensors" else unpickle(path)


def unpickle(path: Path) -> dict[str, Tensor]:
    """Loads a file of torch's own format, admitting only tensors and plain containers.

    With that limit, recent versions of torch refuse the format from before torch 1.6.
    """
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except UnpicklingError:
        raise ModelError(
            f"Cannot read {path} without running code from it: it is damaged, holds more than tensors, or was saved "
            "before torch 1.6. If you trust it, convert it to safetensors."
        ) from None
