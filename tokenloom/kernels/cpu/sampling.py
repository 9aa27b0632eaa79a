"""Sampling on the CPU. Each row is one piece of work, and the vocabulary is never sorted."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tokenloom.kernels.cpu.functions import exp, largest, minimum
from tokenloom.kernels.cpu.jit import Floats, Ints, Longs, Operator, arguments, function, inline, view_as
from tokenloom.kernels.cpu.simd import LANES, all_less, floor, if_less, lane_sum, load_first, splat, store_first
from tokenloom.kernels.cpu.thread_pool import Operation
from tokenloom.kernels.interface import GOLDEN, MIX_1, MIX_2, Draws, SamplingRow, SamplingTable
from tokenloom.messages.sentinels import ALL_BANNED, NOT_A_NUMBER

LARGEST = float(np.finfo(np.float32).max)
SMALLEST = float(np.finfo(np.float32).smallest_normal)
NUM_SETTINGS = len(SamplingRow._fields)


class Sample(NamedTuple):
    logits: Floats
    stride: int
    vocab_size: int
    rows: Ints
    positions: Ints
    scratch: Floats  # [threads, 2, vocab]: the weights of the tokens still in the draw, and their ids
    settings: Floats
    seeds: Longs
    counts: Floats
    biases: Floats
    drawn: Ints
    draws: Ints  # as `Draws.words`
    num_draws: int


def sample(
    logits: Tensor, rows: Tensor, positions: Tensor, table: SamplingTable, scratch: Tensor, draws: Draws
) -> Operation:
    count, size = logits.shape
    operands = Sample(logits, logits.stride(0), size, rows, positions, scratch, *table, draws.words, count)
    return Operation(_sample, count, operands)


@Operator
def _sample(frame: Longs, i: int, thread: int) -> None:
    a = arguments(frame, Sample)
    x, row, size = a.logits + i * a.stride, a.rows[i], a.vocab_size
    k = a.settings + row * NUM_SETTINGS
    settings = SamplingRow(k[0], k[1], k[2], k[3], k[4], k[5], k[6], k[7], k[8])
    weights = a.scratch + thread * 2 * size
    ids = view_as(weights + size, np.int32)

    _adjust(x, size, settings, a.counts + int(settings.counts_row) * size, a.biases + int(settings.bias_row) * size)
    peak = largest(x, size)
    total = _weigh(x, size, peak, weights)
    if math.isnan(total):
        a.drawn[row] = a.draws[i] = ALL_BANNED if _all_below(x, size, -LARGEST) else NOT_A_NUMBER
        return

    if settings.top_k == 1:
        token, top_k_mass = _first_at_least(x, size, peak), 1.0
    else:
        count, top_k_mass = _filter(weights, ids, size, total, settings)
        token = _race(weights, ids, count, a.seeds[row], a.positions[i])
    _normalize(x, size, peak, total)
    a.drawn[row] = a.draws[i] = token
    floats = view_as(a.draws, np.float32) + i
    floats[a.num_draws] = x[token]
    floats[2 * a.num_draws] = np.log(np.float32(top_k_mass)) - np.log(total)


@function
def _adjust(logits: Floats, size: int, settings: SamplingRow, counts: Floats, biases: Floats) -> None:
    """Applies the bias, temperature and penalties. Infinity has no softmax, so the largest float replaces it."""
    for i in range(0, size, LANES):
        x = minimum(load_first(logits + i, size - i, 0.0), LARGEST)
        if settings.bias_row:
            x = x + load_first(biases + i, size - i, 0.0)
        if settings.temperature != 1:
            x = x / settings.temperature
        if settings.counts_row:
            count = load_first(counts + i, size - i, 0.0)
            x = if_less(
                0.0, count, if_less(x, 0.0, x * settings.repetition_penalty, x / settings.repetition_penalty), x
            )
            x = if_less(count, 1.0, x, x - settings.presence_penalty - settings.frequency_penalty * floor(count))
        store_first(logits + i, size - i, minimum(x, LARGEST))


@function
def _weigh(logits: Floats, size: int, peak: float, weights: Floats) -> float:
    """Stores exp(logit - peak), so the best token weighs exactly 1, and returns the sum."""
    total = splat(0.0)
    for i in range(0, size, LANES):
        weight = exp(load_first(logits + i, size - i, -math.inf) - peak)
        store_first(weights + i, size - i, weight)
        total = total + weight
    return lane_sum(total)


@function
def _normalize(logits: Floats, size: int, peak: float, total: float) -> None:
    """Turns logits into log probs in place."""
    log_total = np.log(total)
    for i in range(0, size, LANES):
        store_first(logits + i, size - i, load_first(logits + i, size - i, 0.0) - peak - log_total)


@function
def _first_at_least(values: Floats, size: int, bound: float) -> int:
    """Returns the index of the first value that is not below the bound, or `size` if there is none."""
    for start in range(0, size, LANES):
        if not all_less(load_first(values + start, size - start, -math.inf), bound):
            for i in range(start, min(size, start + LANES)):
                if not values[i] < bound:
                    return i
    return size


@inline
def _all_below(values: Floats, size: int, bound: float) -> bool:
    return _first_at_least(values, size, np.float32(bound)) == size


@function
def _filter(weights: Floats, ids: Ints, size: int, total: float, settings: SamplingRow) -> tuple[int, float]:
    """Moves the tokens that min-p, top-k and top-p keep to the front. Returns their number and top-k's mass."""
    for i in range(size):
        ids[i] = i
    count, mass = size, total
    if settings.min_p:
        count = _keep(weights, ids, count, settings.min_p)
    if 0 < settings.top_k < count:
        count = _keep_heaviest(weights, ids, count, settings.top_k, False)
    if count < size:
        mass = _tally(weights, count, np.float32(SMALLEST))[1]
    if settings.top_p < 1:
        count = _keep_heaviest(weights, ids, count, settings.top_p * mass, True)
    return count, mass if settings.top_k else total


