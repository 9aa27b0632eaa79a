"""CUDA graphs. They share one stream and one memory pool, so what one replay leaves there is gone after the next."""

import gc
from collections.abc import Callable
from contextlib import suppress

import torch

from tokenloom.api.errors import summary_of

# Token counts, to which a step is padded. A larger step keeps the GPU busy without a graph.
BUCKETS = (1, 2, 4, *range(8, 128, 8), *range(128, 512, 16), *range(512, 1024, 64), *range(1024, 2049, 128))


class CaptureError(Exception):
    """Raised when a pass that has just run eagerly cannot be captured."""


class Graphs:
    """Captures a rank's graphs, and keeps them until `close`."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._failure: str | None = None

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Records `launch` as a graph, and returns the call that replays it.

        It runs `launch` once first, since nothing may be compiled or loaded during a capture. A failure can leave the
        pool unusable, so after one, every call runs `launch` and then raises `CaptureError`.
        """
        launch()
        if self._failure is None:
            try:
                return self._record(launch)
            except Exception as error:
                first = error.__context__ or error  # ending a failed capture raises a second error
                if isinstance(first, torch.OutOfMemoryError):
                    raise first from None
                self._failure = f"a capture raised {summary_of(first)}"
            self._end_failed_capture()
        raise CaptureError(self._failure)

    def close(self) -> None:
        """Frees the graphs: NCCL cannot shut down while one holds a call of its own."""
        torch.cuda.current_stream().synchronize()
        for graph in self._graphs:
            graph.reset()

    def _end_failed_capture(self) -> None:
        """Takes torch's allocator and default generator out of capture mode. An empty capture resets the generator."""
        with suppress(AttributeError, RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
        with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            torch.zeros(1, device="cuda")

    def _record(self, launch: Callable[[], None]) -> Callable[[], None]:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        was_collecting = gc.isenabled()
        gc.disable()  # a collection could free another graph, which would invalidate this capture
        try:
            # In leader mode the program's own threads may be using CUDA meanwhile.
            with torch.cuda.graph(graph, self._pool, torch.cuda.current_stream(), capture_error_mode="thread_local"):
                launch()
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay
