"""Remembers the caller's LoRA adapters by task id. Each is a file, so that a restarted rank can read it again."""

import hashlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from cachetools import LRUCache

from tokenloom.api.errors import RequestError
from tokenloom.api.extensions import LoraConfig
from tokenloom.messages.adapter import AdapterFile

FOLDER_BYTES = 2**14  # the size that the registry counts for an adapter that is only a path


@dataclass(frozen=True)
class RegisteredAdapter:
    """Says where an adapter is stored, and keeps its temporary file alive if it has one."""

    file: AdapterFile
    num_bytes: int = FOLDER_BYTES
    temporary: IO[bytes] | None = None  # the file of given tensors, deleted when this object is


class LoraRegistry:
    """Maps task ids to adapters, and forgets the least recently used beyond `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._known = LRUCache[int, RegisteredAdapter](max(max_bytes, FOLDER_BYTES), lambda adapter: adapter.num_bytes)

    def register(self, config: LoraConfig) -> RegisteredAdapter:
        """Returns the adapter of a config's task id. If the config has a path or tensors, they replace the old one."""
        adapter = self._known.get(config.task_id)
        try:
            if config.path is not None:
                folder = Path(os.fsdecode(config.path)).expanduser().absolute()
                adapter = RegisteredAdapter(AdapterFile.of_folder(folder))
                adapter.file.path.encode()  # raises for a path that no message could carry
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
        digest = hashlib.sha256(config)
        digest.update(weights)
        if known and known.file.identity == digest.hexdigest():
            return known
        file = tempfile.NamedTemporaryFile(prefix="tokenloom-adapter-")  # noqa: SIM115
        np.savez(file, weights=weights, config=config)
        file.flush()
        return RegisteredAdapter(AdapterFile(file.name, False, digest.hexdigest()), weights.nbytes, file)


def _matrix(given: Any, dtype: Any) -> Any:
    """Converts a tensor or a list to an array, without the batch dimension that TensorRT-LLM's converter adds."""
    import numpy as np

    values = np.ascontiguousarray(given.detach().cpu().float().numpy() if hasattr(given, "detach") else given, dtype)
    return values[0] if values.ndim == 3 and len(values) == 1 else values
