"""Runs a forward pass for any number of tokens, captured wherever the back end gains by that."""

from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, cast

from tokenloom.kernels.cuda.graphs import CaptureError
from tokenloom.kernels.interface import Kernels

NUM_KEPT = 64  # captures, on a back end that has no buckets and so makes one for each token count


class GraphRunner:
    """Captures `launch(size)` once for each size, and replays it from then on."""

    def __init__(self, kernels: Kernels, launch: Callable[[int], None]) -> None:
        self._kernels, self._launch = kernels, launch
        self._buckets: list[int] = []
        self._replay_of = lru_cache(None if kernels.buckets else NUM_KEPT)(self._capture)
        self.is_eager = False  # captures are neither made nor replayed
        self.has_graphs = False
        self.failure: str | None = None  # of a capture

    def capture_buckets(self, max_num_tokens: int, min_num_tokens: int = 1) -> None:
        """Captures every bucket, the largest first so that the others fit its memory. Inputs must be all padding."""
        self._buckets = sorted({min(size, max_num_tokens) for size in self._kernels.buckets if size >= min_num_tokens})
        if not self.is_eager:
            for size in reversed(self._buckets):
                self._replay_of(size)

    def padded(self, num_tokens: int) -> int:
        """Returns the smallest bucket that holds so many tokens, or that count itself if none does."""
        at = bisect_left(self._buckets, num_tokens)
        return self._buckets[at] if at < len(self._buckets) else num_tokens

    def run(self, size: int) -> None:
        if self.is_eager or (self._kernels.buckets and size not in self._buckets):
            self._launch(size)
        else:
            self._replay_of(size)()

    def close(self) -> None:
        """Drops the captures and the pass. Both refer back to their owners, so only a collection would free them."""
        del self._launch, self._replay_of

    def _capture(self, size: int) -> Callable[[], None]:
        """Returns a call that replays the pass, or that runs it eagerly if the capture fails.

        A failure is only noted, because the other ranks need this one in the trial run of every later capture.
        """
        launch = partial(self._launch, size)
        try:
            replay = self._kernels.capture(launch)
        except CaptureError as error:
            self.failure = self.failure or str(error)
            return launch
        self.has_graphs |= replay is not launch
        return replay


class _Eager:
    """Passes every call on to some kernels, except that a capture just runs the pass each time."""

    buckets: tuple[int, ...] = ()

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        return launch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)


def without_captures(kernels: Kernels) -> Kernels:
    """Returns kernels that capture nothing, for a forward pass that must run anew in each step, at its own size."""
    return cast(Kernels, _Eager(kernels))
