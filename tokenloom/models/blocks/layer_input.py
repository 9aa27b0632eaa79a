"""Gemma 4's per-layer input: an embedding of the token for this layer alone, which the residual gates.

Each layer has its own columns of the one stored table, so a stage holds only those of its layers. Ranks divide them.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tokenloom.kernels.interface import Activation, Norm
from tokenloom.models.blocks.base import (
    EMBEDDINGS,
    Block,
    BlockNames,
    BlockSpec,
    BlockWeights,
    Buffer,
    BuildContext,
    ForwardPass,
    TensorSpec,
)
from tokenloom.models.blocks.uses import NormUse, RowUse, ScaleUse
from tokenloom.models.cache import Cache
from tokenloom.models.matrix import BY_NAME_ONLY, MatrixSpec
from tokenloom.models.split import Axis, Split, whole

MIX = 0.5**0.5  # the weight of each of the input's two parts


@dataclass(frozen=True, kw_only=True)
class LayerInputNames(BlockNames):
    """The names of the modules in a checkpoint. The first three are shared by all layers."""

    table: str
    projection: str  # from the token's ordinary embedding
    projection_norm: str
    gate: str
    out: str


class Buffers(NamedTuple):
    embeddings: Buffer
    projected: Buffer
    layer_input: Buffer
    inner: Buffer


@dataclass(frozen=True, kw_only=True)
class LayerInputSpec(BlockSpec):
    """Describes `out(activation(gate(x)) * input)`, where the input mixes a table's row with a projected embedding."""

    names: LayerInputNames
    size: int
    layer: int
    num_layers: int
    vocab_size: int
    activation: Activation
    eps: float

    def matrices(self, split: Split) -> dict[str, MatrixSpec]:
        names, hidden, inner = self.names, whole(self.hidden_size), split.cut(self.size)
        rows = self._of_all_layers(range(self.size))  # every rank needs all of them for their norm
        return {
            "table": MatrixSpec(
                [(names.table, whole(self.vocab_size))], self._of_all_layers(inner.held), is_table=True
            ),
            "projection": MatrixSpec([(names.projection, rows)], hidden, lora=BY_NAME_ONLY),
            "gate": MatrixSpec([(names.gate, inner)], hidden, activation=self.activation, lora=BY_NAME_ONLY),
            "out": MatrixSpec([(names.out, hidden)], inner, lora=BY_NAME_ONLY),
        }

    def tensors(self, split: Split) -> dict[str, TensorSpec]:
        return {"gains": TensorSpec(self.names.projection_norm, (whole(self.size),))}

    def buffers(self, split: Split) -> list[Buffer]:
        width = len(split.cut(self.size).held)
        return [
            Buffer(EMBEDDINGS, self.hidden_size),
            Buffer("projected_embeddings", self.size),
            Buffer("layer_input", width),
            Buffer("mlp_inner", width),
        ]

    def row_uses(self, split: Split) -> list[RowUse]:
        width = len(split.cut(self.size).held)
        return [NormUse(self.size, self._scaled_eps), NormUse(width, num_updates=1), ScaleUse(width, width)]

    def build(self, weights: BlockWeights, context: BuildContext) -> Block:
        norm = context.rms_norm(weights.tensors["gains"] * MIX, self._scaled_eps)
        return LayerInputBlock(weights, norm, context.split.cut(self.size), Buffers(*self.buffers(context.split)))

    @property
    def _scaled_eps(self) -> float:
        """The epsilon that has the effect of dividing the projection by the root of the hidden size before its norm."""
        return self.eps * self.hidden_size

    def _of_all_layers(self, run: range) -> Axis:
        start = self.layer * self.size
        return Axis(self.num_layers * self.size, range(start + run.start, start + run.stop))


class LayerInputBlock(Block):
    """Makes this layer's input of each token, and gates it."""

    def __init__(self, weights: BlockWeights, norm: Norm, inner: Axis, buffers: Buffers) -> None:
        super().__init__(weights)
        self._norm, self._inner, self._buffers = norm, inner, buffers

    def forward(self, x: Tensor, forward_pass: ForwardPass, cache: Cache) -> Tensor:
        kernels, matrices, (size, held) = forward_pass.kernels, self.weights.matrices, self._inner
        embeddings, projected, layer_input, inner = map(forward_pass.buffer, self._buffers)
        forward_pass.linear(embeddings, matrices["projection"], projected)
        forward_pass.normalize(projected, self._norm, projected)
        table = matrices["table"]
        kernels.embed(forward_pass.batch.tokens, table, range(table.shape[0]), layer_input, MIX * size**0.5)
        kernels.add_norm(projected[None, :, held.start : held.stop], layer_input, None, layer_input)

        forward_pass.linear(x, matrices["gate"], inner)
        kernels.scale(inner, layer_input)
        return inner
