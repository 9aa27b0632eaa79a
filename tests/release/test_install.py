"""The package as a stranger has it: in a new environment that holds only what it declares, away from the checkout."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from importlib.metadata import Distribution, distribution, packages_distributions
from pathlib import Path

import pytest
import requests
import sentencepiece
from hatchling.builders.sdist import SdistBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tokenloom as tl
from tokenloom import extras

from gguf_files import write_with_tokenizer
from helpers import DEADLINE_S, DISTILGPT2, wait_until
from mock_hub import NAME, serving_hub
from servers import PROMPT, greedy
from toys import save_tiny_model

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SOURCES = {str(path.relative_to(ROOT)): path for path in (ROOT / "tokenloom").rglob("*.py")}
# Whoever calls the code that imports these has them: torch's builds for GPUs, a trainer with adapters, and DJL.
BROUGHT_BY_OTHERS = {"triton", "peft", "djl_python"}
# These are used by MPI, transformers, uvicorn and the user's training script.
NOT_IMPORTED = {"mpich", "sentencepiece", "httptools", "trl"}


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", *arguments], check=True, timeout=200)


def requirements_of(package, wanted=()):
    """Yields what a package needs with these extras, one of which may name others."""
    for each in map(Requirement, package.requires or ()):
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *wanted)):
            yield from requirements_of(package, each.extras) if each.name == package.name else [each]


def link_requirements(package, site, wanted, seen):
    """Links the installed copies of a package's requirements into `site`, which spares a second download of torch."""
    for each in requirements_of(package, wanted):
        if (key := (each.name, *each.extras)) not in seen:
            seen.add(key)
            needed = distribution(each.name)
            for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(needed.locate_file(top))
            link_requirements(needed, site, each.extras, seen)


class Home:
    """Is a new environment, which has the wheel and what that requires with these extras."""

    def __init__(self, folder, wheel, *wanted):
        venv.create(folder, symlinks=True)
        pip("--python", folder / "bin/python", "install", "--no-deps", "--no-compile", wheel)
        self.folder, (self.site,) = folder, folder.glob("lib/*/site-packages")
        self.package = Distribution.at(next(self.site.glob("tokenloom-*")))
        link_requirements(self.package, self.site, wanted, set())

    def options(self):
        """Returns the options for a process in it."""
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return {"cwd": self.folder, "env": env | {"PATH": str(self.folder / "bin")}, "text": True}

    def run(self, *command):
        return subprocess.run(list(map(str, command)), capture_output=True, timeout=240, **self.options())


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """Returns the folder of the unpacked sdist."""
    folder = tmp_path_factory.mktemp("sdist")
    with tarfile.open(next(SdistBuilder(str(ROOT)).build(directory=str(folder)))) as sdist:
        sdist.extractall(folder, filter="data")
    return folder / f"tokenloom-{tl.__version__}"


@pytest.fixture(scope="module")
def wheel(unpacked, tmp_path_factory):
    pip("wheel", "--no-deps", "--no-build-isolation", "-w", folder := tmp_path_factory.mktemp("wheel"), unpacked)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def home(wheel, tmp_path_factory):
    return Home(tmp_path_factory.mktemp("stranger"), wheel)


@pytest.fixture(scope="module")
def inputs(home):
    """Puts into the home a model, the same as GGUF, a tokenizer that is only SentencePiece's, and OpenAI's batch."""
    save_tiny_model(home.folder / "model")
    (home.folder / "published").mkdir()
    write_with_tokenizer(home.folder / "published/tiny-Q8_0.gguf")
    (folder := home.folder / "pieces").mkdir()
    options = {"model_writer": (model := io.BytesIO()), "vocab_size": 12, "model_type": "bpe", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["a bad cab."]), **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    call = {"custom_id": "1", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 1}}
    (home.folder / "calls.jsonl").write_text(json.dumps(call))
    return home.folder


def command_for(extra):
    return f'pip install "tokenloom[{extra}]"'


def test_what_the_sdist_holds(unpacked):
    names = {str(path.relative_to(unpacked)) for path in unpacked.rglob("*") if path.is_file()}
    assert {*SOURCES, "LICENSE", "README.md", "Makefile", "router/Cargo.lock", "tests/conftest.py"} <= names
    assert not [name for name in names if re.search(r"__pycache__|_cache/|^\.git\b(?!i)|^\.venv|/target/|\.whl", name)]


def test_the_sdist_leaves_out_what_was_saved_in_the_checkout(unpacked, tmp_path):
    save_tiny_model(shutil.copytree(unpacked, tmp_path / "checkout") / "model")
    with tarfile.open(next(SdistBuilder(str(tmp_path / "checkout")).build(directory=str(tmp_path)))) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert "tokenloom/__init__.py" in names and not any(name.startswith("model/") for name in names)


def test_what_the_wheel_holds(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name for name in names if ".dist-info/" not in name} == {*SOURCES, "tokenloom/py.typed"}
    assert any(name.endswith("/licenses/LICENSE") for name in names)


