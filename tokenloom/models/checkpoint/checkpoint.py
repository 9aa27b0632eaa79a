"""Opens a Hugging Face checkpoint, in a folder or on the hub. Nothing in it is ever run as code."""

import zipfile
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, reduce
from pathlib import Path

import huggingface_hub
import torch
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RemoteEntryNotFoundError
from safetensors import safe_open
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.models.checkpoint.files import read_json, reading, unpickle

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference; either may have an index
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# What has been read of a mapped .bin file stays resident, so the file is mapped anew after each sixteenth of it.
MAPPINGS_PER_FILE = 16
CONVERTED = "pass the Hugging Face model that it was built from"


class Checkpoint:
    """A model's config and stored tensors.

    Files come from the hub one by one as they are needed, all from one revision, and the local cache is asked first.
    """

    def __init__(self, model: str, report: Callable[[str], None] = lambda _: None) -> None:
        self.name = model
        self._report = report
        self._folder = Path(model).expanduser()
        self._is_local = self._folder.is_dir()
        self._revision: str | None = None
        self._unpickle, self._num_mapped = lru_cache(maxsize=1)(unpickle), 0
        if self._is_local and (any(self._folder.glob("*.engine")) or any(self._folder.glob("*.plan"))):
            raise ModelError(f"{model} holds a TensorRT engine: {CONVERTED}")
        if (config := self._file("config.json")) is None:
            if self._is_local and any([*self._folder.glob("config.ini"), *self._folder.glob("*-gpu/config.ini")]):
                raise ModelError(f"{model} holds FasterTransformer weights: {CONVERTED}")
            raise ModelError(f"File does not exist: {model}/config.json")
        self._revision = config.parent.name
        self.config = read_json(config)
        if "model_type" not in self.config and self.config.keys() & {"pretrained_config", "builder_config", "mapping"}:
            raise ModelError(f"{model} holds a TensorRT engine or a checkpoint converted for one: {CONVERTED}")

    @cached_property
    def eos_token_ids(self) -> list[int]:
        """The end tokens that generation_config.json names, or else those of config.json."""
        path = self._file("generation_config.json")
        ids = read_json(path).get("eos_token_id") if path else None
        ids = self.config.get("eos_token_id") if ids is None else ids
        return [ids] if isinstance(ids, int) else list(ids or [])

    @cached_property
    def tensors(self) -> dict[str, tuple[Path, Tensor]]:
        """The stored tensors by name, each as its file and a meta tensor that has its shape and dtype."""
        found: dict[str, tuple[Path, Tensor]] = {}
        for path in self._weight_files():
            with reading(path):
                found |= {name: (path, stand_in) for name, stand_in in self._list(path)}
        return found

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest type that holds every matrix as it is stored."""
        stored = {tensor.dtype for _, tensor in self.tensors.values() if tensor.ndim == 2 and tensor.dtype in DTYPES}
        return reduce(torch.promote_types, stored or {torch.float32})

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

    def _list(self, path: Path) -> Iterator[tuple[str, Tensor]]:
        if path.suffix != ".safetensors":
            yield from ((name, tensor.to("meta")) for name, tensor in self._unpickle(path).items())
            return
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                yield name, file.get_tensor(name).to("meta")

    def _weight_files(self) -> list[Path]:
        for name in WEIGHT_FILES:
            if whole := self._file(name):
                return [whole]
            if index := self._file(f"{name}.index.json"):
                with reading(index):
                    shards = sorted(set(read_json(index)["weight_map"].values()))
                return [self._file(shard) or self._missing(shard) for shard in shards]
        return [self._missing(" or ".join(WEIGHT_FILES))]

    def _missing(self, name: str) -> Path:
        raise ModelError(f"File does not exist: {self.name} has no {name}")

    def _file(self, name: str) -> Path | None:
        """Returns the local path of a file, downloading it if need be, or None if it has none."""
        if self._is_local:
            return self._folder / name if (self._folder / name).is_file() else None
        try:
            cached = huggingface_hub.try_to_load_from_cache(self.name, name, revision=self._revision)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
            self._report(f"Downloading {self.name}")
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self._revision))
        except RemoteEntryNotFoundError:
            return None
        except HFValidationError:
            raise ModelError(f"File does not exist: {self.name} is neither a folder nor a hub id") from None
        except OSError as error:
            origin = error.__cause__ or error
            is_absent = isinstance(origin, HfHubHTTPError) and origin.response.status_code == 404  # from a mirror
            if self._revision and (is_absent or huggingface_hub.is_offline_mode()):
                return None  # offline, a file that is not in the cache counts as one that the model lacks
            cause = str(origin).strip().partition("\n")[0]
            raise ModelError(
                f"File does not exist: {self.name} is not a folder, and the hub did not give its {name} ({cause}). "
                "Check the name; a private or gated model needs `hf auth login`."
            ) from None
