"""The weight formats of the CPU kernels: how each is packed, and which operators multiply and read it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tokenloom.kernels.cpu import embedding, grid_layout, grids, linear, quantized, rounding
from tokenloom.kernels.cpu.integer_tile import GROUP
from tokenloom.kernels.cpu.jit import Operator
from tokenloom.kernels.cpu.rounding import Product
from tokenloom.kernels.formats import BFLOAT16, FLOAT16, FLOAT32, INT8, StoredMatrix, WeightFormat
from tokenloom.kernels.grids import GRIDS, Grid
from tokenloom.kernels.interface import Matrix
from tokenloom.kernels.mapped_memory import Allocate


class Support(NamedTuple):
    """How the CPU kernels run one weight format."""

    pack: Callable[[Allocate, StoredMatrix, bool], tuple[Tensor, Tensor | None]]  # returns the weights and their scales
    product: Product
    embed: Operator
    groups: tuple[int, ...] | None = None


FORMATS: dict[WeightFormat, Support] = {
    FLOAT32: Support(linear.pack, Product(linear.linear_float32), embedding.embed_float32),
    FLOAT16: Support(linear.pack, Product(linear.linear_float16), embedding.embed_float16),
    BFLOAT16: Support(linear.pack, Product(linear.linear_bfloat16), embedding.embed_bfloat16),
    INT8: Support(
        quantized.pack_pairs, Product(quantized.linear_pairs, rounding.PAIRS), quantized.embed_pairs, (GROUP,)
    ),
    quantized.ROTATED_INT8: Support(
        quantized.pack_quads, Product(quantized.linear_quads, rounding.QUADS), quantized.embed_quads, (GROUP,)
    ),
    **dict.fromkeys(GRIDS, Support(grid_layout.pack, Product(grids.linear_floats), grids.embed)),
}


def product_of(matrix: Matrix, activation_dtype: str | None) -> Product:
    """Returns a matrix's product. A grid has several, and by default takes integers where its levels allow that."""
    grid, scaling = matrix.format, matrix.scaling
    if isinstance(grid, Grid) and scaling and activation_dtype is None:
        for span in 32, 16:
            if scaling.group % span == 0 and (product := grids.INTEGER_PRODUCTS.get((grid, span))):
                return product
    return FORMATS[matrix.format].product


def layout_of(matrix: Matrix) -> Tensor | None:
    """Returns what the operators must know of a matrix on a grid, or None for any other."""
    if isinstance(matrix.format, Grid) and matrix.scaling:
        return grid_layout.layout_of(matrix.format, matrix.scaling, matrix.shape[1])
    return None
