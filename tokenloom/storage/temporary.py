"""Makes temporary folders for large files, and removes those that a killed process has left behind.

An owner holds a lock on its folder, which the system releases however the process ends. So a folder that can be locked
has no owner.
"""

import fcntl
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

PREFIX = "tokenloom-"
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class TemporaryFolder:
    """A folder in $TMPDIR, which lasts until this object is closed or dropped, or the process exits."""

    def __init__(self, purpose: str) -> None:
        _remove_abandoned(Path(tempfile.gettempdir()))
        self.path = Path(tempfile.mkdtemp(prefix=f"{PREFIX}{purpose}-"))
        lock = None
        with suppress(OSError):  # without a lock the folder keeps its plain name, and no other process removes it
            lock = _lock(self.path)
            self.path = self.path.rename(f"{self.path}{_lock_suffix(self.path.parent)}")
        self._finalize = weakref.finalize(self, _remove, self.path, lock, os.getpid())

    def close(self) -> None:
        """Removes the folder. A second call does nothing."""
        self._finalize()


@cache
def _remove_abandoned(parent: Path) -> None:
    """Removes this user's folders whose owners have died. A process looks for them once."""
    with suppress(OSError):
        for folder in parent.glob(f"{PREFIX}*{_lock_suffix(parent)}"):
            with suppress(OSError):  # its owner lives, or it has gone meanwhile
                if folder.lstat().st_uid == os.getuid():
                    _remove(folder, _lock(folder), os.getpid())


def _lock_suffix(parent: Path) -> str:
    """Returns the ending of a locked folder's name, which names the running kernel and the mounted file system.

    A lock may not be seen from elsewhere, as when two hosts share $TMPDIR, and the folder would then look abandoned.
    """
    return f".{BOOT_ID.read_text().strip()}-{parent.stat().st_dev}"


def _lock(folder: Path) -> int:
    """Returns a descriptor that holds the folder's lock, or raises OSError if another holds it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove(folder: Path, lock: int | None, owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # a fork of the owner, such as a data loader's worker
        return
    shutil.rmtree(folder, ignore_errors=True)
    if lock is not None:
        os.close(lock)
