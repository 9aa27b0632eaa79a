"""CUDA graphs. They share one stream and one memory pool, so what one replay leaves there is gone after the next."""

import gc
from collections.abc import Callable

import torch

# Token counts, to which a step is padded. A larger step keeps the GPU busy without a graph.
BUCKETS = (
    1,
    2,
    4,
    *range(8, 128, 8),
    *(size * eighths // 8 for size in (128, 256, 512, 1024) for eighths in range(8, 16)),
    2048,
)


class Graphs:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Runs `launch` once first, since nothing may be compiled or loaded during a capture."""
        launch()
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        was_collecting = gc.isenabled()
        gc.disable()  # a collection could free another graph, which would spoil this one
        try:
            # In leader mode the program's own threads may be using CUDA meanwhile.
            with torch.cuda.graph(graph, self._pool, torch.cuda.current_stream(), capture_error_mode="thread_local"):
                launch()
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay

    def close(self) -> None:
        """NCCL cannot shut down while a graph holds one of its calls."""
        torch.cuda.current_stream().synchronize()
        for graph in self._graphs:
            graph.reset()
