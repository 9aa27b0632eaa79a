"""Keeps the weights of an update as a model's folder of our own, so that the ranks can read them again at any time.

Pairs are written to it. The files of a user's folder are linked and kept open, and are copied only if the ranks need
them after the user has removed or replaced them.
"""

import json
import os
import re
import reprlib
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

from tokenloom.api.errors import FilesChangedError, InvalidArgumentError, ModelError
from tokenloom.messages.identity import ModelIdentity
from tokenloom.storage import fingerprints, layout
from tokenloom.storage.temporary import TemporaryFolder

WeightSource: TypeAlias = "str | os.PathLike[str] | Iterable[tuple[str, Any]] | Mapping[str, Any] | WeightUpdate"

MAX_COPIED_BYTES = 2**24  # a file up to this size is copied at once, since configs are saved over in place
INDEX = layout.WEIGHTS[0] + layout.INDEX
WRAPPERS = re.compile(r"^module\.|_orig_mod\.(module\.)?")  # what DDP and torch.compile add to a name
EXPECTED = "expected a folder, or (name, tensor) pairs such as a model's state_dict()"


class _Original(NamedTuple):
    """A user's file, which stays readable while it is open, even without its name."""

    stream: IO[bytes]
    status: os.stat_result  # when it was opened

    def is_as_it_was(self, status: os.stat_result) -> bool:
        return (status.st_size, status.st_mtime_ns) == (self.status.st_size, self.status.st_mtime_ns)


