"""Self-attention over the paged KV cache. The ranks divide its heads."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom.api.errors import InvalidArgumentError, ModelError
from tokenloom.kernels.interface import Attention, Batch
from tokenloom.models.blocks.base import (
    Block,
    BlockNames,
    BlockSpec,
    BlockWeights,
    Buffer,
    BuildContext,
    ForwardPass,
    TensorSpec,
)
from tokenloom.models.blocks.uses import AttentionUse
from tokenloom.models.cache import Cache, CacheSpec, PagedCache
from tokenloom.models.matrix import LoraTarget, MatrixSpec, merged_outputs
from tokenloom.models.positions import Buckets, alibi_slopes
from tokenloom.models.split import Axis, Split, whole

ATTN_QKV, ATTN_Q, ATTN_K, ATTN_V, ATTN_DENSE = range(5)  # TensorRT-LLM's LoRA module ids


def narrower_window(own: int | None, given: int | None, max_seq_len: int) -> int | None:
    """Returns the narrower of two windows, and drops a window that no sequence can fill."""
    return min((each for each in (own, given) if each and each < max_seq_len), default=None)


def planned_batch(forward_pass: ForwardPass, attention: Attention) -> Batch:
    """Returns the batch with the back end's plan, which all layers with the same heads share."""
    key = planned_batch, attention.num_heads, attention.num_kv_heads, attention.head_size, attention.latent_size
    return forward_pass.shared.once(key, lambda: forward_pass.kernels.plan(forward_pass.batch, attention))


