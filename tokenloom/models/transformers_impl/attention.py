"""Our paged attention, as transformers' modelling code calls it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokenloom.kernels.interface import Attention, Batch, Kernels
from tokenloom.models.blocks.attention import planned_batch
from tokenloom.models.blocks.base import ForwardPass
from tokenloom.models.cache import Cache, CacheSpec, PagedCache
from tokenloom.models.transformers_impl.packed import replays_cheaply
from tokenloom.models.transformers_impl.refusal import Refusal

UNSTEADY = "its attention changes from step to step"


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


class Operands(NamedTuple):
    """A layer's views of the buffers, in the shapes of transformers' tensors, and the call that attends on them."""

    inputs: list[Tensor]  # queries, keys and values, each [1, heads, tokens, size]
    result: Tensor  # [1, tokens, heads, value size]
    attend: Callable[[], None]


class AttentionLayers:
    """The calls of a forward pass as a back end takes them, and buffers for steps of up to `max_num_tokens`."""

    def __init__(self, kernels: Kernels, calls: list[AttentionCall], max_num_tokens: int) -> None:
        self.kernels, self.calls, self.options = kernels, calls, [call.on(kernels.device) for call in calls]

        @cache  # layers of one shape share them, so what pads a head stays zero
        def buffers(num_heads: int, num_kv_heads: int, *sizes: int) -> list[Tensor]:
            counts = num_heads + 2 * num_kv_heads, num_heads
            return [kernels.activations(max_num_tokens, count * max(sizes)) for count in counts]

        self.buffers = [buffers(call.num_heads, call.num_kv_heads, call.key_size, call.value_size) for call in calls]


class PagedAttention:
    """The mixer of a packed row. It can serve many passes, since it reads the batch from tensors, as a capture does."""

    def __init__(self, layers: AttentionLayers, batch: Batch, caches: Sequence[Cache]) -> None:
        self._layers, self._batch, self._pass = layers, batch, ForwardPass(layers.kernels, batch, None, {})
        self._operands = [self._operands_of(number, each) for number, each in enumerate(caches)]
        self._remaining: Iterator[Operands] = iter(())

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        self._pass, self._remaining = ForwardPass(self._layers.kernels, self._batch, None, {}), iter(self._operands)
        for options in self._layers.options:
            planned_batch(self._pass, options)
        yield
        if next(self._remaining, None):
            raise Refusal(UNSTEADY)

    def mask(self, **_: Any) -> None:
        return None

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **_: Any) -> Tensor:
        operands, given = next(self._remaining, None), (query, key, value)
        if not operands or [each.shape for each in operands.inputs] != [each.shape for each in given]:
            raise Refusal(UNSTEADY)
        for target, source in zip(operands.inputs, given, strict=True):
            target.copy_(source)
        operands.attend()
        return operands.result.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def _operands_of(self, number: int, paged: Cache) -> Operands:
        assert isinstance(paged, PagedCache)
        kernels, call, options = self._layers.kernels, self._layers.calls[number], self._layers.options[number]
        qkv, out = (buffer[: len(self._batch.tokens)] for buffer in self._layers.buffers[number])

        def launch() -> None:
            batch = planned_batch(self._pass, options)._replace(block_table=paged.block_table)
            kernels.write_and_attend(qkv, batch, options, paged.layer, out)

        heads, result = (each.unflatten(1, (-1, call.head_size))[None] for each in (qkv, out))
        parts = heads.transpose(1, 2).split([call.num_heads, call.num_kv_heads, call.num_kv_heads], dim=1)
        inputs = [x[..., :size] for x, size in zip(parts, (call.key_size, call.key_size, call.value_size), strict=True)]
        attend = kernels.capture(launch) if replays_cheaply(kernels) else launch
        return Operands(inputs, result[..., : call.value_size], attend)
