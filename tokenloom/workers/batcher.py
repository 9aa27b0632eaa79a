"""The batcher actor, in rank 0. It reads its mailbox, then plans, runs and commits a step, over and over."""

import asyncio
import socket
import time
from collections import deque
from concurrent.futures import Future
from typing import Protocol, assert_never

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.errors import TokenloomError, kind_of
from tokenloom.messages.channel import Channel, Closed
from tokenloom.messages.commands import Cancel, Command, EditedLogits, Enqueue, Ping
from tokenloom.messages.control import (
    CheckWeights,
    Control,
    ControlDone,
    ControlRequest,
    ResetPrefixCache,
    Sleep,
    WakeUp,
)
from tokenloom.messages.events import Failed
from tokenloom.messages.job import Job
from tokenloom.messages.limits import Limits
from tokenloom.messages.reports import Notice, Pong
from tokenloom.messages.step import DraftStep, Guess, Step, StepResult
from tokenloom.scheduler.plan import Plan
from tokenloom.scheduler.scheduler import Scheduler
from tokenloom.workers.parking import DeferredSampler, LateSamples, Parking
from tokenloom.workers.preparation import Preparation, Prepared, Preparer
from tokenloom.workers.reporter import Reporter


class LaunchedStep(Protocol):
    def wait(self) -> StepResult: ...


class Runner(Preparer, DeferredSampler, Protocol):
    """What the batcher needs of `ModelRunner`, which documents each call. Naming that class would import torch."""

    def launch(self, step: Step) -> LaunchedStep: ...
    def guess(self, draft_step: DraftStep) -> list[Guess]: ...


class Leader(Protocol):
    """What the batcher needs of rank 0's `ModelHolder`, which would import torch too."""

    limits: Limits

    @property
    def runner(self) -> Runner: ...
    def control(self, request: ControlRequest) -> None: ...
    def close(self) -> None: ...


class Batcher:
    """Joins the scheduler, which decides, to the runner, which computes, and to the caller's socket."""

    def __init__(self, holder: Leader, config: ExecutorConfig) -> None:
        self._holder, self._config = holder, config
        self._scheduler = Scheduler(config, holder.limits)
        self._mailbox = asyncio.Queue[Command | Prepared | Future[None] | Closed]()
        self._preparation = Preparation(lambda: holder.runner, holder.limits, self._mailbox.put_nowait)
        self._channel = Channel(Command, lambda _, message: self._mailbox.put_nowait(message))
        self._parking = Parking(lambda: holder.runner, self._channel, self._mailbox.put_nowait)
        self._reporter = Reporter(self._channel, config)
        self._in_flight = deque[tuple[Plan, LaunchedStep]]()

    async def run(self, connection: socket.socket) -> None:
        """Serves until the caller closes the connection. With no step to run, it sleeps until mail comes."""
        await asyncio.get_running_loop().create_unix_connection(lambda: self._channel, sock=connection)
        while True:
            may_have_work = self._step()
            await self._channel.drain()
            if may_have_work:
                await asyncio.sleep(0)  # lets the loop read the socket
            while not may_have_work or not self._mailbox.empty():
                if isinstance(message := await self._mailbox.get(), Closed):
                    return self._close()
                self._receive(message)
                may_have_work = True

    def tell(self, notice: Notice) -> None:
        """Sends a warning to the caller. It may be called only while `run` is running."""
        self._channel.send(notice)

    def _step(self) -> bool:
        """Plans and launches as many steps as may be in flight, and commits the oldest. Returns whether any was."""
        started_s = time.monotonic()
        while self._can_launch() and (plan := self._scheduler.schedule(started_s)):
            self._launch(plan)
        self._parking.cancel_unwanted_masks()
        if not self._in_flight:
            self._reporter.report(self._scheduler, None, started_s)
            return False
        self._commit_oldest(started_s)
        return True

    def _can_launch(self) -> bool:
        """Whether another step may be in flight: one for each pipeline stage, or a second where steps overlap."""
        limits = self._holder.limits
        if limits.can_overlap and len(self._in_flight) == 1:
            plan, _ = self._in_flight[0]
            return plan.can_be_overlapped
        return len(self._in_flight) < limits.pp_size

    def _launch(self, plan: Plan) -> None:
        self._reporter.report_starts(self._scheduler)
        if plan.draft_step:
            self._run_draft_model(plan)
        self._in_flight.append((plan, self._holder.runner.launch(plan.step)))

    def _run_draft_model(self, plan: Plan) -> None:
        """Runs the draft steps that complete a plan."""
        started_s = time.monotonic()
        while plan.draft_step:
            self._scheduler.commit_draft(plan, self._holder.runner.guess(plan.draft_step))
        self._scheduler.tally.draft_time_s += time.monotonic() - started_s

    def _commit_oldest(self, started_s: float) -> None:
        plan, launched = self._in_flight.popleft()
        result = launched.wait()
        self._scheduler.commit(plan, result)
        self._reporter.report(self._scheduler, plan, started_s)
        self._parking.park(plan, result)

    def _receive(self, message: Command | Prepared | Future[None]) -> None:
        match message:
            case Enqueue(jobs):
                for job in jobs:
                    self._hand_to_scheduler(self._preparation.begin(job))
            case Prepared(request_id):
                self._hand_to_scheduler(self._preparation.finish(request_id))
            case Cancel(request_id, sequence_index):
                self._preparation.cancel(request_id, sequence_index)
                self._scheduler.cancel(request_id, sequence_index)
            case EditedLogits():
                self._accept_late(self._parking.sample_edited(message))
            case Future():  # a slow mask is done
                self._accept_late(self._parking.sample_masked(message))
            case Control(call_id, request):
                self._channel.send(ControlDone(call_id, self._control(request)))
            case Ping():
                self._channel.send(Pong())

    def _hand_to_scheduler(self, outcome: Job | Failed | None) -> None:
        if isinstance(outcome, Job):
            self._scheduler.add(outcome)
        elif outcome:
            self._scheduler.events.append(outcome)

    def _accept_late(self, samples: LateSamples | None) -> None:
        if samples:
            self._scheduler.accept(*samples)
            self._parking.park(*samples)  # a row that has waited for its callback may now wait for its mask

    def _control(self, request: ControlRequest) -> tuple[str, str] | None:
        """Carries out a control request with no step in flight, so that every step is wholly before it or after.

        It returns the failure, if the ranks have refused the request.
        """
        while self._in_flight:
            self._commit_oldest(time.monotonic())
        try:
            self._holder.control(request)
        except TokenloomError as error:
            return kind_of(error), str(error)
        match request:
            case ResetPrefixCache() | Sleep():
                self._scheduler.reset_prefix_cache()
            case WakeUp():  # the ranks' rows, block tables and LoRA slots are all new
                self._scheduler = Scheduler(self._config, self._holder.limits)
            case CheckWeights():
                pass
            case _:
                assert_never(request)
        # Now, so that the caller has the cache's events by the time that its call returns.
        self._reporter.report(self._scheduler, None, time.monotonic())
        return None

    def _close(self) -> None:
        for _, launched in self._in_flight:  # the other ranks are waiting to hand these on
            launched.wait()
        self._parking.close()
        self._preparation.close()
        self._holder.close()
