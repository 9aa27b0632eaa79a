"""Opens a Hugging Face checkpoint or a GGUF file, here or on the hub. Nothing in it is ever run as code."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.messages.identity import ModelIdentity
from tokenloom.models.checkpoint.encoded import EncodedTensor
from tokenloom.models.checkpoint.files import MappedFile
from tokenloom.models.checkpoint.quantized import Scheme, find_matrices, find_scheme
from tokenloom.storage import fingerprints, layout
from tokenloom.storage.gguf import require_gguf
from tokenloom.storage.identity import complete, folder_of, modelopt_config, pin
from tokenloom.storage.reading import read_json, reading

if TYPE_CHECKING:
    from tokenloom.models.checkpoint.gguf_weights import GgufWeights

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
CONVERTED = "pass the Hugging Face model that it was built from"


class Checkpoint:
    """A model's config and stored tensors.

    It reads only the files of one identity. A hub model's weights are downloaded when they are first needed.
    """

    def __init__(self, source: ModelIdentity | str, report: Callable[[str], None] = lambda _: None) -> None:
        self._pinned, self._report = pin(source, None, report) if isinstance(source, str) else source, report
        self.name = model = self._pinned.name
        self._folder = folder_of(self._pinned)
        self._last_file: MappedFile | None = None
        self.used: set[str] = set()  # the tensors that a `Reader` has been asked for
        self._gguf = _open_gguf(self._folder / self._pinned.gguf) if self._pinned.gguf else None
        if self._gguf:
            self.config = self._gguf.config
            return
        if any(self._folder.glob("*.engine")) or any(self._folder.glob("*.plan")):
            raise ModelError(f"{model} holds a TensorRT engine: {CONVERTED}")
        if not (config := self._folder / layout.CONFIG).is_file():
            if any([*self._folder.glob("config.ini"), *self._folder.glob("*-gpu/config.ini")]):
                raise ModelError(f"{model} holds FasterTransformer weights: {CONVERTED}")
            raise ModelError(f"File does not exist: {model}/{layout.CONFIG}")
        self.config = read_json(config)
        if "model_type" not in self.config and self.config.keys() & {"pretrained_config", "builder_config", "mapping"}:
            raise ModelError(f"{model} holds a TensorRT engine or a checkpoint converted for one: {CONVERTED}")

    @cached_property
    def identity(self) -> ModelIdentity:
        """The model's identity with all its files, which are downloaded now if need be."""
        return complete(self._pinned, self._report)

    @cached_property
    def eos_token_ids(self) -> list[int]:
        """The end tokens that generation_config.json names, or else those of config.json."""
        name = layout.GENERATION_CONFIG
        ids = read_json(self._folder / name).get("eos_token_id") if name in self._names else None
        for config in self.config, self.config.get("text_config") or {}:
            ids = config.get("eos_token_id") if ids is None else ids
        return [ids] if isinstance(ids, int) else list(ids or [])

    @cached_property
    def tensors(self) -> dict[str, tuple[Path, Tensor]]:
        """The stored tensors by name, each as its file and a meta tensor that has its shape and dtype."""
        if self._gguf:
            return self._gguf.tensors
        found: dict[str, tuple[Path, Tensor]] = {}
        for path in self._weight_files():
            with reading(path):
                file = self._open(path)
                found |= {name: (path, file.tensor(name).to("meta")) for name in file.names}
        return found

    @property
    def is_quantized(self) -> bool:
        """Whether the checkpoint is of a kind that has `encoded` tensors. Asking downloads no weights."""
        return self.quant_method is not None

    @property
    def quant_method(self) -> str | None:
        """The name of that kind, such as "gptq"."""
        if self._gguf:
            return "gguf" if self._gguf.encoded else None
        return self._scheme.method if self._scheme else None

    @cached_property
    def encoded(self) -> dict[str, EncodedTensor]:
        """The quantised matrices, by the names that they would have as floats. They take precedence over `tensors`."""
        return self._gguf.encoded if self._gguf else find_matrices(self, self._scheme)

    def read(self, name: str, slices: tuple[slice, ...]) -> Tensor:
        """Returns slices of a tensor without reading the rest. They may be a view of the mapped file."""
        if self._gguf:
            return self._gguf.read(name, slices)
        path = self.tensors[name][0]
        with reading(path):
            return self._open(path).read(name, slices)

    def path_of(self, name: str) -> Path | None:
        """Returns where one of the identity's files is, or None if the identity has no such file."""
        return self._folder / name if name in self._names else None

    def require_untouched(self) -> None:
        """Raises ModelError if a file has been written since the identity was taken. Call it after the last read."""
        self._last_file = None
        fingerprints.require_untouched(self._folder, self.identity.files)

    @cached_property
    def _scheme(self) -> Scheme | None:
        return find_scheme(self.name, self.config, lambda: modelopt_config(self._pinned))

    @cached_property
    def _names(self) -> set[str]:
        return {file.name for file in self.identity.files}

    def _open(self, path: Path) -> MappedFile:
        if not self._last_file or self._last_file.path != path or self._last_file.is_spent:
            self._last_file = None  # so that two are never in memory at once
            self._last_file = MappedFile(path)
        return self._last_file

    def _weight_files(self) -> list[Path]:
        weights = layout.choose_weights(self._names) or self._missing(" or ".join(layout.WEIGHTS))
        shards = layout.shards_of(self._folder, weights)
        return [self._folder / (shard if shard in self._names else self._missing(shard)) for shard in shards]

    def _missing(self, name: str) -> NoReturn:
        raise ModelError(f"File does not exist: {self.name} has no {name}")


def _open_gguf(first: Path) -> "GgufWeights":
    require_gguf()
    from tokenloom.models.checkpoint.gguf_weights import GgufWeights  # which imports the gguf package

    return GgufWeights(first)
