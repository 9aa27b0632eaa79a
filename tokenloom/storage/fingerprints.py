"""Tells whether files still hold the same bytes, and reads them only if their size and times leave a doubt."""

import hashlib
import os
import threading
import time
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from tokenloom.api.errors import FilesChangedError, ModelError
from tokenloom.messages.identity import Fingerprint
from tokenloom.storage.disk_cache import cache_folder, read_entry, write_entry

PIECE_BYTES = 2**22
MIN_CACHED_BYTES = 2**24  # a smaller file is read so quickly that its checksum is not worth an entry
FINE_TICK_S, COARSE_TICK_S = 0.02, 2.0  # of the clock that gives files their times
CHECKSUMS = cache_folder("checksums", [Path(__file__)])


def stamp(folder: Path, name: str) -> Fingerprint:
    """Returns a file's fingerprint without its checksum.

    The stamp includes the time of the last status change, which no program can set back. It leaves out device and
    inode numbers, which network and FUSE file systems do not keep stable.
    """
    with _accessing(path := folder / name):
        status = path.stat()
    # A second write within one tick of the clock would get the same times, so that tick is waited out.
    tick_s = FINE_TICK_S if status.st_ctime_ns % 10**9 else COARSE_TICK_S
    if 0 <= (age_s := time.time() - status.st_ctime) < tick_s:
        time.sleep(tick_s - age_s)
    facts = os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return Fingerprint(name, status.st_size, hashlib.sha256(ascii(facts).encode()).hexdigest()[:32])


def with_checksum(folder: Path, file: Fingerprint, stop: threading.Event | None = None) -> Fingerprint:
    """Adds a file's checksum. It raises ModelError if the file no longer has its stamp, or once `stop` is set."""
    if file.checksum:
        return file
    is_cached = file.size >= MIN_CACHED_BYTES
    if is_cached and (known := read_entry(CHECKSUMS / file.stamp)):
        return replace(file, checksum=known.decode())
    checksum = _checksum(folder / file.name, stop)
    require_untouched(folder, [file])
    if is_cached:
        write_entry(CHECKSUMS / file.stamp, checksum.encode())
    return replace(file, checksum=checksum)


def confirm(folder: Path, files: Iterable[Fingerprint]) -> tuple[Fingerprint, ...]:
    """Returns the fingerprints with the files' present stamps, or raises FilesChangedError if the bytes differ."""
    return tuple(_confirm(folder, file) for file in files)


def require_untouched(folder: Path, files: Iterable[Fingerprint]) -> None:
    """Raises ModelError if a file's stamp has changed, since what was read meanwhile may then mix two versions."""
    for file in files:
        if not (folder / file.name).is_file() or stamp(folder, file.name).stamp != file.stamp:
            raise ModelError(f"{folder / file.name} has changed while it was being read")


@contextmanager
def unchanged(folder: Path, files: Collection[Fingerprint], names: Iterable[str]) -> Iterator[None]:
    """Makes sure that the code within, which reads `names` from the folder, reads just what `files` describes."""
    if added := set(names) - {file.name for file in files}:
        raise FilesChangedError(f"{folder / min(added)} has been added")
    present = confirm(folder, files)
    yield
    require_untouched(folder, present)


def _confirm(folder: Path, file: Fingerprint) -> Fingerprint:
    if not (path := folder / file.name).is_file():
        raise FilesChangedError(f"{path} has been removed")
    if (present := stamp(folder, file.name)).stamp == file.stamp:
        return file
    if present.size == file.size and file.checksum is None:
        raise FilesChangedError(f"{path} has been written or touched before its checksum could be taken")
    if present.size != file.size or (present := with_checksum(folder, present)).checksum != file.checksum:
        raise FilesChangedError(f"{path} has changed")
    return present


def _checksum(path: Path, stop: threading.Event | None) -> str:
    """Hashes the CRC of each piece of a file. That catches accidents, at up to eight times the speed of SHA-256."""
    digest = hashlib.sha256()
    with _accessing(path), path.open("rb") as stream:
        while piece := stream.read(PIECE_BYTES):
            if stop and stop.is_set():
                raise ModelError(f"Reading {path} was stopped")
            digest.update(zlib.crc32(piece).to_bytes(4))
    return digest.hexdigest()


@contextmanager
def _accessing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}") from None
