"""DeepSeek's latent attention. The cache has one latent and one rotary key for each token, which all heads share.

Each head's key and value are linear in the latent, so they are never made. The key's matrix is applied backwards to the
query, attention runs on the latents, and the value's matrix is applied to its result. Prompts take the same path as
decoding, which costs them more arithmetic, but gives a token the same bits in both.

The ranks divide the heads, and each keeps the whole cache.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.interface import Attention, Norm
from tokenloom.models.blocks.attention import ATTN_DENSE, ATTN_Q, Heads, narrower_window, planned_batch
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
from tokenloom.models.blocks.uses import AttentionUse, ByHeadUse, NormUse, RowUse
from tokenloom.models.cache import Cache, CacheSpec, PagedCache
from tokenloom.models.matrix import BY_NAME_ONLY, LoraTarget, MatrixSetSpec, MatrixSpec
from tokenloom.models.positions import Rope
from tokenloom.models.split import Axis, Split, whole


@dataclass(frozen=True, kw_only=True)
class LatentAttentionNames(BlockNames):
    """The names of a latent attention's modules in a checkpoint."""

    query: str  # from the hidden state, or from the queries' own latent
    query_down: str  # to that latent, if there is one
    query_norm: str
    down: str  # to the latent and the rotary key
    latent_norm: str
    up: str  # from the latent to each head's key and value
    out: str


class Buffers(NamedTuple):
    query_latent: Buffer
    projected: Buffer  # plain queries | rotary queries | rotary key | latent | latent queries
    attended: Buffer  # a latent for each head
    values: Buffer


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(BlockSpec):
    """Describes multi-head latent attention. A head's query and key have a plain part and then a rotary one."""

    names: LatentAttentionNames
    rope: Rope
    num_heads: int
    plain_size: int
    rotary_size: int
    value_size: int
    latent_size: int
    query_latent_size: int | None
    scale: float
    eps: float  # of the latents' norms
    has_bias: bool = False  # in the matrices to the latents, and in the last
    window: int | None = None

    def matrices(self, split: Split) -> dict[str, MatrixSpec]:
        names, hidden, heads = self.names, whole(self.hidden_size), self._heads(split)
        queries = heads.scaled(self.plain_size + self.rotary_size)
        by_head = torch.arange(len(queries.held)).view(len(heads.held), -1)
        plain, rotary = by_head.split_with_sizes([self.plain_size, self.rotary_size], dim=1)
        latent, key = torch.arange(self.latent_size), self.latent_size + torch.arange(self.rotary_size)
        matrices = {
            "query": MatrixSpec(
                [(names.query, queries)],
                whole(self.query_latent_size or self.hidden_size),
                order=torch.cat([plain.flatten(), self._in_halves(rotary).flatten()]),
                lora=BY_NAME_ONLY if self.query_latent_size else LoraTarget({ATTN_Q: range(queries.size)}),
            ),
            "down": MatrixSpec(
                [(names.down, whole(self.latent_size + self.rotary_size))],
                hidden,
                self.has_bias,
                order=torch.cat([self._in_halves(key), latent]),
                lora=BY_NAME_ONLY,
            ),
            "out": MatrixSpec(
                [(names.out, hidden)],
                heads.scaled(self.value_size),
                self.has_bias and split.tp_rank == 0,  # the ranks' results are summed, so only one adds it
                lora=LoraTarget({ATTN_DENSE: hidden.held}),
            ),
        }
        if size := self.query_latent_size:
            matrices["query_down"] = MatrixSpec(
                [(names.query_down, whole(size))], hidden, self.has_bias, lora=BY_NAME_ONLY
            )
        return matrices

    def matrix_sets(self, split: Split) -> dict[str, MatrixSetSpec]:
        stride = self.plain_size + self.value_size

        def by_head(offset: int, size: int, is_reversed: bool) -> MatrixSetSpec:
            starts = (head * stride + offset for head in self._heads(split).held)
            runs = (Axis(self.num_heads * stride, range(start, start + size)) for start in starts)
            each = MatrixSpec([], whole(self.latent_size), lora=BY_NAME_ONLY, is_reversed=is_reversed)
            return MatrixSetSpec([replace(each, outputs=[(self.names.up, run)]) for run in runs])

        return {"key": by_head(0, self.plain_size, True), "value": by_head(self.plain_size, self.value_size, False)}

    def tensors(self, split: Split) -> dict[str, TensorSpec]:
        norms = {
            "latent": (self.names.latent_norm, self.latent_size),
            "query": (self.names.query_norm, self.query_latent_size),
        }
        return {key: TensorSpec(module, (whole(size),)) for key, (module, size) in norms.items() if size}

    def buffers(self, split: Split) -> list[Buffer]:
        count, shared = len(self._heads(split).held), self.rotary_size + self.latent_size
        return [
            Buffer("query_latent", self.query_latent_size or 1),
            Buffer("qkv", count * (self.plain_size + shared) + shared),
            Buffer("attended", count * self.latent_size),
            Buffer("head_values", count * self.value_size),
        ]

    def cache_spec(self, split: Split) -> CacheSpec:
        return CacheSpec(1, self.rotary_size, self.window, latent_size=self.latent_size)

    def attention_use(self, split: Split) -> AttentionUse:
        return AttentionUse(len(self._heads(split).held))

    def row_uses(self, split: Split) -> list[RowUse]:
        norms = [NormUse(size, self.eps) for size in (self.latent_size, self.query_latent_size) if size]
        return [*norms, *(ByHeadUse(len(each.members), each.members[0]) for each in self.matrix_sets(split).values())]

    def check_tp_size(self, tp_size: int) -> None:
        Heads(self.num_heads, 1, self.value_size).check_tp_size(tp_size)

    def with_window(self, window: int | None, max_seq_len: int) -> "LatentAttentionSpec":
        return replace(self, window=narrower_window(self.window, window, max_seq_len))

    def build(self, weights: BlockWeights, context: BuildContext) -> Block:
        attention = Attention(
            *(len(self._heads(context.split).held), 1, self.rotary_size),
            scale=self.scale,
            window=self.window,
            rope=context.rope_table(self.rope),
            latent_size=self.latent_size,
        )
        norms = {key: context.rms_norm(gains, self.eps) for key, gains in weights.tensors.items()}
        return LatentAttentionBlock(weights, attention, norms, Buffers(*self.buffers(context.split)))

    def _heads(self, split: Split) -> Axis:
        return split.cut(self.num_heads, self.value_size)

    def _in_halves(self, rotary: Tensor) -> Tensor:
        """Reorders the last axis so that RoPE pairs element i with element i + pairs, as the kernels do."""
        return torch.cat([rotary[..., ::2], rotary[..., 1::2]], dim=-1) if self.rope.is_interleaved else rotary


