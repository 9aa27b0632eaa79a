"""Log probs of whole rows, and their best tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.functions import Pointer, await_inputs, own_row
from tokenloom.kernels.cuda.target import launch_options

MAX_BLOCK = 8192
NUM_RANKED_AT_ONCE = 64  # rows: their sort keys take several times the memory of the logits
INF = tl.constexpr(float("inf"))


def log_softmax(logits: Tensor) -> None:
    block = min(triton.next_power_of_2(logits.shape[1]), MAX_BLOCK)
    _log_softmax[(len(logits),)](
        logits, logits.stride(0), logits.shape[1], block, num_warps=max(block // 512, 1), **launch_options()
    )


@triton.jit
def _log_softmax(logits: Pointer, stride: int, size: int, block: tl.constexpr) -> None:
    await_inputs()
    x, i = logits + own_row(0) * stride, tl.arange(0, block)
    peaks, totals = tl.full((block,), -INF, tl.float32), tl.zeros((block,), tl.float32)
    for start in range(0, size, block):
        peaks = tl.maximum(peaks, tl.load(x + start + i, start + i < size, -INF))
    peak = tl.max(peaks)
    for start in range(0, size, block):
        totals += tl.exp(tl.load(x + start + i, start + i < size, -INF) - peak)
    log_total = tl.log(tl.sum(totals))
    tl.debug_barrier()  # a short row is held by several threads, and all must have read it
    for start in range(0, size, block):
        tl.store(x + start + i, tl.load(x + start + i, start + i < size, 0.0) - peak - log_total, start + i < size)


def top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns each row's k best values and their columns. torch breaks ties in any order, so it gets unique keys."""
    k = min(k, values.shape[1])
    columns = torch.cat([_keys(rows).topk(k).indices for rows in values.split(NUM_RANKED_AT_ONCE)])
    return values.gather(1, columns), columns.int()


def _keys(values: Tensor) -> Tensor:
    """Returns int64 keys that sort as the values do, with the lower column larger in a tie."""
    bits, size = (values + 0.0).view(torch.int32), values.shape[1]  # the sum has no negative zero
    in_order = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return in_order.long().mul_(size).sub_(torch.arange(size, device=values.device))
