"""The batcher actor, in rank 0. It reads its mailbox, then plans, runs and commits a step, over and over."""

import asyncio
import socket
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import Protocol, assert_never

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.errors import TokenloomError, kind_of
from tokenloom.messages.channel import Channel, Closed, frame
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
from tokenloom.messages.reports import LogitsRow, LogitsToEdit, Notice, Outputs, Pong
from tokenloom.messages.step import DraftStep, Guess, Postponed, Step, StepResult
from tokenloom.scheduler.plan import Plan, Tally
from tokenloom.scheduler.scheduler import Scheduler
from tokenloom.scheduler.state import CLOSED
from tokenloom.workers import stats
from tokenloom.workers.preparation import Preparation, Prepared, Preparer

MAX_MESSAGE_BYTES = 2**20


class LaunchedStep(Protocol):
    def wait(self) -> StepResult: ...


class Runner(Preparer, Protocol):
    """What the batcher needs of `ModelRunner`, which documents each call. Naming that class would import torch."""

    def launch(self, step: Step) -> LaunchedStep: ...
    def guess(self, draft_step: DraftStep) -> list[Guess]: ...
    def sample_deferred(self, step: Step, raw: dict[int, bytes], edited: dict[int, bytes]) -> StepResult: ...


class Leader(Protocol):
    """What it needs of rank 0's `ModelHolder`, likewise."""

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
        self._parked: dict[int, tuple[Plan, dict[int, bytes]]] = {}  # by ticket: rows whose logits the caller has
        self._postponed: dict[Future[None], tuple[Plan, Postponed]] = {}  # by the mask that a row waits for
        self._tickets = count()
        self._in_flight = deque[tuple[Plan, LaunchedStep]]()
        self._num_steps = 0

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
            case EditedLogits(ticket, logits):
                plan, raw = self._parked.pop(ticket)
                still_open = {entry: data for entry, data in logits.items() if plan.sequences[entry].row != CLOSED}
                if still_open:
                    result = self._holder.runner.sample_deferred(plan.step, raw, still_open)
                    self._scheduler.accept(plan, result)
                    self._await_masks(plan, result)
            case Future():
                plan, row = self._postponed.pop(message)
                if plan.sequences[row.entry].row != CLOSED:
                    message.result()
                    self._scheduler.accept(plan, row.sample())
            case Control(call_id, request):
                self._channel.send(ControlDone(call_id, self._control(request)))
            case Ping():
                self._channel.send(Pong())

    def _hand_to_scheduler(self, outcome: Job | Failed | None) -> None:
        if isinstance(outcome, Job):
            self._scheduler.add(outcome)
        elif outcome:
            self._scheduler.events.append(outcome)

    def _step(self) -> bool:
        """Launches as many steps as may be in flight, and commits the oldest. Returns whether there was one."""
        started_s = time.monotonic()
        while self._can_launch() and (plan := self._scheduler.schedule(started_s)):
            if self._scheduler.tally.num_started:  # should this step crash, the caller must know who was in it
                self._channel.send(self._take_outputs())
            if plan.draft_step:
                self._run_draft_model(plan)
            self._in_flight.append((plan, self._holder.runner.launch(plan.step)))
        self._drop_unwanted_masks()
        if not self._in_flight:
            self._report(None, started_s)
            return False
        self._commit_oldest(started_s)
        return True

    def _run_draft_model(self, plan: Plan) -> None:
        """Runs the draft steps that complete a plan."""
        started_s = time.monotonic()
        while plan.draft_step:
            self._scheduler.commit_draft(plan, self._holder.runner.guess(plan.draft_step))
        self._scheduler.tally.draft_time_s += time.monotonic() - started_s

    def _can_launch(self) -> bool:
        """Whether another step may be in flight: one for each pipeline stage, or a second where steps overlap."""
        limits = self._holder.limits
        if limits.can_overlap and len(self._in_flight) == 1:
            plan, _ = self._in_flight[0]
            return plan.can_be_overlapped
        return len(self._in_flight) < limits.pp_size

    def _commit_oldest(self, started_s: float) -> None:
        plan, launched = self._in_flight.popleft()
        self._scheduler.commit(plan, result := launched.wait())
        self._report(plan, started_s)
        self._await_masks(plan, result)
        if deferred := {entry: x for entry, x in result.deferred.items() if plan.sequences[entry].row != CLOSED}:
            self._park(plan, deferred)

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
        self._report(None, time.monotonic())  # the caller has its cache events by the time that the call returns
        return None

    def _close(self) -> None:
        for _, launched in self._in_flight:  # the other ranks are waiting to hand these on
            launched.wait()
        for mask in self._postponed:
            mask.cancel()
        self._preparation.close()
        self._holder.close()

    def _park(self, plan: Plan, logits: dict[int, bytes]) -> None:
        """Sends logits to the caller's callbacks. Their rows sit out the steps until `EditedLogits` comes back."""
        ticket = next(self._tickets)
        self._parked[ticket] = plan, logits
        sequences = plan.sequences
        rows = [LogitsRow(i, sequences[i].request.job.id, sequences[i].index, data) for i, data in logits.items()]
        self._channel.send(LogitsToEdit(ticket, rows))

    def _await_masks(self, plan: Plan, result: StepResult) -> None:
        """Lets the rows whose masks are slow sit out the steps. Each mask comes as mail when it is done."""
        if not result.postponed:
            return
        loop = asyncio.get_running_loop()

        def report(mask: Future[None]) -> None:
            with suppress(RuntimeError):  # the loop has closed in the meantime
                loop.call_soon_threadsafe(self._mailbox.put_nowait, mask)

        for row in result.postponed:
            self._postponed[row.mask] = plan, row
            row.mask.add_done_callback(report)

    def _drop_unwanted_masks(self) -> None:
        """Cancels the masks of rows that have ended or been paused, or their work could pile up without bound."""
        for mask, (plan, row) in self._postponed.items():
            if plan.sequences[row.entry].row == CLOSED:
                mask.cancel()

    def _report(self, plan: Plan | None, started_s: float) -> None:
        """Sends the caller the events so far, with the stats of the step that was just committed, if any.

        A request that ends between steps also counts as an iteration, so that the last stats show the state as it is.
        """
        scheduler, outputs = self._scheduler, self._take_outputs()
        if plan or scheduler.tally.num_completed:
            if self._config.iter_stats_max_iterations:
                outputs.stats = stats.iteration_stats(scheduler, plan, outputs.iter, outputs.time_s - started_s)
            if self._config.request_stats_max_iterations:
                outputs.request_stats = stats.request_stats(scheduler, plan, outputs.iter)
            scheduler.tally = Tally()
            self._num_steps += 1
        if outputs.events or outputs.cache_events or outputs.stats or outputs.request_stats:
            self._send_in_parts(outputs)

    def _send_in_parts(self, outputs: Outputs) -> None:
        """Sends outputs. Large ones go as several messages, so that none holds the caller's event loop for long."""
        data, events = frame(outputs), outputs.events
        if len(data) <= MAX_MESSAGE_BYTES or len(events) < 2:
            return self._channel.write(data)
        size = max(1, len(events) * MAX_MESSAGE_BYTES // len(data))
        *first, outputs.events = (events[start : start + size] for start in range(0, len(events), size))
        for part in first:
            self._send_in_parts(Outputs(outputs.iter, outputs.time_s, part, []))
        return self._send_in_parts(outputs)

    def _take_outputs(self) -> Outputs:
        scheduler, pool = self._scheduler, self._scheduler.cache.pool
        outputs = Outputs(self._num_steps, time.monotonic(), scheduler.events, pool.events)
        scheduler.events, pool.events = [], []
        return outputs
