"""Chooses one commit of a hub model, and brings the files that are needed of it into the cache.

Whatever is whole in the cache is used without asking the hub.
"""

import glob
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from tokenloom.api.errors import ModelError
from tokenloom.storage import hub, layout
from tokenloom.storage.gguf import naming, require_gguf
from tokenloom.storage.reading import read_json

logger = logging.getLogger("tokenloom")

Report = Callable[[str], None]  # tells the user what is being downloaded


def choose_commit(name: str, revision: str | None, report: Report) -> str:
    """Returns the commit to load. Its config is then in the cache, unless it has only GGUF files."""

    def is_whole(commit: str) -> bool:
        return layout.has_checkpoint(hub.snapshot(name, commit)) or bool(cached_gguf(name, commit, None))

    if cached := _cached_choice(name, revision, is_whole):
        return cached
    report(f"Downloading {name}")
    try:
        return hub.download_one(name, revision, layout.CONFIG)
    except ModelError:
        commit = hub.cached_commit(name, revision)
        if not (commit and hub.is_known_to_lack(name, commit, layout.CONFIG) and has_only_gguf(name, commit)):
            raise
        return commit


def choose_gguf_commit(name: str, tag: str, revision: str | None, report: Report) -> str:
    """Returns the commit to load a GGUF model from. Unless it is cached, the model is downloaded to find that out."""
    cached = _cached_choice(name, revision, lambda commit: bool(cached_gguf(name, commit, tag)))
    return cached or _download_gguf(name, revision, hub.listing(name, revision), tag, report)


def has_only_gguf(name: str, commit: str) -> bool:
    """Whether a commit has GGUF models and no other weights, as far as the cache or else the hub tells."""
    with suppress(ModelError):
        return _are_only_gguf(_listing(name, commit))
    return False


def cached_gguf(name: str, commit: str, tag: str | None) -> str | None:
    """Returns the first file of the GGUF model that a tag means, if the cache has all of it, and else None.

    Without a tag that is a repository's only model, which takes the cache's listing of the commit to know.
    """
    listed = hub.cached_listing(name, commit)
    if tag is None and not _are_only_gguf(listed or []):
        return None
    with suppress(ModelError):
        first = naming.choose(name, listed or hub.cached_files(name, commit), tag)
        if all((hub.snapshot(name, commit) / file).is_file() for file in naming.parts_of(first)):
            return first
    return None


def fetch_gguf(name: str, commit: str, tag: str | None, report: Report) -> str:
    """Downloads the files of the GGUF model that a tag means, unless they are cached, and returns the first."""
    if first := cached_gguf(name, commit, tag):
        return first
    listed = _listing(name, commit)
    _download_gguf(name, commit, listed, tag, report)
    return naming.choose(name, listed, tag)


def fetch_checkpoint(name: str, commit: str, report: Report) -> None:
    """Downloads the configs and the weights in one format, unless they are cached. The tokenizer comes along."""
    if layout.has_checkpoint(hub.snapshot(name, commit)):
        if _lacks(name, commit, [layout.GENERATION_CONFIG]):  # without a listing, its absence counts as the model's
            try:
                fetch_files(name, commit, [layout.GENERATION_CONFIG])
            except ModelError:
                logger.warning("The hub did not give the %s of %s, so it is left out", layout.GENERATION_CONFIG, name)
        return
    report(f"Downloading {name}")
    listed = _listing(name, commit)
    if weights := layout.choose_weights(listed):
        if weights.endswith(layout.INDEX):
            fetch_files(name, commit, [weights])
        shards = map(glob.escape, layout.shards_of(hub.snapshot(name, commit), weights))
        hub.download(name, commit, [*shards, layout.GENERATION_CONFIG, *layout.TOKENIZER_FILES], "weights")


def fetch_pooling(name: str, commit: str) -> None:
    """Downloads the files of sentence-transformers that the commit has, unless they are cached.

    transformers fills the cache without them. An encoder would then be pooled in the default way, which may be the
    wrong one, so for that the hub is asked if the cache cannot tell what the commit has.
    """
    folder = hub.snapshot(name, commit)
    has_modules = (folder / layout.MODULES).is_file()
    if hub.cached_listing(name, commit) is None and (has_modules or _is_encoder(folder)):
        with suppress(ModelError):  # a download keeps the listing
            hub.download(name, commit, [layout.CONFIG, *layout.POOLING_SETTINGS], layout.MODULES)
        is_known = has_modules or hub.is_known_to_lack(name, commit, layout.MODULES)
        if not is_known and hub.cached_listing(name, commit) is None:
            raise ModelError(f"The hub did not say whether {name} has a {layout.MODULES}, which decides its pooling")
    listed = hub.cached_listing(name, commit) or []
    try:
        fetch_files(name, commit, layout.matching(listed, layout.POOLING_SETTINGS))
        fetch_files(name, commit, layout.module_files(folder, listed))
    except ModelError:
        if _is_encoder(folder):
            raise
        logger.warning("The hub did not give the files of sentence-transformers that %s has", name)  # it can generate


