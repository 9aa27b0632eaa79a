"""The manual's examples, run as they stand, on a tiny model where they leave the choice to the reader."""

import ast
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import tokenloom as tl

from commands import as_command
from helpers import DEADLINE_S, SMOL, wait_until
from toys import save_adapters, save_tiny_model

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
COMMAND = re.compile(r"(mpirun -n \d )?(tokenloom|curl|python examples)")


def blocks(language):
    return [
        pytest.param(block, id=f"{path.stem} {i}")
        for path, text in PAGES.items()
        for i, block in enumerate(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))
        if language != "sh" or any(map(COMMAND.match, block.splitlines()))
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_adapters(save_tiny_model(folder := tmp_path_factory.mktemp("model")), folder, 1, rank=2)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize("block", blocks("python"))
async def test_python(block, model, tmp_path):
    if "from tensorrt_llm" in block:
        (tmp_path / "example.py").write_text(f"model = {model!r}\n{block}")
        assert (done := as_command("run", tmp_path / "example.py")).returncode == 0, done.stderr
        return
    given = {"tl": tl, "model": model, "path": tmp_path / "socket", "adapter_folder": f"{model}/adapter-0"}
    code = compile(block.replace(SMOL, model), "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if coroutine := eval(code, given):
        await coroutine


@pytest.mark.slow
@pytest.mark.parametrize("block", blocks("sh"))
def test_commands(block, model, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "prompts.jsonl").write_text(blocks("json")[0].values[0])
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}}
    with ExitStack() as servers:
        for line in filter(COMMAND.match, block.splitlines()):
            command = shlex.split(re.sub(f"MODEL|{SMOL}", model, line), comments=True)
            if command[1] == "serve":
                log = servers.enter_context((tmp_path / "log").open("w"))
                any_ports = [] if "--ipc" in command else ["--port", "0", "--grpc-port", "0"]
                server = servers.enter_context(subprocess.Popen(command + any_ports, stderr=log, **options))
                servers.callback(server.kill)
                address = wait_until(lambda: re.search(r"Serving \w+ on ([^,\s]+)", (tmp_path / "log").read_text()))[1]
                continue
            if command[0] == "curl":
                command = ["curl", "--fail", command[1].replace("localhost:8000", address), *command[2:]]
            done = subprocess.run(command, capture_output=True, text=True, timeout=2 * DEADLINE_S, **options)
            assert done.returncode == 0, done.stderr


def test_every_link_leads_somewhere():
    for path, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / name).resolve() if name else path
            assert target.is_file(), (path.name, name)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings)], anchor
