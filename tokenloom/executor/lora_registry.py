"""The adapters that the caller has named, by task id. They are files, so a restarted worker can read them again."""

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

FOLDER_BYTES = 2**14  # what a task that is only a path counts for


@dataclass(frozen=True)
class RegisteredAdapter:
    file: AdapterFile
    num_bytes: int = FOLDER_BYTES
    temporary: IO[bytes] | None = None  # deleted once neither the cache nor an open request has this task


class LoraRegistry:
    def __init__(self, max_bytes: int) -> None:
        self._known = LRUCache[int, RegisteredAdapter](max(max_bytes, FOLDER_BYTES), lambda task: task.num_bytes)

    def find(self, config: LoraConfig) -> RegisteredAdapter:
        """A path or tensors replace what the id stood for."""
        task = self._known.get(config.task_id)
        try:
            if config.path is not None:
                task = RegisteredAdapter(AdapterFile.of_folder(Path(os.fsdecode(config.path)).expanduser().absolute()))
                task.file.path.encode()
            elif config.weights is not None:
                task = self._store(config, task)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise RequestError(f"lora_config: {error}") from None
        if task is None:
            raise RequestError(
                f"lora_config: task_id={config.task_id} is not in the cache: give its path, or its weights and config"
            )
        self._known[config.task_id] = task
        return task

    def _store(self, given: LoraConfig, known: RegisteredAdapter | None) -> RegisteredAdapter:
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
    """TensorRT-LLM's converter adds a batch dimension."""
    import numpy as np

    values = np.ascontiguousarray(given.detach().cpu().float().numpy() if hasattr(given, "detach") else given, dtype)
    return values[0] if values.ndim == 3 and len(values) == 1 else values
