"""Caches each config's `ModelSpec` on disk, because importing transformers to make it is a third of a rank's start."""

import hashlib
import json
import os
import pickle
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from tokenloom.kernels import interface
from tokenloom.kernels.disk_cache import cache_folder
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.families import describe
from tokenloom.models.spec import ModelSpec

# The cache's folder is named after these files, so a spec that other code made, in another shape, is never read.
SOURCES = [*Path(__file__).parent.rglob("*.py"), Path(interface.__file__)]


def cached_spec(checkpoint: Checkpoint) -> ModelSpec:
    """Returns the checkpoint's spec from the cache, or describes the checkpoint and caches the result.

    The pickles can be trusted as the compiled kernels beside them are, since only this function writes them.
    """
    folder = cache_folder("specs", SOURCES)
    key = json.dumps([checkpoint.config, version("transformers"), version("torch")])
    path = folder / hashlib.sha256(key.encode()).hexdigest()
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        spec: ModelSpec = pickle.loads(path.read_bytes())
        return spec
    spec = describe(checkpoint)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        (unfinished := path.with_suffix(f".{os.getpid()}")).write_bytes(pickle.dumps(spec))
        unfinished.replace(path)
    return spec