@function
def _tally(weights: Floats, count: int, bound: float) -> tuple[float, float]:
    """Returns the number and the sum of the weights that reach a positive bound."""
    number = mass = splat(0.0)
    for i in range(0, count, LANES):
        weight = load_first(weights + i, count - i, 0.0)
        number, mass = number + if_less(weight, bound, 0.0, 1.0), mass + if_less(weight, bound, 0.0, weight)
    return lane_sum(number), lane_sum(mass)


@function
def _keep(weights: Floats, ids: Ints, count: int, bound: float) -> int:
    """Moves the tokens whose weights reach the bound to the front, and returns their number."""
    kept = 0
    for start in range(0, count, LANES):
        if not all_less(load_first(weights + start, count - start, 0.0), bound):
            for i in range(start, min(count, start + LANES)):
                weights[kept], ids[kept] = weights[i], ids[i]
                kept += weights[kept] >= bound
    return kept


@function
def _keep_heaviest(weights: Floats, ids: Ints, count: int, target: float, by_mass: bool) -> int:
    """Keeps the heaviest tokens whose number, or mass, just reaches the target.

    Bisects on the bits of the bound, which order as positive floats do, and drops the losers as it goes.
    """
    low, high = np.int64(np.float32(SMALLEST).view(np.int32)), np.int64(np.float32(1).view(np.int32)) + 1
    while high - low > 1:
        middle = (low + high) // 2
        bound = np.int32(middle).view(np.float32)
        number, mass = _tally(weights, count, bound)
        if (mass if by_mass else number) < target:
            high = middle
        else:
            low = middle
            if number < count // 4:
                count = _keep(weights, ids, count, bound)
    return _keep(weights, ids, count, np.int32(low).view(np.float32))


@inline
def _mix(z: np.uint64) -> np.uint64:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(MIX_1)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(MIX_2)
    return z ^ (z >> np.uint64(31))


@function
def _race(weights: Floats, ids: Ints, count: int, seed: int, position: int) -> int:
    """Draws the token with the largest weight divided by exponential noise, which is equivalent to Gumbel-max."""
    key = _mix(_mix(np.uint64(seed)) + np.uint64(GOLDEN) * np.uint64(position + 1))
    winner, best = ids[0], 0.0
    for i in range(count):
        uniform = (np.int64(_mix(key + np.uint64(GOLDEN) * np.uint64(ids[i] + 1)) >> np.uint64(12)) + 0.5) * 2.0**-52
        # The noise, -log(1 - u), is at least u, which rules most tokens out without a logarithm.
        if weights[i] > best * uniform:
            score = weights[i] / -math.log1p(-uniform)
            if score > best:
                winner, best = ids[i], score
    return winner


class LogSoftmax(NamedTuple):
    logits: Floats
    stride: int
    size: int
    scratch: Floats  # [threads, size]


def log_softmax(logits: Tensor, scratch: Tensor) -> Operation:
    return Operation(_log_softmax, len(logits), LogSoftmax(logits, logits.stride(0), logits.shape[1], scratch))


@Operator
def _log_softmax(frame: Longs, row: int, thread: int) -> None:
    a = arguments(frame, LogSoftmax)
    x = a.logits + row * a.stride
    peak = largest(x, a.size)
    _normalize(x, a.size, peak, _weigh(x, a.size, peak, a.scratch + thread * a.size))


class TopK(NamedTuple):
    values: Floats
    stride: int
    size: int
    k: int
    best: Floats
    columns: Ints


def top_k(values: Tensor, best: Tensor, columns: Tensor) -> Operation:
    return Operation(_top_k, len(values), TopK(values, values.stride(0), values.shape[1], best.shape[1], best, columns))


@Operator
def _top_k(frame: Longs, row: int, _: int) -> None:
    """Finds a row's best values by an insertion sort that skips whole vectors below the k-th best so far."""
    a = arguments(frame, TopK)
    values, best, columns = a.values + row * a.stride, a.best + row * a.k, a.columns + row * a.k
    column = 0
    while column < a.size:
        value, place = values[column], min(column, a.k)
        while place > 0 and best[place - 1] < value:
            if place < a.k:
                best[place], columns[place] = best[place - 1], columns[place - 1]
            place -= 1
        if place < a.k:
            best[place], columns[place] = value, column
        column += 1
        if column >= a.k:
            column += _first_at_least(values + column, a.size - column, best[a.k - 1])
