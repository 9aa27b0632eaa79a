"""Which runs of which stored modules make a rank's matrices. Weights and adapters are both cut this way."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from tokenloom.models.reader import Axis, whole
from tokenloom.models.sharding import Shard


@dataclass(frozen=True)
class Layout:
    runs: list[tuple[str, Axis]]  # of the modules' outputs, end to end
    inputs: Axis
    order: Tensor | None = None  # of those rows, where the kernels want another

    @property
    def modules(self) -> dict[str, int]:
        """Each with its number of outputs."""
        return {module: size for module, (size, _) in self.runs}

    def join(self, parts: list[Tensor]) -> Tensor:
        """Takes a part for each run."""
        rows = torch.cat(parts) if len(parts) > 1 else parts[0]
        return rows if self.order is None else rows[self.order]


def layer_layouts(shard: Shard, number: int) -> dict[str, Layout]:
    """By the matrix's field in `LayerWeights`."""
    spec, names = shard.spec, shard.spec.names
    hidden, inner, (queries, _) = whole(spec.hidden_size), (spec.mlp_size, shard.mlp), _head_axes(shard)
    return {
        "qkv": _qkv(shard, number),
        "attention_out": _stacked((names.attention_out,), number, [hidden], queries),
        "mlp_in": _stacked(names.mlp_in, number, [inner] * (1 + spec.gated), hidden),
        "mlp_out": _stacked((names.mlp_out,), number, [hidden], inner),
    }


def cross_layouts(shard: Shard, number: int) -> list[Layout]:
    """The query, the keys and values, and the output."""
    _, query, key, value, out = shard.spec.names.cross
    hidden, (queries, keys) = whole(shard.spec.hidden_size), _head_axes(shard)
    return [
        _stacked((query,), number, [queries], hidden),
        _stacked((key, value), number, [keys, keys], hidden),
        _stacked((out,), number, [hidden], queries),
    ]


def _head_axes(shard: Shard) -> list[Axis]:
    """Of the queries, and of the keys or values."""
    size, held = shard.spec.head_size, [(shard.spec.num_heads, shard.heads), (shard.spec.num_kv_heads, shard.kv_heads)]
    return [(count * size, range(heads.start * size, heads.stop * size)) for count, heads in held]


def _qkv(shard: Shard, number: int) -> Layout:
    """In the kernels' order: all queries, then keys, then values, with RoPE's pairs half a turn apart."""
    spec, (queries, keys) = shard.spec, _head_axes(shard)
    size, rope, outputs = spec.head_size, spec.layers[number].rope, [queries, keys, keys]
    order = torch.arange(sum(len(held) for _, held in outputs)).view(-1, size)  # [heads, size]
    if spec.names.qkv_by_head:
        total, held = queries
        outputs = [(3 * total, range(3 * held.start, 3 * held.stop))]
        order = order.view(-1, 3, size).transpose(0, 1).reshape(-1, size)
    if rope and rope.is_interleaved:
        turned = order[: -len(shard.kv_heads), : 2 * len(rope.frequencies)]
        turned.copy_(torch.cat([turned[:, ::2], turned[:, 1::2]], dim=1))
    layout = _stacked(spec.names.qkv, number, outputs, whole(spec.hidden_size))
    return layout if order.flatten().diff().eq(1).all() else replace(layout, order=order.flatten())


def _stacked(modules: tuple[str, ...], number: int, outputs: list[Axis], inputs: Axis) -> Layout:
    """Several outputs as one matrix, from a module each, or from one that has them end to end."""
    if len(modules) < len(outputs):
        *starts, total = accumulate((size for size, _ in outputs), initial=0)
        runs = zip(starts, outputs, strict=True)
        outputs = [(total, range(start + held.start, start + held.stop)) for start, (_, held) in runs]
        modules = modules * len(outputs)
    return Layout([(name.format(number), axis) for name, axis in zip(modules, outputs, strict=True)], inputs)
