"""The output file of a batch, which an unfinished run of the same command goes on with.

While a run is unfinished, a journal lies beside the file. Its first line describes the run, and each further one has
the checksum of a line of the output. So only lines that this very run wrote, whole, are ever kept.
"""

import fcntl
import logging
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from tokenloom.api.errors import ModelError, TokenloomError
from tokenloom.messages.identity import ModelIdentity
from tokenloom.storage.identity import find_again

logger = logging.getLogger("tokenloom")

JOURNAL_SUFFIX = ".resume"
NO_CHECKSUM = b"again\n"  # for a line that a later run should not keep


class Run(msgspec.Struct):
    """Holds all that decides a batch's answers."""

    version: str
    model: ModelIdentity
    flags: dict[str, Any]
    input_checksum: str

    def difference_from(self, earlier: "Run") -> str | None:
        """Names what is not as it was in an earlier run, or returns None if all is."""
        if not _is_same_model(earlier.model, self.model):
            return "another model"
        if changed := [name for name in self.flags | earlier.flags if self.flags.get(name) != earlier.flags.get(name)]:
            return f"other settings ({', '.join(changed)})"
        if self.input_checksum != earlier.input_checksum:
            return "another input"
        return None if self.version == earlier.version else f"Tokenloom {earlier.version}"


class Output:
    """Writes lines to a file or a stream, and notes each in the journal if there is one."""

    def __init__(self, file: BinaryIO, journal: BinaryIO | None = None) -> None:
        self._file, self._journal = file, journal
        self.has_lines_to_redo = False

    def kept_lines(self) -> Iterator[bytes]:
        """Yields the lines that an earlier run has left, and then cuts off whatever follows them."""
        if self._journal is None:
            return
        ends = 0, self._journal.tell()
        for line, checksum in zip(self._file, self._journal, strict=False):
            if checksum != _checksum_of(line):
                break
            ends = ends[0] + len(line), ends[1] + len(checksum)
            yield line
        for file, end in zip((self._file, self._journal), ends, strict=True):
            file.seek(end)
            file.truncate()

    def write(self, line: bytes, *, is_repeatable: bool) -> None:
        self.has_lines_to_redo |= not is_repeatable
        if self._journal:  # first, so that every whole line has its checksum
            self._journal.write(_checksum_of(line) if is_repeatable else NO_CHECKSUM)
            self._journal.flush()
        self._file.write(line)
        self._file.flush()


@contextmanager
def open_output(given: Path, run: Run) -> Iterator[Output]:
    """Opens the file for a run. Once all its lines have their final answers, the next run replaces it."""
    path = given.resolve()
    with ExitStack() as stack:
        if (given.exists() and not given.is_file()) or (journal := _open_journal(path)) is None:
            yield Output(stack.enter_context(given.open("wb")))
            return
        stack.enter_context(journal)
        earlier = _read_run(journal)
        if earlier is None or (difference := run.difference_from(earlier)):
            if earlier and path.exists() and path.stat().st_size:
                aside = _set_aside(path)
                logger.warning(
                    "%s was unfinished, from %s. It is now %s, and this run starts anew", given, difference, aside
                )
            journal.seek(0)
            journal.truncate()
            journal.write(msgspec.json.encode(run) + b"\n")
        path.touch()
        yield (output := Output(stack.enter_context(path.open("r+b")), journal))
        if output.has_lines_to_redo:
            logger.warning("Some lines failed by no fault of their own. The same command goes on from the first")
        else:
            _journal_of(path).unlink(missing_ok=True)


def _open_journal(path: Path) -> BinaryIO | None:
    """Returns the journal, locked against other runs, or None where none can be kept."""
    try:
        _journal_of(path).touch()
        journal = _journal_of(path).open("r+b")
    except OSError as error:
        if path.parent.is_dir():
            logger.warning("If this run is interrupted, it will have to start anew: %s", error)
        return None
    with suppress(OSError):  # some network file systems have no locks
        try:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            journal.close()
            raise TokenloomError(f"Another run is writing {path}") from None
    return journal


def _read_run(journal: BinaryIO) -> Run | None:
    with suppress(msgspec.DecodeError):
        if (line := journal.readline()).endswith(b"\n"):
            return msgspec.json.decode(line, type=Run)
    return None


def _set_aside(path: Path) -> Path:
    """Renames an unfinished output and copies its journal, so that its own command can still go on with it."""
    names = (path.with_name(f"{path.stem}.unfinished-{number}{path.suffix}") for number in count(1))
    aside = next(name for name in names if not name.exists())
    _journal_of(aside).write_bytes(_journal_of(path).read_bytes())
    return path.rename(aside)


def _is_same_model(earlier: ModelIdentity, now: ModelIdentity) -> bool:
    if len({(each.name, each.commit, *(file.name for file in each.files)) for each in (earlier, now)}) > 1:
        return False
    try:
        find_again(earlier)
    except ModelError:
        return False
    return True


def _journal_of(path: Path) -> Path:
    return path.with_name(path.name + JOURNAL_SUFFIX)


def _checksum_of(line: bytes) -> bytes:
    return b"%08x\n" % zlib.crc32(line)
