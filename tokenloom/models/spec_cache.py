"""Caches each config's `ModelSpec` on disk, because importing transformers to make it is a third of a rank's start."""

import hashlib
import json
import pickle
from importlib.metadata import version
from pathlib import Path
from typing import cast

from tokenloom.kernels import interface
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.families import describe
from tokenloom.models.spec import ModelSpec
from tokenloom.storage.disk_cache import cache_folder, read_entry, write_entry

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
    if entry := read_entry(path):
        return cast(ModelSpec, pickle.loads(entry))
    spec = describe(checkpoint)
    write_entry(path, pickle.dumps(spec))
    return spec
