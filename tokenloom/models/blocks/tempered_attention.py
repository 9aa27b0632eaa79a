"""Ministral 3's attention, which sharpens with the position, so that it does not flatten in a long context."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.kernels.formats import StoredMatrix
from tokenloom.kernels.interface import Attention, Matrix
from tokenloom.models.blocks.attention import AttentionBlock, AttentionSpec
from tokenloom.models.blocks.base import Block, BlockWeights, Buffer, BuildContext, ForwardPass
from tokenloom.models.blocks.uses import PositionLookupUse, RowUse, ScaleUse
from tokenloom.models.split import Split

FACTORS = Buffer("query_factors", 1)


@dataclass(frozen=True, kw_only=True)
class TemperedAttentionSpec(AttentionSpec):
    """Describes attention whose queries are multiplied by `1 + beta * log(1 + position // period)`.

    All such layers of a model have the same beta and period.
    """

    beta: float
    period: int

    def buffers(self, split: Split) -> list[Buffer]:
        return [*super().buffers(split), FACTORS]

    def row_uses(self, split: Split) -> list[RowUse]:
        queries, _ = self.heads.features(split)
        return [PositionLookupUse(FACTORS.width), ScaleUse(len(queries.held), FACTORS.width)]

    def build(self, weights: BlockWeights, context: BuildContext) -> Block:
        def pack_table() -> Matrix:
            # In float64, so that the bits do not depend on the table's length.
            periods = (torch.arange(context.max_seq_len) // self.period).double()
            return context.kernels.pack(StoredMatrix.from_floats((1 + self.beta * periods.log1p()).float()[:, None]))

        table, buffers = context.shared.once(FACTORS, pack_table), self.heads.buffers(context.split)
        return TemperedAttentionBlock(weights, self._attention(weights, context), table, *buffers)


class TemperedAttentionBlock(AttentionBlock):
    """Looks each token's factor up once for all layers, and multiplies its queries by it."""

    def __init__(
        self, weights: BlockWeights, attention: Attention, table: Matrix, qkv: Buffer, attended: Buffer
    ) -> None:
        super().__init__(weights, attention, qkv, attended)
        self._table = table

    def plan(self, forward_pass: ForwardPass) -> None:
        super().plan(forward_pass)
        lookup = forward_pass.batch.positions, self._table, range(self._table.shape[0]), forward_pass.buffer(FACTORS)
        forward_pass.shared.once(TemperedAttentionBlock, lambda: forward_pass.kernels.embed(*lookup))

    def _write_qkv(self, x: Tensor, forward_pass: ForwardPass, qkv: Tensor) -> None:
        super()._write_qkv(x, forward_pass, qkv)
        forward_pass.kernels.scale(qkv[:, : self._attended.width], forward_pass.buffer(FACTORS))
