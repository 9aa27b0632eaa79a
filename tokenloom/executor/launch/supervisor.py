"""The supervisor actor: starts the ranks, notices one that dies or freezes, and starts them again."""

import asyncio
import logging
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.errors import FilesChangedError, ModelError, TokenloomError, WorkerError, from_rank
from tokenloom.api.model_info import ModelInfo
from tokenloom.executor.delivery import Delivery
from tokenloom.executor.launch.model_keeper import ModelKeeper
from tokenloom.executor.launch.placement import Ranks
from tokenloom.executor.launch.progress import ProgressDisplay
from tokenloom.executor.mail import Aftermath, Down, Lost, Up
from tokenloom.messages.channel import Channel, Closed
from tokenloom.messages.commands import Ping, Setup
from tokenloom.messages.control import ControlDone
from tokenloom.messages.limits import Limits
from tokenloom.messages.reports import Fatal, Hello, LogitsToEdit, Notice, Outputs, Progress, Ready, Report

logger = logging.getLogger("tokenloom")

PINGS_PER_TIMEOUT = 4
BACK_OFF_S = 0, 2, 8, 30, 60  # after the first failure in a row, the second, and so on
STARTUP_POLL_S = 0.1
MAX_SOCKET_FOLDER = 70  # characters; the whole path must fit in about 100


class Supervisor:
    """Keeps one executor's ranks running, and tells delivery when they come up, go down or are lost."""

    def __init__(self, setup: Setup, ranks: Ranks, delivery: Delivery) -> None:
        self._setup, self._ranks, self._delivery = setup, ranks, delivery
        self.keeper = ModelKeeper(setup, can_restart=ranks.can_restart)
        self.pids: list[int] = []
        self.num_restarts = 0
        self.started: asyncio.Future[Limits] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Runs the ranks until it is cancelled or has no restarts left.

        However it ends, it leaves no rank running, and no request waiting for one.
        """
        cause = "The executor's supervisor has been cancelled"
        try:
            with closing(self.keeper):
                cause = await self._keep_running()
        except Exception as error:  # our own bug, or no memory
            if not self.started.done():
                raise
            logger.exception("The executor's supervisor failed")
            cause = f"The executor's supervisor failed with {error!r}"
        finally:
            if cause:
                self._delivery.tell(Lost(cause))  # after a shutdown, delivery has ended and does not read this

    async def _keep_running(self) -> str:
        """Starts the ranks again each time that they fail. Returns why it has given up, or "" if it has not.

        The budget counts failures without progress. A delivered token is progress, and so is finding a culprit.
        """
        max_restarts, num_failures = self._setup.config.max_restarts, 0
        while error := await self._run_ranks():
            if not self.started.done():
                self.started.set_exception(error)
                return str(error)
            if isinstance(error, FilesChangedError) or not self._ranks.can_restart:  # trying again cannot help
                return str(error)
            reply: asyncio.Future[Aftermath] = asyncio.get_running_loop().create_future()
            self._delivery.tell(Down(str(error), reply))
            has_delivered, was_busy, has_culprit = await reply
            num_failures = 0 if has_culprit else 1 if has_delivered else num_failures + 1
            if max(1, num_failures) > max_restarts:
                return f"{error}, and max_restarts={max_restarts} is spent"
            if not was_busy:  # while a culprit is being sought, waiting would only hold the other streams up
                await asyncio.sleep(BACK_OFF_S[min(num_failures, len(BACK_OFF_S)) - 1])
            self.num_restarts += 1
        return ""

    async def _run_ranks(self) -> Exception | None:
        """Starts the ranks once, watches them until they fail, stops them, and returns the error.

        It returns None only on a follower in leader mode, whose rank has ended with the leader's.
        """
        try:
            generation, failure = _Generation(await self.keeper.next_setup(), self._ranks, self._delivery), None
        except ModelError as error:  # updated weights can no longer be had
            return error
        try:
            ready = await generation.start(self.pids)
            self.pids[:] = ready.pids
            self.keeper.keep(ready.limits)
            if not self.started.done():
                self.started.set_result(ready.limits)
                _log_implementation(ready.limits.model, self._setup.config)
            elif ready.limits.model.max_seq_len < self.started.result().model.max_seq_len:
                raise WorkerError("Too little memory is free for the KV cache to hold the longest sequence again")
            if self._ranks.is_leader:
                device = ready.limits.model.device if self._ranks.shares_process else "cpu"
                self._delivery.tell(Up(generation.leader, ready.limits, device))
                await generation.watch()
        except (TokenloomError, OSError) as error:
            failure = error
            if self.started.done():
                logger.warning("%s", error)
        finally:
            # A shutdown that comes in the middle of this must not leave processes behind.
            stopping = asyncio.ensure_future(generation.stop(is_healthy=failure is None))
            try:
                await asyncio.shield(stopping)
            finally:
                await stopping
        return failure


def _log_implementation(model: ModelInfo, config: ExecutorConfig) -> None:
    """Says that a model runs through transformers. That is a warning, unless the config has asked for it."""
    if model.model_impl == "transformers":
        logger.log(
            logging.INFO if config.model_impl else logging.WARNING,
            "%s runs through transformers' modelling code, so the same bits in any batch are not promised",
            model.name,
        )


class _Generation:
    """Follows one start of the ranks. Each has its own connection, so the first to break shows which rank died."""

    def __init__(self, setup: Setup, ranks: Ranks, delivery: Delivery) -> None:
        self._setup, self._ranks, self._delivery = setup, ranks, delivery
        self._mailbox = asyncio.Queue[tuple[Channel, Report | Closed]]()
        self._greetings: dict[Channel, Hello] = {}
        self._has_started = self._is_ready = False
        self._num_silent_pings = 0

    async def start(self, pids: list[int]) -> Ready:
        """Starts the ranks, and waits until the model is loaded. It fills `pids` as soon as all have connected."""
        parent = None if len(tempfile.gettempdir()) <= MAX_SOCKET_FOLDER else "/tmp"
        with tempfile.TemporaryDirectory(prefix="tokenloom-", dir=parent) as folder:  # only its owner can enter
            path = Path(folder) / "ranks"
            server = await asyncio.get_running_loop().create_unix_server(lambda: Channel(Report, self._route), path)
            with closing(server):
                self._ranks.start(path)
                self._has_started = True
                await self._gather_greetings()
        in_order = sorted(self._greetings, key=lambda channel: self._greetings[channel].rank)
        self.leader, pids[:] = in_order[0], [self._greetings[channel].pid for channel in in_order]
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
                self._num_silent_pings = 0
        rank = self._ranks.frozen_rank()
        raise WorkerError(
            f"{'A rank' if rank is None else f'Rank {rank}'} has not answered for stall_timeout_s={timeout_s}"
        )

    async def stop(self, *, is_healthy: bool) -> None:
        for channel in self._greetings:
            channel.close()
        if self._has_started:
            await self._ranks.stop(is_healthy=is_healthy and self._is_ready)

    async def _gather_greetings(self) -> None:
        while len(self._greetings) < self._ranks.num_connections:
            has_ended = self._ranks.has_ended()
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
