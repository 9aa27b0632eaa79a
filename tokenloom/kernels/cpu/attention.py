"""RoPE, the cache write and paged attention.

In a block, one head's keys are [head size, slots] and its values [tokens, width], with slots and width padded to
whole vectors and panels. Both products are then tiles whose rows are the queries that share a KV head.

A score is one chain over the head's elements, an output one chain over positions, and the softmax sums each
position in the lane that its absolute number picks. What a query cannot see adds an exact zero. So a token gets the
same bits in a prompt chunk of any size as when it is decoded alone.
"""

import math
from typing import NamedTuple

from torch import Tensor

from tokenloom.kernels.cpu.functions import copy, exp, maximum, tanh
from tokenloom.kernels.cpu.jit import Floats, Ints, Longs, Operator, arguments, function, given, inline
from tokenloom.kernels.cpu.simd import (
    LANES,
    fma,
    if_less,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    load_first,
    splat,
    store,
    store_first,
)
from tokenloom.kernels.cpu.team import Operation
from tokenloom.kernels.cpu.tile import PANEL, TILE_ROWS, multiply_tile, stack_tile
from tokenloom.kernels.interface import Attention, Batch, LayerCache

TOKENS_PER_WRITE = 16
QUERIES_AT_ONCE = 24  # their tiles take turns at each block, while it is in L1
FEW_TOKENS = 64  # up to here, pieces are small so that every thread gets some


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def block_shapes(head_size: int, tokens_per_block: int) -> tuple[tuple[int, int], tuple[int, int]]:
    return (head_size, _round_up(tokens_per_block, LANES)), (tokens_per_block, _round_up(head_size, PANEL))


def scratch_width(batch: Batch, cache: LayerCache) -> int:
    """Floats that a query needs: itself, its output and its scores. An odd number of vectors spreads cache sets."""
    scores = batch.block_table.shape[1] * cache.tokens_per_block + PANEL
    return _round_up(2 * cache.values.shape[3] + scores, PANEL) + LANES


class Paged(NamedTuple):
    qkv: Floats
    qkv_stride: int
    positions: Ints
    rows: Ints
    lengths: Ints
    angles: Ints
    block_table: Ints
    blocks_per_row: int
    keys: Floats
    values: Floats
    num_blocks: int
    tokens_per_block: int
    key_slots: int
    value_width: int
    num_tokens: int
    tokens_per_piece: int
    num_kv_heads: int
    group: int
    head_size: int
    rope: Floats
    rope_pairs: int
    head_gains: Floats
    head_eps: float
    scale: float
    window: int
    soft_cap: float
    alibi_slopes: Floats
    distance_bias: Floats
    num_distances: int
    out: Floats = None
    out_stride: int = 0
    scratch: Floats = None  # [threads, QUERIES_AT_ONCE, scratch stride]
    scratch_stride: int = 0


def _paged(qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, tokens_per_piece: int) -> Paged:
    return Paged(
        qkv=qkv,
        qkv_stride=qkv.stride(0),
        positions=batch.positions,
        rows=batch.rows,
        lengths=batch.lengths,
        angles=batch.positions if batch.angles is None else batch.angles,
        block_table=batch.block_table,
        blocks_per_row=batch.block_table.stride(0),
        keys=cache.keys,
        values=cache.values,
        num_blocks=cache.keys.shape[1],
        tokens_per_block=cache.tokens_per_block,
        key_slots=cache.keys.shape[3],
        value_width=cache.values.shape[3],
        num_tokens=len(qkv),
        tokens_per_piece=tokens_per_piece,
        num_kv_heads=attention.num_kv_heads,
        group=attention.group,
        head_size=attention.head_size,
        rope=attention.rope,
        rope_pairs=0 if attention.rope is None else attention.rope.shape[2],
        head_gains=attention.head_gains,
        head_eps=attention.head_eps,
        scale=attention.scale,
        window=attention.window or 2**30,
        soft_cap=attention.soft_cap or 0.0,
        alibi_slopes=attention.alibi_slopes,
        distance_bias=attention.distance_bias,
        num_distances=0 if attention.distance_bias is None else attention.distance_bias.shape[1],
    )


