"""Products of FP8 weights with activations that are rounded to FP8 too, on the tensor cores of sm_89 and later.

A token's inputs are scaled so that the largest is FP8's largest: all of them together, or in groups of 128 if the
weights have scale groups. Either way, the result depends on no other token.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.functions import Block, Bundle, Pointer, await_inputs, own_row, to_fp8
from tokenloom.kernels.cuda.grid_layout import FLOAT_BY_ROW, ROW_ALIGNMENT
from tokenloom.kernels.cuda.target import launch_options
from tokenloom.kernels.cuda.widening import affine, is_below
from tokenloom.kernels.grids import FP8
from tokenloom.kernels.interface import Matrix

# Hopper sums FP8 products in about 14 bits, so after this many the sum moves to a float32.
STEP = tl.constexpr(128)
LARGEST = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
TINY = tl.constexpr(1e-30)
MAX_BLOCK = 16384


class Inputs(NamedTuple):
    """The inputs of a product: activations as they are, or rounded to FP8 and with scales."""

    values: Tensor  # [tokens, width]
    scales: Tensor | None = None  # [tokens, scale groups] float32


def can_multiply(matrix: Matrix) -> bool:
    """Whether the weights can meet FP8 activations. Those in smaller scale groups are widened instead."""
    return matrix.format == FP8 and matrix.scaling is not None and matrix.scaling.group % STEP.value == 0


def round_inputs(x: Tensor, matrix: Matrix) -> Inputs:
    """Rounds x for this matrix. If x has the inputs of several heads, each head's get their own scales."""
    (height, width), depth = x.shape, matrix.shape[1]
    assert matrix.scaling
    is_by_row = matrix.scaling.group >= depth
    num_groups, block = 1 if is_by_row else triton.cdiv(depth, STEP.value), triton.next_power_of_2(depth)
    block = min(max(block, STEP.value), MAX_BLOCK)
    values = x.new_empty((height, width + -width % ROW_ALIGNMENT), dtype=torch.float8_e4m3fn)[:, :width]
    scales = x.new_empty((height, width // depth * num_groups), dtype=torch.float32)
    _round_inputs[height, width // depth](
        *(x, x.stride(0), values, values.stride(0), scales, depth, is_by_row, block),
        num_warps=max(block // 1024, 1),
        **launch_options(),
    )
    return Inputs(values, scales)


@triton.jit
def _round_inputs(
    x: Pointer,
    x_stride: int,
    out: Pointer,
    out_stride: int,
    scales: Pointer,
    depth: tl.constexpr,
    is_by_row: tl.constexpr,
    block: tl.constexpr,
) -> None:
    await_inputs(is_light=True)
    token, head = own_row(0), own_row(1)
    x, out = x + token * x_stride + head * depth, out + token * out_stride + head * depth
    scales += (token * tl.num_programs(1) + head) * (1 if is_by_row else triton.cdiv(depth, STEP))
    group = tl.arange(0, block // STEP)[:, None]
    i = group * STEP + tl.arange(0, STEP)[None, :]
    blocks = (tl.load(x + i, i < depth, 0.0),)
    for start in tl.static_range(block, depth, block):
        blocks += (tl.load(x + start + i, start + i < depth, 0.0),)  # type: ignore[assignment]
    if is_by_row:
        sizes = tl.abs(blocks[0])
        for j in tl.static_range(1, len(blocks)):
            sizes = tl.maximum(sizes, tl.abs(blocks[j]))
        scale = _scale_for(tl.max(sizes))
        tl.store(scales, scale)
    for j in tl.static_range(len(blocks)):
        if not is_by_row:
            scale = _scale_for(tl.max(tl.abs(blocks[j]), 1, keep_dims=True))
            tl.store(scales + j * (block // STEP) + group, scale, j * block + group * STEP < depth)
        rounded = to_fp8(blocks[j].to(tl.float32) * tl.div_rn(1.0, scale))
        tl.store(out + j * block + i, rounded, j * block + i < depth)


@triton.jit
def _scale_for(largest: Block) -> Block:
    return tl.div_rn(tl.maximum(largest.to(tl.float32), TINY), LARGEST)


@triton.jit
def sum_rounded(
    x: Pointer,  # [tile height, 1]: where each row starts
    x_scales: Pointer,  # the same
    is_real: Block,  # the same
    rows: Bundle,  # as for `sum_widened`
    layout: tl.constexpr,
    tile_depth: tl.constexpr,
    num_stages: tl.constexpr,
) -> Block:
    """Returns the sums [tile width, tile height]."""
    codes, _, is_held = rows
    codes, k = codes.to(tl.pointer_type(tl.float8e4nv)), tl.arange(0, STEP)[None, :]
    total = tl.zeros((codes.shape[0], x.shape[0]), tl.float32)
    # A loop that is given its stages fetches all its loads ahead, and not only the factors of its products.
    for start in tl.range(0, layout.depth, tile_depth, num_stages=num_stages):
        for j in tl.static_range(0, tile_depth, STEP):
            is_inside = is_below(start + j + k, layout.depth, tile_depth)
            inputs = tl.trans(tl.load(x + (start + j) + k, is_real & is_inside, 0.0))
            weights = tl.load(codes + (start + j) + k, is_held & is_inside, 0.0)
            if layout.scales.num_inputs:
                own_scales = tl.load(x_scales + tl.minimum(start + j, layout.depth - 1) // STEP, is_real, 0.0)
                factors = affine(rows, start, j, tile_depth, layout)[0] * tl.trans(own_scales)
                total = tl.fma(tl.dot(weights, inputs), factors, total)
            else:
                total = tl.dot(weights, inputs, total, max_num_imprecise_acc=STEP)
    if not layout.scales.num_inputs:
        total *= affine(rows, 0, 0, tile_depth, layout)[0] * tl.trans(tl.load(x_scales, is_real, 0.0))
    return total


def suits_torch(matrix: Matrix, out: Tensor) -> bool:
    """Whether torch's own FP8 product takes this one, in every release that we support."""
    is_aligned = matrix.shape[0] % 16 == 0 and matrix.shape[1] % 16 == 0 and out.data_ptr() % 16 == 0
    return matrix.scaling == FLOAT_BY_ROW and is_aligned and out.dtype == torch.bfloat16 and out.is_contiguous()


def multiply_with_torch(inputs: Inputs, matrix: Matrix, out: Tensor) -> None:
    """Computes the product alone, without an epilogue."""
    assert inputs.scales is not None and matrix.scales is not None
    weights, scales = matrix.weights.view(torch.float8_e4m3fn), matrix.scales.view(torch.float32).view(1, -1)
    torch._scaled_mm(inputs.values, weights.T, inputs.scales, scales, out_dtype=out.dtype, out=out)