def fetch_modelopt_config(name: str, commit: str) -> None:
    """Downloads ModelOpt's config, if the commit has one. With cached weights, only the cache's listing can tell."""
    listed = hub.cached_listing(name, commit)
    if listed is None and not layout.has_checkpoint(hub.snapshot(name, commit)):
        listed = hub.listing(name, commit)
    fetch_files(name, commit, layout.matching(listed or [], [layout.MODELOPT_CONFIG]))


def fetch_files(name: str, commit: str, files: Iterable[str]) -> None:
    """Downloads those of these files that the cache lacks."""
    if missing := [file for file in files if not (hub.snapshot(name, commit) / file).is_file()]:
        hub.download(name, commit, [glob.escape(file) for file in missing], missing[0])


def fetch_tokenizer(name: str, revision: str | None) -> str:
    """Downloads the tokenizer's files unless they are cached, and returns their commit.

    It keeps to the commit that the cache has for a branch, so as not to move the branch away from cached weights.
    """
    if (commit := hub.cached_commit(name, revision)) and _has_whole_tokenizer(name, commit):
        return commit
    try:
        return hub.download(name, commit or revision, layout.TOKENIZER_FILES, "tokenizer")
    except ModelError:
        if not (commit and layout.has_vocabulary(hub.snapshot(name, commit))):
            raise
        logger.warning("The hub did not give the tokenizer of %s, so the files of it that are cached are used", name)
        return commit


def _cached_choice(name: str, revision: str | None, is_whole: Callable[[str], bool]) -> str | None:
    """Returns the commit to take from the cache, of those in which it has the whole model, or None to ask the hub."""
    if (cached := hub.cached_commit(name, revision)) and is_whole(cached):
        return cached
    # A program that fetched other files, such as the tokenizer, may have moved the cache's main branch away.
    earlier = [] if revision or not cached else hub.unnamed_commits(name)
    if (whole := next(filter(is_whole, earlier), None)) and not hub.is_answering(name):
        logger.warning("The hub did not give the newest %s, so its cached commit %s is used", name, whole)
        return whole
    return None


def _download_gguf(name: str, revision: str | None, listed: list[str], tag: str | None, report: Report) -> str:
    """Downloads those of the listed files that a tag means, and returns their commit."""
    files = naming.parts_of(naming.choose(name, listed, tag))
    if missing := [file for file in files if file not in listed]:
        raise ModelError(f"File does not exist: {name} has no {missing[0]}")
    require_gguf()  # before gigabytes are downloaded in vain
    report(f"Downloading {name}/{files[0]}")
    return hub.download(name, revision, [glob.escape(file) for file in files], files[0])


def _listing(name: str, commit: str) -> list[str]:
    """Returns the names of a commit's files, from the cache if it has recorded them, and else from the hub."""
    return hub.cached_listing(name, commit) or hub.listing(name, commit)


def _is_encoder(folder: Path) -> bool:
    return layout.is_encoder(read_json(folder / layout.CONFIG))


def _are_only_gguf(files: list[str]) -> bool:
    return bool(naming.models_among(files)) and not layout.choose_weights(files)


def _has_whole_tokenizer(name: str, commit: str) -> bool:
    folder = hub.snapshot(name, commit)
    if hub.cached_listing(name, commit) is not None:
        # transformers leaves out the forms of the vocabulary that it does not need.
        needed = [*layout.TOKENIZER_SETTINGS, "tokenizer.json"]
        return not _lacks(name, commit, needed if layout.has_vocabulary(folder) else layout.TOKENIZER_FILES)
    settings = layout.TOKENIZER_CONFIG
    has_settings = (folder / settings).is_file() or hub.is_known_to_lack(name, commit, settings)
    return has_settings and layout.has_vocabulary(folder)


def _lacks(name: str, commit: str, patterns: Iterable[str]) -> bool:
    """Whether the cache's listing of the commit has a matching file that has not been downloaded."""
    listed = layout.matching(hub.cached_listing(name, commit) or [], list(patterns))
    return not all((hub.snapshot(name, commit) / file).is_file() for file in listed)
