"""Qwen 3.5's attention, whose result is multiplied by a gate that the queries' module computes too."""

from dataclasses import dataclass

from torch import Tensor

from tokenloom.kernels.interface import Activation, Attention
from tokenloom.models.blocks.attention import AttentionBlock, AttentionSpec
from tokenloom.models.blocks.base import Block, BlockWeights, Buffer, BuildContext, ForwardPass
from tokenloom.models.blocks.uses import RowUse, ScaleUse
from tokenloom.models.cache import Cache
from tokenloom.models.matrix import BY_NAME_ONLY, MatrixSpec
from tokenloom.models.split import Split, interleaved, whole


@dataclass(frozen=True, kw_only=True)
class GatedAttentionSpec(AttentionSpec):
    """Describes attention in whose queries' module each head's query is followed by the logits of its gate."""

    def matrices(self, split: Split) -> dict[str, MatrixSpec]:
        (query_module, *others), hidden = self.names.qkv, whole(self.hidden_size)
        (heads, _), (_, keys) = self.heads.cut(split), self.heads.features(split)
        queries, gates = ([(query_module, run) for run in runs] for runs in interleaved(heads, [self.heads.size] * 2))
        qkv = queries + [(module, keys) for module in others]
        return super().matrices(split) | {
            "qkv": MatrixSpec(qkv, hidden, self.has_qkv_bias, lora=BY_NAME_ONLY, num_values=len(keys.held)),
            "gate": MatrixSpec(gates, hidden, self.has_qkv_bias, Activation.SIGMOID, lora=BY_NAME_ONLY),
        }

    def buffers(self, split: Split) -> list[Buffer]:
        qkv, attended = super().buffers(split)
        return [qkv, attended, Buffer("attention_gate", attended.width)]

    def row_uses(self, split: Split) -> list[RowUse]:
        queries, _ = self.heads.features(split)
        return [ScaleUse(len(queries.held), len(queries.held))]

    def build(self, weights: BlockWeights, context: BuildContext) -> Block:
        return GatedAttentionBlock(weights, self._attention(weights, context), *self.buffers(context.split))


class GatedAttentionBlock(AttentionBlock):
    """Attends, and multiplies the result by the gate."""

    def __init__(
        self, weights: BlockWeights, attention: Attention, qkv: Buffer, attended: Buffer, gate: Buffer
    ) -> None:
        super().__init__(weights, attention, qkv, attended)
        self._gate = gate

    def forward(self, x: Tensor, forward_pass: ForwardPass, cache: Cache) -> Tensor:
        attended = super().forward(x, forward_pass, cache)
        forward_pass.linear(x, self.weights.matrices["gate"], gate := forward_pass.buffer(self._gate))
        forward_pass.kernels.scale(attended, gate)
        return attended
