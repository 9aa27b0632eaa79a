"""One run of the ranks, from their start to their end: it connects them, has them load the model, and pings them."""

import asyncio
import logging
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from tokenloom.api.errors import WorkerError, from_rank
from tokenloom.executor.delivery import Delivery
from tokenloom.executor.launch.placement import Ranks
from tokenloom.executor.launch.progress import ProgressDisplay
from tokenloom.messages.channel import Channel, Closed
from tokenloom.messages.commands import Ping, Setup
from tokenloom.messages.control import ControlDone
from tokenloom.messages.reports import Fatal, Hello, LogitsToEdit, Notice, Outputs, Progress, Ready, Report

logger = logging.getLogger("tokenloom")

PINGS_PER_TIMEOUT = 4
STARTUP_POLL_S = 0.1
MAX_SOCKET_FOLDER = 70  # characters; the whole path must fit in about 100


class RankRun:
    """Holds the connections of one run. Each rank has its own, so the first to break shows which rank died."""

    def __init__(self, setup: Setup, ranks: Ranks, delivery: Delivery) -> None:
        self._setup, self._ranks, self._delivery = setup, ranks, delivery
        self._mailbox = asyncio.Queue[tuple[Channel, Report | Closed]]()
        self._greetings: dict[Channel, Hello] = {}
        self._has_started = self._is_ready = False
        self._num_silent_pings = 0

    async def start(self, pids: list[int]) -> Ready:
        """Starts the ranks, and waits until the model is loaded. It fills `pids` as soon as all have connected."""
        await self._connect()
        in_order = sorted(self._greetings, key=lambda channel: self._greetings[channel].rank)
        self.leader = in_order[0]
        pids[:] = [self._greetings[channel].pid for channel in in_order]
        for channel in in_order:
            channel.send(self._setup)
        with closing(ProgressDisplay()) as display:
            while True:
                channel, message = await self._receive()
                if isinstance(message, Progress):
                    display.show(message)
                elif isinstance(message, Ready) and channel is self.leader:
                    self._is_ready = True
                    return message

    async def watch(self) -> None:
        """Pings rank 0 until a rank dies or stalls, and then raises.

        It counts silent intervals instead of reading a clock, so that a caller who blocks its own loop blames no rank.
        """
        timeout_s = self._setup.config.stall_timeout_s
        while self._num_silent_pings <= PINGS_PER_TIMEOUT:
            self.leader.send(Ping())
            self._num_silent_pings += 1
            await self._read_mail(min(timeout_s, 1e6) / PINGS_PER_TIMEOUT)
            if self._delivery.is_awaiting_load and not self._ranks.has_stopped_rank():
                self._num_silent_pings = 0  # ranks that are reading weights answer no ping
        rank = self._ranks.frozen_rank()
        who = "A rank" if rank is None else f"Rank {rank}"
        raise WorkerError(f"{who} has not answered for stall_timeout_s={timeout_s}")

    async def stop(self, *, is_healthy: bool) -> None:
        for channel in self._greetings:
            channel.close()
        if self._has_started:
            await self._ranks.stop(is_healthy=is_healthy and self._is_ready)

    async def _connect(self) -> None:
        """Starts the ranks, and listens on a new socket until all have connected to it."""
        parent = None if len(tempfile.gettempdir()) <= MAX_SOCKET_FOLDER else "/tmp"
        with tempfile.TemporaryDirectory(prefix="tokenloom-", dir=parent) as folder:  # only its owner can enter
            path = Path(folder) / "ranks"
            server = await asyncio.get_running_loop().create_unix_server(lambda: Channel(Report, self._route), path)
            with closing(server):
                self._ranks.start(path)
                self._has_started = True
                await self._gather_greetings()

    async def _gather_greetings(self) -> None:
        while len(self._greetings) < self._ranks.num_connections:
            has_ended = self._ranks.has_ended()  # asked first, so that a rank's own report of its failure is read
            await self._read_mail(STARTUP_POLL_S)
            if has_ended:
                who = "Rank 0" if self._ranks.is_leader and self._ranks.num_connections == 1 else "A rank"
                raise WorkerError(f"{who} {await self._ranks.cause_of_death()} as it started")

    async def _read_mail(self, duration_s: float) -> None:
        """Reads the ranks' reports for a while, and raises if one has died or failed."""
        deadline = asyncio.get_running_loop().time() + duration_s
        with suppress(TimeoutError):
            while True:
                await self._receive(deadline)

    def _route(self, channel: Channel, message: Report | Closed) -> None:
        """Hands a rank's output straight to delivery, and queues its other reports for `_receive`."""
        self._num_silent_pings = 0
        if isinstance(message, Outputs | LogitsToEdit | ControlDone):
            self._delivery.tell(message)
        elif isinstance(message, Notice):
            logger.warning("%s", message.text)
        elif isinstance(message, Hello):
            self._greetings[channel] = message
            self._ranks.register(message.rank, message.pid)
        elif channel in self._greetings:
            self._mailbox.put_nowait((channel, message))

    async def _receive(self, deadline: float | None = None) -> tuple[Channel, Report]:
        """Returns the next report, or raises a rank's failure. The deadline does not cover finding its cause."""
        async with asyncio.timeout_at(deadline):
            channel, message = await self._mailbox.get()
        rank = self._greetings[channel].rank
        if isinstance(message, Closed):
            raise WorkerError(f"Rank {rank} {await self._ranks.cause_of_death()}")
        if isinstance(message, Fatal):
            raise from_rank(rank, message.kind, message.message)
        return channel, message
