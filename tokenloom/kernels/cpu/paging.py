"""The KV cache's layout, and the write into it, with head norms and RoPE.

In a block, one head's keys are [head size, tokens padded to whole vectors], and its values [tokens, head size padded to
whole panels]. Both of attention's products can then use `multiply_tile`.
"""

import math
from typing import NamedTuple

from torch import Tensor

from tokenloom.kernels.cpu.functions import copy, sum_of_squares
from tokenloom.kernels.cpu.jit import Floats, Ints, Longs, Operator, arguments, function, given, inline
from tokenloom.kernels.cpu.simd import LANES, load_first, store_first
from tokenloom.kernels.cpu.thread_pool import Operation
from tokenloom.kernels.cpu.tile import PANEL
from tokenloom.kernels.interface import Attention, Batch, LayerCache

TOKENS_PER_WRITE = 16
QUERY, KEY = range(2)  # the rows of `Attention.head_gains`


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def block_shapes(head_size: int, tokens_per_block: int) -> tuple[tuple[int, int], tuple[int, int]]:
    return (head_size, round_up(tokens_per_block, LANES)), (tokens_per_block, round_up(head_size, PANEL))


class Paged(NamedTuple):
    """The arguments of the operators that write the cache and that attend."""

    qkv: Floats
    qkv_stride: int
    positions: Ints
    rows: Ints
    lengths: Ints
    rope_positions: Ints
    block_table: Ints
    blocks_per_row: int
    keys: Floats
    values: Floats
    key_head_stride: int
    key_block_stride: int
    value_head_stride: int
    value_block_stride: int
    tokens_per_block: int
    key_width: int
    value_width: int
    num_tokens: int
    tokens_per_piece: int
    num_kv_heads: int
    group: int
    head_size: int
    value_size: int
    is_read_only: bool
    rope: Floats
    rope_pairs: int
    head_gains: Floats
    head_eps: float
    norms_values: bool
    scale: float
    window: int
    soft_cap: float
    alibi_slopes: Floats
    distance_bias: Floats
    num_distances: int
    sinks: Floats
    out: Floats = None
    out_stride: int = 0
    scratch: Floats = None  # [threads, QUERIES_AT_ONCE, scratch stride]
    scratch_stride: int = 0
    latent_queries: Floats = None  # with the stride of qkv
    latent_panels: Floats = None  # [threads, latent size, PANEL]


def paged(qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, tokens_per_piece: int) -> Paged:
    return Paged(
        qkv=qkv,
        qkv_stride=qkv.stride(0),
        positions=batch.positions,
        rows=batch.rows,
        lengths=batch.lengths,
        rope_positions=batch.positions if batch.rope_positions is None else batch.rope_positions,
        block_table=batch.block_table,
        blocks_per_row=batch.block_table.stride(0),
        keys=cache.keys,
        values=cache.values,
        key_head_stride=cache.keys.stride(0),
        key_block_stride=cache.keys.stride(1),
        value_head_stride=cache.values.stride(0),
        value_block_stride=cache.values.stride(1),
        tokens_per_block=cache.tokens_per_block,
        key_width=cache.keys.shape[3],
        value_width=cache.values.shape[3],
        num_tokens=len(qkv),
        tokens_per_piece=tokens_per_piece,
        num_kv_heads=attention.num_kv_heads,
        group=attention.group,
        head_size=attention.head_size,
        value_size=attention.value_size,
        is_read_only=attention.is_read_only,
        rope=attention.rope,
        rope_pairs=0 if attention.rope is None else attention.rope.shape[2],
        head_gains=attention.head_gains,
        head_eps=attention.head_eps,
        norms_values=attention.norms_values,
        scale=attention.scale,
        window=attention.window or 2**30,
        soft_cap=attention.soft_cap or 0.0,
        alibi_slopes=attention.alibi_slopes,
        distance_bias=attention.distance_bias,
        num_distances=0 if attention.distance_bias is None else attention.distance_bias.shape[1],
        sinks=attention.sinks,
    )


def num_pieces(a: Paged) -> int:
    return a.num_kv_heads * -(-a.num_tokens // a.tokens_per_piece)


def write_kv(qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache) -> Operation:
    operands = paged(qkv, batch, attention, cache, TOKENS_PER_WRITE)
    return Operation(_write_kv, num_pieces(operands), operands)


@inline
def head_and_tokens(a: Paged, piece: int) -> tuple[int, int, int]:
    """Returns a piece's KV head, and the start and stop of its tokens.

    Pieces go head by head, so that a head's keys and values stay in the CPU's cache.
    """
    kv_head, part = divmod(piece, -(-a.num_tokens // a.tokens_per_piece))
    return kv_head, part * a.tokens_per_piece, min(a.num_tokens, (part + 1) * a.tokens_per_piece)


@inline
def key_block(a: Paged, kv_head: int, block: int) -> Floats:
    return a.keys + (kv_head * a.key_head_stride + block * a.key_block_stride)


@inline
def value_block(a: Paged, kv_head: int, block: int) -> Floats:
    return a.values + (kv_head * a.value_head_stride + block * a.value_block_stride)


@function
def _rotate(x: Floats, cosines: Floats, pairs: int) -> None:
    """Applies RoPE to one head in place. The sines follow the cosines."""
    for i in range(0, pairs, LANES):
        n = pairs - i
        cos, sin = load_first(cosines + i, n, 0.0), load_first(cosines + pairs + i, n, 0.0)
        first, second = load_first(x + i, n, 0.0), load_first(x + pairs + i, n, 0.0)
        store_first(x + i, n, first * cos - second * sin)
        store_first(x + pairs + i, n, second * cos + first * sin)


@function
def _normalize(x: Floats, gains: Floats, has_gains: bool, size: int, eps: float) -> None:
    """Applies an RMSNorm to one head in place."""
    scale = 1 / math.sqrt(sum_of_squares(x, size) / size + eps)
    for i in range(0, size, LANES):
        normed = load_first(x + i, size - i, 0.0) * scale
        store_first(x + i, size - i, normed * load_first(gains + i, size - i, 0.0) if has_gains else normed)


@inline
def _norm_and_rotate(a: Paged, head: Floats, gains_row: int, token: int) -> None:
    if given(a.head_gains):
        _normalize(head, a.head_gains + gains_row * a.head_size, True, a.head_size, a.head_eps)
    if given(a.rope):
        _rotate(head, a.rope + a.rope_positions[token] * 2 * a.rope_pairs, a.rope_pairs)


@Operator
def _write_kv(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Paged)
    kv_head, first, end = head_and_tokens(a, piece)
    for token in range(first, end):
        heads, position = a.qkv + token * a.qkv_stride, a.positions[token]
        for head in range(kv_head * a.group, (kv_head + 1) * a.group):
            _norm_and_rotate(a, heads + head * a.head_size, QUERY, token)
        if a.is_read_only:
            continue
        key = heads + (a.num_kv_heads * a.group + kv_head) * a.head_size
        value = key + a.num_kv_heads * a.head_size
        _norm_and_rotate(a, key, KEY, token)
        if a.norms_values:
            _normalize(value, a.head_gains, False, a.value_size, a.head_eps)
        index, offset = divmod(position, a.tokens_per_block)
        block = a.block_table[a.rows[token] * a.blocks_per_row + index]
        column = key_block(a, kv_head, block) + offset
        for i in range(a.head_size):
            column[i * a.key_width] = key[i]
        copy(value, value_block(a, kv_head, block) + offset * a.value_width, a.value_size)
