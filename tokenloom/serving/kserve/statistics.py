"""Counts and times each model's calls, in the terms of Triton's statistics extension."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from tokenloom.serving.common.web import Json

PHASES = "compute_input", "compute_infer", "compute_output"
DURATIONS = "success", "fail", "queue", *PHASES, "cache_hit", "cache_miss"


@dataclass
class Duration:
    """Holds how often something has happened, and how long it has taken in all."""

    count: int = 0
    ns: int = 0

    def add(self, ns: int) -> None:
        self.count, self.ns = self.count + 1, self.ns + ns


class PhaseTimer:
    """Divides the time of one call among the phases."""

    def __init__(self) -> None:
        self.batch_size, self.phases_ns = 0, dict.fromkeys(PHASES, 0)
        self.started_ns = self._latest_ns = time.monotonic_ns()

    def end_phase(self, phase: str) -> None:
        """Gives this phase all the time since the last one ended."""
        before_ns, self._latest_ns = self._latest_ns, time.monotonic_ns()
        self.phases_ns[phase] += self._latest_ns - before_ns


class ModelStatistics:
    """Holds one model's totals since the server started."""

    def __init__(self) -> None:
        self._last_inference_ms = self._num_rows = 0
        self._durations = {name: Duration() for name in DURATIONS}
        self._by_batch_size = defaultdict[int, dict[str, Duration]](lambda: {phase: Duration() for phase in PHASES})

    @contextmanager
    def counting(self, timer: PhaseTimer) -> Iterator[None]:
        """Counts one call. It has failed if it raises, or if its client leaves."""
        self._last_inference_ms = time.time_ns() // 10**6
        try:
            yield
        except BaseException:
            self._durations["fail"].add(time.monotonic_ns() - timer.started_ns)
            raise
        self._num_rows += timer.batch_size
        self._durations["success"].add(time.monotonic_ns() - timer.started_ns)
        self._durations["queue"].add(0)  # this is Triton's own queue; a wait in the executor's is in `compute_infer`
        for phase, ns in timer.phases_ns.items():
            self._durations[phase].add(ns)
            self._by_batch_size[timer.batch_size][phase].add(ns)

    def to_json(self) -> Json:
        def to_json(durations: dict[str, Duration]) -> Json:
            return {name: asdict(duration) for name, duration in durations.items()}

        return {
            "last_inference": self._last_inference_ms,
            "inference_count": self._num_rows,
            "execution_count": self._durations["success"].count,
            "inference_stats": to_json(self._durations),
            "batch_stats": [{"batch_size": size} | to_json(x) for size, x in sorted(self._by_batch_size.items())],
        }
