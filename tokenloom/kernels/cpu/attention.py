"""Computes attention over the paged KV cache. The rows of a tile are the queries that share a KV head.

A score is one chain over the head's elements, an output one chain over positions, and the softmax sums each
position in the lane that its absolute number picks. What a query cannot see adds an exact zero. So a token gets the
same bits in a prompt chunk of any size as when it is decoded alone.
"""

import math

from torch import Tensor

from tokenloom.kernels.cpu.functions import copy, exp, maximum, tanh
from tokenloom.kernels.cpu.jit import Floats, Ints, Longs, Operator, arguments, function, given, inline, spliced
from tokenloom.kernels.cpu.paging import Paged, head_and_tokens, key_block, num_pieces, paged, value_block
from tokenloom.kernels.cpu.simd import (
    LANES,
    fma,
    if_less,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    splat,
    store,
    store_first,
)
from tokenloom.kernels.cpu.thread_pool import Operation
from tokenloom.kernels.cpu.tile import PANEL, TILE_ROWS, multiply_tile, stack_tile
from tokenloom.kernels.heads import in_small_groups, latent_queries, with_copies
from tokenloom.kernels.interface import Attention, Batch, LayerCache

QUERIES_AT_ONCE = 24  # these share each read of a block, while it is in L1
FEW_TOKENS = 64  # up to here, pieces are small so that every thread gets some
MAX_LATENT_GROUP = 16


def scratch_width(batch: Batch, cache: LayerCache) -> int:
    """Returns how many floats of working memory a query needs, for itself, its output and its scores."""
    return (
        2 * max(cache.keys.shape[2], cache.values.shape[3])
        + batch.block_table.shape[1] * cache.tokens_per_block
        + PANEL
    )


def attend(
    qkv: Tensor,
    batch: Batch,
    attention: Attention,
    cache: LayerCache,
    out: Tensor,
    scratch: Tensor,
    latent_panels: Tensor | None,
) -> Operation:
    if attention.latent_size:
        cache = with_copies(cache, attention := in_small_groups(attention, MAX_LATENT_GROUP))
    num_queries = TILE_ROWS if len(qkv) <= FEW_TOKENS else QUERIES_AT_ONCE
    operands = paged(qkv, batch, attention, cache, num_queries // math.gcd(num_queries, attention.group))._replace(
        out=out,
        out_stride=out.stride(0),
        scratch=scratch,
        scratch_stride=scratch.stride(1),
        latent_queries=latent_queries(qkv, attention),
        latent_panels=latent_panels,
    )
    return Operation(_attend, num_pieces(operands), operands)


@Operator
def _attend(frame: Longs, piece: int, thread: int) -> None:
    a = arguments(frame, Paged)
    kv_head, token, end = head_and_tokens(a, piece)
    while token < end:
        run_end = token + 1
        while run_end < end and a.rows[run_end] == a.rows[token]:
            run_end += 1
        # Query q is head q % group of token q // group.
        for query in range(token * a.group, run_end * a.group, QUERIES_AT_ONCE):
            _attend_queries(a, kv_head, query, min(QUERIES_AT_ONCE, run_end * a.group - query), thread)
        token = run_end


@inline
def _end_of(a: Paged, token: int) -> int:
    """Returns the position after the last one that a token sees."""
    return a.lengths[token] if given(a.lengths) else a.positions[token] + 1


@spliced
def _attend_queries(a: Paged, kv_head: int, first_query: int, height: int, thread: int) -> None:
    """Computes attention for `height` queries of one sequence that share a KV head."""
    queries, width = a.scratch + thread * QUERIES_AT_ONCE * a.scratch_stride, max(a.head_size, a.value_width)
    outputs, scores = queries + width, queries + 2 * width
    first_token, last_token = first_query // a.group, (first_query + height - 1) // a.group
    blocks = a.block_table + a.rows[first_token] * a.blocks_per_row
    start, end = max(0, a.positions[first_token] + 1 - a.window), _end_of(a, last_token)

    for i in range(height):
        token, member = divmod(first_query + i, a.group)
        query = a.qkv + token * a.qkv_stride + (kv_head * a.group + member) * a.head_size
        copy(query, queries + i * a.scratch_stride, a.head_size)
    _score(a, kv_head, blocks, start, end, height, queries, scores)
    if given(a.latent_queries):
        panel = a.latent_panels + thread * a.value_size * PANEL
        for i in range(0, height, PANEL):
            count = min(PANEL, height - i)
            _pack_latent_queries(a, kv_head, first_query + i, count, panel)
            _add_latent_scores(a, blocks, start, end, count, panel, scores + i * a.scratch_stride)

    totals = stack_tile()
    for i in range(height):
        token, member = divmod(first_query + i, a.group)
        head = kv_head * a.group + member
        totals[i] = _exponentiate(a, scores + i * a.scratch_stride, start, end, head, token)
    _weigh_values(a, kv_head, blocks, start, end, height, scores, outputs)

    for i in range(height):
        token, member = divmod(first_query + i, a.group)
        out = a.out + token * a.out_stride + (kv_head * a.group + member) * a.value_size
        for j in range(0, a.value_size, LANES):
            store_first(out + j, a.value_size - j, load(outputs + i * a.scratch_stride + j) / totals[i])


