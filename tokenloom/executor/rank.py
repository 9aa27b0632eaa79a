"""The main program of a spawned rank: `python -m tokenloom.executor.rank SOCKET OWNER_PID`."""

import gc
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

import psutil
import uvloop

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.errors import TokenloomError
from tokenloom.executor.batcher import Batcher, Runner
from tokenloom.executor.channel import frame, read_blocking
from tokenloom.executor.protocol import Fatal, Hello, Progress, Setup

Load = Callable[[str, ExecutorConfig, Callable[[str], None]], Runner]

OWNER_POLL_S = 0.5


def _load(model: str, config: ExecutorConfig, report: Callable[[str], None]) -> Runner:
    from tokenloom.workers.loading import load_runner  # takes seconds, so it comes after the watchdog has started

    return load_runner(model, config, report)


def _die_with(owner_pid: int) -> None:
    """The socket alone would not do: nobody reads it during a load, and the owner's forks keep it open."""
    with suppress(psutil.NoSuchProcess):
        owner = psutil.Process(owner_pid)
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(OWNER_POLL_S)
    os._exit(1)


def main(load: Load = _load) -> None:
    path, owner_pid = sys.argv[1:]
    threading.Thread(target=_die_with, args=(int(owner_pid),), daemon=True).start()
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    connection.sendall(frame(Hello(0, os.getpid())))
    setup = read_blocking(connection, Setup)
    try:
        runner = load(setup.model, setup.config, lambda text: connection.sendall(frame(Progress(text))))
        gc.freeze()  # a full collection would walk all of torch and transformers in the middle of a stream
        uvloop.run(Batcher(runner, setup.config).run(connection.dup()))
    except Exception as error:
        if not isinstance(error, TokenloomError):
            traceback.print_exc()
        with suppress(OSError):
            connection.sendall(frame(Fatal(type(error).__name__, str(error))))
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
