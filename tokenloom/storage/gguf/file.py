"""Opens a GGUF model, which may be split over several files, and checks that all of it is there."""

from pathlib import Path

from tokenloom.api.errors import ModelError
from tokenloom.storage.gguf.header import read_header
from tokenloom.storage.gguf.metadata import Metadata
from tokenloom.storage.gguf.naming import parts_of
from tokenloom.storage.gguf.tensors import StoredTensor


def read_metadata(path: Path) -> Metadata:
    """Returns the metadata of a model, given its first file."""
    return Metadata(path, read_header(path)[0])


def open_file(first: Path) -> tuple[Metadata, dict[str, StoredTensor]]:
    """Returns the metadata of a model, and the tensors of all its files by GGUF's names."""
    paths = [first.with_name(name) for name in parts_of(first.name)]
    headers = [read_header(path) for path in paths]
    tensors: dict[str, StoredTensor] = {}
    for number, (path, (values, listings)) in enumerate(zip(paths, headers, strict=True)):
        split = Metadata(path, values).under("split")
        own, count = split.get("no", int, 0), split.get("count", int, 0) or 1
        if (own, count) != (number, len(paths)):
            raise ModelError(
                f"{path} is part {own + 1} of {count}, so its name must end in -{own + 1:05}-of-{count:05}.gguf"
            )
        size, end = path.stat().st_size, 0
        for listing in sorted(listings, key=lambda listing: listing.offset):
            if listing.name in tensors or listing.offset < end:
                raise ModelError(
                    f"Cannot read {path}: it is damaged ({listing.name} repeats or overlaps another tensor)"
                )
            tensor = tensors[listing.name] = StoredTensor.of(path, listing)
            end = tensor.offset + tensor.num_bytes
        if end > size:
            raise ModelError(f"Cannot read {path}: it is truncated ({size} of {end} bytes)")
    return Metadata(first, headers[0][0]), tensors
