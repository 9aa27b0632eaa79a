"""A decoder's attention to the encoder's output, whose keys and values are computed once and then only read."""

from dataclasses import dataclass

from torch import Tensor

from tokenloom.kernels.interface import Attention, Batch
from tokenloom.models.blocks.attention import Heads
from tokenloom.models.blocks.base import (
    Block,
    BlockNames,
    BlockSpec,
    BlockWeights,
    Buffer,
    BuildContext,
    ForwardPass,
)
from tokenloom.models.blocks.uses import AttentionUse
from tokenloom.models.cache import Cache, CacheSpec, PagedCache
from tokenloom.models.matrix import MatrixSpec
from tokenloom.models.split import Split, whole


@dataclass(frozen=True, kw_only=True)
class CrossAttentionNames(BlockNames):
    """The names of a cross-attention's modules in a checkpoint."""

    query: str
    key: str
    value: str
    out: str


@dataclass(frozen=True, kw_only=True)
class CrossAttentionSpec(BlockSpec):
    """Describes attention from the decoder's tokens to all of the encoder's. It has no biases and no LoRA targets."""

    names: CrossAttentionNames
    heads: Heads  # the same as the encoder's, whose buffer takes the keys and values on their way to the cache
    scale: float

    def matrices(self, split: Split) -> dict[str, MatrixSpec]:
        names, hidden, (queries, keys) = self.names, whole(self.hidden_size), self.heads.features(split)
        return {
            "query": MatrixSpec([(names.query, queries)], hidden),
            "keys_and_values": MatrixSpec([(names.key, keys), (names.value, keys)], hidden),
            "out": MatrixSpec([(names.out, hidden)], queries),
        }

    def buffers(self, split: Split) -> list[Buffer]:
        return self.heads.buffers(split)

    def cache_spec(self, split: Split) -> CacheSpec:
        _, num_kv_heads = self.heads.counts(split)
        return CacheSpec(num_kv_heads, self.heads.size, holds_encoder_input=True)

    def attention_use(self, split: Split) -> AttentionUse:
        num_heads, _ = self.heads.counts(split)
        return AttentionUse(num_heads)

    def check_tp_size(self, tp_size: int) -> None:
        self.heads.check_tp_size(tp_size)

    def build(self, weights: BlockWeights, context: BuildContext) -> Block:
        attention = Attention(*self.heads.counts(context.split), self.heads.size, self.scale)
        return CrossAttentionBlock(weights, attention, *self.buffers(context.split))


class CrossAttentionBlock(Block):
    """Caches keys and values when the encoder has run, and attends to them in each later step."""

    def __init__(self, weights: BlockWeights, attention: Attention, qkv: Buffer, attended: Buffer) -> None:
        super().__init__(weights)
        self._attention, self._qkv, self._attended = attention, qkv, attended
        self._queries = qkv._replace(width=attended.width)
        self._plan_key = CrossAttentionBlock, attention.num_heads, attention.num_kv_heads, attention.head_size

    def plan(self, forward_pass: ForwardPass) -> None:
        self._planned_batch(forward_pass)

    def forward(self, x: Tensor, forward_pass: ForwardPass, cache: Cache) -> Tensor:
        assert isinstance(cache, PagedCache)
        queries, attended = forward_pass.buffer(self._queries), forward_pass.buffer(self._attended)
        forward_pass.linear(x, self.weights.matrices["query"], queries)
        batch = self._planned_batch(forward_pass)._replace(block_table=cache.block_table)
        forward_pass.kernels.attend(queries, batch, self._attention, cache.layer, attended)
        return attended

    def store_encoder_output(self, encoded: Tensor, forward_pass: ForwardPass, cache: Cache) -> None:
        assert isinstance(cache, PagedCache)
        qkv = forward_pass.buffer(self._qkv)
        forward_pass.linear(encoded, self.weights.matrices["keys_and_values"], qkv[:, self._queries.width :])
        batch = forward_pass.batch._replace(block_table=cache.block_table)
        forward_pass.kernels.write_kv(qkv, batch, self._attention, cache.layer)

    def _planned_batch(self, forward_pass: ForwardPass) -> Batch:
        """Returns the cross batch with the back end's plan, which all layers with the same heads share."""
        batch = forward_pass.cross_batch
        assert batch is not None
        return forward_pass.shared.once(self._plan_key, lambda: forward_pass.kernels.plan(batch, self._attention))
