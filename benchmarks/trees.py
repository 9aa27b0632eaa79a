"""Finds another copy of Tokenloom, by its folder or git revision, and runs Python on it."""

import hashlib
import io
import os
import subprocess
import tarfile
import tempfile
from pathlib import Path

import platformdirs

THIS_TREE = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("TOKENLOOM_CACHE") or platformdirs.user_cache_dir("tokenloom"))


def find_tree(folder_or_revision: str) -> Path:
    """Returns the tree's root. A revision is unpacked once and kept, so that its kernels are compiled once too."""
    if (Path(folder_or_revision) / "tokenloom").is_dir():
        return Path(folder_or_revision).resolve()
    try:
        commit = _git("rev-parse", "--verify", "--quiet", f"{folder_or_revision}^{{commit}}").decode().strip()
    except subprocess.CalledProcessError:
        raise SystemExit(f"{folder_or_revision!r} is neither a folder that holds Tokenloom nor a revision") from None
    if not (root := CACHE / "trees" / commit).exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(fileobj=io.BytesIO(_git("archive", commit))) as archive:
            archive.extractall(unpacked := tempfile.mkdtemp(dir=root.parent), filter="data")
        Path(unpacked).rename(root)
    return root


def environment_for(tree: Path) -> dict[str, str]:
    """Returns an environment in which `import tokenloom` finds `tree`, whichever copy is installed."""
    return os.environ | {"PYTHONPATH": str(tree)}


def digest_of(files: list[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()[:16]


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=THIS_TREE, timeout=60)
