"""Fixes a model's identity, and finds the same model again."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tokenloom.api.errors import FilesChangedError, InvalidArgumentError, ModelError
from tokenloom.messages.identity import Fingerprint, ModelIdentity
from tokenloom.storage import fingerprints, hub, layout, snapshots
from tokenloom.storage.gguf import naming
from tokenloom.storage.reading import read_json
from tokenloom.storage.snapshots import Report

MAX_BYTES_READ_AT_ONCE = 2**26  # the checksums of larger weights would hold up the start


def pin(name: str, revision: str | None, report: Report) -> ModelIdentity:
    """Returns the identity that a folder, a file or a hub id has now.

    It downloads no weights, which `complete` does, except for a GGUF model: its config is in one file with them.
    """
    local_gguf, folder = naming.find_local(name), Path(name).expanduser()
    if revision is not None and (local_gguf or folder.is_dir()):
        kind = "folder" if folder.is_dir() else "file"
        raise InvalidArgumentError(f"revision={revision!r}: {name} is a {kind}, and only hub models have revisions")
    if local_gguf:
        return _of_gguf(name, None, local_gguf[1])
    if folder.is_dir():
        names = [*layout.checkpoint_files(folder), *layout.find(folder, layout.TOKENIZER_FILES)]
        return ModelIdentity(name, None, _take_fingerprints(folder, names))
    repository, tag = naming.split_tag(name)
    if tag is not None:
        commit = snapshots.choose_gguf_commit(repository, tag, revision, report)
    else:
        identity = ModelIdentity(name, commit := snapshots.choose_commit(name, revision, report))
        if layout.has_checkpoint(folder_of(identity)):
            return complete(identity, report)
        if not snapshots.has_only_gguf(name, commit):
            return identity
    return _of_gguf(name, commit, snapshots.fetch_gguf(repository, commit, tag, report))


def pin_tokenizer(name: str, revision: str | None = None) -> ModelIdentity | None:
    """Returns the identity of a tokenizer that is named apart from a model, or None if only the hub could tell it."""
    if not layout.has_vocabulary(folder := Path(name).expanduser()) and (local_gguf := naming.find_local(name)):
        return _of_gguf(name, None, local_gguf[1])
    if folder.is_dir():
        return ModelIdentity(name, None, _take_fingerprints(folder, layout.find(folder, layout.TOKENIZER_FILES)))
    repository, tag = naming.split_tag(name)
    if not (commit := hub.cached_commit(repository, revision)):
        return None
    if first := snapshots.cached_gguf(repository, commit, tag):
        return _of_gguf(name, commit, first)
    return ModelIdentity(name, commit) if tag is None else None


def complete(identity: ModelIdentity, report: Report) -> ModelIdentity:
    """Downloads the checkpoint of an identity that has only a commit so far, and adds its files."""
    if identity.commit is None or identity.files:
        return identity
    snapshots.fetch_checkpoint(identity.name, identity.commit, report)
    snapshots.fetch_pooling(identity.name, identity.commit)
    folder = folder_of(identity)
    return replace(identity, files=_take_fingerprints(folder, layout.checkpoint_files(folder)))


def find_again(identity: ModelIdentity) -> ModelIdentity:
    """Returns the identity with its files' present stamps, or raises FilesChangedError if the bytes of one differ."""
    fetch_missing(identity)  # the cache may have been emptied
    try:
        return replace(identity, files=fingerprints.confirm(folder_of(identity), identity.files))
    except FilesChangedError as error:
        raise FilesChangedError(f"The model's files have changed since the executor started: {error}") from None


def fetch_missing(identity: ModelIdentity) -> None:
    """Downloads those files of a hub model's identity that this host's cache lacks."""
    if identity.commit:
        snapshots.fetch_files(_place_of(identity), identity.commit, [file.name for file in identity.files])


def folder_of(identity: ModelIdentity) -> Path:
    """Returns the folder that has the model's files on this host."""
    if identity.commit:
        return hub.snapshot(_place_of(identity), identity.commit)
    path = Path(_place_of(identity)).expanduser()
    return path.parent if identity.gguf and not path.is_dir() else path


def modelopt_config(identity: ModelIdentity) -> dict[str, Any]:
    """Returns the config that ModelOpt writes beside a model's own, or an empty one. It downloads no weights."""
    if identity.commit:
        snapshots.fetch_modelopt_config(identity.name, identity.commit)
    path = folder_of(identity) / layout.MODELOPT_CONFIG
    return read_json(path) if path.is_file() else {}


def is_labelled_quantized(identity: ModelIdentity) -> bool:
    """Whether one of a model's configs says that its weights are quantised."""
    config = read_json(path) if (path := folder_of(identity) / layout.CONFIG).is_file() else {}
    return bool(layout.quantization_in(config) or modelopt_config(identity))


def _place_of(identity: ModelIdentity) -> str:
    """Returns the name without its tag."""
    return naming.split_tag(identity.name)[0] if identity.gguf else identity.name


def _of_gguf(name: str, commit: str | None, first: str) -> ModelIdentity:
    folder, files = folder_of(identity := ModelIdentity(name, commit, gguf=first)), naming.parts_of(first)
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise ModelError(f"File does not exist: {folder / missing[0]}, which is a part of {name}")
    return replace(identity, files=_take_fingerprints(folder, files))


def _take_fingerprints(folder: Path, names: Iterable[str]) -> tuple[Fingerprint, ...]:
    """Stamps the files, and takes the checksums of the smallest for as long as that is quick."""
    files, num_bytes = [], 0
    for file in sorted((fingerprints.stamp(folder, name) for name in sorted(set(names))), key=lambda file: file.size):
        num_bytes += file.size
        files.append(fingerprints.with_checksum(folder, file) if num_bytes <= MAX_BYTES_READ_AT_ONCE else file)
    return tuple(files)
