"""The supervisor actor: starts the ranks, notices one that dies or freezes, and starts them again."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from tokenloom.api import errors
from tokenloom.api.errors import TokenloomError, WorkerError
from tokenloom.executor.channel import Channel, Closed
from tokenloom.executor.delivery import Delivery, Down, Lost, Up
from tokenloom.executor.protocol import Fatal, Hello, LogitsToEdit, Outputs, Ping, Progress, Ready, Report, Setup
from tokenloom.executor.spawn import RankProcesses
from tokenloom.workers.step import Limits

logger = logging.getLogger("tokenloom")

PINGS_PER_TIMEOUT = 4
MAX_SOCKET_FOLDER = 70  # characters; the whole path must fit in about 100


class Supervisor:
    def __init__(self, setup: Setup, delivery: Delivery) -> None:
        self._setup, self._delivery = setup, delivery
        self.pids: list[int] = []
        self.started: asyncio.Future[Limits] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Ends when it is cancelled, or when the ranks cannot be kept running. No process is left either way."""
        max_restarts, num_failures = self._setup.config.max_restarts, 0
        while True:
            num_finished = self._delivery.num_finished
            try:
                await self._run_ranks()
            except (TokenloomError, OSError) as error:
                if not self.started.done():
                    return self.started.set_exception(error)
                num_failures = 1 if self._delivery.num_finished > num_finished else num_failures + 1
                if num_failures > max_restarts:
                    return self._delivery.tell(Lost(f"{error}, and max_restarts={max_restarts} is spent"))
                logger.warning("%s; restarting", error)
                self._delivery.tell(Down(str(error)))

    async def _run_ranks(self) -> None:
        async with _Generation(self._setup, self._delivery).running() as generation:
            limits = await generation.until_ready(self.pids)
            self._delivery.tell(Up(generation.leader, limits))
            if not self.started.done():
                self.started.set_result(limits)
            await generation.watch()


class _Generation:
    """One launch of the ranks. Each connects on its own, so the first connection to break names the culprit."""

    def __init__(self, setup: Setup, delivery: Delivery) -> None:
        self._setup, self._delivery = setup, delivery
        self._mailbox = asyncio.Queue[tuple[Channel, Report | Closed]]()
        self._ranks: dict[Channel, Hello] = {}
        self._num_silent_pings = 0

    @asynccontextmanager
    async def running(self) -> AsyncIterator["_Generation"]:
        parent = None if len(tempfile.gettempdir()) <= MAX_SOCKET_FOLDER else "/tmp"
        async with AsyncExitStack() as cleanup:
            self._folder = tempfile.TemporaryDirectory(prefix="tokenloom-", dir=parent)  # only its owner can enter
            path = Path(cleanup.enter_context(self._folder)) / "ranks"
            server = await asyncio.get_running_loop().create_unix_server(lambda: Channel(Report, self._route), path)
            cleanup.callback(server.close)
            cleanup.callback(self._hang_up)
            self._processes = RankProcesses(path)
            cleanup.push_async_callback(self._processes.kill)
            yield self

    async def until_ready(self, pids: list[int]) -> Limits:
        ended = asyncio.ensure_future(self._processes.wait())
        greeting = asyncio.ensure_future(self._mailbox.get())
        try:
            await asyncio.wait([ended, greeting], return_when=asyncio.FIRST_COMPLETED)
            if not greeting.done():
                raise WorkerError(f"Rank 0 {ended.result()} as it started")
        finally:
            ended.cancel()
            greeting.cancel()
        self.leader, hello = greeting.result()
        assert isinstance(hello, Hello)
        self._ranks[self.leader], pids[:] = hello, [hello.pid]
        self._folder.cleanup()
        self.leader.send(self._setup)
        while not isinstance(message := await self._receive(), Ready):
            if isinstance(message, Progress):
                logger.info("%s", message.text)
        return message.limits

    async def watch(self) -> None:
        """Counts silent intervals instead of reading a clock, so a caller that blocks its own loop blames no rank."""
        timeout_s = self._setup.config.stall_timeout_s
        while self._num_silent_pings <= PINGS_PER_TIMEOUT:
            self.leader.send(Ping())
            self._num_silent_pings += 1
            with suppress(TimeoutError):
                async with asyncio.timeout(min(timeout_s, 1e6) / PINGS_PER_TIMEOUT):
                    while True:
                        await self._receive()
        raise WorkerError(f"Rank 0 has not answered for stall_timeout_s={timeout_s}")

    def _hang_up(self) -> None:
        for channel in self._ranks:
            channel.close()

    def _route(self, channel: Channel, message: Report | Closed) -> None:
        self._num_silent_pings = 0
        if isinstance(message, Outputs | LogitsToEdit):
            self._delivery.tell(message)
        else:
            self._mailbox.put_nowait((channel, message))

    async def _receive(self) -> Report:
        channel, message = await self._mailbox.get()
        rank = self._ranks[channel].rank
        if isinstance(message, Closed):
            raise WorkerError(f"Rank {rank} {await self._processes.wait()}")
        if isinstance(message, Fatal):
            if kind := getattr(errors, message.kind, None):
                raise kind(message.message)
            raise WorkerError(f"Rank {rank} raised {message.kind}: {message.message}")
        return message
