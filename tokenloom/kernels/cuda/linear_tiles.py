"""Chooses the tile of a matrix product.

Few rows are bound by memory: a narrow, deep tile gives every multiprocessor work, and fetches far ahead. Many rows are
bound by arithmetic, and take a large one.

A row has the same bits in two tiles if both run the same tensor-core instruction over k in the same order. On Hopper
that takes a left operand of at least 64 rows, so invariant mode has no smaller one.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.cuda.grid_layout import layout_of
from tokenloom.kernels.cuda.target import target
from tokenloom.kernels.interface import Matrix

FEW, SOME, MANY = 16, 64, 512  # rows; the self-check tries a count from each class
MAX_STEPS = 8  # of a grid in one tile; each is compiled on its own
PREFETCHED = 2048  # bytes of each row of weights


class Tile(NamedTuple):
    """The block of a product that one program computes, and how that program is compiled."""

    height: int  # rows of x
    width: int  # rows of the weights
    depth: int
    num_warps: int
    num_stages: int
    is_transposed: bool = False  # the weights are the left operand, which the tensor cores can take from registers
    prefetched: int = 0  # bytes of each row of weights, asked for before the kernel's inputs are ready


Tiles = Callable[[int, int, bool], Tile]  # a format's best tile for (rows of x, rows of the weights, is_invariant)


def tile_for(tiles: Tiles, x: Tensor, matrix: Matrix, out: Tensor, is_invariant: bool) -> Tile:
    """Takes the format's best tile for this product, and fits it to the GPU's registers and shared memory."""
    height, width, layout = len(x), len(matrix.weights), layout_of(matrix)
    if x.dtype == torch.float32:  # no tensor cores: every output is one chain of multiply-adds
        if layout:
            return Tile(16 if height <= SOME else 32, 32, layout.span, 4, 2, is_transposed=True)
        return Tile(16, 32, 32, 4, 3) if height <= SOME else Tile(64, 64, 32, 8, 3)
    tile = tiles(height, width, is_invariant)
    if layout and x.dtype != torch.float8_e4m3fn:
        tile = tile._replace(depth=min(tile.depth, MAX_STEPS * layout.step))
    if out.itemsize > 2 or out.shape[1] % 16:  # wide or single stores need registers that the widest tile lacks
        tile = tile._replace(width=min(tile.width, 128))
    stage_bytes = (tile.height * x.itemsize + tile.width * matrix.weights.itemsize) * tile.depth
    num_stages = min(tile.num_stages, target().shared_bytes // stage_bytes)
    return tile._replace(num_stages=num_stages, prefetched=PREFETCHED if height <= FEW else 0)


def float_tiles(height: int, width: int, is_invariant: bool) -> Tile:
    is_narrow, is_wide = width <= 2048, width > 8192
    if height <= FEW and not is_invariant:
        return Tile(16, 16, 256, 2, 6) if is_narrow else Tile(16, 32, 256, 4, 4)
    if height <= SOME:
        return Tile(64, 128, 64, 4, 4) if is_wide else Tile(64, 16 if is_narrow else 32, 128, 4, 8)
    if height <= MANY:
        return Tile(128, 128, 64, 8, 3) if is_wide else Tile(64, 64, 64, 4, 6)
    return Tile(128, 256, 64, 8, 4)


def int8_tiles(height: int, width: int, is_invariant: bool) -> Tile:
    """Chooses a transposed tile, so that weights are dequantised in registers and go straight to the tensor cores."""
    if height <= FEW:
        is_split_finer = width <= 8192 and not is_invariant
        return Tile(16, 32 if is_split_finer else 64, 256, 4, 4, is_transposed=True)
    if height <= MANY:
        return Tile(64, 64, 64, 4, 6, is_transposed=True)
    return Tile(128, 128, 64, 8, 4, is_transposed=True)


def grid_tiles(height: int, width: int, is_invariant: bool) -> Tile:
    """Chooses a transposed tile that is at least a span deep, or one step of FP8 on the tensor cores."""
    is_wide = width > 8192
    if height <= FEW:
        return Tile(16, 64 if is_wide or is_invariant else 32, 256, 4, 5, is_transposed=True)
    if height <= SOME:
        return Tile(64 if is_wide else 32, 64, 128, 4, 5, is_transposed=True)
    if height <= MANY and not is_wide:
        return Tile(64, 64, 128, 4, 4, is_transposed=True)
    return Tile(128, 128, 128, 8, 4, is_transposed=True)
