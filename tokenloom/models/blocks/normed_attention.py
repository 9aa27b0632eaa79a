"""OLMo's attention, whose queries and keys each get one RMSNorm across all heads.

The norm needs every head, so each rank computes all queries and keys, and then keeps those of its own heads. That saves
an exchange between the ranks in every layer.
"""

from dataclasses import dataclass

from torch import Tensor

from tokenloom.kernels.interface import Attention, Norm
from tokenloom.models.blocks.attention import AttentionBlock, AttentionSpec
from tokenloom.models.blocks.base import Block, BlockWeights, Buffer, BuildContext, ForwardPass, TensorSpec
from tokenloom.models.blocks.uses import NormUse, RowUse
from tokenloom.models.split import Axis, Split, whole


@dataclass(frozen=True, kw_only=True)
class NormedAttentionSpec(AttentionSpec):
    """Describes attention with a norm over all its queries, and one over all its keys."""

    norms: tuple[str, str]
    eps: float

    def tensors(self, split: Split) -> dict[str, TensorSpec]:
        queries, keys, _ = self._projections(split)
        gains = {"all_queries": TensorSpec(self.norms[0], (queries,)), "all_keys": TensorSpec(self.norms[1], (keys,))}
        return super().tensors(split) | gains

    def buffers(self, split: Split) -> list[Buffer]:
        qkv, attended = super().buffers(split)
        width = sum(len(axis.held) for axis in self._projections(split))
        return [qkv, attended, qkv if width == qkv.width else Buffer("all_heads", width)]

    def row_uses(self, split: Split) -> list[RowUse]:
        queries, keys = self.heads.features(split)
        copies = [NormUse(len(axis.held)) for axis in (queries, keys) if split.tp_size > 1]
        return [NormUse(queries.size, self.eps), NormUse(keys.size, self.eps), *copies]

    def build(self, weights: BlockWeights, context: BuildContext) -> Block:
        norms = [context.rms_norm(weights.tensors[key], self.eps) for key in ("all_queries", "all_keys")]
        features, buffers = self.heads.features(context.split), self.buffers(context.split)
        return NormedAttentionBlock(weights, self._attention(weights, context), norms, features, *buffers)

    def _projections(self, split: Split) -> list[Axis]:
        queries, keys = self.heads.features(split)
        return [whole(queries.size), whole(keys.size), keys]


class NormedAttentionBlock(AttentionBlock):
    """Norms the queries and keys of all heads, and attends with this rank's."""

    def __init__(
        self,
        weights: BlockWeights,
        attention: Attention,
        norms: list[Norm],
        features: tuple[Axis, Axis],
        qkv: Buffer,
        attended: Buffer,
        all_heads: Buffer,
    ) -> None:
        super().__init__(weights, attention, qkv, attended)
        self._norms, self._features, self._all_heads = norms, features, all_heads

    def _write_qkv(self, x: Tensor, forward_pass: ForwardPass, qkv: Tensor) -> None:
        forward_pass.linear(x, self.weights.matrices["qkv"], projected := forward_pass.buffer(self._all_heads))
        (num_queries, own_queries), (num_keys, own_keys) = self._features
        queries, keys, values = projected.split_with_sizes([num_queries, num_keys, len(own_keys)], dim=1)
        for part, norm in zip((queries, keys), self._norms, strict=True):
            forward_pass.normalize(part, norm, part)
        if projected is not qkv:
            own = queries[:, own_queries.start : own_queries.stop], keys[:, own_keys.start : own_keys.stop], values
            for source, target in zip(own, qkv.split_with_sizes([each.shape[1] for each in own], dim=1), strict=True):
                forward_pass.normalize(source, None, target)
