"""Products with a set of matrices in one launch: each row with its expert's, or each head with its own.

The members of a set lie end to end, as one tall matrix. A tile is computed by the code of a plain linear layer.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.fp8 import Inputs
from tokenloom.kernels.cuda.functions import Block, Pointer, await_inputs
from tokenloom.kernels.cuda.linear import constants_of, multiply_tile, operands_of
from tokenloom.kernels.cuda.linear_tiles import Tile
from tokenloom.kernels.cuda.target import launch_options
from tokenloom.kernels.interface import Matrix, MatrixSet


class Groups(NamedTuple):
    """The pairs of a token and one of its experts, by expert. Pair p belongs to token p // top k."""

    counts: Tensor  # [experts]
    pairs: Tensor  # [experts, tokens]: the first `count` of a row are that expert's, in order


def join(members: list[Matrix]) -> MatrixSet:
    """Moves the members into one tensor each for the weights, the scales and the biases."""
    first = members[0]
    shape = len(members), len(first.weights), first.weights.stride(0)  # with the padding of the rows
    weights = first.weights.new_zeros(shape)[..., : first.weights.shape[1]]
    for target, member in zip(weights, members, strict=True):
        target.copy_(member.weights)
    scales, bias = (
        None if getattr(first, name) is None else torch.stack([getattr(member, name) for member in members])
        for name in ("scales", "bias")
    )
    views = [
        replace(member, weights=weights[i], scales=_row(scales, i), bias=_row(bias, i))
        for i, member in enumerate(members)
    ]
    return MatrixSet(views)


def _row(tensor: Tensor | None, i: int) -> Tensor | None:
    return None if tensor is None else tensor[i]


def multiply(inputs: Inputs, matrices: MatrixSet, out: Tensor, tile: Tile, groups: Groups | None) -> None:
    """Multiplies each pair's row by its expert's matrix, or without `groups` each head by its own.

    For experts, `out` has a row for each pair, and x has one for each pair or for each token. The grid is large enough
    for any routing, so the host need not know it.
    """
    x, first, count = inputs.values, matrices.members[0], len(matrices.members)
    num_full = len(out) // tile.height  # each member may have a tile more, which is not full
    num_tiles = num_full + min(count, len(out)) if groups else count * triton.cdiv(len(out), tile.height)
    _multiply_groups[(num_tiles * triton.cdiv(len(first.weights), tile.width),)](
        *operands_of(inputs, first, out),
        *(groups or (None, None)),
        *(groups.pairs.shape[1] if groups else len(x), len(out) // len(x), count, triton.next_power_of_2(count)),
        *(first.shape[0] // (1 + first.gated), first.shape[1], *constants_of(first, tile)),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **launch_options(),
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _multiply_groups(
    x: Pointer,
    x_stride: int,
    x_scales: Pointer,
    x_scales_stride: tl.constexpr,
    weights: Pointer,
    stride: int,
    scales: Pointer,
    scales_stride: int,
    bias: Pointer,
    out: Pointer,
    out_stride: int,
    counts: Pointer,
    pairs: Pointer,
    num_tokens: int,
    pairs_per_row: tl.constexpr,  # of x
    num_members: tl.constexpr,
    member_block: tl.constexpr,
    width: int,  # of one member's result
    depth: int,
    is_depth_even: tl.constexpr,
    layout: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    gate_limit: tl.constexpr,
    gate_slope: tl.constexpr,
    soft_cap: tl.constexpr,
    tile_height: tl.constexpr,
    tile_width: tl.constexpr,
    tile_depth: tl.constexpr,
    tile_stages: tl.constexpr,
    is_transposed: tl.constexpr,
) -> None:
    await_inputs()
    tile_outputs: tl.constexpr = tile_width // 2 if gated else tile_width
    num_columns = tl.cdiv(width, tile_outputs)
    tile, first_column = tl.program_id(0) // num_columns, tl.program_id(0) % num_columns * tile_outputs
    if counts is None:
        member, first, count = tile % num_members, tile // num_members * tile_height, num_tokens
    else:
        member, first, count = _find_tile(counts, tile, num_members, member_block, tile_height)
    if first >= count:
        return

    i = first + tl.arange(0, tile_height)[:, None]
    if counts is None:
        x_row, head = i.to(tl.int64), member
        own_out = out + member * width + x_row * out_stride
    else:
        pair = tl.load(pairs + member * num_tokens + i, i < count, 0)
        x_row, head, own_out = (pair // pairs_per_row).to(tl.int64), 0, out + pair.to(tl.int64) * out_stride
    if x_scales is not None:
        x_scales += x_row * x_scales_stride + head * (x_scales_stride // num_members)
    first_row = member.to(tl.int64) * (2 * width if gated else width)
    if scales is not None:
        scales += first_row * scales_stride
    if bias is not None:
        bias += first_row
    multiply_tile(
        *(x + head * depth + x_row * x_stride, x_scales, own_out, i < count),
        *(weights + first_row * stride, stride, scales, scales_stride, bias),
        *(first_column, width, depth, is_depth_even, layout, activation, gated, gate_limit, gate_slope, soft_cap),
        *(tile_height, tile_width, tile_depth, tile_stages, is_transposed),
    )


@triton.jit
def _find_tile(
    counts: Pointer, tile: Block, num_experts: tl.constexpr, block: tl.constexpr, tile_height: tl.constexpr
) -> tuple[Block, Block, Block]:
    """Returns a tile's expert, where it starts among that expert's pairs, and their number: 0 for a spare tile."""
    expert = tl.arange(0, block)
    count = tl.load(counts + expert, expert < num_experts, 0)
    num_tiles = tl.cdiv(count, tile_height)
    is_before = tl.cumsum(num_tiles) <= tile
    own = tl.sum(is_before.to(tl.int32))
    first = (tile - tl.sum(tl.where(is_before, num_tiles, 0))) * tile_height
    return own, first, tl.sum(tl.where(expert == own, count, 0))
