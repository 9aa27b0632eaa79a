"""Has all ranks load the same model: the one that rank 0 finds."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from tokenloom.api.errors import ModelError
from tokenloom.messages.identity import ModelIdentity
from tokenloom.messages.reports import ReportProgress
from tokenloom.storage import fingerprints, layout, snapshots
from tokenloom.storage.identity import fetch_missing, find_again, folder_of, pin
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.startup.sharing import on_every_host


@contextmanager
def finding_files(
    model: ModelIdentity | str, revision: str | None, world: ProcessGroup, report: ReportProgress
) -> Iterator[tuple[ModelIdentity, ModelIdentity]]:
    """Yields the model's identity, and that of the files to read within the `with` block: its own, or its update's."""
    if isinstance(model, ModelIdentity) and model.update:
        with on_every_host(model.update, world) as update:
            yield model, update
    else:
        yield (identity := agree_on_model(model, revision, world, report)), identity


def agree_on_model(
    model: ModelIdentity | str, revision: str | None, world: ProcessGroup, report: ReportProgress
) -> ModelIdentity:
    """Returns the model's identity, with the stamps of this rank's own files. All ranks call it together."""
    agreed = world.from_leader(
        lambda: pin(model, revision, report) if isinstance(model, str) else find_again(model), ModelIdentity
    )
    own = world.together(lambda: _on_this_host(agreed) if world.rank else agreed)
    if agreed.commit or all(world.exchange(own == agreed, bool)):
        return own

    # Some host has a folder of its own, and only the bytes can show that it is a copy of rank 0's.
    report("Comparing the hosts' copies of the model")
    folder = folder_of(own)
    files = world.together(lambda: tuple(fingerprints.with_checksum(folder, file) for file in own.files))
    own = replace(own, files=files)
    leaders = world.exchange(own, ModelIdentity)[0]
    world.together(lambda: _require_copy(own, leaders))
    return own


def _on_this_host(agreed: ModelIdentity) -> ModelIdentity:
    """Finds the files of rank 0's identity here. Those that are rank 0's very files keep their checksums."""
    folder = folder_of(agreed)
    if agreed.gguf:  # it has no config apart from its weights
        fetch_missing(agreed)
    if agreed.commit and not (agreed.files and all((folder / file.name).is_file() for file in agreed.files)):
        snapshots.fetch_files(agreed.name, agreed.commit, [layout.CONFIG])
        return replace(agreed, files=())  # the weights are downloaded once they are known to fit
    stamped = [(file, fingerprints.stamp(folder, file.name)) for file in agreed.files]
    return replace(agreed, files=tuple(theirs if ours.stamp == theirs.stamp else ours for theirs, ours in stamped))


def _require_copy(own: ModelIdentity, leaders: ModelIdentity) -> None:
    for ours, theirs in zip(own.files, leaders.files, strict=True):
        if ours.checksum != theirs.checksum:
            raise ModelError(f"{folder_of(own) / ours.name} differs from the file of that name on rank 0's host")