def test_a_git_url_installs_what_the_wheel_does(unpacked, wheel, tmp_path):
    """The repository is made here, so that it has the changes that have not been committed yet."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    git = ["git", f"--git-dir={tmp_path}/repository", f"--work-tree={unpacked}", "-c", "user.name=A"]
    for arguments in ["init"], ["add", "."], ["-c", "user.email=a@b.test", "commit", "--no-gpg-sign", "-m", "All"]:
        subprocess.run([*git, *arguments], cwd=unpacked, env=env, check=True, capture_output=True, timeout=DEADLINE_S)
    options = "--no-deps", "--no-build-isolation", "--no-compile", "--target", (site := tmp_path / "site")
    pip("install", *options, f"git+file://{tmp_path}/repository")
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            assert name.endswith("/RECORD") or (site / name).read_bytes() == archive.read(name), name
    assert (site / "bin/tokenloom").is_file()


def test_the_requirements_are_what_the_source_imports(home):
    statement = re.compile(r"^ *(?:import ([\w.]+)(?: as \w+)?(?:  #.*)?$|from ([\w.]+) import )", re.MULTILINE)
    found = {"".join(x).partition(".")[0] for path in SOURCES.values() for x in statement.findall(path.read_text())}
    owners = packages_distributions() | {"dynamo": ["ai-dynamo"], "google": ["protobuf"]}
    modules = found - {*sys.stdlib_module_names, "tokenloom", *BROUGHT_BY_OTHERS}
    for_users = set(home.package.metadata.get_all("Provides-Extra")) - {"dev"}
    declared = {canonicalize_name(each.name) for each in requirements_of(home.package, for_users)}
    assert {canonicalize_name(owners[module][0]) for module in modules} == declared - NOT_IMPORTED
    assert extras.MODULES.keys() <= for_users


def test_it_generates_with_no_extra_and_writes_nothing_into_its_package(home):
    def files():
        paths = (path for path in home.site.glob("tokenloom/**/*") if path.is_file() and path.suffix != ".pyc")
        return {path: path.stat().st_mtime_ns for path in paths}

    before, done = files(), home.run("tokenloom", "generate", DISTILGPT2, PROMPT, "--max-tokens", "12")
    assert (done.returncode, done.stdout) == (0, greedy() + "\n"), done.stderr
    assert before and files() == before
    assert home.run("tokenloom", "--version").stdout == f"tokenloom {tl.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        ("serve model", "serve"),
        ("serve model --port 0", "http"),
        ("serve model --grpc-port 0", "serve"),
        ("serve model --ipc socket --triton-config config.pbtxt", "serve"),
        ("serve model --dynamo", "dynamo"),
        ("generate model --input calls.jsonl", "http"),
        ("bench model --tp 2", "mpich"),
        ("generate published/tiny-Q8_0.gguf Hello", "gguf"),
    ],
)
def test_a_missing_extra_gets_its_install_command(home, inputs, arguments, extra):
    done = home.run("tokenloom", *arguments.split())
    assert done.returncode == 1 and command_for(extra) in done.stderr.splitlines()[-1], done.stderr
    assert "Traceback" not in done.stderr


WITHOUT_EXTRAS = """
import contextlib, io, json, sys
import tokenloom as tl, tokenloom.bindings.djl, tokenloom.bindings.trl
from tokenloom.cli import main

def error_of(call):
    try:
        call()
    except tl.ModelError as error:
        return str(error)

def command(*arguments):
    sys.argv[1:] = arguments
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        main()
    return output.getvalue()

file, tag = "published/tiny-Q8_0.gguf", sys.argv[1]
print(json.dumps({
    "file": error_of(lambda: tl.LLM(file)),
    "folder": error_of(lambda: tl.Executor("published")),
    "hub tag": error_of(lambda: tl.LLM(tag)),
    "tokenizer": error_of(lambda: tl.LLM("model", tokenizer=file)),
    "tokenizer's hub tag": command("serve", "model", "--ipc", "socket", "--tokenizer", tag),
    "draft model": error_of(lambda: tl.LLM("model", draft_model=file)),
    "check": command("check", file),
    "pieces": error_of(lambda: tl.LLM("model", tokenizer="pieces")),
    "check of a folder": command("check", "model"),
}))
"""


def test_every_way_into_a_format_names_its_extra(home, inputs, tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.commit(inputs / "published")
        done = home.run("python", "-c", WITHOUT_EXTRAS, f"{NAME}:Q8_0")
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    said = json.loads(done.stdout)
    assert "PASSED" in said.pop("check of a folder") and command_for("sentencepiece") in said.pop("pieces")
    assert {way: text for way, text in said.items() if command_for("gguf") not in str(text)} == {}
    assert hub.downloads == []


def test_the_extra_http_serves_all_but_grpc(wheel, inputs, tmp_path):
    home, log = Home(tmp_path / "home", wheel, "http"), tmp_path / "log"
    assert command_for("serve") in home.run("tokenloom", "serve", "model", "--grpc-port", 0).stderr
    command = ["tokenloom", "serve", inputs / "model", "--port", "0"]
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr, **home.options()) as server:
        try:
            url = wait_until(lambda: re.search(r"Serving HTTP on (\S+)", log.read_text()) or server.poll())[1]
            for route in "/v1/completions", "/v2/models/tensorrt_llm_bls/generate":
                body = {"prompt": "a", "text_input": "a", "max_tokens": 2}
                assert requests.post(url + route, json=body, timeout=DEADLINE_S).ok
        finally:
            server.kill()
