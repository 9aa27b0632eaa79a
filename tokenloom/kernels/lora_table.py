"""The low-rank updates of one matrix, by adapter slot."""

import torch
from torch import Tensor

from tokenloom.kernels.transfer import upload

WIDTH = 4


class LoraTable:
    """Kernels find an update through the table, so it takes memory only while it is held, and captures stay valid."""

    def __init__(self, table: Tensor, max_rank: int) -> None:
        # [slots, WIDTH] int64: the rank, 0 for none, then the addresses of `pack_lora`'s tensors
        self.table, self.max_rank = table, max_rank
        self.held: dict[int, tuple[Tensor, ...]] = {}

    def put(self, slot: int, rank: int, packed: tuple[Tensor, ...]) -> None:
        assert rank <= self.max_rank
        row = [rank, *(tensor.data_ptr() for tensor in packed), *[0] * WIDTH][:WIDTH]
        self.table[slot], self.held[slot] = upload(row, self.table.device), packed


def spans_of(is_used: Tensor) -> Tensor:
    """Returns the run of ranks that each block of outputs uses, as [blocks, start | stop], from [blocks, ranks].

    In a matrix that is several modules, most of an update's `up` is zeros, which a kernel can then skip.
    """
    flags = is_used.int()
    return torch.stack([flags.argmax(1), flags.shape[1] - flags.flip(1).argmax(1)], 1) * flags.amax(1, True)
