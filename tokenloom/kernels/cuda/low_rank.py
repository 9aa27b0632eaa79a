"""What each row's adapter adds to a linear layer. A program has one row, so its bits do not depend on the others."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.bank import WIDTH, Bank
from tokenloom.kernels.cuda.functions import AS_WRITTEN, Block, Pointer, own_row

ENTRY = tl.constexpr(WIDTH)
RANK_BLOCK, DEPTH_BLOCK, WIDTH_BLOCK = tl.constexpr(16), tl.constexpr(1024), tl.constexpr(256)


def add_low_rank(x: Tensor, slots: Tensor, bank: Bank, sums: Tensor) -> None:
    narrow = x.new_empty((len(x), bank.max_rank), dtype=torch.float32)
    shared = slots, bank.table, narrow, bank.max_rank
    _shrink[len(x), RANK_BLOCK.value](x, x.stride(0), x.shape[1], *shared, **AS_WRITTEN)
    _expand[len(x), triton.cdiv(sums.shape[1], WIDTH_BLOCK.value)](
        sums, sums.stride(0), sums.shape[1], *shared, **AS_WRITTEN
    )


@triton.jit
def _own_update(slots: Pointer, table: Pointer, factor: tl.constexpr) -> tuple[Block, Pointer]:
    """This row's rank, and one of its two factors."""
    slot = tl.load(slots + own_row(0))
    entry = table + tl.maximum(slot, 0) * ENTRY
    rank = tl.where(slot < 0, 0, tl.load(entry).to(tl.int32))
    return rank, tl.load(entry + 1 + factor).to(tl.pointer_type(tl.float32))


@triton.jit
def _shrink(
    x: Pointer, x_stride: int, depth: int, slots: Pointer, table: Pointer, narrow: Pointer, max_rank: int
) -> None:
    rank, down = _own_update(slots, table, 0)  # [rank, depth]
    for r in range(tl.program_id(1), rank, RANK_BLOCK):
        total = tl.zeros((DEPTH_BLOCK,), tl.float32)
        for start in range(0, depth, DEPTH_BLOCK):
            k = start + tl.arange(0, DEPTH_BLOCK)
            inputs = tl.load(x + own_row(0) * x_stride + k, k < depth, 0.0).to(tl.float32)
            total += inputs * tl.load(down + r * depth + k, k < depth, 0.0)
        tl.store(narrow + own_row(0) * max_rank + r, tl.sum(total))


@triton.jit
def _expand(
    sums: Pointer, sums_stride: int, width: int, slots: Pointer, table: Pointer, narrow: Pointer, max_rank: int
) -> None:
    rank, up = _own_update(slots, table, 1)  # [rank, width]
    if rank > 0:
        i = tl.program_id(1) * WIDTH_BLOCK + tl.arange(0, WIDTH_BLOCK)
        total = tl.load(sums + own_row(0) * sums_stride + i, i < width, 0.0).to(tl.float32)
        for start in range(0, rank, RANK_BLOCK):
            r = start + tl.arange(0, RANK_BLOCK)[:, None]
            factors = tl.load(narrow + own_row(0) * max_rank + r, r < rank, 0.0)
            total += tl.sum(factors * tl.load(up + r * width + i[None, :], (r < rank) & (i[None, :] < width), 0.0), 0)
        tl.store(sums + own_row(0) * sums_stride + i, total, i < width)
