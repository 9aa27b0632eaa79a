"""The batcher actor, in rank 0: reads its mailbox, then plans, runs and commits a step."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Protocol

from tokenloom.api.config import ExecutorConfig
from tokenloom.messages.channel import Channel, Closed
from tokenloom.messages.commands import Cancel, Command, EditedLogits, Enqueue, Ping
from tokenloom.messages.events import Failed
from tokenloom.messages.job import Job
from tokenloom.messages.reports import LogitsRow, LogitsToEdit, Notice, Outputs, Pong
from tokenloom.messages.step import Step, StepResult
from tokenloom.scheduler.plan import Plan, Tally
from tokenloom.scheduler.scheduler import Scheduler
from tokenloom.scheduler.state import CLOSED
from tokenloom.workers import stats
from tokenloom.workers.preparation import Preparation, Prepared, Preparer


class Runner(Preparer, Protocol):
    def launch(self, step: Step) -> Callable[[], StepResult]: ...
    def sample_deferred(self, step: Step, raw: dict[int, bytes], edited: dict[int, bytes]) -> StepResult: ...
    def close(self) -> None: ...


class Batcher:
    def __init__(self, runner: Runner, config: ExecutorConfig) -> None:
        self._runner, self._config = runner, config
        self._scheduler = Scheduler(config, runner.limits)
        self._mailbox = asyncio.Queue[Command | Prepared | Closed]()
        self._preparation = Preparation(runner, self._mailbox.put_nowait)
        self._channel = Channel(Command, lambda _, message: self._mailbox.put_nowait(message))
        self._parked: dict[int, tuple[Plan, dict[int, bytes]]] = {}  # by ticket: rows whose logits the caller has
        self._tickets = count()
        self._in_flight = deque[tuple[Plan, Callable[[], StepResult]]]()
        self._num_steps = 0

    async def run(self, connection: socket.socket) -> None:
        """Serves until the caller closes the connection."""
        await asyncio.get_running_loop().create_unix_connection(lambda: self._channel, sock=connection)
        while True:
            has_stepped = self._step()
            await self._channel.drain()
            if has_stepped:
                await asyncio.sleep(0)  # lets the loop read the socket
            while not has_stepped or not self._mailbox.empty():
                if isinstance(message := await self._mailbox.get(), Closed):
                    return self._close()
                self._receive(message)
                has_stepped = True

    def tell(self, notice: Notice) -> None:
        """Sends a warning to the caller, from within `run`."""
        self._channel.send(notice)

    def _receive(self, message: Command | Prepared) -> None:
        match message:
            case Enqueue(jobs):
                for job in jobs:
                    self._admit(self._preparation.begin(job))
            case Prepared(request_id):
                self._admit(self._preparation.finish(request_id))
            case Cancel(request_id, sequence_index):
                self._preparation.cancel(request_id, sequence_index)
                self._scheduler.cancel(request_id, sequence_index)
            case EditedLogits(ticket, logits):
                plan, raw = self._parked.pop(ticket)
                still_open = {entry: data for entry, data in logits.items() if plan.sequences[entry].row != CLOSED}
                self._scheduler.accept(plan, self._runner.sample_deferred(plan.step, raw, still_open))
            case Ping():
                self._channel.send(Pong())

    def _admit(self, outcome: Job | Failed | None) -> None:
        if isinstance(outcome, Job):
            self._scheduler.add(outcome)
        elif outcome:
            self._scheduler.events.append(outcome)

    def _step(self) -> bool:
        started_s = time.monotonic()
        while self._has_room() and (plan := self._scheduler.schedule(started_s)):
            if self._scheduler.tally.num_started:  # should this step crash, the caller must know who was in it
                self._channel.send(self._take_outputs())
            self._in_flight.append((plan, self._runner.launch(plan.step)))
        if not self._in_flight:
            self._report(None, started_s)
            return False
        plan, finish = self._in_flight.popleft()
        self._scheduler.commit(plan, result := finish())
        self._report(plan, started_s)
        if result.deferred:
            self._park(plan, result.deferred)
        return True

    def _has_room(self) -> bool:
        """For a step in each pipeline stage, or for one that waits on the device behind the one that is running."""
        limits = self._runner.limits
        if limits.runs_ahead and len(self._in_flight) == 1:
            return not self._in_flight[0][0].must_be_read_first
        return len(self._in_flight) < limits.pp_size

    def _close(self) -> None:
        for _, finish in self._in_flight:  # the other ranks are waiting to hand these on
            finish()
        self._preparation.close()
        self._runner.close()

    def _park(self, plan: Plan, logits: dict[int, bytes]) -> None:
        ticket = next(self._tickets)
        self._parked[ticket] = plan, logits
        sequences = plan.sequences
        rows = [LogitsRow(i, sequences[i].request.job.id, sequences[i].index, data) for i, data in logits.items()]
        self._channel.send(LogitsToEdit(ticket, rows))

    def _report(self, plan: Plan | None, started_s: float) -> None:
        """A request that ends between steps also makes an iteration, so the last stats show the state as it is."""
        scheduler, outputs = self._scheduler, self._take_outputs()
        if plan or scheduler.tally.num_completed:
            if self._config.iter_stats_max_iterations:
                outputs.stats = stats.iteration_stats(scheduler, plan, outputs.iter, outputs.time_s - started_s)
            if self._config.request_stats_max_iterations:
                outputs.request_stats = stats.request_stats(scheduler, plan, outputs.iter)
            scheduler.tally = Tally()
            self._num_steps += 1
        if outputs.events or outputs.cache_events or outputs.stats or outputs.request_stats:
            self._channel.send(outputs)

    def _take_outputs(self) -> Outputs:
        scheduler, pool = self._scheduler, self._scheduler.cache.pool
        outputs = Outputs(self._num_steps, time.monotonic(), scheduler.events, pool.events)
        scheduler.events, pool.events = [], []
        return outputs
