"""The supervisor actor: starts the ranks, notices one that dies or freezes, and starts them again."""

import asyncio
import logging
from contextlib import closing

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.errors import FilesChangedError, ModelError, TokenloomError, WorkerError
from tokenloom.api.model_info import ModelInfo
from tokenloom.executor.delivery import Delivery
from tokenloom.executor.launch.model_keeper import ModelKeeper
from tokenloom.executor.launch.placement import Ranks
from tokenloom.executor.launch.rank_run import RankRun
from tokenloom.executor.mail import Aftermath, Down, Lost, Up
from tokenloom.messages.commands import Setup
from tokenloom.messages.limits import Limits
from tokenloom.messages.reports import Ready

logger = logging.getLogger("tokenloom")

BACK_OFF_S = 0, 2, 8, 30, 60  # after the first failure in a row, the second, and so on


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
            aftermath = await reply
            if aftermath.has_culprit:
                num_failures = 0
            elif aftermath.has_delivered:
                num_failures = 1
            else:
                num_failures += 1
            if max(1, num_failures) > max_restarts:  # max_restarts=0 allows none, even after a culprit
                return f"{error}, and max_restarts={max_restarts} is spent"
            if not aftermath.was_busy:  # while a culprit is being sought, waiting would only hold other streams up
                await asyncio.sleep(BACK_OFF_S[min(num_failures, len(BACK_OFF_S)) - 1])
            self.num_restarts += 1
        return ""

    async def _run_ranks(self) -> Exception | None:
        """Starts the ranks once, watches them until they fail, stops them, and returns the error.

        It returns None only on a follower in leader mode, whose rank has ended with the leader's.
        """
        try:
            setup = await self.keeper.next_setup()
        except ModelError as error:  # updated weights can no longer be had
            return error
        run, failure = RankRun(setup, self._ranks, self._delivery), None
        try:
            ready = await run.start(self.pids)
            self._note_ready(ready)
            if self._ranks.is_leader:
                device = ready.limits.model.device if self._ranks.shares_process else "cpu"
                self._delivery.tell(Up(run.leader, ready.limits, device))
                await run.watch()
        except (TokenloomError, OSError) as error:
            failure = error
            if self.started.done():
                logger.warning("%s", error)
        finally:
            # A shutdown that comes in the middle of this must not leave processes behind.
            stopping = asyncio.ensure_future(run.stop(is_healthy=failure is None))
            try:
                await asyncio.shield(stopping)
            finally:
                await stopping
        return failure

    def _note_ready(self, ready: Ready) -> None:
        """Notes what the ranks have loaded. After a restart, it raises if they cannot take what the first ones did."""
        self.pids[:] = ready.pids
        self.keeper.note_loaded(ready.limits)
        if not self.started.done():
            self.started.set_result(ready.limits)
            _log_implementation(ready.limits.model, self._setup.config)
        elif ready.limits.model.max_seq_len < self.started.result().model.max_seq_len:
            raise WorkerError("Too little memory is free for the KV cache to hold the longest sequence again")


def _log_implementation(model: ModelInfo, config: ExecutorConfig) -> None:
    """Says that a model runs through transformers. That is a warning, unless the config has asked for it."""
    if model.model_impl == "transformers":
        logger.log(
            logging.INFO if config.model_impl else logging.WARNING,
            "%s runs through transformers' modelling code, so the same bits in any batch are not promised",
            model.name,
        )
