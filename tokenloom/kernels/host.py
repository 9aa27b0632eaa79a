"""What the back ends that run on the host have in common."""

import torch
from torch import Tensor

from tokenloom.kernels.host_memory import lazy_zeros
from tokenloom.kernels.interface import Attention, Batch, Kernels, LayerCache


class HostKernels:
    device, dtype = torch.device("cpu"), torch.float32
    buckets: tuple[int, ...] = ()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return lazy_zeros(shape, dtype)

    def plan(self, batch: Batch, attention: Attention) -> Batch:
        return batch

    def write_and_attend(
        self: Kernels, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor
    ) -> None:
        self.write_kv(qkv, batch, attention, cache)
        self.attend(qkv, batch, attention, cache, out)

    def copy_blocks(self, pool: Tensor, copies: list[tuple[int, int]]) -> None:
        for source, target in copies:
            pool[:, :, target] = pool[:, :, source]

    def close(self) -> None:
        pass
