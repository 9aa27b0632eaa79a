"""Takes our small dependencies along to a GPU machine that has torch and no network.

    python benchmarks/wheels.py gather              # where there is a network: fills wheels/
    python benchmarks/wheels.py run pytest -m gpu   # there: runs a command with them, and installs nothing

This file needs only the standard library.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "wheels"
# What an image with torch, transformers, Numba, mpi4py, uvloop and pytest is likely to lack. None needs another.
# gguf stays behind, since only a GGUF file imports it.
PACKAGES = [
    "cachetools",
    "llguidance>=1.9",
    "mpich>=5",
    "msgspec>=0.20",
    "platformdirs",
    "psutil",
    "pytest-timeout",
    "sortedcontainers",
]
# pip matches each of these exactly, and would quietly take an older release that has one of the others.
PLATFORMS = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 32))]


def gather(folder: Path, python: str, machine: str) -> None:
    """Replaces the folder's wheels, since two versions of one would overwrite each other."""
    options = ["--no-deps", "--only-binary=:all:", f"--python-version={python}"]
    options += [f"--platform={platform}_{machine}" for platform in PLATFORMS]
    with tempfile.TemporaryDirectory() as fresh:
        subprocess.run([sys.executable, "-m", "pip", "download", *options, "--dest", fresh, *PACKAGES], check=True)
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob("*.whl"):
            old.unlink()
        for wheel in Path(fresh).iterdir():
            (folder / wheel.name).write_bytes(wheel.read_bytes())


@contextmanager
def unpacked(folder: Path) -> Iterator[dict[str, str]]:
    """Yields an environment in which Python finds this checkout, and the folder's wheels if it has any."""
    with tempfile.TemporaryDirectory(prefix="tokenloom-wheels-") as site:
        for wheel in folder.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        env = dict(os.environ)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), site, env.get("PYTHONPATH")]))
        # MPICH's programs and library are the wheel's data, which `pip install --target` would drop.
        for prefix in Path(site).glob("mpich-*.data/data"):
            for program in (prefix / "bin").iterdir():
                program.chmod(0o755)
            env["PATH"] = os.pathsep.join([str(prefix / "bin"), env["PATH"]])
            env["MPI4PY_LIBMPI"] = str(next((prefix / "lib").glob("libmpi.so.*")))
        yield env


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=FOLDER, help="(default: wheels/ in the checkout)")
    actions = parser.add_subparsers(dest="action", required=True)
    gathering = actions.add_parser("gather", help="download the wheels")
    gathering.add_argument("--python", default="3.12", help="the other machine's version (default: %(default)s)")
    gathering.add_argument("--machine", default="x86_64", help="its processor (default: %(default)s)")
    actions.add_parser("run", help="run a command with them").add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if args.action == "gather":
        gather(args.folder, args.python, args.machine)
        return 0
    if not args.command:
        parser.error("run needs a command")
    if not any(args.folder.glob("*.whl")):
        parser.error(f"{args.folder} has no wheels: run `gather` where there is a network")
    with unpacked(args.folder) as env:
        return subprocess.run(args.command, env=env).returncode


if __name__ == "__main__":
    sys.exit(main())