class LatentAttentionBlock(Block):
    """Projects to the queries and the latent, attends over the cached latents, and turns the results into values."""

    def __init__(self, weights: BlockWeights, attention: Attention, norms: dict[str, Norm], buffers: Buffers) -> None:
        super().__init__(weights)
        self._attention, self._norms, self._buffers = attention, norms, buffers
        self._widths = [weights.matrices["query"].shape[0], weights.matrices["down"].shape[0], buffers.attended.width]
        self._num_plain = self._widths[0] - attention.num_heads * attention.head_size  # the kernels' qkv follows these

    def plan(self, forward_pass: ForwardPass) -> None:
        planned_batch(forward_pass, self._attention)

    def forward(self, x: Tensor, forward_pass: ForwardPass, cache: Cache) -> Tensor:
        assert isinstance(cache, PagedCache)
        kernels, attention, lora_slots = forward_pass.kernels, self._attention, forward_pass.batch.lora_slots
        matrices, by_head = self.weights.matrices, self.weights.matrix_sets
        query_latent, projected, attended, values = map(forward_pass.buffer, self._buffers)
        queries, key_and_latent, latent_queries = projected.split_with_sizes(self._widths, dim=1)

        self._write_key_and_latent(x, forward_pass, key_and_latent)
        if "query_down" in matrices:
            forward_pass.linear(x, matrices["query_down"], query_latent)
            forward_pass.normalize(query_latent, self._norms["query"], x := query_latent)
        forward_pass.linear(x, matrices["query"], queries)
        kernels.linear_by_head(queries[:, : self._num_plain], by_head["key"], latent_queries, lora_slots)

        batch = planned_batch(forward_pass, attention)._replace(block_table=cache.block_table)
        kernels.write_and_attend(projected[:, self._num_plain :], batch, attention, cache.layer, attended)
        kernels.linear_by_head(attended, by_head["value"], values, lora_slots)
        return values

    def write_cache(self, x: Tensor, forward_pass: ForwardPass, cache: Cache) -> None:
        """Computes no queries. The kernel rotates whatever lies in their place, which nothing reads."""
        assert isinstance(cache, PagedCache)
        projected = forward_pass.buffer(self._buffers.projected)
        self._write_key_and_latent(x, forward_pass, projected.split_with_sizes(self._widths, dim=1)[1])
        batch = forward_pass.batch._replace(block_table=cache.block_table)
        forward_pass.kernels.write_kv(projected[:, self._num_plain :], batch, self._attention, cache.layer)

    def _write_key_and_latent(self, x: Tensor, forward_pass: ForwardPass, out: Tensor) -> None:
        forward_pass.linear(x, self.weights.matrices["down"], out)
        latent = out[:, self._attention.head_size :]
        forward_pass.normalize(latent, self._norms["latent"], latent)
