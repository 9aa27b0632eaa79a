"""From logits to tokens, one row a program, with no sort over the vocabulary.

A pass may read what other threads wrote in the pass before, so a barrier follows each that writes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels import interface, outcomes
from tokenloom.kernels.cuda.functions import AS_WRITTEN, Block, Pointer, own_row
from tokenloom.kernels.interface import Draws, Knobs, SamplingTable

MAX_BLOCK = 8192
NUM_RANKED_AT_ONCE = 64  # rows, whose keys take several times their own memory
INF, LARGEST = tl.constexpr(float("inf")), tl.constexpr(torch.finfo(torch.float32).max)
RANGE = tl.constexpr(87.0)  # a token this far below the best weighs less than a float32 can say
GOLDEN, MIX_1, MIX_2 = map(tl.constexpr, (interface.GOLDEN, interface.MIX_1, interface.MIX_2))
NOT_A_NUMBER, ALL_BANNED = tl.constexpr(outcomes.NOT_A_NUMBER), tl.constexpr(outcomes.ALL_BANNED)
NUM_KNOBS = tl.constexpr(len(Knobs._fields))
TEMPERATURE, TOP_K, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY, HAS_COUNTS, HAS_BIAS = map(
    tl.constexpr, range(len(Knobs._fields))
)


def _block_for(logits: Tensor) -> dict[str, int]:
    block = min(triton.next_power_of_2(logits.shape[1]), MAX_BLOCK)
    return {"block": block, "num_warps": max(block // 512, 1)} | AS_WRITTEN


def sample(logits: Tensor, rows: Tensor, positions: Tensor, table: SamplingTable, draws: Draws) -> None:
    operands = logits, logits.stride(0), logits.shape[1], rows, positions, *table, *draws.split()
    _sample[(len(logits),)](*operands, **_block_for(logits))


@triton.jit(do_not_specialize_on_alignment=["rows", "positions", "tokens", "log_probs", "top_k_log_mass"])
def _sample(
    logits: Pointer,
    stride: int,
    size: int,
    rows: Pointer,
    positions: Pointer,
    knobs: Pointer,
    seeds: Pointer,
    counts: Pointer,
    biases: Pointer,
    drawn: Pointer,
    tokens: Pointer,
    log_probs: Pointer,
    top_k_log_mass: Pointer,
    block: tl.constexpr,
) -> None:
    entry = own_row(0)
    x, row = logits + entry * stride, tl.load(rows + entry).to(tl.int64)
    knobs += row * NUM_KNOBS
    peak = _adjust(
        x,
        size,
        knobs,
        counts + tl.load(knobs + HAS_COUNTS).to(tl.int64) * size,
        biases + tl.load(knobs + HAS_BIAS).to(tl.int64) * size,
        block,
    )
    if tl.abs(peak) == INF:
        outcome = tl.where(peak > 0, NOT_A_NUMBER, ALL_BANNED)
        tl.store(tokens + entry, outcome)
        tl.store(drawn + row, outcome)
        return

    token, top = _normalize(x, size, peak, block)
    top_k, top_p, min_p = tl.load(knobs + TOP_K), tl.load(knobs + TOP_P), tl.load(knobs + MIN_P)
    log_mass = top
    if top_k != 1:
        bound, mass = top - RANGE, 1.0
        if min_p > 0:
            bound = tl.maximum(bound, top + tl.log(min_p))
        if (top_k > 0) & (top_k < size):
            bound = _boundary(x, size, bound, top, top_k, False, block)
        if (top_k > 0) | (min_p > 0):
            mass, _, _ = _tally(x, size, bound, True, block)
        log_mass = tl.where(top_k > 0, tl.log(mass), 0.0)
        if top_p < 1:
            bound = _boundary(x, size, bound, top, top_p * mass, True, block)
        token = _race(x, size, bound, tl.load(seeds + row), tl.load(positions + entry), block)
    tl.store(tokens + entry, token)
    tl.store(drawn + row, token)
    tl.store(log_probs + entry, tl.load(x + token))
    tl.store(top_k_log_mass + entry, log_mass)


@triton.jit
def _adjust(logits: Pointer, size: int, knobs: Pointer, counts: Pointer, biases: Pointer, block: tl.constexpr) -> Block:
    """Bias, temperature and penalties. Returns the greatest result, where a NaN, and nothing else, is infinity."""
    has_bias, has_counts = tl.load(knobs + HAS_BIAS) != 0, tl.load(knobs + HAS_COUNTS) != 0
    temperature, repetition = tl.load(knobs + TEMPERATURE), tl.load(knobs + REPETITION)
    presence, frequency = tl.load(knobs + PRESENCE), tl.load(knobs + FREQUENCY)
    peaks = tl.full((block,), -INF, tl.float32)
    for start in range(0, size, block):
        i = start + tl.arange(0, block)
        x = tl.load(logits + i, i < size, -INF)
        x = tl.where(x > LARGEST, LARGEST, x)
        if has_bias:
            x += tl.load(biases + i, i < size, 0.0)
        x /= temperature
        if has_counts:
            count = tl.load(counts + i, i < size, 0.0)
            x = tl.where(count > 0, tl.where(x < 0, x * repetition, x / repetition), x)
            x = tl.where(count >= 1, x - presence - frequency * tl.floor(count), x)
        x = tl.where(x > LARGEST, LARGEST, x)
        tl.store(logits + i, x, i < size)
        peaks = tl.maximum(peaks, tl.where(x == x, x, INF))
    tl.debug_barrier()
    return tl.max(peaks)


@triton.jit
def _normalize(logits: Pointer, size: int, peak: Block, block: tl.constexpr) -> tuple[Block, Block]:
    """Leaves log probs. Returns the first of the likeliest tokens, and its log prob."""
    totals, firsts = tl.zeros((block,), tl.float32), tl.full((block,), 2**30, tl.int32)
    for start in range(0, size, block):
        i = start + tl.arange(0, block)
        x = tl.load(logits + i, i < size, -INF)
        totals, firsts = totals + tl.exp(x - peak), tl.where(x == peak, tl.minimum(firsts, i), firsts)
    top = 0 - tl.log(tl.sum(totals))
    for start in range(0, size, block):
        i = start + tl.arange(0, block)
        tl.store(logits + i, tl.load(logits + i, i < size, 0.0) - peak + top, i < size)
    tl.debug_barrier()
    return tl.min(firsts), top


@triton.jit
def _tally(
    log_probs: Pointer, size: int, bound: Block, by_mass: tl.constexpr, block: tl.constexpr
) -> tuple[Block, Block, Block]:
    """The number or the mass of the tokens that reach a bound, and the log probs next below it and next above."""
    amounts = tl.zeros((block,), tl.float32)
    below, above = tl.full((block,), -INF, tl.float32), tl.full((block,), INF, tl.float32)
    for start in range(0, size, block):
        i = start + tl.arange(0, block)
        x = tl.load(log_probs + i, i < size, -INF)
        amounts += tl.where(x < bound, 0.0, tl.exp(x) if by_mass else 1.0)
        below, above = (
            tl.where(x < bound, tl.maximum(below, x), below),
            tl.where(x < bound, above, tl.minimum(above, x)),
        )
    return tl.sum(amounts), tl.max(below), tl.min(above)


@triton.jit
def _boundary(
    log_probs: Pointer, size: int, low: Block, high: Block, target: Block, by_mass: tl.constexpr, block: tl.constexpr
) -> Block:
    """The highest bound that keeps the target number or mass of tokens, or else `low`.

    Each end of the bisection moves to a log prob that occurs, so it takes about as many passes as the tokens differ.
    """
    while low < high:
        middle = 0.5 * low + 0.5 * high
        amount, below, above = _tally(log_probs, size, tl.where(middle > low, middle, high), by_mass, block)
        low, high = tl.where(amount < target, low, above), tl.where(amount < target, below, high)
    return low


@triton.jit
def _mix(z: Block) -> Block:
    z = (z ^ (z >> 30)) * MIX_1
    z = (z ^ (z >> 27)) * MIX_2
    return z ^ (z >> 31)


@triton.jit
def _race(log_probs: Pointer, size: int, bound: Block, seed: Block, position: Block, block: tl.constexpr) -> Block:
    """Gumbel-max. Winners draw a small u, which a float holds to full precision and the series keeps so."""
    key = _mix(_mix(seed.to(tl.uint64)) + (position + 1).to(tl.uint64) * GOLDEN)
    bests, winners = tl.full((block,), -INF, tl.float32), tl.zeros((block,), tl.int32)
    for start in range(0, size, block):
        i = start + tl.arange(0, block)
        x = tl.load(log_probs + i, i < size, -INF)
        bits = _mix(key + (i + 1).to(tl.uint64) * GOLDEN) >> 12
        u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-52, 1 - 2.0**-24)
        series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
        score = tl.where(x < bound, -INF, x - tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u))))
        bests, winners = tl.maximum(bests, score), tl.where(score > bests, i, winners)
    return tl.min(tl.where(bests == tl.max(bests), winners, size))


def log_softmax(logits: Tensor) -> None:
    _log_softmax[(len(logits),)](logits, logits.stride(0), logits.shape[1], **_block_for(logits))


@triton.jit
def _log_softmax(logits: Pointer, stride: int, size: int, block: tl.constexpr) -> None:
    x, peaks = logits + own_row(0) * stride, tl.full((block,), -INF, tl.float32)
    for start in range(0, size, block):
        i = start + tl.arange(0, block)
        peaks = tl.maximum(peaks, tl.load(x + i, i < size, -INF))
    _normalize(x, size, tl.max(peaks), block)


def top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """torch's radix selection breaks ties as it likes, so it is given keys that have none."""
    k = min(k, values.shape[1])
    columns = torch.cat([_keys(rows).topk(k).indices for rows in values.split(NUM_RANKED_AT_ONCE)])
    return values.gather(1, columns), columns.int()


def _keys(values: Tensor) -> Tensor:
    bits, size = (values + 0.0).view(torch.int32), values.shape[1]  # the sum has no negative zero
    in_order = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return in_order.long().mul_(size).sub_(torch.arange(size, device=values.device))
