"""Asynchronous copies between the host and a device.

torch's pinned allocator reuses a buffer only once the copy that was queued on it is done, so the next step cannot
overwrite what this one has yet to read.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """Queues a copy of host values to the device, and returns the tensor that will hold them."""
    host = torch.from_numpy(np.array(values, dtype))
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def download(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Queues copies to the host, and returns a call that waits for them. Nothing may write to these tensors again."""
    if not tensors[0].is_cuda:
        return lambda: list(tensors)
    copies, done = [tensor.to("cpu", non_blocking=True) for tensor in tensors], torch.cuda.Event()
    done.record()

    def wait() -> list[Tensor]:
        done.synchronize()
        return copies

    return wait
