"""The weight formats of the CPU kernels: how each is packed, and which operators multiply and read it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tokenloom.kernels.cpu import embedding, linear, quantized
from tokenloom.kernels.cpu.integer_tile import GROUP
from tokenloom.kernels.cpu.jit import Operator
from tokenloom.kernels.formats import BFLOAT16, FLOAT16, FLOAT32, INT8, StoredMatrix, WeightFormat
from tokenloom.kernels.mapped_memory import Allocate


class Support(NamedTuple):
    """How the CPU kernels run one weight format."""

    pack: Callable[[Allocate, StoredMatrix, bool], tuple[Tensor, Tensor | None]]  # returns the weights and their scales
    multiply: Operator
    embed: Operator
    groups: tuple[int, ...] | None = None
    inputs_per_word: int = 0  # if the activations are first rounded to integers: how many fit into 32 bits


FORMATS: dict[WeightFormat, Support] = {
    FLOAT32: Support(linear.pack, linear.linear_float32, embedding.embed_float32),
    FLOAT16: Support(linear.pack, linear.linear_float16, embedding.embed_float16),
    BFLOAT16: Support(linear.pack, linear.linear_bfloat16, embedding.embed_bfloat16),
    INT8: Support(quantized.pack_pairs, quantized.linear_pairs, quantized.embed_pairs, (GROUP,), 2),
    quantized.ROTATED_INT8: Support(quantized.pack_quads, quantized.linear_quads, quantized.embed_quads, (GROUP,), 4),
}
