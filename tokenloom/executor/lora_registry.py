"""Remembers the caller's LoRA adapters by task id. Each is a file, so that a restarted rank can read it again."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from tokenloom.api.errors import RequestError
from tokenloom.api.extensions import LoraConfig
from tokenloom.messages.adapter import AdapterFile
from tokenloom.storage.adapters import pin_adapter
from tokenloom.storage.temporary import TemporaryFolder

FOLDER_BYTES = 2**14  # the size that the registry counts for an adapter that is only a path
NUM_FOLDERS = 4096


@dataclass(frozen=True)
class RegisteredAdapter:
    """Says where an adapter is stored, and keeps its temporary file alive if it has one."""

    file: AdapterFile
    num_bytes: int = FOLDER_BYTES
    temporary: TemporaryFolder | None = None  # holds the file of given tensors, and goes when this object does


class LoraRegistry:
    """Maps task ids to adapters, and forgets the least recently used beyond `max_bytes`.

    Registering reads and writes files, so the executor does it on a thread, one request at a time.
    """

    def __init__(self, max_bytes: int) -> None:
        self._known = LRUCache[int, RegisteredAdapter](max(max_bytes, FOLDER_BYTES), lambda adapter: adapter.num_bytes)
        self._by_folder = LRUCache[Path, AdapterFile](NUM_FOLDERS)  # so that a file is read once, under any task id

    def register(self, config: LoraConfig) -> RegisteredAdapter:
        """Returns the adapter of a config's task id. If the config has a path or tensors, they replace the old one."""
        adapter = self._known.get(config.task_id)
        try:
            if config.path is not None:
                adapter = RegisteredAdapter(self._pin(Path(os.fsdecode(config.path)).expanduser().absolute()))
            elif config.weights is not None:
                adapter = self._store(config, adapter)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise RequestError(f"lora_config: {error}") from None
        if adapter is None:
            raise RequestError(
                f"lora_config: task_id={config.task_id} is not in the cache: give its path, or its weights and config"
            )
        self._known[config.task_id] = adapter
        return adapter

    def _pin(self, folder: Path) -> AdapterFile:
        str(folder).encode()  # raises for a path that no message could carry
        last = self._by_folder.get(folder)
        self._by_folder[folder] = file = pin_adapter(folder, last.files if last else ())
        return file

    def _store(self, given: LoraConfig, known: RegisteredAdapter | None) -> RegisteredAdapter:
        """Writes an adapter's tensors to a temporary file, unless `known` already holds the same."""
        import numpy as np

        weights, config = _matrix(given.weights, np.float32), _matrix(given.config, np.int64)
        if not (weights.ndim == config.ndim == 2 and len(weights) == len(config) and config.shape[1] in (3, 4)):
            shapes = f"weights is {list(weights.shape)} and config {list(config.shape)}"
            raise ValueError(f"{shapes}; expected [rows, numbers] and [rows, 3]")
        if weights.nbytes > self._known.maxsize:
            raise ValueError(
                f"weights has {weights.nbytes} bytes, and PeftCacheConfig's host cache {self._known.maxsize}"
            )
        if known and known.temporary and _holds(known.file.path, weights, config):
            return known
        digest = hashlib.sha256(config)
        digest.update(weights)
        temporary = TemporaryFolder("adapter")
        with (path := temporary.path / "tensors.npy").open("wb") as file:
            np.save(file, weights)
            np.save(file, config)
        return RegisteredAdapter(AdapterFile(str(path), False, digest.hexdigest()), weights.nbytes, temporary)


def _holds(path: str, weights: Any, config: Any) -> bool:
    """Whether an adapter's temporary file holds these arrays. Comparing is many times faster than hashing."""
    import numpy as np

    with suppress(OSError):  # a cleaner of temporary files may have taken it
        stored = np.load(path, mmap_mode="r")
        with Path(path).open("rb") as file:
            file.seek(stored.offset + stored.nbytes)
            return np.array_equal(np.load(file), config) and np.array_equal(stored, weights)
    return False


def _matrix(given: Any, dtype: Any) -> Any:
    """Converts a tensor or a list to an array, without the batch dimension that TensorRT-LLM's converter adds."""
    import numpy as np

    values = np.ascontiguousarray(given.detach().cpu().float().numpy() if hasattr(given, "detach") else given, dtype)
    return values[0] if values.ndim == 3 and len(values) == 1 else values
