"""Runs transformers' model for a model worker, in the place of a `Stack`."""

import torch
from cachetools import LRUCache
from torch import Tensor

from tokenloom.kernels.interface import Batch
from tokenloom.models.blocks.base import BlockWeights
from tokenloom.models.cache import Cache
from tokenloom.models.residual import Combine
from tokenloom.models.sharding import Shard
from tokenloom.models.transformers_impl.attention import AttentionLayers, PagedAttention
from tokenloom.models.transformers_impl.description import CallSpec
from tokenloom.models.transformers_impl.network import Network
from tokenloom.models.transformers_impl.packed import Packed
from tokenloom.models.weights import StackWeights

NUM_KEPT = 64  # mixers


class TransformersDecoder:
    """The forward pass of a whole model on one rank. torch computes between the kernels, so it cannot be captured."""

    def __init__(self, shard: Shard, network: Network, packed: Packed, max_num_tokens: int) -> None:
        self.shard, self._network, self._packed, kernels = shard, network, packed, packed.kernels
        # Matrices have their whole paths as keys, so all blocks can share the one dict, in which adapters find them.
        self.weights = StackWeights([BlockWeights(None, packed.matrices, {}, None, None, {})] * len(shard.blocks))
        self.hidden = self.residual = kernels.activations(max_num_tokens, shard.spec.hidden_size, torch.float32)
        calls = [block.call for block in shard.spec.blocks if isinstance(block, CallSpec)]
        self._layers = AttentionLayers(kernels, calls, max_num_tokens)
        self._attentions = LRUCache[tuple[int, bool, bool], PagedAttention](NUM_KEPT)
        self._caches: list[Cache] = []

    def reach(self, length: int) -> None:
        pass  # transformers computes its angles in each pass

    def forward(self, batch: Batch, caches: list[Cache], combine: Combine, cross_batch: Batch | None = None) -> None:
        self._packed.lora_slots = batch.lora_slots
        with (attention := self._attention_for(batch, caches)).one_pass():
            self.hidden[: len(batch.tokens)] = self._network.hidden(batch.tokens, batch.positions, attention)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        out.copy_(self._network.logits(hidden))

    def _attention_for(self, batch: Batch, caches: list[Cache]) -> PagedAttention:
        """Returns the mixer of all batches of this size and kind, which lie in the same buffers."""
        if caches is not self._caches:  # the pool has been replaced
            self._caches = caches
            self._attentions.clear()
        if (key := (len(batch.tokens), batch.is_decoding, batch.lora_slots is None)) not in self._attentions:
            self._attentions[key] = PagedAttention(self._layers, batch, caches)
        return self._attentions[key]
