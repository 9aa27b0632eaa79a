"""Reads the tensors of checkpoints and adapters without running code from them, and names a damaged file."""

import zipfile
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors.torch import load_file
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.storage.reading import reading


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
