"""Takes a rank from connecting to serving, whether it is a spawned process or a thread of a launched program."""

import os
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Protocol, cast

import uvloop

from tokenloom.api.errors import TokenloomError, kind_of
from tokenloom.messages.channel import frame, read_blocking
from tokenloom.messages.commands import Reload, Setup
from tokenloom.messages.limits import Limits
from tokenloom.messages.reports import Fatal, Hello, Notice, Progress, Ready, ReportProgress
from tokenloom.workers.batcher import Batcher, Leader
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.relay import relaying_warnings


class Follower(Protocol):
    """Is what loading gives every rank but rank 0: it runs the steps that rank 0 announces."""

    limits: Limits

    def follow(self) -> None: ...


Load = Callable[[Setup, ProcessGroup, ReportProgress], Leader | Follower]


def load_model(setup: Setup, world: ProcessGroup, report: ReportProgress) -> Leader | Follower:
    """Loads a real model. Tests and benchmarks pass a `Load` of their own in its place."""
    from tokenloom.workers.holder import ModelHolder  # takes seconds, so it waits until the rank has said hello

    return ModelHolder(setup, world, report)


def connect(path: str, rank: int) -> socket.socket:
    """Connects to the supervisor, and tells it which rank and process this is."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    connection.sendall(frame(Hello(rank, os.getpid())))
    return connection


def prepare(connection: socket.socket, world: ProcessGroup, load: Load, *, is_spawned: bool) -> Callable[[], None]:
    """Loads the model, and returns the call that serves. All ranks use rank 0's `Setup`, so they cannot disagree."""
    relaying = relaying_warnings if is_spawned else nullcontext  # a rank on a thread already logs to the caller

    def tell(message: Progress | Notice | Ready) -> None:
        with suppress(OSError):  # a supervisor that has given up must not make this rank leave the others waiting
            connection.sendall(frame(message))

    def lead() -> None:
        batcher = Batcher(cast(Leader, loaded), setup.config)
        with relaying(batcher.tell):
            uvloop.run(batcher.run(connection.dup()))

    setup = world.exchange(read_blocking(connection, Setup | Reload), Setup | Reload)[0]
    with relaying(tell):
        loaded = load(setup, world, lambda *news: None if world.rank else tell(Progress(*news)))
    tell(Ready(loaded.limits, world.exchange(os.getpid(), int)))
    return cast(Follower, loaded).follow if world.rank else lead


def report_failure(connection: socket.socket, error: Exception) -> None:
    """Tells the supervisor why this rank cannot go on. An unexpected error also prints its traceback."""
    if type(error).__module__.startswith("mpi4py"):
        time.sleep(1)  # most likely another rank has died, and the caller should hear of that first
    if not isinstance(error, TokenloomError):
        traceback.print_exception(error)
    with suppress(OSError):
        connection.sendall(frame(Fatal(kind_of(error), str(error))))
