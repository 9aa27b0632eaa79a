"""Brings updated weights, which lie in a folder of the caller's, to the ranks on other hosts."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import NoneType

from msgspec.structs import replace

from tokenloom.api.errors import ModelError
from tokenloom.messages.identity import Fingerprint, ModelIdentity
from tokenloom.storage import fingerprints
from tokenloom.storage.temporary import TemporaryFolder
from tokenloom.workers.distributed.process_group import ProcessGroup

PIECE_BYTES = 2**26


@contextmanager
def on_every_host(update: ModelIdentity, world: ProcessGroup) -> Iterator[ModelIdentity]:
    """Yields the update as this rank can read it, within the `with` block. All ranks enter it together.

    On each host that does not see rank 0's folder, the first rank makes a temporary one.
    """
    folder = Path(update.name)
    world.from_leader(lambda: fingerprints.require_untouched(folder, update.files), NoneType)
    has_folder = all(_is_here(folder / file.name, file) for file in update.files)
    lacking = world.exchange(None if has_folder else socket.gethostname(), str | None)  # by rank: its host
    if not any(lacking):
        yield update
        return
    maker = 0 if has_folder else lacking.index(lacking[world.rank])
    is_maker = not has_folder and maker == world.rank
    with ExitStack() as cleanup:

        def make_folder() -> str:
            return str(cleanup.enter_context(closing(TemporaryFolder("weights"))).path)

        made = world.together(lambda: make_folder() if is_maker else update.name)
        own = Path(world.exchange(made, str)[maker])
        for file in update.files:
            _share(folder / file.name, file, own / file.name if is_maker else None, world)
        world.from_leader(lambda: fingerprints.require_untouched(folder, update.files), NoneType)
        files = world.together(lambda: tuple(fingerprints.stamp(own, file.name) for file in update.files))
        yield replace(update, name=str(own), files=files)


def _share(source: Path, file: Fingerprint, target: Path | None, world: ProcessGroup) -> None:
    """Gives rank 0's file to each rank that has a `target`: as a link if all see the original, or else in pieces."""
    original = Path(world.exchange(os.path.realpath(source), str)[0])
    is_linked = all(world.exchange(not target or _is_here(original, file), bool))
    world.together(partial(_create, target, original if is_linked else None))
    if is_linked:
        return
    for start in range(0, file.size, PIECE_BYTES):
        piece = bytearray(min(PIECE_BYTES, file.size - start))
        world.from_leader(partial(_read, source, start, piece), NoneType)
        world.broadcast(piece)
        world.together(partial(_append, target, piece))


def _is_here(path: Path, file: Fingerprint) -> bool:
    with suppress(ModelError):
        return fingerprints.stamp(path.parent, path.name).stamp == file.stamp
    return False


def _create(target: Path | None, original: Path | None) -> None:
    if target:
        target.parent.mkdir(parents=True, exist_ok=True)
        if original:
            target.symlink_to(original)
        else:
            target.touch()


def _read(source: Path, start: int, piece: bytearray) -> None:
    with source.open("rb") as stream:
        stream.seek(start)
        stream.readinto(piece)


def _append(target: Path | None, piece: bytearray) -> None:
    if target:
        with target.open("ab") as stream:
            stream.write(piece)
