"""Looks into the Hugging Face cache, and downloads into it. Only the functions that say so use the network."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import CachedRepoTreeNotFoundError, HFValidationError, RevisionNotFoundError
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from tokenloom.api.errors import ModelError

ANSWER_TIMEOUT_S = 10


def snapshot(name: str, commit: str) -> Path:
    """Returns the folder in which the cache keeps the files of one commit. It need not exist."""
    return _repository(name) / "snapshots" / commit


def cached_commit(name: str, revision: str | None) -> str | None:
    """Returns the commit that a branch or tag named when it was last downloaded, or None. A commit names itself."""
    commit = revision or constants.DEFAULT_REVISION
    if not REGEX_COMMIT_HASH.fullmatch(commit):
        with suppress(OSError, ValueError):
            commit = (_repository(name) / "refs" / commit).read_text().strip()
    return commit if REGEX_COMMIT_HASH.fullmatch(commit) else None


def cached_snapshots(name: str) -> list[Path]:
    """Returns the folders of all cached commits, the last downloaded first."""
    return sorted(_repository(name).glob("snapshots/*"), key=lambda folder: -folder.stat().st_mtime)


def unnamed_commits(name: str) -> list[str]:
    """Returns the cached commits that no branch or tag names, the last downloaded first."""
    refs = _repository(name) / "refs"
    named = {cached_commit(name, str(ref.relative_to(refs))) for ref in refs.rglob("*")}
    return [folder.name for folder in cached_snapshots(name) if folder.name not in named]


def cached_listing(name: str, commit: str) -> list[str] | None:
    """Returns the names of all the files of a commit, or None if whoever filled the cache did not record them."""
    with suppress(CachedRepoTreeNotFoundError):
        return [file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=commit)]
    return None


def cached_files(name: str, commit: str) -> list[str]:
    """Returns the names of those files of a commit that have been downloaded."""
    folder = snapshot(name, commit)
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def is_known_to_lack(name: str, commit: str, file: str) -> bool:
    """Whether the cache has a note that the hub was asked for this file, and did not have it."""
    return not isinstance(huggingface_hub.try_to_load_from_cache(name, file, revision=commit), str | None)


def is_answering(name: str) -> bool:
    """Asks the hub about a model, once and briefly, and returns whether it has answered."""
    with suppress(ModelError), _asking(name, None, "description"):
        return bool(huggingface_hub.HfApi().model_info(name, timeout=ANSWER_TIMEOUT_S))
    return False


def listing(name: str, revision: str | None) -> list[str]:
    """Asks the hub for the names of a revision's files."""
    with _asking(name, revision, "list of files"):
        return huggingface_hub.HfApi().list_repo_files(name, revision=revision)


def download_one(name: str, revision: str | None, file: str) -> str:
    """Downloads one file from the top of a revision, and returns its commit."""
    with _asking(name, revision, file):
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision)).parent.name


def download(name: str, revision: str | None, patterns: Sequence[str], wanted: str) -> str:
    """Downloads, side by side, the files of a revision that match a pattern, and returns its commit.

    `wanted` is what an error calls them.
    """
    with _asking(name, revision, wanted):
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=list(patterns))).name


def _repository(name: str) -> Path:
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise ModelError(f"File does not exist: {name} is neither a folder nor a hub id") from None
    return Path(constants.HF_HUB_CACHE).expanduser() / repo_folder_name(repo_id=name, repo_type="model")


@contextmanager
def _asking(name: str, revision: str | None, wanted: str) -> Iterator[None]:
    """Turns any failure within into a ModelError that says what the hub did not give, and why."""
    try:
        yield
    except RevisionNotFoundError:
        raise ModelError(f"revision={revision!r}: {name} has no such branch, tag or commit") from None
    except Exception as error:  # the hub's client lets the errors of its HTTP library and of Xet through
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        where = f" at revision={revision!r}" if revision else ""
        raise ModelError(
            f"File does not exist: {name} is not a folder, and the hub did not give its {wanted}{where} ({cause}). "
            "Check the name; a private or gated model needs `hf auth login`."
        ) from None
