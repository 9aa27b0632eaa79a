"""The table through which a linear kernel finds one matrix's LoRA updates."""

import torch
from torch import Tensor

from tokenloom.kernels.transfer import upload

WIDTH = 4  # words in a slot's entry


class LoraTable:
    """Holds one matrix's LoRA update for each adapter slot.

    Kernels read an update's address from the table when they run. So an empty slot takes no memory, and loading an
    adapter does not invalidate a captured pass.
    """

    def __init__(self, table: Tensor, max_lora_rank: int) -> None:
        # [slots, WIDTH] int64: the LoRA rank (0 for an empty slot), then the addresses of `pack_lora`'s tensors
        self.table, self.max_lora_rank = table, max_lora_rank
        self.held: dict[int, tuple[Tensor, ...]] = {}  # by slot: keeps the tensors at those addresses alive

    def put(self, slot: int, lora_rank: int, packed: tuple[Tensor, ...]) -> None:
        """Fills a slot with the result of `Kernels.pack_lora`. A LoRA rank of 0 empties it."""
        assert lora_rank <= self.max_lora_rank
        row = [lora_rank, *(tensor.data_ptr() for tensor in packed), *[0] * WIDTH][:WIDTH]
        self.table[slot], self.held[slot] = upload(row, self.table.device), packed


def spans_of(is_used: Tensor) -> Tensor:
    """Finds the columns of `up` that each block of outputs uses: [blocks, start | stop] from [blocks, LoRA rank].

    When a matrix joins several modules, such as q, k and v, most of `up` is zeros, which a kernel can then skip.
    """
    flags = is_used.int()
    return torch.stack([flags.argmax(1), flags.shape[1] - flags.flip(1).argmax(1)], 1) * flags.amax(1, True)
