"""Fixes a model's identity, and finds the same model again."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from tokenloom.api.errors import FilesChangedError, InvalidArgumentError
from tokenloom.messages.identity import Fingerprint, ModelIdentity
from tokenloom.storage import fingerprints, hub, layout, snapshots
from tokenloom.storage.snapshots import Report

MAX_BYTES_READ_AT_ONCE = 2**26  # the checksums of larger weights would hold up the start


def pin(name: str, revision: str | None, report: Report) -> ModelIdentity:
    """Returns the identity that a folder or a hub id has now. It downloads no weights: `complete` does."""
    if (folder := Path(name).expanduser()).is_dir():
        if revision is not None:
            raise InvalidArgumentError(f"revision={revision!r}: {name} is a folder, and only hub models have revisions")
        names = [*layout.checkpoint_files(folder), *layout.find(folder, layout.TOKENIZER_FILES)]
        return ModelIdentity(name, None, _take_fingerprints(folder, names))
    identity = ModelIdentity(name, snapshots.choose_commit(name, revision, report))
    return complete(identity, report) if layout.has_checkpoint(folder_of(identity)) else identity


def pin_tokenizer(name: str, revision: str | None = None) -> ModelIdentity | None:
    """Returns the identity of a tokenizer that is named apart from a model, or None if only the hub could tell it."""
    if (folder := Path(name).expanduser()).is_dir():
        return ModelIdentity(name, None, _take_fingerprints(folder, layout.find(folder, layout.TOKENIZER_FILES)))
    commit = hub.cached_commit(name, revision)
    return ModelIdentity(name, commit) if commit else None


def complete(identity: ModelIdentity, report: Report) -> ModelIdentity:
    """Downloads the checkpoint of an identity that has only a commit so far, and adds its files."""
    if identity.commit is None or identity.files:
        return identity
    snapshots.fetch_checkpoint(identity.name, identity.commit, report)
    folder = folder_of(identity)
    return replace(identity, files=_take_fingerprints(folder, layout.checkpoint_files(folder)))


def find_again(identity: ModelIdentity) -> ModelIdentity:
    """Returns the identity with its files' present stamps, or raises FilesChangedError if the bytes of one differ."""
    if identity.commit:  # the cache may have been emptied
        snapshots.fetch_files(identity.name, identity.commit, [file.name for file in identity.files])
    try:
        return replace(identity, files=fingerprints.confirm(folder_of(identity), identity.files))
    except FilesChangedError as error:
        raise FilesChangedError(f"The model's files have changed since the executor started: {error}") from None


def folder_of(identity: ModelIdentity) -> Path:
    """Returns the folder that has the model's files on this host."""
    return hub.snapshot(identity.name, identity.commit) if identity.commit else Path(identity.name).expanduser()


def _take_fingerprints(folder: Path, names: Iterable[str]) -> tuple[Fingerprint, ...]:
    """Stamps the files, and takes the checksums of the smallest for as long as that is quick."""
    files, num_bytes = [], 0
    for file in sorted((fingerprints.stamp(folder, name) for name in sorted(set(names))), key=lambda file: file.size):
        num_bytes += file.size
        files.append(fingerprints.with_checksum(folder, file) if num_bytes <= MAX_BYTES_READ_AT_ONCE else file)
    return tuple(files)
