"""Sends the caller what the scheduler has to tell: the requests' events, the KV cache's, and each step's stats."""

import time

from tokenloom.api.config import ExecutorConfig
from tokenloom.messages.channel import Channel, frame
from tokenloom.messages.reports import Outputs
from tokenloom.scheduler.plan import Plan
from tokenloom.scheduler.scheduler import Scheduler
from tokenloom.workers import stats

MAX_MESSAGE_BYTES = 2**20


class Reporter:
    """Takes the events from a scheduler, and sends them as `Outputs` with the number of their iteration."""

    def __init__(self, channel: Channel, config: ExecutorConfig) -> None:
        self._channel, self._config = channel, config
        self._num_iterations = 0

    def report_starts(self, scheduler: Scheduler) -> None:
        """Sends the events so far if a planned step starts requests, since after a crash the caller must know them."""
        if scheduler.tally.num_started:
            self._channel.send(self._take_outputs(scheduler))

    def report(self, scheduler: Scheduler, plan: Plan | None, started_s: float) -> None:
        """Sends the events so far, with the stats of the step that was just committed, if any.

        A request that ends between steps also counts as an iteration, so that the last stats show the state as it is.
        """
        outputs = self._take_outputs(scheduler)
        if plan or scheduler.tally.num_completed:
            if self._config.iter_stats_max_iterations:
                outputs.stats = stats.iteration_stats(scheduler, plan, outputs.iter, outputs.time_s - started_s)
            if self._config.request_stats_max_iterations:
                outputs.request_stats = stats.request_stats(scheduler, plan, outputs.iter)
            scheduler.reset_tally()
            self._num_iterations += 1
        if outputs.events or outputs.cache_events or outputs.stats or outputs.request_stats:
            self._send_in_parts(outputs)

    def _take_outputs(self, scheduler: Scheduler) -> Outputs:
        cache_events = scheduler.cache.pool.take_events()
        return Outputs(self._num_iterations, time.monotonic(), scheduler.take_events(), cache_events)

    def _send_in_parts(self, outputs: Outputs) -> None:
        """Sends outputs. Large ones go as several messages, so that none holds the caller's event loop for long."""
        data, events = frame(outputs), outputs.events
        if len(data) <= MAX_MESSAGE_BYTES or len(events) < 2:
            self._channel.write(data)
            return
        size = max(1, len(events) * MAX_MESSAGE_BYTES // len(data))
        *parts, outputs.events = (events[start : start + size] for start in range(0, len(events), size))
        for part in parts:
            self._send_in_parts(Outputs(outputs.iter, outputs.time_s, part, []))
        self._send_in_parts(outputs)  # the last part, with the stats and the cache's events
