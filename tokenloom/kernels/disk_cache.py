"""The folder that keeps compiled kernels and other slow results between runs. Any of it can be deleted."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import platformdirs


def cache_folder(kind: str, sources: Iterable[Path]) -> Path:
    """Returns a folder named after the content of `sources`, so that an edit or a new release starts afresh."""
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sorted(sources))).hexdigest()[:16]
    return Path(os.environ.get("TOKENLOOM_CACHE") or platformdirs.user_cache_dir("tokenloom")) / kind / digest
