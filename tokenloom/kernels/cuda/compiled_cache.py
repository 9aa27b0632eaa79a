"""Makes Triton's disk cache disposable. Triton's own trusts any file that exists, and raises when it cannot write."""

import hashlib
import json
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import FileCacheManager

from tokenloom.storage.disk_cache import read_entry, write_entry

SPARE_PLACES = (None, "/dev/shm")  # the usual place for temporary files, and memory


class DisposableCache(FileCacheManager):
    """Keeps a digest beside each of Triton's files, and takes a file that does not match it for missing."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._is_users = override or dump  # Triton uses this class for those folders too, which people edit
        with suppress(OSError):  # from making the folder, after all else is set
            super().__init__(key, override, dump)

    def has_file(self, filename: str) -> bool:
        return super().has_file(filename) and (self._is_users or _is_intact(Path(self._make_path(filename))))

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Returns all the files of one kernel, or None. Older Tritons would return those that are left of them."""
        if (listing := self.get_file(f"__grp__{filename}")) is None:
            return None
        group: dict[str, str] = json.loads(Path(listing).read_bytes())["child_paths"]
        return group if all(_is_intact(Path(path)) for path in group.values()) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        """Writes a file and returns its path. Triton reads it back, so if the cache has no room it goes elsewhere."""
        places = list(SPARE_PLACES)
        while True:
            try:
                path = Path(super().put(data, filename, binary))
                break
            except OSError:
                if not places:
                    raise
                with suppress(OSError):
                    self.cache_dir = str(Path(_spare_folder(places.pop(0)).name, self.key))
        if not self._is_users:
            write_entry(_digest_path(path), _digest(path))
        return str(path)


def install() -> None:
    """Has Triton use `DisposableCache`, unless the program or its environment has chosen a class of its own."""
    if triton.knobs.cache.manager_class is None:
        triton.knobs.cache.manager_class = DisposableCache


@cache
def _spare_folder(place: str | None) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tokenloom-triton-", dir=place)


def _is_intact(path: Path) -> bool:
    with suppress(OSError):
        return read_entry(_digest_path(path)) == _digest(path)
    return False


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def _digest_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")
