"""Keeps the stats of the latest steps until a caller takes them."""

from collections import deque
from typing import TypeVar

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.stats import IterationStats, RequestStatsPerIteration
from tokenloom.messages.reports import Outputs

T = TypeVar("T")


class StatsLog:
    """Holds the stats of as many steps as the config allows, and drops the oldest."""

    def __init__(self, config: ExecutorConfig) -> None:
        self.newest: IterationStats | None = None  # even if it has been taken
        self._of_steps = deque[IterationStats](maxlen=_max_len(config.iter_stats_max_iterations))
        self._of_requests = deque[RequestStatsPerIteration](maxlen=_max_len(config.request_stats_max_iterations))

    def add(self, outputs: Outputs) -> None:
        if outputs.stats:
            self._of_steps.append(outputs.stats)
            self.newest = outputs.stats
        if outputs.request_stats:
            self._of_requests.append(outputs.request_stats)

    def take_iteration_stats(self) -> list[IterationStats]:
        return _take_all(self._of_steps)

    def take_request_stats(self) -> list[RequestStatsPerIteration]:
        return _take_all(self._of_requests)


def _max_len(max_iterations: int) -> int | None:
    return None if max_iterations < 0 else max_iterations


def _take_all(buffer: deque[T]) -> list[T]:
    return [buffer.popleft() for _ in range(len(buffer))]
