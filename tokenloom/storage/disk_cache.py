"""Keeps compiled kernels and other slow results between runs. A damaged, unreadable or full cache only costs time."""

import hashlib
import os
import secrets
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

CHECKSUM_BYTES = 4


def cache_folder(kind: str, sources: Iterable[Path]) -> Path:
    """Returns a folder named after the content of `sources`, so that an edit or a new release starts afresh."""
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sorted(sources))).hexdigest()[:16]
    return Path(os.environ.get("TOKENLOOM_CACHE") or platformdirs.user_cache_dir("tokenloom")) / kind / digest


def read_entry(path: Path) -> bytes | None:
    """Returns what `write_entry` wrote at this path, or None if it is missing, unreadable or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[CHECKSUM_BYTES:]
    return content if stored[:CHECKSUM_BYTES] == _checksum(path, content) else None


def write_entry(path: Path, content: bytes) -> None:
    """Replaces an entry in one step, so that no reader sees a part of it. Where it cannot, it does nothing."""
    unfinished = path.with_name(f"{path.name}.{secrets.token_hex(8)}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            unfinished.write_bytes(_checksum(path, content) + content)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)


def _checksum(path: Path, content: bytes) -> bytes:
    """Returns the checksum that is stored before an entry. It covers the name, so that no entry passes for another."""
    return zlib.crc32(content, zlib.crc32(path.name.encode())).to_bytes(CHECKSUM_BYTES)
