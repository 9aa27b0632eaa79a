"""The ways in which back ends take a layer's heads apart."""

from dataclasses import replace

from torch import Tensor

from tokenloom.kernels.interface import Attention, Kernels, LayerCache, MatrixSet


def linear_head_by_head(
    kernels: Kernels, x: Tensor, matrices: MatrixSet, out: Tensor, lora_slots: Tensor | None
) -> None:
    """Does `Kernels.linear_by_head` as one linear layer for each head."""
    count = len(matrices.members)
    for own_x, matrix, own_out in zip(x.chunk(count, 1), matrices.members, out.chunk(count, 1), strict=True):
        kernels.linear(own_x, matrix, own_out, lora_slots)


def latent_queries(qkv: Tensor, attention: Attention) -> Tensor | None:
    """Returns the queries that meet the latent, or None if the attention has none."""
    return qkv[:, -attention.num_heads * attention.latent_size :] if attention.latent_size else None


def in_small_groups(attention: Attention, most: int) -> Attention:
    """Returns latent attention as if it had a copy of its KV head for every `most` heads or fewer.

    Kernels divide their work by KV head, and one that has all heads would be too large a piece.
    """
    if not attention.latent_size:
        return attention
    group = max(each for each in range(1, most + 1) if attention.num_heads % each == 0)
    return replace(attention, num_kv_heads=attention.num_heads // group)


def with_copies(cache: LayerCache, attention: Attention) -> LayerCache:
    """Returns a view of the cache that has the KV heads which `in_small_groups` pretends."""
    keys, values = (half.expand(attention.num_kv_heads, -1, -1, -1) for half in (cache.keys, cache.values))
    return cache._replace(keys=keys, values=values)
