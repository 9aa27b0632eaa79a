"""Paged attention by gathering keys and values for torch's dense attention.

A tile is a run of one sequence's tokens. Tiles of about the same size are padded to one shape and attend as a group.
The padding repeats a tile's last query and last key, so nothing is read that the sequence has not written.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tokenloom.kernels.heads import latent_queries
from tokenloom.kernels.interface import Attention, Batch, LayerCache
from tokenloom.kernels.transfer import upload

# Bounds on a group's scores and gathered keys, in elements. Both must fit into the memory that the KV pool leaves free.
MAX_SCORES, MAX_GATHERED = 2**25, 2**26
FEW_KEYS = 512  # padding up to this many costs less than another group does
ALIGNMENT = 16  # keys: the fused kernels would copy a mask of any other width
NO_WINDOW = 2**30
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN plans each shape anew


class Tile(NamedTuple):
    first_token: int
    num_tokens: int
    num_keys: int


class Group(NamedTuple):
    """Tiles that attend in one call. For each KV head, query q of a tile is head q % group of token q // group."""

    tokens: Tensor  # [tiles, tokens]
    positions: Tensor  # [tiles, 1, queries, 1]
    ends: Tensor  # [tiles, 1, queries, 1]: one past the last position that a query sees
    key_positions: Tensor  # [tiles, 1, 1, keys]
    blocks: Tensor  # [tiles, keys]
    offsets: Tensor  # [tiles, keys]: within the block


