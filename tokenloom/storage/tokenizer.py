"""Loads the tokenizer of exactly one identity. That imports much of transformers, which takes seconds."""

import importlib
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from tokenloom.api.errors import FilesChangedError, ModelError
from tokenloom.extras import require_extra
from tokenloom.messages.identity import ModelIdentity
from tokenloom.storage import fingerprints, hub, layout, snapshots
from tokenloom.storage.gguf import naming, require_gguf
from tokenloom.storage.identity import fetch_missing, folder_of, pin, pin_tokenizer
from tokenloom.storage.reading import read_json

# Held wherever transformers may import more of itself, which two threads must not do at once.
_importing = threading.Lock()


def load_tokenizer(source: ModelIdentity | str, revision: str | None = None) -> Any:
    """Returns transformers' tokenizer for a loaded model, or for a folder, a GGUF file or a hub id's revision."""
    identity = pin_tokenizer(source, revision) if isinstance(source, str) else source
    name = source if isinstance(source, str) else source.name
    if identity is None and naming.split_tag(name)[1] is not None:
        identity = pin(name, revision, lambda _: None)
    if identity is None or (identity.commit and not identity.gguf):
        commit = snapshots.fetch_tokenizer(name, identity.commit if identity else revision)
        return _read(hub.snapshot(name, commit), name)
    folder = folder_of(identity)
    try:
        if identity.gguf:
            return _read_gguf(identity, folder / identity.gguf)
        return _read_unchanged(identity, folder)
    except FilesChangedError as error:
        if identity.update and not identity.gguf:
            with suppress(FilesChangedError):
                return _read_unchanged(identity, Path(identity.update.name, layout.KEPT_TOKENIZER))
        raise FilesChangedError(f"its files have changed since the start: {error}") from None


def import_config_class(name: str) -> None:
    """Imports what a model's tokenizer needs, and what its config does if one is at hand. Each takes seconds."""
    with _importing, suppress(ModelError):
        if naming.find_local(name) or naming.split_tag(name)[1] is not None:
            require_gguf()
            importlib.import_module("tokenloom.storage.gguf.tokenizer")
            return
        importlib.import_module("transformers.models.auto.tokenization_auto")
        folder = Path(name).expanduser()
        for each in [folder] if folder.is_dir() else hub.cached_snapshots(name)[:1]:
            _read_config(each, name)


def _read_unchanged(identity: ModelIdentity, folder: Path) -> Any:
    """Reads the tokenizer from a folder, or raises FilesChangedError unless its files have the identity's bytes."""
    files = [file for file in identity.files if layout.matching([file.name], layout.TOKENIZER_FILES)]
    with fingerprints.unchanged(folder, files, layout.find(folder, layout.TOKENIZER_FILES)):
        return _read(folder, identity.name)


def _read(folder: Path, name: str) -> Any:
    """Reads a tokenizer from a folder. Given a hub id instead, transformers would ask the hub."""
    with _importing:
        config = _read_config(folder, name)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(str(folder), config=config, trust_remote_code=False)
        except Exception:  # without sentencepiece, transformers would ask for tiktoken
            models = layout.find(folder, layout.SENTENCEPIECE_MODELS)
            if models and not (folder / "tokenizer.json").exists():
                require_extra("sentencepiece", f"Its {models[0]}", ModelError)
            raise
    tokenizer.name_or_path = name
    if not tokenizer.chat_template and (path := folder / layout.PROCESSOR_TEMPLATE).is_file():
        tokenizer.chat_template = read_json(path).get("chat_template")
    return tokenizer


def _read_gguf(identity: ModelIdentity, first: Path) -> Any:
    require_gguf()
    fetch_missing(identity)
    # A commit fixes the bytes, and a file that has been downloaded anew may have no checksum to show that.
    files = [file for file in identity.files if file.name == identity.gguf and not identity.commit]
    with fingerprints.unchanged(folder_of(identity), files, []), _importing:
        from tokenloom.storage.gguf.tokenizer import read_tokenizer

        tokenizer = read_tokenizer(first)
    tokenizer.name_or_path = identity.name
    return tokenizer


def _read_config(folder: Path, name: str) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # a tokenizer needs no config, and the ranks say what is wrong with a model's
        return None
    config.name_or_path = name  # transformers mends the tokenizers of some models, which it knows by hub id
    return config
