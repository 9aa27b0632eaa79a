"""Says exactly which model has been loaded, so that every later reader can find the same one or know that it cannot."""

from msgspec import Struct


class Fingerprint(Struct, frozen=True):
    """Describes one file as it was at some moment."""

    name: str  # within its folder
    size: int
    stamp: str  # changes whenever the file is written, touched or replaced, and costs no read
    checksum: str | None = None  # of its bytes. That of a large file is taken later, in the background


class ModelIdentity(Struct, frozen=True):
    """Names one commit of a hub model, or one state of a folder or a GGUF file."""

    name: str  # the hub id, the folder or the file, with the tag of a GGUF model if one was given
    commit: str | None = None  # None for a folder or a file
    files: tuple[Fingerprint, ...] = ()  # of a hub model: none until it is downloaded, and never its tokenizer's
    gguf: str | None = None  # a GGUF model's first file, which holds its config and its tokenizer
    draft: "ModelIdentity | None" = None  # of the model that drafts for this one
    update: "ModelIdentity | None" = None  # of the folder whose weights have replaced this model's
