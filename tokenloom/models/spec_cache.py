"""Keeps what a config was translated into. Importing transformers to read it takes a third of a worker's start."""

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


def cached_spec(checkpoint: Checkpoint) -> ModelSpec:
    """Only this module writes these pickles, into the folder whose compiled kernels are trusted too."""
    folder = cache_folder("specs", [*Path(__file__).parent.rglob("*.py"), Path(interface.__file__)])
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
