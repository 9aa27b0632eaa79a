"""Remembers which model the ranks have loaded, so that they can load the same after a restart or a sleep."""

import asyncio
import json
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from tokenloom.api.errors import ModelError
from tokenloom.executor.updates import WeightUpdate
from tokenloom.messages.commands import Reload, Setup
from tokenloom.messages.identity import Fingerprint, ModelIdentity
from tokenloom.messages.limits import Limits
from tokenloom.storage import fingerprints, layout
from tokenloom.storage.gguf import naming
from tokenloom.storage.reading import read_json

# Up to this size, a folder's checksums are taken while the ranks start. The files then stay in the page cache, so
# the disk reads nothing twice.
MAX_EARLY_BYTES = 2**32


class ModelKeeper:
    """Makes the first command of each start, and takes the checksums of large files on a thread meanwhile.

    With those, a restart can tell a file that has only been touched from one that has changed.
    """

    def __init__(self, setup: Setup, *, can_restart: bool) -> None:
        self._setup, self._can_restart = setup, can_restart
        self._identity: ModelIdentity | None = None
        self._first: Limits | None = None  # the limits of the first start
        self.update: WeightUpdate | None = None  # the weights that have replaced the model's own
        self.is_asleep = False
        self._checksums: dict[str, str | None] = {}  # those that have been taken here, by the file's stamp
        self._reading, self._closed = threading.Lock(), threading.Event()
        self._in_background(self._take_early_checksums)

    async def next_setup(self) -> Setup:
        """Returns the command that names the model, or after the first start the one that identifies it."""
        if self._identity is None or self._first is None:
            return self._setup
        is_asleep = self.is_asleep
        identity = await asyncio.to_thread(self.identity_with, None if is_asleep else self.update)
        return Reload(self._setup.model, self._setup.config, identity, self._first, is_asleep)

    def identity_with(self, update: WeightUpdate | None) -> ModelIdentity:
        """Returns the model's identity with these weights, or with its own. It may have to copy them."""
        assert self._identity is not None
        return replace(self._with_checksums(self._identity), update=update and update.identity())

    def complete(self, update: WeightUpdate) -> None:
        """Gives an update those files of the running model that it has come without."""
        assert self._first and self._first.outline and self._identity
        if self.update:
            update.complete(read_json(self.update.folder / layout.CONFIG), self.update.folder)
        else:  # the model's own files may be gone, and a GGUF model has no config among them
            folder = None if self._identity.gguf else Path(self._first.folder)  # what lies beside one is not its own
            update.complete(json.loads(self._first.outline.config), folder)
        if not (self._identity.commit or self._identity.gguf):
            source = self.update.folder / layout.KEPT_TOKENIZER if self.update else Path(self._first.folder)
            update.keep_tokenizer(source)

    def set_update(self, update: WeightUpdate | None) -> None:
        """Makes these the model's weights from now on, and closes the update that they replace."""
        if self.update and self.update is not update:
            self.update.close()
        self.update = update

    def note_loaded(self, limits: Limits) -> None:
        """Notes what the ranks have loaded. After a restart that is the same model, perhaps with newer stamps."""
        self._first = self._first or limits
        self._identity = limits.identity
        for each in limits, limits.draft:
            if each and each.identity and (unread := [file for file in each.identity.files if not file.checksum]):
                self._in_background(partial(self._take_checksums, Path(each.folder), unread))

    def close(self) -> None:
        self._closed.set()
        self.set_update(None)

    def _with_checksums(self, identity: ModelIdentity) -> ModelIdentity:
        known = self._checksums
        files = tuple(replace(file, checksum=known.get(file.stamp, file.checksum)) for file in identity.files)
        return replace(identity, files=files, draft=identity.draft and self._with_checksums(identity.draft))

    def _in_background(self, read: Callable[[], None]) -> None:
        """Calls `read` on a thread. It must import nothing, since the program may be importing meanwhile."""

        def run() -> None:
            with self._reading, suppress(ModelError, OSError, RuntimeError):  # the ranks report a folder's faults
                read()

        if self._can_restart:
            threading.Thread(target=run, name="tokenloom-checksums", daemon=True).start()

    def _take_early_checksums(self) -> None:
        """Takes the checksums of a local model's large files, without waiting for the ranks to name them."""
        folder, gguf = naming.find_local(self._setup.model) or (Path(self._setup.model).expanduser(), None)
        names = naming.parts_of(gguf) if gguf else layout.checkpoint_files(folder)
        files = [fingerprints.stamp(folder, name) for name in names]
        if sum(file.size for file in files) <= MAX_EARLY_BYTES:
            self._take_checksums(folder, [file for file in files if file.size >= fingerprints.MIN_CACHED_BYTES])

    def _take_checksums(self, folder: Path, files: list[Fingerprint]) -> None:
        for file in files:
            if file.stamp not in self._checksums:
                with suppress(ModelError):  # it has changed already, which a restart will find
                    self._checksums[file.stamp] = fingerprints.with_checksum(folder, file, self._closed).checksum
