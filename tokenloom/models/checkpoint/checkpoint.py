"""Opens a Hugging Face checkpoint, in a folder or on the hub. Nothing in it is ever run as code."""

import zipfile
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NoReturn

import torch
from safetensors import safe_open
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.messages.identity import ModelIdentity
from tokenloom.models.checkpoint.files import unpickle
from tokenloom.storage import fingerprints, layout
from tokenloom.storage.identity import complete, folder_of, pin
from tokenloom.storage.reading import read_json, reading

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# What has been read of a mapped .bin file stays resident, so the file is mapped anew after each sixteenth of it.
MAPPINGS_PER_FILE = 16
CONVERTED = "pass the Hugging Face model that it was built from"


class Checkpoint:
    """A model's config and stored tensors.

    It reads only the files of one identity. A hub model's weights are downloaded when they are first needed.
    """

    def __init__(self, source: ModelIdentity | str, report: Callable[[str], None] = lambda _: None) -> None:
        self._pinned, self._report = pin(source, None, report) if isinstance(source, str) else source, report
        self.name = model = self._pinned.name
        self._folder = folder_of(self._pinned)
        self._unpickle, self._num_mapped = lru_cache(maxsize=1)(unpickle), 0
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
        found: dict[str, tuple[Path, Tensor]] = {}
        for path in self._weight_files():
            with reading(path):
                found |= {name: (path, stand_in) for name, stand_in in self._list(path)}
        return found

    def read(self, name: str, slices: tuple[slice, ...]) -> Tensor:
        """Returns slices of a tensor as a view of the mapped file, so that the rest is never read.

        The file is unmapped soon after the view is dropped.
        """
        path = self.tensors[name][0]
        with reading(path):
            if path.suffix != ".safetensors":
                tensor = self._unpickle(path)[name][slices]
                self._num_mapped += tensor.nbytes
                if self._num_mapped > path.stat().st_size // MAPPINGS_PER_FILE and zipfile.is_zipfile(path):
                    self._num_mapped = 0
                    self._unpickle.cache_clear()
                return tensor
            with safe_open(path, "pt") as file:
                return file.get_tensor(name)[slices]  # type: ignore[no-any-return]

    def require_untouched(self) -> None:
        """Raises ModelError if a file has been written since the identity was taken. Call it after the last read."""
        fingerprints.require_untouched(self._folder, self.identity.files)

    @cached_property
    def _names(self) -> set[str]:
        return {file.name for file in self.identity.files}

    def _list(self, path: Path) -> Iterator[tuple[str, Tensor]]:
        if path.suffix != ".safetensors":
            yield from ((name, tensor.to("meta")) for name, tensor in self._unpickle(path).items())
            return
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                yield name, file.get_tensor(name).to("meta")

    def _weight_files(self) -> list[Path]:
        weights = layout.choose_weights(self._names) or self._missing(" or ".join(layout.WEIGHTS))
        shards = layout.shards_of(self._folder, weights)
        return [self._folder / (shard if shard in self._names else self._missing(shard)) for shard in shards]

    def _missing(self, name: str) -> NoReturn:
        raise ModelError(f"File does not exist: {self.name} has no {name}")