class Plan:
    """Divides a batch into groups. It reads the batch from the device once, and similar layers share the result."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._ends = batch, batch.positions + 1 if batch.lengths is None else batch.lengths
        rows, self._host_positions, self._host_ends = torch.stack([batch.rows, batch.positions, self._ends]).tolist()
        self._sequences = list(pairwise([*np.flatnonzero(np.diff(rows, prepend=-1)).tolist(), len(rows)]))
        self._groups: dict[tuple[int, ...], list[Group]] = {}

    def groups(self, attention: Attention, tokens_per_block: int, block_table: Tensor) -> list[Group]:
        """Returns the groups for one layer. The table is the layer's own, since each cache group has another."""
        window = attention.window or NO_WINDOW
        # A fused kernel holds no scores, only a mask that all KV heads share.
        scores_per_key = attention.group if _is_fused(attention) else attention.num_heads
        kind = window, scores_per_key, tokens_per_block, block_table.data_ptr()
        if kind not in self._groups:
            runs = _group_by_size(self._tiles(window, scores_per_key), scores_per_key, attention)
            self._groups[kind] = [
                self._group(tiles, window, attention.group, tokens_per_block, block_table) for tiles in runs
            ]
        return self._groups[kind]

    def _tiles(self, window: int, scores_per_key: int) -> Iterator[Tile]:
        def num_keys(first: int, end: int) -> int:
            count: int = self._host_ends[end - 1] - max(0, self._host_positions[first] + 1 - window)
            return count + -count % ALIGNMENT

        for start, stop in self._sequences:
            length = max(1, MAX_SCORES // (scores_per_key * num_keys(start, stop)))
            for first, end in pairwise([*range(start, stop, length), stop]):
                yield Tile(first, end - first, num_keys(first, end))

    def _group(self, tiles: list[Tile], window: int, group: int, tokens_per_block: int, block_table: Tensor) -> Group:
        batch, device = self._batch, self._ends.device
        _, most_tokens, most_keys = map(max, zip(*tiles, strict=True))
        firsts, counts, _ = upload(tiles, device).split(1, dim=1)
        tokens = firsts + torch.arange(most_tokens, device=device).minimum(counts - 1)
        positions, ends = (x[tokens].repeat_interleave(group, 1) for x in (batch.positions, self._ends))

        key_positions = (positions[:, :1] + 1 - window).clamp(min=0) + torch.arange(most_keys, device=device)
        read = key_positions.minimum(ends[:, -1:] - 1)
        blocks = block_table[batch.rows[firsts], read // tokens_per_block].long()
        positions, ends = positions[:, None, :, None], ends[:, None, :, None]
        return Group(tokens, positions, ends, key_positions[:, None, None], blocks, read % tokens_per_block)


def _group_by_size(tiles: Iterator[Tile], scores_per_key: int, attention: Attention) -> Iterator[list[Tile]]:
    """Yields lists of tiles that are within a factor of two of each other, and within the bounds together."""
    by_size: dict[tuple[int, int], list[Tile]] = defaultdict(list)
    for tile in tiles:
        by_size[(tile.num_tokens - 1).bit_length(), (max(tile.num_keys, FEW_KEYS) - 1).bit_length()].append(tile)
    for similar in by_size.values():
        _, most_tokens, most_keys = map(max, zip(*similar, strict=True))
        gathered_per_key = attention.num_kv_heads * (attention.head_size + attention.latent_size)
        room = min(MAX_SCORES // (scores_per_key * most_tokens), MAX_GATHERED // gathered_per_key)
        count = max(1, room // most_keys)
        yield from (similar[i : i + count] for i in range(0, len(similar), count))


def _is_fused(attention: Attention) -> bool:
    """Whether torch's fused attention can be used. It takes a bias only in 16 bits, which is too coarse for ALiBi."""
    has_bias = any(each is not None for each in (attention.alibi_slopes, attention.distance_bias, attention.sinks))
    return not (has_bias or attention.soft_cap or attention.latent_size) and attention.head_size % 8 == 0


def write_kv(qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache) -> None:
    counts = [attention.num_heads, 0 if attention.is_read_only else attention.num_kv_heads]
    values_start = sum(counts) * attention.head_size
    queries_and_keys = qkv[:, :values_start].unflatten(1, (-1, attention.head_size))
    if attention.head_gains is not None or attention.rope is not None:
        x = queries_and_keys.float()
        if attention.head_gains is not None:
            for part, gain in zip(x.split(counts, dim=1), attention.head_gains, strict=True):
                part.copy_(functional.rms_norm(part, gain.shape, gain, attention.head_eps))
        if attention.rope is not None:
            rope_positions = batch.positions if batch.rope_positions is None else batch.rope_positions
            cos, sin = attention.rope[rope_positions, :, None].unbind(1)
            pairs = cos.shape[-1]
            a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
            x[..., : 2 * pairs] = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
        queries_and_keys.copy_(x)
    if attention.is_read_only:
        return

    by_head = attention.num_kv_heads, attention.value_size
    values = qkv.narrow(1, values_start, prod(by_head)).unflatten(1, by_head)
    if attention.norms_values:
        values = functional.rms_norm(values.float(), by_head[1:], eps=attention.head_eps).to(values.dtype)
    positions = batch.positions.long()
    blocks = batch.block_table[batch.rows, positions // cache.tokens_per_block].long()
    offsets = positions % cache.tokens_per_block
    for half, new in (cache.keys, queries_and_keys[:, attention.num_heads :]), (cache.values, values):
        if half.dtype != new.dtype:  # not every release of torch saturates
            new = new.clamp(torch.finfo(half.dtype).min, torch.finfo(half.dtype).max).to(half.dtype)
        indexable(half)[:, blocks, offsets] = indexable(new).transpose(0, 1)


def indexable(tensor: Tensor) -> Tensor:
    """Views FP8 as bytes, since torch has few operations for it."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def attend(qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor) -> None:
    by_head = attention.num_kv_heads, attention.group, -1
    all_queries = qkv[:, : attention.num_heads * attention.head_size].unflatten(1, by_head)
    if (second_queries := latent_queries(qkv, attention)) is not None:
        all_queries = torch.cat([all_queries, second_queries.unflatten(1, by_head)], dim=-1)
    results = out.unflatten(1, by_head)
    for group in batch.plan.groups(attention, cache.tokens_per_block, batch.block_table):
        # Each is [tiles, kv heads, queries or keys, head size].
        queries = all_queries[group.tokens].transpose(1, 2).flatten(2, 3)
        keys, values = (_gather(half, group).to(qkv.dtype) for half in (cache.keys, cache.values))
        if attention.latent_size:
            keys = torch.cat([keys, values], dim=-1)
        is_visible = group.key_positions < group.ends
        if attention.window:
            is_visible &= group.key_positions > group.positions - attention.window

        if _is_fused(attention):
            with sdpa_kernel(BACKENDS):
                mixed = functional.scaled_dot_product_attention(
                    queries, keys, values, is_visible, scale=attention.scale
                )
        else:
            scores = _scores(queries.float(), keys.float(), group, attention).masked_fill_(~is_visible, -torch.inf)
            mixed = _softmax(scores, attention).to(values.dtype) @ values
        results[group.tokens] = mixed.unflatten(2, (-1, attention.group)).transpose(1, 2)


def _gather(half: Tensor, group: Group) -> Tensor:
    """Returns a group's keys or values. They are looked up as rows of the pool, which torch does fastest."""
    num_heads, num_blocks, tokens_per_block, size = half.shape
    head_rows, block_rows = half.stride(0) // size, half.stride(1) // size
    num_rows = (num_heads - 1) * head_rows + (num_blocks - 1) * block_rows + tokens_per_block
    first_rows = torch.arange(num_heads, device=half.device)[:, None] * head_rows
    rows = first_rows + group.offsets.add(group.blocks, alpha=block_rows)[:, None]
    return functional.embedding(rows, indexable(half).as_strided((num_rows, size), (size, 1))).view(half.dtype)


def _softmax(scores: Tensor, attention: Attention) -> Tensor:
    if attention.sinks is None:
        return scores.softmax(-1)
    sinks = attention.sinks.view(-1, attention.group, 1).repeat(1, scores.shape[2] // attention.group, 1)
    return torch.cat([scores, sinks.expand(len(scores), -1, -1, -1)], dim=-1).softmax(-1)[..., :-1]


def _scores(queries: Tensor, keys: Tensor, group: Group, attention: Attention) -> Tensor:
    scores = (queries @ keys.mT).mul_(attention.scale)
    if attention.soft_cap:
        scores.div_(attention.soft_cap).tanh_().mul_(attention.soft_cap)
    if attention.alibi_slopes is None and attention.distance_bias is None:
        return scores

    heads = torch.arange(attention.num_heads, device=scores.device).view(-1, attention.group, 1)
    heads, distances = heads.repeat(1, group.tokens.shape[1], 1), group.positions - group.key_positions
    if attention.alibi_slopes is not None:
        scores -= attention.alibi_slopes[heads] * distances
    if attention.distance_bias is not None:
        furthest = attention.distance_bias.shape[1] // 2
        scores += attention.distance_bias[heads, furthest + distances.clamp(-furthest, furthest)]
    return scores
