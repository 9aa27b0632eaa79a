"""Reads rows of a matrix out as floats: an embedding's for a batch, or int8 weights for a large product."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.functions import Pointer, await_inputs, own_row
from tokenloom.kernels.cuda.target import launch_options
from tokenloom.kernels.interface import Matrix

GROUP = tl.constexpr(64)  # the int8 kernels are compiled for this many inputs to a scale
GROUPS_AT_ONCE = 32


def embed(ids: Tensor | None, table: Matrix, held: range, out: Tensor, scale: float = 1.0) -> None:
    """Writes the table's row for each id to `out`. Without `ids`, row i of `out` gets the row of id i."""
    _embed[len(out), triton.cdiv(out.shape[1], GROUPS_AT_ONCE * GROUP.value)](
        *(ids, held.start, held.stop, table.weights, table.weights.stride(0), table.scales, scale),
        *(out, out.stride(0), out.shape[1], GROUPS_AT_ONCE),
        **launch_options(),
    )


@triton.jit(do_not_specialize=["first", "end"])
def _embed(
    ids: Pointer,
    first: int,
    end: int,
    table: Pointer,
    stride: int,
    scales: Pointer,
    scale: float,
    out: Pointer,
    out_stride: int,
    width: int,
    num_groups: tl.constexpr,
) -> None:
    await_inputs()
    group = tl.program_id(1) * num_groups + tl.arange(0, num_groups)[:, None]
    i = group * GROUP + tl.arange(0, GROUP)[None, :]
    token = own_row(0) if ids is None else tl.load(ids + own_row(0)).to(tl.int64)
    num_read = tl.where((token >= first) & (token < end), width, 0)
    x = tl.load(table + (token - first) * stride + i, i < num_read, 0).to(tl.float32)
    if scales is not None:
        x *= tl.load(scales + (token - first) * (stride // GROUP) + group, group * GROUP < num_read, 0.0)
    tl.store(out + own_row(0) * out_stride + i, x * scale, i < width)
