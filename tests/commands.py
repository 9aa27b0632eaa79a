"""Runs the `tokenloom` command, in a process of its own or in this one."""

import logging
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

from tokenloom.cli import main


def as_command(*arguments, **options):
    command = [Path(sys.executable).with_name("tokenloom"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def in_this_process(monkeypatch, capfd):
    """Returns a function like `as_command` that calls `main` in this process, which has the imports done."""
    logger = logging.getLogger("tokenloom")

    def call(*arguments, cwd="."):
        level = logger.level
        with monkeypatch.context() as patch, chdir(cwd):
            patch.setattr(sys, "argv", ["tokenloom", *map(str, arguments)])
            patch.setattr(logger, "handlers", [])
            try:
                status = main()
            except SystemExit as error:
                status = error.code
            finally:
                logger.setLevel(level)
        return subprocess.CompletedProcess(arguments, status, *capfd.readouterr())

    return call