class WeightUpdate:
    """One version of a model's weights. Its folder lasts as long as this object. Every method may take long."""

    def __init__(self, source: WeightSource) -> None:
        with _naming_tmpdir():
            temporary = TemporaryFolder("weights")
        self.folder = temporary.path
        self._originals: dict[str, _Original] = {}  # by the name of its link
        self._lock, self._cleanup = threading.Lock(), ExitStack()
        self._cleanup.callback(temporary.close)
        self._finalize = weakref.finalize(self, self._cleanup.close)
        self._has_only_floats = False  # which is known only of pairs
        try:
            if isinstance(source, str | os.PathLike):
                self.label = os.fspath(source)
                with _naming_tmpdir():
                    self._link(Path(source).expanduser())
            else:
                self.label = "the update"
                self._write(source)
        except BaseException:
            self.close()
            raise
        self.has_own_config = (self.folder / layout.CONFIG).is_file()

    def complete(self, config: dict[str, Any], model: Path | None) -> None:
        """Adds what the weights came without: the running model's config, and the pooling modules in its folder."""
        with _naming_tmpdir():
            if not self.has_own_config:
                if model and not self._has_only_floats:
                    self._copy(model, layout.find(model, [layout.MODELOPT_CONFIG]))
                config = layout.without_quantization(config) if self._has_only_floats else config
                (self.folder / layout.CONFIG).write_text(json.dumps(config))
            if model and not (self.folder / layout.MODULES).is_file():
                self._copy(model, [*layout.find(model, layout.POOLING_SETTINGS), *layout.module_files(model)])

    def keep_tokenizer(self, source: Path) -> None:
        """Copies the running model's tokenizer, since a rank reads that only for its first guide."""
        with _naming_tmpdir():
            for name in layout.find(source, layout.TOKENIZER_FILES):
                shutil.copyfile(source / name, self._new_path(f"{layout.KEPT_TOKENIZER}/{name}"))

    def identity(self) -> ModelIdentity:
        """Returns the folder's identity, once every link in it leads to the bytes that it first led to."""
        with self._lock, _naming_tmpdir():  # a restart and a call may both ask
            for name in [name for name in self._originals if not self._is_linked(name)]:
                self._replace_link_by_copy(name)
            files = (fingerprints.stamp(self.folder, name) for name in layout.checkpoint_files(self.folder))
            return ModelIdentity(str(self.folder), files=tuple(files))

    def close(self) -> None:
        """Removes the folder, and lets go of the user's files."""
        with self._lock:
            self._finalize()

    def _link(self, source: Path) -> None:
        """Copies a folder's small files. Each large one is linked, and kept open in case its name goes."""
        if not source.is_dir():
            raise ModelError(f"source={self.label!r} is not a folder: {EXPECTED}")
        if not (weights := layout.weights_in(source)):
            raise ModelError(f"File does not exist: {source} has no {' or '.join(layout.WEIGHTS)}")
        for name in dict.fromkeys([*layout.checkpoint_files(source), *layout.shards_of(source, weights)]):
            if Path(name).is_absolute() or ".." in Path(name).parts or not (source / name).is_file():
                raise ModelError(f"File does not exist: {source} has no {name}")
            if (source / name).stat().st_size <= MAX_COPIED_BYTES:
                self._copy(source, [name])
            else:
                stream = self._cleanup.enter_context((source / name).open("rb"))
                self._originals[name] = _Original(stream, os.fstat(stream.fileno()))
                self._new_path(name).symlink_to((source / name).resolve())

    def _write(self, source: Any) -> None:
        """Writes each tensor to a file of its own before it asks for the next, so a generator may reuse its memory."""
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        files: dict[str, str] = {}
        self._has_only_floats = True
        for name, tensor in _pairs_in(source):
            if name in files:
                raise InvalidArgumentError(f"source has the tensor {name} twice")
            files[name] = f"{len(files)}.safetensors"
            self._has_only_floats &= tensor.ndim < 2 or (tensor.is_floating_point() and tensor.itemsize > 1)
            with _naming_tmpdir(SafetensorError):  # which is what a full disk raises
                save_file({name: tensor}, self.folder / files[name])
        if not files:
            raise InvalidArgumentError(f"source has no tensors: {EXPECTED}")
        with _naming_tmpdir():
            (self.folder / INDEX).write_text(json.dumps({"weight_map": files}))

    def _copy(self, source: Path, names: list[str]) -> None:
        for name in names:
            shutil.copyfile(source / name, self._new_path(name))

    def _new_path(self, name: str) -> Path:
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # writing through a link would change the user's file
        return path

    def _is_linked(self, name: str) -> bool:
        """Whether a link still leads to the user's file, and that is unchanged."""
        with suppress(OSError):
            status, original = (self.folder / name).stat(), self._originals[name]
            return os.path.samestat(status, original.status) and original.is_as_it_was(status)
        return False

    def _replace_link_by_copy(self, name: str) -> None:
        """Copies the open file into the folder, and raises if its bytes are no longer those that were given."""
        original = self._originals[name]
        original.stream.seek(0)
        with self._new_path(name).open("wb") as copy:
            shutil.copyfileobj(original.stream, copy)
        if not original.is_as_it_was(os.fstat(original.stream.fileno())):
            raise FilesChangedError(f"{self.label}/{name} has been written over since update_weights took it")
        self._originals.pop(name).stream.close()


@contextmanager
def _naming_tmpdir(kind: type[Exception] = OSError) -> Iterator[None]:
    """Turns a failure to write the folder into a ModelError that says how to put it elsewhere."""
    try:
        yield
    except kind as error:
        raise ModelError(f"Cannot keep the weights in {tempfile.gettempdir()}, which TMPDIR sets: {error}") from None


def _pairs_in(source: Any) -> Iterator[tuple[str, Any]]:
    """Yields each pair with its tensor on the host and contiguous."""
    import torch

    pairs = source.items() if isinstance(source, Mapping) else source
    if not isinstance(pairs, Iterable):
        raise InvalidArgumentError(f"source={reprlib.repr(source)}: {EXPECTED}")
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(name := pair[0], str)):
            raise InvalidArgumentError(f"source holds {reprlib.repr(pair)}: {EXPECTED}")
        tensor = pair[1].full_tensor() if hasattr(pair[1], "full_tensor") else pair[1]  # FSDP's shards are gathered
        try:
            tensor = torch.as_tensor(tensor).detach().cpu().contiguous()
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidArgumentError(f"source's {name} is not a tensor that can be read: {error}") from None
        yield WRAPPERS.sub("", name), tensor
