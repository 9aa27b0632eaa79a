"""Identifies a PEFT folder by the content of its files."""

from collections.abc import Iterable
from pathlib import Path

from tokenloom.messages.adapter import PEFT_CONFIG, PEFT_WEIGHTS, AdapterFile
from tokenloom.messages.identity import Fingerprint
from tokenloom.storage import fingerprints


def peft_files(folder: Path) -> list[str]:
    """Returns the names of the config and the weights that would be read, as far as the folder has them."""
    weights = [name for name in PEFT_WEIGHTS if (folder / name).is_file()]
    return [name for name in (PEFT_CONFIG, *weights[:1]) if (folder / name).is_file()]


def pin_adapter(folder: Path, known: Iterable[Fingerprint]) -> AdapterFile:
    """Describes the adapter that the folder holds now. It reads only files whose stamps are not among `known`."""
    by_stamp = {file.stamp: file for file in known}
    stamped = (fingerprints.stamp(folder, name) for name in peft_files(folder))
    files = tuple(fingerprints.with_checksum(folder, by_stamp.get(file.stamp, file)) for file in stamped)
    return AdapterFile(str(folder), True, repr([str(folder), *(file.checksum for file in files)]), files)
