"""The life of a rank, whether it is a process that was spawned or a thread of a launched program."""

import os
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, cast

import uvloop

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.errors import TokenloomError
from tokenloom.executor.batcher import Batcher, Runner
from tokenloom.executor.channel import frame, read_blocking
from tokenloom.executor.protocol import Fatal, Hello, Progress, Ready, Setup
from tokenloom.workers.step import Limits, Report
from tokenloom.workers.world import World


class Follower(Protocol):
    limits: Limits

    def follow(self) -> None: ...


Load = Callable[[str, ExecutorConfig, World, Report], Runner | Follower]


def load_model(model: str, config: ExecutorConfig, world: World, report: Report) -> Runner | Follower:
    from tokenloom.workers.loading import load_rank  # takes seconds, so it waits until the rank has said hello

    return load_rank(model, config, world, report)


def connect(path: str, rank: int) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    connection.sendall(frame(Hello(rank, os.getpid())))
    return connection


def prepare(connection: socket.socket, world: World, load: Load) -> Callable[[], None]:
    """Loads the model, and returns the call that serves. Rank 0's set-up holds for all, so they cannot disagree."""

    def tell(message: Progress | Ready) -> None:
        with suppress(OSError):  # a supervisor that has given up must not make this rank leave the others waiting
            connection.sendall(frame(message))

    setup = world.exchange(read_blocking(connection, Setup), Setup)[0]
    loaded = load(setup.model, setup.config, world, lambda *news: None if world.rank else tell(Progress(*news)))
    tell(Ready(loaded.limits, world.exchange(os.getpid(), int)))
    if world.rank:
        return cast(Follower, loaded).follow
    return lambda: uvloop.run(Batcher(cast(Runner, loaded), setup.config).run(connection.dup()))


def report_failure(connection: socket.socket, error: Exception) -> None:
    if type(error).__module__.startswith("mpi4py"):
        time.sleep(1)  # most likely another rank has died, and that should be the first news
    if not isinstance(error, TokenloomError):
        traceback.print_exception(error)
    with suppress(OSError):
        connection.sendall(frame(Fatal(type(error).__name__, str(error))))
