"""The timers of `tensorrt_llm.profiler`."""

import time

from tokenloom.bindings.upstream.logger import logger

__all__ = ["Timer", "elapsed_time_in_sec", "reset", "start", "stop", "summary"]


class Timer:
    """Adds up, for each tag, the time between its starts and stops."""

    def __init__(self) -> None:
        self._started_s: dict[str, float] = {}
        self._total_s: dict[str, float] = {}

    def start(self, tag: str) -> None:
        self._started_s[tag] = time.perf_counter()

    def stop(self, tag: str) -> float:
        """Returns the seconds since the tag's last start."""
        elapsed_s = time.perf_counter() - self._started_s[tag]
        self._total_s[tag] = self._total_s.get(tag, 0.0) + elapsed_s
        return elapsed_s

    def elapsed_time_in_sec(self, tag: str) -> float | None:
        return self._total_s.get(tag)

    def reset(self, tag: str | None = None) -> None:
        """Forgets one tag, or all."""
        for each in list(self._started_s) if tag is None else [tag]:
            self._started_s.pop(each, None)
            self._total_s.pop(each, None)

    def summary(self) -> None:
        for tag, total_s in self._total_s.items():
            logger.info(f"{tag}: {total_s:.6f} s")


_timer = Timer()
start, stop, reset, summary = _timer.start, _timer.stop, _timer.reset, _timer.summary
elapsed_time_in_sec = _timer.elapsed_time_in_sec