@dataclass(frozen=True)
class Heads:
    """An attention's heads, and the rule by which ranks divide them: a query head stays with its KV head."""

    num_heads: int
    num_kv_heads: int
    size: int

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ModelError(f"num_key_value_heads={self.num_kv_heads} does not divide the {self.num_heads} heads")

    def check_tp_size(self, tp_size: int) -> None:
        """Raises InvalidArgumentError if some rank would be left without a head."""
        if tp_size > self.num_heads:
            raise InvalidArgumentError(f"tensor_parallel_size={tp_size}: the model has {self.num_heads} heads")

    def cut(self, split: Split) -> tuple[Axis, Axis]:
        """Returns a rank's query heads and its KV heads.

        With more ranks than KV heads, several ranks each keep a copy of one KV head, and divide its query heads.
        """
        kv_heads, heads = split.cut_groups(self.num_kv_heads, self.num_heads // self.num_kv_heads, self.size)
        return heads, kv_heads

    def counts(self, split: Split) -> tuple[int, int]:
        """Returns how many query heads and KV heads a rank holds."""
        heads, kv_heads = self.cut(split)
        return len(heads.held), len(kv_heads.held)

    def features(self, split: Split) -> tuple[Axis, Axis]:
        """Returns a rank's features of the queries, and those of the keys or the values."""
        heads, kv_heads = self.cut(split)
        return heads.scaled(self.size), kv_heads.scaled(self.size)

    def buffers(self, split: Split) -> list[Buffer]:
        """Returns the buffer for queries, keys and values side by side, and the one for attention's result."""
        queries, keys = (len(axis.held) for axis in self.features(split))
        return [Buffer("qkv", queries + 2 * keys), Buffer("attended", queries)]


@dataclass(frozen=True, kw_only=True)
class AttentionNames(BlockNames):
    """The names of an attention's modules in a checkpoint."""

    qkv: tuple[str, ...]  # three modules, or one that holds all three. With a `cache_owner`, the queries' alone
    out: str
    head_norms: tuple[str, str] | None = None  # of each query head and each key head
    sinks: str | None = None  # the module whose parameter `sinks` has a score for each head
    distance_bias: str | None = None  # a learned bias for each head and each of `AttentionSpec.buckets`
    is_qkv_by_head: bool = False  # the one module has each head's query, key and value together


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(BlockSpec):
    """Describes multi-head or grouped-query attention, with RoPE, ALiBi, a learned bias by distance, or none."""

    names: AttentionNames
    heads: Heads
    scale: float | None = None  # of the scores; None for one over the root of the head size
    window: int | None = None  # how many positions a token sees, its own included; None for all
    soft_cap: float | None = None
    has_alibi: bool = False
    buckets: Buckets | None = None
    has_qkv_bias: bool = False
    has_out_bias: bool = False
    norms_values: bool = False  # with an RMSNorm that has no gains
    cache_owner: int | None = None  # an earlier layer with the same heads, whose keys and values it reads

    def __post_init__(self) -> None:
        if self.rope and 2 * len(self.rope.frequencies) > self.heads.size:
            raise ModelError(f"its RoPE is wider than its heads of {self.heads.size}")

    def matrices(self, split: Split) -> dict[str, MatrixSpec]:
        hidden, (queries, keys) = whole(self.hidden_size), self.heads.features(split)
        return {
            "qkv": MatrixSpec(
                merged_outputs(self.names.qkv, self._projections(split)),
                hidden,
                self.has_qkv_bias,
                order=self._qkv_order(split),
                lora=self._qkv_lora_target(queries.size, keys.size),
                num_values=len(keys.held) if self.cache_owner is None else 0,
            ),
            "out": MatrixSpec(
                [(self.names.out, hidden)],
                queries,
                self.has_out_bias and split.tp_rank == 0,  # the ranks' results are summed, so only one adds it
                lora=LoraTarget({ATTN_DENSE: hidden.held}),
            ),
        }

    def tensors(self, split: Split) -> dict[str, TensorSpec]:
        names, tensors = self.names, {}
        if names.head_norms:
            gains = (TensorSpec(module, (whole(self.heads.size),)) for module in names.head_norms)
            tensors["query_gain"], tensors["key_gain"] = gains
        heads, _ = self.heads.cut(split)
        if names.sinks:
            tensors["sinks"] = TensorSpec(names.sinks, (heads,), "sinks")
        if names.distance_bias and self.buckets:
            tensors["bucket_bias"] = TensorSpec(names.distance_bias, (whole(self.buckets.count), heads))
        return tensors

    def buffers(self, split: Split) -> list[Buffer]:
        return self.heads.buffers(split)

    def cache_spec(self, split: Split) -> CacheSpec:
        _, num_kv_heads = self.heads.counts(split)
        return CacheSpec(num_kv_heads, self.heads.size, self.window, owner=self.cache_owner)

    def attention_use(self, split: Split) -> AttentionUse:
        num_heads, _ = self.heads.counts(split)
        return AttentionUse(
            num_heads,
            soft_cap=self.soft_cap,
            has_alibi=self.has_alibi,
            num_distances=2 * self.buckets.max_distance + 1 if self.buckets else 0,
            has_head_norms=bool(self.names.head_norms),
            norms_values=self.norms_values,
            has_sinks=bool(self.names.sinks),
        )

    def check_tp_size(self, tp_size: int) -> None:
        self.heads.check_tp_size(tp_size)

    def with_window(self, window: int | None, max_seq_len: int) -> "AttentionSpec":
        return replace(self, window=narrower_window(self.window, window, max_seq_len))

    def build(self, weights: BlockWeights, context: BuildContext) -> Block:
        return AttentionBlock(weights, self._attention(weights, context), *self.heads.buffers(context.split))

    def _attention(self, weights: BlockWeights, context: BuildContext) -> Attention:
        tensors, device, once = weights.tensors, context.kernels.device, context.shared.once
        slopes = distance_bias = rope_table = head_gains = None
        if self.has_alibi:
            heads, _ = self.heads.cut(context.split)
            slopes = alibi_slopes(heads.size)[heads.held].to(device)
        if buckets := self.buckets:
            bias = tensors["bucket_bias"]
            distance_bias = once((id(bias), buckets), lambda: bias[buckets.by_distance()].T.contiguous())
        if rope := self.rope:
            rope_table = context.rope_table(rope)
        if self.names.head_norms:
            head_gains = torch.stack([tensors["query_gain"], tensors["key_gain"]]) + context.norm.gain_offset
        return Attention(
            *self.heads.counts(context.split),
            self.heads.size,
            scale=self.heads.size**-0.5 if self.scale is None else self.scale,
            window=self.window,
            soft_cap=self.soft_cap,
            alibi_slopes=slopes,
            distance_bias=distance_bias,
            rope=rope_table,
            head_gains=head_gains,
            head_eps=context.norm.eps,
            norms_values=self.norms_values,
            sinks=tensors.get("sinks"),
            is_read_only=self.cache_owner is not None,
        )

    def _projections(self, split: Split) -> list[Axis]:
        """Returns the runs of outputs that the matrix "qkv" joins."""
        queries, keys = self.heads.features(split)
        if self.cache_owner is not None:
            return [queries]
        return [queries.scaled(3)] if self.names.is_qkv_by_head else [queries, keys, keys]

    def _qkv_order(self, split: Split) -> Tensor | None:
        """Returns the stored rows in the kernels' order, or None if they are in that order already.

        The kernels take all queries, then all keys, then all values, and RoPE pairs element i with element i + pairs.
        """
        is_interleaved = self.rope is not None and self.rope.is_interleaved
        if not (self.names.is_qkv_by_head or is_interleaved):
            return None
        (num_heads, num_kv_heads), size = self.heads.counts(split), self.heads.size
        order = torch.arange((num_heads + 2 * num_kv_heads) * size).view(-1, size)  # [heads, size]
        if self.names.is_qkv_by_head:
            order = order.view(-1, 3, size).transpose(0, 1).reshape(-1, size)
        if self.rope and is_interleaved:
            rotated = order[:-num_kv_heads, : 2 * len(self.rope.frequencies)]
            rotated.copy_(torch.cat([rotated[:, ::2], rotated[:, 1::2]], dim=1))
        return order.flatten()

    def _qkv_lora_target(self, query_width: int, key_width: int) -> LoraTarget:
        """Maps TensorRT-LLM's module ids to the outputs, which it orders as all queries, all keys, all values."""
        values_start, total = query_width + key_width, query_width + 2 * key_width
        module_ids = {
            ATTN_QKV: range(total),
            ATTN_Q: range(query_width),
            ATTN_K: range(query_width, values_start),
            ATTN_V: range(values_start, total),
        }
        if self.cache_owner is not None:
            return LoraTarget({ATTN_Q: module_ids[ATTN_Q]})
        if len(set(self.names.qkv)) == 2:  # the keys' module gives the values too
            return LoraTarget({each: module_ids[each] for each in (ATTN_Q, ATTN_K)})
        if not self.names.is_qkv_by_head:
            return LoraTarget(module_ids)
        return LoraTarget(module_ids, torch.arange(total).view(3, -1, self.heads.size).transpose(0, 1).flatten())


class AttentionBlock(Block):
    """Projects to queries, keys and values, writes the keys and values to the cache, and attends."""

    def __init__(self, weights: BlockWeights, attention: Attention, qkv: Buffer, attended: Buffer) -> None:
        super().__init__(weights)
        self._attention, self._qkv, self._attended = attention, qkv, attended

    def plan(self, forward_pass: ForwardPass) -> None:
        planned_batch(forward_pass, self._attention)

    def forward(self, x: Tensor, forward_pass: ForwardPass, cache: Cache) -> Tensor:
        assert isinstance(cache, PagedCache)
        qkv, attended = forward_pass.buffer(self._qkv), forward_pass.buffer(self._attended)
        self._write_qkv(x, forward_pass, qkv)
        batch = planned_batch(forward_pass, self._attention)._replace(block_table=cache.block_table)
        forward_pass.kernels.write_and_attend(qkv, batch, self._attention, cache.layer, attended)
        return attended

    def write_cache(self, x: Tensor, forward_pass: ForwardPass, cache: Cache) -> None:
        assert isinstance(cache, PagedCache)
        self._write_qkv(x, forward_pass, qkv := forward_pass.buffer(self._qkv))
        batch = forward_pass.batch._replace(block_table=cache.block_table)
        forward_pass.kernels.write_kv(qkv, batch, self._attention, cache.layer)

    def _write_qkv(self, x: Tensor, forward_pass: ForwardPass, qkv: Tensor) -> None:
        """Computes what the attention kernels read."""
        matrix = self.weights.matrices["qkv"]
        forward_pass.linear(x, matrix, qkv[:, : matrix.shape[0]])
