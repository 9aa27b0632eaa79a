"""What `--help` says of defaults, and the form of a server's log."""

import asyncio
import logging
import os
import re

import pytest

from tokenloom.cli.log import logging_to_stderr

# Their default of None stands for no rule: there is simply none.
ABSENT = """--quantization --draft-model --generation-config --input --stop --lora --ipc --allowed-origins
--triton-config --json""".split()  # noqa: SIM905


def test_help_gives_every_default(as_function, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("TOKENLOOM_API_KEY", "sesame")
    commands = re.findall(r"^    (\w+)  ", as_function("--help").stdout, re.MULTILINE)
    assert {"generate", "serve", "run", "check", "bench"} <= set(commands)
    for command in commands:
        text = as_function(command, "--help").stdout
        options = dict(re.findall(r"^  (--[\w-]+)(.*(?:\n {4}.*)?)", text, re.MULTILINE))
        assert "--tp" in options and "sesame" not in text
        for name, meaning in options.items():
            (default,) = re.findall(r"\(default: (.+)\)", meaning)
            assert default != "None" and (default != "none" or name in ABSENT), (command, name)


@pytest.mark.parametrize(("level", "shown"), [("debug", ["DEBUG", "INFO", "WARNING"]), ("warning", ["WARNING"])])
def test_the_level_lets_through_more_of_our_log_and_never_a_librarys(capsys, level, shown):
    with logging_to_stderr(level, is_server=True):
        for each in logging.DEBUG, logging.INFO, logging.WARNING:
            logging.getLogger("tokenloom.calls").log(each, "ours")
        logging.getLogger("uvicorn.error").info("theirs")
    assert [line.split()[1:] for line in capsys.readouterr().err.splitlines()] == [[each, "ours"] for each in shown]


def test_a_pipe_that_nobody_reads_costs_lines_and_holds_nothing_up(monkeypatch):
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb", buffering=0) as pipe, os.fdopen(writer, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", stderr)
        with logging_to_stderr("info", is_server=True):
            for _ in range(1000):
                logging.getLogger("tokenloom").info("a" * 2000)
            num_kept = pipe.read(2**22).count(b"\n")
            logging.getLogger("tokenloom").info("again")
            notice, line = pipe.read(2**22).decode().splitlines()
    assert f"WARNING {1000 - num_kept} lines of the log were dropped" in notice and line.endswith("INFO again")


def test_a_closed_stderr_costs_only_the_log(monkeypatch, caplog):
    monkeypatch.setattr("sys.stderr", None)
    with logging_to_stderr("info", is_server=True):
        logging.getLogger("tokenloom").info("on we go")
    assert caplog.messages == ["on we go"]


def test_the_flag_sets_the_level(as_function):
    loud, quiet = (as_function("generate", "/no/such/model", "hi", *x).stderr for x in ([], ["--log-level", "ERROR"]))
    assert "Starting" in loud and "Starting" not in quiet and "does not exist" in quiet


async def test_an_unexpected_exception_shows_its_frames_and_not_its_message(capsys):
    async def fail(prompt):
        try:
            int(prompt)
        except ValueError as error:
            raise ExceptionGroup(prompt, [KeyError(prompt)]) from error

    prompt = "swordfish"
    with logging_to_stderr("info", is_server=True):
        await asyncio.wait([task := asyncio.create_task(fail(prompt))])
        context = {"message": "Task exception was never retrieved", "exception": task.exception(), "future": task}
        asyncio.get_running_loop().default_exception_handler(context)
    log = capsys.readouterr().err
    assert all(each in log for each in ("never retrieved", "in fail", "ValueError", "KeyError")) and prompt not in log
