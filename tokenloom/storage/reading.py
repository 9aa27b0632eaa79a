"""Reads a model's files, and names any that is damaged."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenloom.api.errors import ModelError


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(json.loads(path.read_bytes()))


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
