"""The one decoder that every family runs on."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenloom.kernels.interface import Attention, Batch, Kernels, LayerCache
from tokenloom.models.sharding import Shard
from tokenloom.models.weights import DecoderWeights

# Takes [parts, tokens, width]. Returns the call that shares each part's own slice, and the slices to add up after it.
Combine = Callable[[Tensor], tuple[Callable[[], object], Tensor]]


class Decoder:
    """`forward` only calls kernels, on buffers made once, and never looks at a value: a back end can capture it."""

    def __init__(
        self,
        shard: Shard,
        weights: DecoderWeights,
        kernels: Kernels,
        max_num_tokens: int,
        max_seq_len: int,
        window_of: Callable[[int], int | None],
    ) -> None:
        self.shard, self._weights, self._kernels, spec = shard, weights, kernels, shard.spec
        rope = spec.rope.table(max_seq_len).to(kernels.device) if spec.rope else None
        sizes = len(shard.heads), len(shard.kv_heads), spec.head_size
        self._attentions = [Attention(*sizes, spec.attention_scales[i], window_of(i), rope=rope) for i in shard.layers]

        queries, keys = len(shard.heads) * spec.head_size, len(shard.kv_heads) * spec.head_size
        # Both [max tokens, hidden size]: the last stage's result, and what one stage hands to the next.
        self.hidden = kernels.activations(max_num_tokens, spec.hidden_size)
        self.residual = kernels.activations(max_num_tokens, spec.hidden_size, torch.float32)
        inner = [kernels.activations(max_num_tokens, width) for width in (queries + 2 * keys, queries, len(shard.mlp))]
        self._buffers = [self.hidden, self.residual, *inner]
        self._updates = kernels.activations(shard.num_parts * max_num_tokens, spec.hidden_size)

    def forward(self, batch: Batch, caches: list[LayerCache], combine: Combine) -> None:
        kernels, weights, shard, num_tokens = self._kernels, self._weights, self.shard, len(batch.tokens)
        normed, residual, qkv, attended, inner = (buffer[:num_tokens] for buffer in self._buffers)
        # Each part's addend to the residual. The next norm adds them in order, so every rank gets the same bits.
        updates: Tensor = self._updates[: shard.num_parts * num_tokens].unflatten(0, (shard.num_parts, num_tokens))
        update, batch = updates[shard.part], kernels.plan(batch, self._attentions[0])
        exchange, addends = combine(updates) if shard.num_parts > 1 else (None, updates)

        def gathered() -> Tensor:
            if exchange:
                kernels.call(exchange)
            return addends

        pending = None
        if weights.embedding:
            known_positions = range(shard.spec.max_positions if weights.positions else 0)  # none gives zeros
            kernels.embed(batch.positions, weights.positions or weights.embedding, known_positions, residual)
            kernels.embed(batch.tokens, weights.embedding, shard.vocab, update)
            pending = gathered()

        for layer, attention, cache in zip(weights.layers, self._attentions, caches, strict=True):
            kernels.add_norm(pending, residual, layer.attention_norm, normed)
            kernels.linear(normed, layer.qkv, qkv)
            kernels.write_kv(qkv, batch, attention, cache)
            kernels.attend(qkv, batch, attention, cache, attended)
            kernels.linear(attended, layer.attention_out, update)

            kernels.add_norm(gathered(), residual, layer.mlp_norm, normed)
            kernels.linear(normed, layer.mlp_in, inner)
            kernels.linear(inner, layer.mlp_out, update)
            pending = gathered()

        # An earlier stage wants only the sum, so any norm will do.
        kernels.add_norm(pending, residual, weights.final_norm or weights.layers[-1].mlp_norm, normed)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """For this shard's run of the vocabulary."""
        assert self._weights.head is not None
        self._kernels.linear(hidden, self._weights.head, out)