@spliced
def _score(
    a: Paged, kv_head: int, blocks: Ints, start: int, end: int, height: int, queries: Floats, scores: Floats
) -> None:
    """Writes scores[query, position] for start <= position < end. The entries around those get garbage."""
    size, stride = a.tokens_per_block, a.scratch_stride
    last = (end - 1) // size
    index, offset = start // size, 0
    while index * size + offset < end:
        position = index * size + offset
        left = right = key_block(a, kv_head, blocks[index]) + offset
        whole = offset + LANES <= size
        index, offset = (index, offset + LANES) if offset + LANES < size else (index + 1, 0)
        if whole and index <= last:  # the next vector of keys follows without a gap, so it can share the tile
            right = key_block(a, kv_head, blocks[index]) + offset
            index, offset = (index, offset + LANES) if offset + LANES < size else (index + 1, 0)
        ahead = (blocks[min(index, last)] - blocks[position // size]) * a.key_block_stride
        for row in range(0, height, TILE_ROWS):
            rows, x, out = min(TILE_ROWS, height - row), queries + row * stride, scores + (row * stride + position)
            multiply_tile(rows, out, stride, x, stride, left, right, a.head_size, False, (a.key_width, ahead))


@function
def _pack_latent_queries(a: Paged, kv_head: int, first_query: int, count: int, panel: Floats) -> None:
    """Lays latent queries out as the columns of a panel."""
    for i in range(count):
        token, member = divmod(first_query + i, a.group)
        query = a.latent_queries + token * a.qkv_stride + (kv_head * a.group + member) * a.value_size
        for k in range(a.value_size):
            panel[k * PANEL + i] = query[k]


@function
def _add_latent_scores(a: Paged, blocks: Ints, start: int, end: int, count: int, panel: Floats, scores: Floats) -> None:
    """Adds the products of a panel of queries with the latents to their scores.

    The latents are stored once, in the layout of values. So they are the tile's rows here, and its sums are transposed.
    """
    sums, size, position = stack_tile(), a.tokens_per_block, start
    while position < end:
        rest = min(end - position, size - position % size)
        height = -(-rest // -(-rest // TILE_ROWS))
        latents = value_block(a, 0, blocks[position // size]) + position % size * a.value_width
        multiply_tile(
            height, sums, PANEL, latents, a.value_width, panel, panel + LANES, a.value_size, False, (PANEL, 0)
        )
        for i in range(count):
            for row in range(height):
                scores[i * a.scratch_stride + position + row] += sums[row * PANEL + i]
        position += height


@function
def _exponentiate(a: Paged, scores: Floats, start: int, end: int, head: int, token: int) -> float:
    """Turns one query's scores into unnormalised weights, 0 where it cannot see, and returns the softmax's sum."""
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
    if given(a.sinks):
        return lane_sum(total) + lane_max(exp(splat(a.sinks[head] - peak)))
    return lane_sum(total)


@spliced
def _weigh_values(
    a: Paged, kv_head: int, blocks: Ints, start: int, end: int, height: int, weights: Floats, outputs: Floats
) -> None:
    """Sums the weighted values from `start` to `end`. It reads no others, which may hold another request's NaN."""
    size, stride, width = a.tokens_per_block, a.scratch_stride, a.value_width
    last, longest_run = (end - 1) // size, 4 if a.value_block_stride == size * width else 1
    position = start
    while position < end:
        first = index = position // size
        # Blocks that are neighbours in the pool are one run of rows.
        while index < min(last, first + longest_run - 1) and blocks[index + 1] == blocks[index] + 1:
            index += 1
        depth = min(end, (index + 1) * size) - position
        ahead = (blocks[min(index + 1, last)] - blocks[first]) * a.value_block_stride
        values = value_block(a, kv_head, blocks[first]) + position % size * width
        for row in range(0, height, TILE_ROWS):
            rows, x, resume = min(TILE_ROWS, height - row), weights + (row * stride + position), position > start
            for j in range(0, width, PANEL):
                left, out = values + j, outputs + (row * stride + j)
                multiply_tile(rows, out, stride, x, stride, left, left + LANES, depth, resume, (width, ahead))
        position += depth
