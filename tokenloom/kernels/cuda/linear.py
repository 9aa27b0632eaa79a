"""Linear layers and embeddings, on weights that stay [outputs, inputs]."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels import int8
from tokenloom.kernels.cuda.functions import AS_WRITTEN, Pointer, activate, own_row, tanh
from tokenloom.kernels.interface import Matrix

ROW_BLOCK = 1024
TILE_DEPTH_BYTES = 128
GROUP = tl.constexpr(int8.GROUP)
BAND = tl.constexpr(8)  # rows of tiles that run together, so that the weights they share stay in L2


class Tile(NamedTuple):
    height: int
    width: int
    num_warps: int
    num_stages: int


# Both are at least 64 high and equally deep, so both run the same tensor-core instruction over k in the same order.
# Few rows are bound by memory: the narrow tile gives every multiprocessor work, and fetches far ahead.
NARROW, WIDE = Tile(64, 32, 4, 8), Tile(128, 128, 8, 3)


def multiply_with_cublas(x: Tensor, weights: Tensor, out: Tensor) -> None:
    if out.dtype == x.dtype:
        torch.mm(x, weights.T, out=out)
    else:
        torch.mm(x, weights.T, out_dtype=out.dtype, out=out)


def multiply_in_order(x: Tensor, matrix: Matrix, out: Tensor) -> None:
    """One program sums the whole of k for each output, so a row's bits do not depend on the other rows."""
    tile, (width, stride) = NARROW if len(x) <= WIDE.height else WIDE, matrix.weights.shape
    _multiply[(triton.cdiv(len(x), tile.height) * triton.cdiv(width, tile.width),)](
        *(x, x.stride(0), matrix.weights, stride, matrix.scales, out, out.stride(0), len(x), width, x.shape[1]),
        *(tile.height, tile.width, TILE_DEPTH_BYTES // x.itemsize),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **AS_WRITTEN,
    )


@triton.jit(do_not_specialize=["height"])
def _multiply(
    x: Pointer,
    x_stride: int,
    weights: Pointer,
    stride: int,
    scales: Pointer,
    out: Pointer,
    out_stride: int,
    height: int,
    width: int,
    depth: int,
    tile_height: tl.constexpr,
    tile_width: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    tiles_per_band = BAND * tl.cdiv(width, tile_width)
    first, tile = own_row(0) // tiles_per_band * BAND, own_row(0) % tiles_per_band
    band_height = tl.minimum(BAND, tl.cdiv(height, tile_height) - first)
    rows = ((first + tile % band_height) * tile_height + tl.arange(0, tile_height))[:, None]
    columns = (tile // band_height * tile_width + tl.arange(0, tile_width))[None, :]

    total = tl.zeros((tile_height, tile_width), tl.float32)
    for start in range(0, depth, tile_depth):
        k = start + tl.arange(0, tile_depth)
        left = tl.load(x + rows * x_stride + k[None, :], (rows < height) & (k[None, :] < depth), 0.0)
        right = tl.load(weights + columns * stride + k[:, None], (columns < width) & (k[:, None] < depth), 0)
        if scales is not None:  # a tile is no deeper than a group
            scale = tl.load(scales + columns * (stride // GROUP) + start // GROUP, columns < width, 0.0)
            right = (right.to(tl.float32) * scale).to(left.dtype)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(out + rows * out_stride + columns, total, (rows < height) & (columns < width))


def finish(sums: Tensor, matrix: Matrix, out: Tensor) -> None:
    """Bias, activation, gate and cap. `sums` may be `out`."""
    _finish[len(out), triton.cdiv(out.shape[1], ROW_BLOCK)](
        *(sums, sums.stride(0), matrix.bias, out, out.stride(0), out.shape[1]),
        *(matrix.activation.name, matrix.gated, matrix.soft_cap, ROW_BLOCK),
        **AS_WRITTEN,
    )


@triton.jit
def _finish(
    sums: Pointer,
    sums_stride: int,
    bias: Pointer,
    out: Pointer,
    out_stride: int,
    width: int,
    activation: tl.constexpr,
    gated: tl.constexpr,
    soft_cap: tl.constexpr,
    block: tl.constexpr,
) -> None:
    sums, i = sums + own_row(0) * sums_stride, tl.program_id(1) * block + tl.arange(0, block)
    x = tl.load(sums + i, i < width, 0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + i, i < width, 0.0)
    x = activate(x, activation)
    if gated:
        up = tl.load(sums + width + i, i < width, 0.0).to(tl.float32)
        if bias is not None:
            up += tl.load(bias + width + i, i < width, 0.0)
        x *= up
    if soft_cap != 0:
        x = soft_cap * tanh(x / soft_cap)
    tl.store(out + own_row(0) * out_stride + i, x, i < width)


def embed(ids: Tensor, table: Matrix, held: range, out: Tensor, scale: float) -> None:
    _embed[len(ids), triton.cdiv(out.shape[1], ROW_BLOCK)](
        *(ids, held.start, held.stop, table.weights, table.weights.stride(0), table.scales, scale),
        *(out, out.stride(0), out.shape[1], ROW_BLOCK),
        **AS_WRITTEN,
    )


@triton.jit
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
    block: tl.constexpr,
) -> None:
    i = tl.program_id(1) * block + tl.arange(0, block)
    token = tl.load(ids + own_row(0)).to(tl.int64).broadcast_to(block)
    place, is_held = (token - first) * stride + i, (i < width) & (token >= first) & (token < end)
    x = tl.load(table + place, is_held, 0).to(tl.float32)
    if scales is not None:
        x *= tl.load(scales + place // GROUP, is_held, 0.0)
    tl.store(out + own_row(0) * out_stride + i, x * scale, i < width)
