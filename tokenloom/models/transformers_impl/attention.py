"""Our paged attention, as transformers' modelling code calls it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tokenloom.kernels.interface import Attention, Batch, Kernels
from tokenloom.models.blocks.attention import planned_batch
from tokenloom.models.blocks.base import ForwardPass
from tokenloom.models.cache import Cache, CacheSpec, PagedCache
from tokenloom.models.transformers_impl.refusal import Refusal


@dataclass(frozen=True)
class AttentionCall:
    """One of the calls to the attention interface that a forward pass makes. Each has a cache of its own."""

    module: str
    num_heads: int
    num_kv_heads: int
    key_size: int
    value_size: int
    scale: float
    soft_cap: float | None
    sinks: tuple[float, ...] | None
    window: int | None = field(default=None, compare=False)

    @property
    def head_size(self) -> int:
        """The size of keys and values in the cache. The narrower of the two is padded with zeros."""
        return max(self.key_size, self.value_size)

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec(self.num_kv_heads, self.head_size, self.window)

    def on(self, device: torch.device) -> Attention:
        """Returns the call as the kernels take it."""
        sinks = torch.tensor(self.sinks, device=device) if self.sinks else None
        heads = self.num_heads, self.num_kv_heads, self.head_size
        return Attention(*heads, self.scale, self.window, self.soft_cap, sinks=sinks)


class PagedAttention:
    """The mixer of one forward pass over a packed row. The batch tells the kernels which tokens see each other."""

    def __init__(self, kernels: Kernels, batch: Batch, layers: list[Attention], caches: Sequence[Cache]) -> None:
        self._pass = ForwardPass(kernels, batch, None, {})
        self._remaining = zip(layers, caches, strict=True)
        for attention in layers:
            planned_batch(self._pass, attention)

    def mask(self, **_: Any) -> None:
        return None

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **_: Any) -> Tensor:
        kernels, num_tokens = self._pass.kernels, len(self._pass.batch.tokens)
        attention, cache = next(self._remaining)
        assert isinstance(cache, PagedCache)
        size, value_size = attention.head_size, value.shape[-1]
        parts = [query, key, value]
        if query.shape[-1] != value_size:
            parts = [nn.functional.pad(part, (0, size - part.shape[-1])) for part in parts]
        qkv = torch.cat([part.transpose(1, 2) for part in parts], dim=2).to(kernels.dtype).contiguous()
        if qkv.shape != (1, num_tokens, attention.num_heads + 2 * attention.num_kv_heads, size):  # the kernels trust it
            raise Refusal("its attention changes from step to step")
        out = qkv.new_empty((1, num_tokens, attention.num_heads, size))
        batch = planned_batch(self._pass, attention)._replace(block_table=cache.block_table)
        kernels.write_and_attend(qkv.view(num_tokens, -1), batch, attention, cache.layer, out.view(num_tokens, -1))
        return out[..., :value_size].float().contiguous()

    def finish(self) -> None:
        """Checks that every layer has written its cache."""
        if next(self._remaining, None):
            raise Refusal("its attention changes from step to step")
