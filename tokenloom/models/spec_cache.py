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

# The folder is named after the sources that shape a spec, so one that other code has made is never read. They are read
# at import, because an upgrade may replace them while this process still runs the old ones.
SOURCES = [*Path(__file__).parent.rglob("*.py"), Path(interface.__file__)]
FOLDER = cache_folder("specs", SOURCES)


def cached_spec(checkpoint: Checkpoint) -> ModelSpec:
    """Returns the checkpoint's spec from the cache, or describes the checkpoint and caches the result.

    The pickles can be trusted as the compiled kernels beside them are, since only this function writes them.
    """
    key = json.dumps([checkpoint.config, version("transformers"), version("torch")])
    path = FOLDER / hashlib.sha256(key.encode()).hexdigest()
    with suppress(Exception):  # a missing or damaged file; unpickling one can raise nearly anything
        if isinstance(spec := pickle.loads(path.read_bytes()), ModelSpec):
            return spec
    spec = describe(checkpoint)
    with suppress(OSError):
        FOLDER.mkdir(parents=True, exist_ok=True)
        (unfinished := path.with_suffix(f".{os.getpid()}")).write_bytes(pickle.dumps(spec))
        unfinished.replace(path)
    return spec
