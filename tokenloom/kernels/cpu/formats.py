"""The weight formats of the CPU kernels: how each is packed, and which operators multiply and read it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tokenloom.kernels.cpu import bfloat16, embedding, grid_layout, grids, linear, quantized, rounding
from tokenloom.kernels.cpu.integer_tile import GROUP
from tokenloom.kernels.cpu.jit import Operator
from tokenloom.kernels.cpu.rounding import Product
from tokenloom.kernels.formats import BFLOAT16, FLOAT16, FLOAT32, INT8, StoredMatrix, WeightFormat
from tokenloom.kernels.grids import GRIDS
from tokenloom.kernels.interface import Matrix
from tokenloom.kernels.mapped_memory import Allocate

Packer = Callable[[Allocate, StoredMatrix, bool], tuple[Tensor, Tensor | None]]  # returns the weights and their scales


class Support(NamedTuple):
    """How the CPU kernels run one weight format."""

    pack: Packer
    product: Callable[[Matrix, str | None], Product]  # given `ExecutorConfig.activation_dtype`
    embed: Callable[[Matrix], Operator]
    groups: tuple[int, ...] | None = None


def _fixed(pack: Packer, product: Product, embed: Operator, groups: tuple[int, ...] | None = None) -> Support:
    """Describes a format whose matrices all take the same operators."""
    return Support(pack, lambda *_: product, lambda _: embed, groups)


FORMATS: dict[WeightFormat, Support] = {
    FLOAT32: _fixed(linear.pack, Product(linear.linear_float32), embedding.embed_float32),
    FLOAT16: _fixed(linear.pack, Product(linear.linear_float16), embedding.embed_float16),
    BFLOAT16: _fixed(linear.pack, Product(linear.linear_bfloat16), embedding.embed_bfloat16),
    bfloat16.PAIRED_BFLOAT16: _fixed(
        bfloat16.pack, Product(bfloat16.linear_dots, rounding.BFLOAT16_WORDS), bfloat16.embed_dots
    ),
    INT8: _fixed(
        quantized.pack_pairs, Product(quantized.linear_pairs, rounding.PAIRS), quantized.embed_pairs, (GROUP,)
    ),
    quantized.ROTATED_INT8: _fixed(
        quantized.pack_quads, Product(quantized.linear_quads, rounding.QUADS), quantized.embed_quads, (GROUP,)
    ),
    **dict.fromkeys(GRIDS, Support(grid_layout.pack, grids.product, grids.embed)),
}
