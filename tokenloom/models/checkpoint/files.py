"""Reads the files of checkpoints and adapters without running code from them, and names any that is damaged."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from tokenloom.api.errors import ModelError


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Loads all tensors of a file, which is in the safetensors format or in torch's own."""
    with reading(path):
        return load_file(path) if path.suffix == ".safetensors" else unpickle(path)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(json.loads(path.read_bytes()))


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


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any exception within into a ModelError that names the file."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # each format's reader has exceptions of its own
        cause = str(error).partition("\n")[0]
        raise ModelError(f"Cannot read {path}: it is truncated or damaged ({cause})") from None
