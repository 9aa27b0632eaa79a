"""The wheel, as a stranger has it: in a new environment that holds only what it declares, away from the checkout."""

import os
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from helpers import DISTILGPT2
from servers import PROMPT, greedy

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def link_requirements(package, site, extras=(), seen=None):
    """Links the installed copies of a package's requirements into `site`, which spares a second download of torch."""
    seen = set() if seen is None else seen
    for each in map(Requirement, package.requires or ()):
        is_needed = not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if is_needed and (key := (each.name, *each.extras)) not in seen:
            seen.add(key)
            needed = distribution(each.name)
            for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(needed.locate_file(top))
            link_requirements(needed, site, each.extras, seen)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", folder, ROOT]
    subprocess.run(command, check=True, timeout=200)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def home(wheel, tmp_path_factory):
    venv.create(home := tmp_path_factory.mktemp("stranger"), symlinks=True)
    command = [sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "-q", "--no-deps", wheel]
    subprocess.run(command, check=True, timeout=200)
    (site,) = home.glob("lib/*/site-packages")
    link_requirements(Distribution.at(next(site.glob("tokenloom-*"))), site)
    return home


def tokenloom(home, *arguments):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"PATH": str(home / "bin")}
    return subprocess.run(["tokenloom", *arguments], cwd=home, env=env, capture_output=True, text=True, timeout=240)


def test_what_the_wheel_holds(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    sources = {str(path.relative_to(ROOT)) for path in (ROOT / "tokenloom").rglob("*.py")}
    assert {name for name in names if ".dist-info/" not in name} == sources | {"tokenloom/py.typed"}
    assert any(name.endswith("/licenses/LICENSE") for name in names)


def test_it_generates_with_no_mpi_and_writes_nothing_into_its_package(home):
    def files():
        return {path: path.stat().st_mtime_ns for path in home.glob("lib/*/site-packages/tokenloom/**/*")}

    before, done = files(), tokenloom(home, "generate", DISTILGPT2, PROMPT, "--max-tokens", "12")
    assert (done.returncode, done.stdout) == (0, greedy() + "\n"), done.stderr
    assert before and files() == before
    assert tokenloom(home, "--version").stdout.startswith("tokenloom 0.")


@pytest.mark.parametrize(("arguments", "extra"), [(["serve"], "serve"), (["bench", "--tp", "2"], "mpich")])
def test_a_missing_extra_gets_its_install_command(home, arguments, extra):
    done = tokenloom(home, *arguments, DISTILGPT2)
    assert done.returncode == 1 and f'pip install "tokenloom[{extra}]"' in done.stderr
    assert "Traceback" not in done.stderr