def _num_pieces(a: Paged) -> int:
    return a.num_kv_heads * -(-a.num_tokens // a.tokens_per_piece)


def write_kv(qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache) -> Operation:
    operands = _paged(qkv, batch, attention, cache, TOKENS_PER_WRITE)
    return Operation(_write_kv, _num_pieces(operands), operands)


def attend(
    qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor, scratch: Tensor
) -> Operation:
    num_queries = TILE_ROWS if len(qkv) <= FEW_TOKENS else QUERIES_AT_ONCE
    operands = _paged(qkv, batch, attention, cache, num_queries // math.gcd(num_queries, attention.group))._replace(
        out=out, out_stride=out.stride(0), scratch=scratch, scratch_stride=scratch.stride(1)
    )
    return Operation(_attend, _num_pieces(operands), operands)


@inline
def _head_and_tokens(a: Paged, piece: int) -> tuple[int, int, int]:
    """Pieces go head by head, so that a head's keys and values stay in the CPU's cache."""
    kv_head, part = divmod(piece, -(-a.num_tokens // a.tokens_per_piece))
    return kv_head, part * a.tokens_per_piece, min(a.num_tokens, (part + 1) * a.tokens_per_piece)


@inline
def _key_block(a: Paged, kv_head: int, block: int) -> Floats:
    return a.keys + (kv_head * a.num_blocks + block) * a.head_size * a.key_slots


@inline
def _value_block(a: Paged, kv_head: int, block: int) -> Floats:
    return a.values + (kv_head * a.num_blocks + block) * a.tokens_per_block * a.value_width


@function
def _rotate(x: Floats, cosines: Floats, pairs: int) -> None:
    for i in range(0, pairs, LANES):
        n = pairs - i
        cos, sin = load_first(cosines + i, n, 0.0), load_first(cosines + pairs + i, n, 0.0)
        first, second = load_first(x + i, n, 0.0), load_first(x + pairs + i, n, 0.0)
        store_first(x + i, n, first * cos - second * sin)
        store_first(x + pairs + i, n, second * cos + first * sin)


@function
def _normalize(x: Floats, gains: Floats, size: int, eps: float) -> None:
    squares = splat(0.0)
    for i in range(0, size, LANES):
        squares = fma(load_first(x + i, size - i, 0.0), load_first(x + i, size - i, 0.0), squares)
    scale = 1 / math.sqrt(lane_sum(squares) / size + eps)
    for i in range(0, size, LANES):
        store_first(x + i, size - i, load_first(x + i, size - i, 0.0) * scale * load_first(gains + i, size - i, 0.0))


@Operator
def _write_kv(frame: Longs, piece: int, _: int) -> None:
    a = arguments(frame, Paged)
    kv_head, first, end = _head_and_tokens(a, piece)
    for token in range(first, end):
        heads, position = a.qkv + token * a.qkv_stride, a.positions[token]
        key = heads + (a.num_kv_heads * a.group + kv_head) * a.head_size
        if given(a.head_gains):
            _normalize(key, a.head_gains + a.head_size, a.head_size, a.head_eps)
            for head in range(kv_head * a.group, (kv_head + 1) * a.group):
                _normalize(heads + head * a.head_size, a.head_gains, a.head_size, a.head_eps)
        if given(a.rope):
            cosines = a.rope + a.angles[token] * 2 * a.rope_pairs
            _rotate(key, cosines, a.rope_pairs)
            for head in range(kv_head * a.group, (kv_head + 1) * a.group):
                _rotate(heads + head * a.head_size, cosines, a.rope_pairs)
        index, slot = divmod(position, a.tokens_per_block)
        block = a.block_table[a.rows[token] * a.blocks_per_row + index]
        column = _key_block(a, kv_head, block) + slot
        for i in range(a.head_size):
            column[i * a.key_slots] = key[i]
        value = key + a.num_kv_heads * a.head_size
        copy(value, _value_block(a, kv_head, block) + slot * a.value_width, a.head_size)


@Operator
def _attend(frame: Longs, piece: int, thread: int) -> None:
    a = arguments(frame, Paged)
    kv_head, token, end = _head_and_tokens(a, piece)
    scratch = a.scratch + thread * QUERIES_AT_ONCE * a.scratch_stride
    while token < end:
        run_end = token + 1
        while run_end < end and a.rows[run_end] == a.rows[token]:
            run_end += 1
        # Query q is head q % group of token q // group.
        for query in range(token * a.group, run_end * a.group, QUERIES_AT_ONCE):
            _attend_queries(a, kv_head, query, min(QUERIES_AT_ONCE, run_end * a.group - query), scratch)
        token = run_end


@inline
def _end_of(a: Paged, token: int) -> int:
    """The position after the last that a token sees."""
    return a.lengths[token] if given(a.lengths) else a.positions[token] + 1


@function
def _attend_queries(a: Paged, kv_head: int, first_query: int, height: int, scratch: Floats) -> None:
    queries, outputs, scores = scratch, scratch + a.value_width, scratch + 2 * a.value_width
    first_token, last_token = first_query // a.group, (first_query + height - 1) // a.group
    blocks = a.block_table + a.rows[first_token] * a.blocks_per_row
    start, end = max(0, a.positions[first_token] + 1 - a.window), _end_of(a, last_token)

    for i in range(height):
        token, member = divmod(first_query + i, a.group)
        query = a.qkv + token * a.qkv_stride + (kv_head * a.group + member) * a.head_size
        copy(query, queries + i * a.scratch_stride, a.head_size)
    _score(a, kv_head, blocks, start, end, height, queries, scores)

    totals = stack_tile()
    for i in range(height):
        token, member = divmod(first_query + i, a.group)
        head = kv_head * a.group + member
        totals[i] = _exponentiate(a, scores + i * a.scratch_stride, start, end, head, token)
    _weigh_values(a, kv_head, blocks, start, end, height, scores, outputs)

    for i in range(height):
        token, member = divmod(first_query + i, a.group)
        out = a.out + token * a.out_stride + (kv_head * a.group + member) * a.head_size
        for j in range(0, a.head_size, LANES):
            store_first(out + j, a.head_size - j, load(outputs + i * a.scratch_stride + j) / totals[i])


@function
def _score(
    a: Paged, kv_head: int, blocks: Ints, start: int, end: int, height: int, queries: Floats, scores: Floats
) -> None:
    """scores[query, position] for start <= position < end; the slots around them get rubbish."""
    size, stride = a.tokens_per_block, a.scratch_stride
    last = (end - 1) // size
    index, slot = start // size, 0
    while index * size + slot < end:
        position = index * size + slot
        left = right = _key_block(a, kv_head, blocks[index]) + slot
        whole = slot + LANES <= size
        index, slot = (index, slot + LANES) if slot + LANES < size else (index + 1, 0)
        if whole and index <= last:  # the next vector of keys follows without a gap, so it can share the tile
            right = _key_block(a, kv_head, blocks[index]) + slot
            index, slot = (index, slot + LANES) if slot + LANES < size else (index + 1, 0)
        ahead = (blocks[min(index, last)] - blocks[position // size]) * a.head_size * a.key_slots
        for row in range(0, height, TILE_ROWS):
            rows, x, out = min(TILE_ROWS, height - row), queries + row * stride, scores + (row * stride + position)
            multiply_tile(rows, out, stride, x, stride, left, right, a.key_slots, a.head_size, False, ahead)


@function
def _exponentiate(a: Paged, scores: Floats, start: int, end: int, head: int, token: int) -> float:
    """Turns one query's scores into unnormalised weights, 0 where it cannot see, and returns their sum."""
    position, newest = a.positions[token], _end_of(a, token) - 1
    oldest = max(0, position + 1 - a.window)
    top = splat(-math.inf)
    for i in range(start - start % LANES, end, LANES):
        x, distance = load(scores + i) * a.scale, (position - i) - lane_numbers()
        if a.soft_cap:
            x = a.soft_cap * tanh(x / a.soft_cap)
        if given(a.alibi_slopes):
            x = fma(distance, -a.alibi_slopes[head], x)
        if given(a.distance_bias):
            bias = stack_tile()
            for lane in range(LANES):
                column = min(max(a.num_distances // 2 + position - i - lane, 0), a.num_distances - 1)
                bias[lane] = a.distance_bias[head * a.num_distances + column]
            x = x + load(bias)
        if i < oldest or i + LANES > newest:
            x = if_less(distance, position - newest, -math.inf, if_less(distance, a.window, x, -math.inf))
        store(scores + i, x)
        top = maximum(top, x)

    peak, total = lane_max(top), splat(0.0)
    for i in range(start - start % LANES, end, LANES):
        weight = exp(load(scores + i) - peak)
        store(scores + i, weight)
        total = total + weight
    return lane_sum(total)


@function
def _weigh_values(
    a: Paged, kv_head: int, blocks: Ints, start: int, end: int, height: int, weights: Floats, outputs: Floats
) -> None:
    """Reads only the slots from start to end: the others may hold another request's NaN."""
    size, stride, width = a.tokens_per_block, a.scratch_stride, a.value_width
    last = (end - 1) // size
    position = start
    while position < end:
        first = index = position // size
        # Blocks that are neighbours in the pool are one run of rows.
        while index < min(last, first + 3) and blocks[index + 1] == blocks[index] + 1:
            index += 1
        depth = min(end, (index + 1) * size) - position
        ahead = (blocks[min(index + 1, last)] - blocks[first]) * size * width
        values = _value_block(a, kv_head, blocks[first]) + position % size * width
        for row in range(0, height, TILE_ROWS):
            rows, x, resume = min(TILE_ROWS, height - row), weights + (row * stride + position), position > start
            for j in range(0, width, PANEL):
                left, out = values + j, outputs + (row * stride + j)
                multiply_tile(rows, out, stride, x, stride, left, left + LANES, width, depth, resume, ahead)
        position += depth
