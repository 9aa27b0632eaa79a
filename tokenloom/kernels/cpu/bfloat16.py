"""Linear layers and embeddings for bfloat16 activations. One instruction multiplies two inputs, and sums in float32.

Two adjacent bfloat16 inputs make one 32-bit word, in the weights as in the activations. The words are packed and
multiplied just as `linear` does floats.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.kernels.cpu import linear
from tokenloom.kernels.cpu.embedding import Embed, begin_row, row_of
from tokenloom.kernels.cpu.jit import Longs, Operator, arguments, view_as
from tokenloom.kernels.cpu.linear import Linear, multiply_piece
from tokenloom.kernels.cpu.tile import BFLOAT16_DOT, PANEL, PLANES
from tokenloom.kernels.formats import StoredMatrix, WeightFormat
from tokenloom.kernels.mapped_memory import Allocate

PAIRED_BFLOAT16 = WeightFormat("paired bfloat16", torch.bfloat16)


def pack(zeros: Allocate, stored: StoredMatrix, gated: bool) -> tuple[Tensor, None]:
    """Packs floats as words [PLANES, panels, pairs of inputs / PLANES, PANEL]."""
    num_rows, depth = stored.shape
    packed = linear.planes(zeros, (PLANES, -(-num_rows // PANEL), -(-depth // (2 * PLANES)), PANEL), torch.int32)
    for start, slab in linear.panel_slabs(stored, gated):
        words = (
            functional.pad(slab.values[:], (0, depth % 2)).flatten().clone().view(torch.int32).view(slab.shape[0], -1)
        )
        linear.copy_to_planes(linear.by_panel(words, gated).flatten(1, 2).transpose(1, 2), packed[:, start // PANEL :])
    return packed, None


@Operator
def linear_dots(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Linear)
    multiply_piece(a, view_as(a.weights, BFLOAT16_DOT), PANEL, -(-a.depth // 2), piece)


@Operator
def embed_dots(frame: Longs, token: int, _: int) -> None:
    a = arguments(frame, Embed)
    index, out = begin_row(a, token)
    if index < 0:
        return
    (panel, column), halves = divmod(index, PANEL), view_as(a.weights, np.uint16)
    for k in range(a.width):
        bits = halves[2 * (row_of(a, panel, k // 2) * PANEL + column) + k % 2]
        out[k] = np.int32(bits << 16).view(np.float32) * a.scale
