"""The one stack of layers that every family runs on. An encoder is the same, on a batch that gives its lengths."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.interface import Attention, Batch, Kernels, Matrix, Norm
from tokenloom.models.cache import PagedCache
from tokenloom.models.positions import Rope
from tokenloom.models.sharding import Shard
from tokenloom.models.weights import LayerWeights, StackWeights

# Takes [parts, tokens, width]. Returns the call that shares each part's own slice, and the slices to add up after it.
Combine = Callable[[Tensor], tuple[Callable[[], object], Tensor]]


class Buffers(NamedTuple):
    """Each is [tokens, its width]."""

    residual: Tensor
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    inner: Tensor
    narrow: Tensor  # at the embedding's width, where that is projected


class Stream:
    """The residual during one pass. What a sublayer adds to it waits for the next norm, which is fused with the sum."""

    def __init__(
        self, kernels: Kernels, buffers: Buffers, updates: Tensor, part: int, combine: Combine, slots: Tensor | None
    ) -> None:
        self._kernels, self._buffers, self.update = kernels, buffers, updates[part]
        self.linear = partial(kernels.linear, slots=slots)
        self._exchange: Callable[[], object] | None
        self._exchange, self._addends = combine(updates) if len(updates) > 1 else (None, updates)
        self._pending: Tensor | None = None
        self._pending_norm: Norm | None = None

    def add(self, x: Tensor, matrix: Matrix, norm: Norm | None = None) -> None:
        self.linear(x, matrix, self.update)
        self.add_update(norm)

    def add_update(self, norm: Norm | None = None) -> None:
        """Each part has filled its own `update`. They are added in order, so every rank gets the same bits."""
        if self._exchange:
            self._kernels.call(self._exchange)
        self._pending, self._pending_norm = self._addends, norm

    def read(self, norm: Norm | None) -> Tensor:
        self._kernels.add_norm(self._pending, self._buffers.residual, norm, self._buffers.normed, self._pending_norm)
        self._pending = self._pending_norm = None
        return self._buffers.normed


class Stack:
    """`forward` only calls kernels, on buffers made once, and never looks at a value: a back end can capture it."""

    def __init__(
        self, shard: Shard, weights: StackWeights, kernels: Kernels, max_num_tokens: int, max_seq_len: int
    ) -> None:
        self.shard, self.weights, self._kernels, spec = shard, weights, kernels, shard.spec
        heads, slopes = (len(shard.heads), len(shard.kv_heads), spec.head_size), spec.alibi_slopes

        @cache
        def table_of(rope: Rope | None) -> Tensor | None:
            return rope.table(max_seq_len, spec.long_rope_after).to(kernels.device) if rope else None

        self._cross_attention = Attention(*heads, spec.layers[0].scale)
        self._attentions = [
            Attention(
                *heads,
                scale=spec.layers[number].scale,
                window=spec.layers[number].window,
                soft_cap=spec.attention_cap,
                alibi_slopes=None if slopes is None else slopes[shard.heads].to(kernels.device),
                distance_bias=weights.distance_bias,
                rope=table_of(spec.layers[number].rope),
                head_gains=layer.head_gains,
                head_eps=spec.norm.eps,
            )
            for number, layer in zip(shard.layers, weights.layers, strict=True)
        ]

        queries, keys = len(shard.heads) * spec.head_size, len(shard.kv_heads) * spec.head_size
        widths = spec.hidden_size, queries + 2 * keys, queries, len(shard.mlp), spec.embedding_size or 1
        self.residual = kernels.activations(max_num_tokens, spec.hidden_size, torch.float32)  # goes to the next stage
        self._buffers = Buffers(self.residual, *(kernels.activations(max_num_tokens, width) for width in widths))
        self._updates = kernels.activations(shard.tp_size * max_num_tokens, spec.hidden_size)
        self.hidden = self._buffers.narrow if weights.project_out else self._buffers.normed  # the last stage's result

    def forward(
        self, batch: Batch, caches: list[PagedCache], combine: Combine, cross_batch: Batch | None = None
    ) -> None:
        """Takes a cache for each of `Shard.cache_specs`. `cross_batch` is the tokens as cross-attention sees them."""
        kernels, weights, tp_size, count = self._kernels, self.weights, self.shard.tp_size, len(batch.tokens)
        buffers = Buffers(*(buffer[:count] for buffer in self._buffers))
        updates = self._updates[: tp_size * count].unflatten(0, (tp_size, count))
        stream = Stream(kernels, buffers, updates, self.shard.tp_rank, combine, batch.slots)
        qkv, attended = buffers.qkv, buffers.attended
        batch = kernels.plan(batch, self._attentions[0])
        cross_batch = cross_batch and kernels.plan(cross_batch, self._cross_attention)

        if weights.embedding:
            self._embed(batch, weights.embedding, buffers, stream)
        remaining = iter(caches)
        for layer, attention in zip(weights.layers, self._attentions, strict=True):
            layer_cache, table = next(remaining)
            stream.linear(stream.read(layer.attention_norm), layer.qkv, qkv)
            kernels.write_and_attend(qkv, batch._replace(block_table=table), attention, layer_cache, attended)
            if self.shard.spec.is_parallel:
                self._finish_in_parallel(layer, buffers, stream)
                continue
            stream.add(attended, layer.attention_out, layer.attention_update_norm)

            if layer.cross and cross_batch:
                layer_cache, table = next(remaining)
                kernels.linear(stream.read(layer.cross.norm), layer.cross.query, queries := qkv[:, : attended.shape[1]])
                kernels.attend(
                    queries, cross_batch._replace(block_table=table), self._cross_attention, layer_cache, attended
                )
                stream.add(attended, layer.cross.out)

            stream.linear(stream.read(layer.mlp_norm), layer.mlp_in, buffers.inner)
            stream.add(buffers.inner, layer.mlp_out, layer.mlp_update_norm)

        normed = stream.read(weights.final_norm)
        if weights.project_out:
            kernels.linear(normed, weights.project_out, buffers.narrow)

    def store_encoder_output(self, encoder: "Stack", batch: Batch, caches: list[PagedCache]) -> None:
        """Turns what the encoder has just made of this batch into each layer's keys and values."""
        encoded, _, qkv, attended, *_ = (x[: len(batch.tokens)] for x in (encoder.hidden, *encoder._buffers[1:]))
        for layer, (layer_cache, table) in zip(self.weights.layers, caches[1::2], strict=True):
            assert layer.cross is not None
            self._kernels.linear(encoded, layer.cross.keys_and_values, qkv[:, attended.shape[1] :])
            self._kernels.write_kv(qkv, batch._replace(block_table=table), self._cross_attention, layer_cache)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """For this shard's run of the vocabulary."""
        assert self.weights.head is not None
        self._kernels.linear(hidden, self.weights.head, out)

    def _embed(self, batch: Batch, table: Matrix, buffers: Buffers, stream: Stream) -> None:
        kernels, weights, shard = self._kernels, self.weights, self.shard
        known = range(shard.spec.max_positions or 0 if weights.positions else 0)  # with none, the residual starts at 0
        kernels.embed(batch.positions, weights.positions or table, known, buffers.residual)
        if weights.project_in:
            kernels.embed(batch.tokens, table, shard.vocab, buffers.narrow)
            stream.add(buffers.narrow, weights.project_in)
        else:
            kernels.embed(batch.tokens, table, shard.vocab, stream.update, shard.spec.embedding_scale)
            stream.add_update()
        if weights.embedding_norm:
            stream.read(weights.embedding_norm)

    def _finish_in_parallel(self, layer: LayerWeights, buffers: Buffers, stream: Stream) -> None:
        """The MLP reads the residual before attention is added to it."""
        stream.linear(stream.read(layer.mlp_norm) if layer.mlp_norm else buffers.normed, layer.mlp_in, buffers.inner)
        stream.add(buffers.attended, layer.attention_out)
        stream.read(None)
        stream.add(buffers.inner, layer.mlp_out)
