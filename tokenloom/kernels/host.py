"""What the back ends that run on the host have in common."""

import torch
from torch import Tensor

from tokenloom.kernels.host_memory import lazy_zeros
from tokenloom.kernels.interface import Attention, Batch


class HostKernels:
    device, dtype = torch.device("cpu"), torch.float32
    buckets: tuple[int, ...] = ()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return lazy_zeros(shape, dtype)

    def plan(self, batch: Batch, attention: Attention) -> Batch:
        return batch

    def close(self) -> None:
        pass
