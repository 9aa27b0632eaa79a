"""Sampling in three kernels, with no sort. The first two split the vocabulary into chunks, one for each program.

A "race" is a Gumbel-max draw: the token with the largest log prob plus noise wins.

1. `_adjust` applies the bias, the temperature and the penalties, and finds each chunk's peak and sum.
2. `_shortlist` turns the logits into log probs, and lists the few tokens that the draw has to look at. Under top-k,
   those lie above a bound that k tokens are known to reach. Otherwise each chunk lists its winner of the race.
3. `_draw` finishes a row. Top-p never looks for its boundary: if the winner turns out to lie outside the nucleus, the
   race is run again among the likelier tokens, with the same noise. That ends at the nucleus's winner.

A greedy row needs only the results of `_adjust`. A shortlist comes in any order, so probability masses are added as
integers, whose sum does not depend on the order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels import interface
from tokenloom.kernels.cuda.functions import Block, Pointer, await_inputs, own_row, sum_in_pairs
from tokenloom.kernels.cuda.target import launch_options
from tokenloom.kernels.interface import Draws, SamplingRow, SamplingTable
from tokenloom.messages import sentinels

CHUNK = tl.constexpr(2048)  # tokens
GROUPS_PER_CHUNK = tl.constexpr(16)  # the peak of each is kept, to bound top-k
MAX_LISTED = tl.constexpr(4096)  # a row with more than this is drawn from its whole vocabulary
INF, LARGEST = tl.constexpr(float("inf")), tl.constexpr(torch.finfo(torch.float32).max)
RANGE = tl.constexpr(87.0)  # the probability of a token this far below the best underflows in float32
WHOLE_MASS = tl.constexpr(2.0**60)  # a probability of 1, in fixed point
NO_TOKEN = tl.constexpr(2**30)
GOLDEN, MIX_1, MIX_2 = map(tl.constexpr, (interface.GOLDEN, interface.MIX_1, interface.MIX_2))
NOT_A_NUMBER, ALL_BANNED = tl.constexpr(sentinels.NOT_A_NUMBER), tl.constexpr(sentinels.ALL_BANNED)
NUM_SETTINGS = tl.constexpr(len(SamplingRow._fields))
TEMPERATURE, TOP_K, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY, COUNTS_ROW, BIAS_ROW = map(
    tl.constexpr, range(len(SamplingRow._fields))
)


def sample(logits: Tensor, rows: Tensor, positions: Tensor, table: SamplingTable, draws: Draws) -> None:
    (count, size), options = logits.shape, launch_options()
    num_chunks = triton.cdiv(size, CHUNK.value)
    max_chunks = triton.next_power_of_2(num_chunks)
    sums = logits.new_empty((count, 3, max_chunks))  # each chunk's peak, its sum of exp(x - peak), its first best token
    group_peaks = logits.new_empty((count, max_chunks * GROUPS_PER_CHUNK.value))
    listed, num_listed = logits.new_empty((count, 2, MAX_LISTED.value)), rows.new_empty(count)  # log probs, tokens

    row = logits, logits.stride(0), size, rows, table.settings, sums, num_listed, max_chunks
    _adjust[count, num_chunks](*row, table.counts, table.biases, group_peaks, **options)
    _shortlist[count, num_chunks](*row, positions, table.seeds, group_peaks, listed, **options)
    block = min(max(triton.next_power_of_2(size), 128), 4096)
    _draw[(count,)](
        *row, positions, table.seeds, listed, table.drawn, draws.words, block, num_warps=max(block // 256, 1), **options
    )


@triton.jit(do_not_specialize_on_alignment=["rows"])
def _adjust(
    logits: Pointer,
    stride: int,
    size: int,
    rows: Pointer,
    all_settings: Pointer,
    sums: Pointer,
    num_listed: Pointer,
    max_chunks: tl.constexpr,
    counts: Pointer,
    biases: Pointer,
    group_peaks: Pointer,
) -> None:
    await_inputs()
    entry, chunk = own_row(0), tl.program_id(1)
    i, own = chunk * CHUNK + tl.arange(0, CHUNK), logits + entry * stride
    given = tl.load(own + i, i < size, -INF)
    settings = all_settings + tl.load(rows + entry) * NUM_SETTINGS
    bias_row, counts_row = tl.load(settings + BIAS_ROW).to(tl.int64), tl.load(settings + COUNTS_ROW).to(tl.int64)

    x = tl.where(given > LARGEST, LARGEST, given)
    if bias_row > 0:
        x += tl.load(biases + bias_row * size + i, i < size, 0.0)
    x /= tl.load(settings + TEMPERATURE)
    if counts_row > 0:
        count, repetition = tl.load(counts + counts_row * size + i, i < size, 0.0), tl.load(settings + REPETITION)
        x = tl.where(count > 0, tl.where(x < 0, x * repetition, x / repetition), x)
        x = tl.where(count >= 1, x - tl.load(settings + PRESENCE) - tl.load(settings + FREQUENCY) * tl.floor(count), x)
    x = tl.where(i < size, tl.where(x > LARGEST, LARGEST, x), -INF)
    if tl.max((x != given).to(tl.int32)) > 0:
        tl.store(own + i, x, i < size)

    # From here on infinity stands for NaN, and for nothing else.
    peaks = tl.max(tl.where(x == x, x, INF).reshape(GROUPS_PER_CHUNK, CHUNK // GROUPS_PER_CHUNK), 1)
    tl.store(group_peaks + (entry * max_chunks + chunk) * GROUPS_PER_CHUNK + tl.arange(0, GROUPS_PER_CHUNK), peaks)
    peak, own_sums = tl.max(peaks), sums + entry * 3 * max_chunks + chunk
    tl.store(own_sums, peak)
    tl.store(own_sums + max_chunks, tl.sum(tl.where(x > -INF, tl.exp(x - peak), 0.0)))
    tl.store(own_sums + 2 * max_chunks, tl.min(tl.where(x == peak, i, NO_TOKEN)).to(tl.float32, bitcast=True))
    tl.store(num_listed + entry, 0, chunk == 0)


@triton.jit
def _merge_chunks(sums: Pointer, size: int, max_chunks: tl.constexpr) -> tuple[Block, Block, Block]:
    """Returns the row's greatest logit, the first token that has it, and that token's log prob."""
    own = sums + own_row(0) * 3 * max_chunks + tl.arange(0, max_chunks)
    exists = tl.arange(0, max_chunks) * CHUNK < size
    peaks, totals = tl.load(own, exists, -INF), tl.load(own + max_chunks, exists, 0.0)
    firsts, peak = tl.load(own + 2 * max_chunks, exists, 0.0).to(tl.int32, bitcast=True), tl.max(peaks)
    total = sum_in_pairs((totals * tl.exp(peaks - peak))[None, :])
    return peak, tl.min(tl.where(peaks == peak, firsts, NO_TOKEN)), 0 - tl.log(tl.max(total))


@triton.jit
def _least_kept(settings: Pointer, top: Block) -> Block:
    """Returns the log prob below which a token is left out, by min-p or because its probability underflows."""
    min_p = tl.load(settings + MIN_P)
    return top + tl.where(min_p > 0, tl.maximum(tl.log(min_p), -RANGE), -RANGE)


@triton.jit(do_not_specialize_on_alignment=["rows", "positions"])
def _shortlist(
    logits: Pointer,
    stride: int,
    size: int,
    rows: Pointer,
    all_settings: Pointer,
    sums: Pointer,
    num_listed: Pointer,
    max_chunks: tl.constexpr,
    positions: Pointer,
    seeds: Pointer,
    group_peaks: Pointer,
    all_listed: Pointer,
) -> None:
    await_inputs()
    entry, i = own_row(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    own, row = logits + entry * stride, tl.load(rows + entry)
    x, settings = tl.load(own + i, i < size, -INF), all_settings + row * NUM_SETTINGS
    top_k = tl.load(settings + TOP_K)
    peak, _, top = _merge_chunks(sums, size, max_chunks)
    if tl.abs(peak) == INF:
        return
    x = x - peak + top
    tl.store(own + i, x, i < size)
    if top_k == 1:
        return

    bound = _least_kept(settings, top)
    if (top_k > 0) & (top_k < size):
        num_groups: tl.constexpr = max_chunks * GROUPS_PER_CHUNK
        group = tl.arange(0, num_groups)
        peaks = tl.load(group_peaks + entry * num_groups + group, group * (CHUNK // GROUPS_PER_CHUNK) < size, -INF)
        is_listed = x >= _reached_by(top_k, peaks - peak + top, bound, top)
    else:
        scores = tl.where(x < bound, -INF, x + _noise(tl.load(seeds + row), tl.load(positions + entry), i))
        is_listed = (scores == tl.max(scores)) & (x >= bound)

    count = tl.sum(is_listed.to(tl.int32))
    if count > 0:
        place = tl.atomic_add(num_listed + entry, count, sem="relaxed") + tl.cumsum(is_listed.to(tl.int32)) - 1
        listed, fits = all_listed + entry * 2 * MAX_LISTED + place, is_listed & (place < MAX_LISTED)
        tl.store(listed, x, fits)
        tl.store(listed + MAX_LISTED, i.to(tl.float32, bitcast=True), fits)


@triton.jit
def _reached_by(count: Block, values: Block, low: Block, high: Block) -> Block:
    """Returns a bound that `count` of the values reach, and not many more, or `low` if it finds none."""
    num_kept = count + values.shape[0]
    for _ in range(16):
        if num_kept > 2 * count:
            middle = 0.5 * low + 0.5 * high
            num_above = tl.sum((values >= middle).to(tl.float32))
            if num_above < count:
                high = middle
            else:
                low, num_kept = middle, num_above
    return low


@triton.jit(do_not_specialize_on_alignment=["rows", "positions"])
def _draw(
    logits: Pointer,
    stride: int,
    size: int,
    rows: Pointer,
    all_settings: Pointer,
    sums: Pointer,
    num_listed: Pointer,
    max_chunks: tl.constexpr,
    positions: Pointer,
    seeds: Pointer,
    all_listed: Pointer,
    drawn: Pointer,
    draws: Pointer,  # as `Draws.words`
    block: tl.constexpr,
) -> None:
    await_inputs()
    entry, row = own_row(0), tl.load(rows + own_row(0))
    settings = all_settings + row * NUM_SETTINGS
    top_k, top_p = tl.load(settings + TOP_K), tl.load(settings + TOP_P)
    peak, token, top = _merge_chunks(sums, size, max_chunks)
    log_prob, top_k_log_mass = top, top
    if tl.abs(peak) == INF:
        token, log_prob, top_k_log_mass = tl.where(peak > 0, NOT_A_NUMBER, ALL_BANNED), 0.0, 0.0
    elif top_k != 1:
        vocabulary, listed = logits + entry * stride, all_listed + entry * 2 * MAX_LISTED
        seed, position, count = tl.load(seeds + row), tl.load(positions + entry), tl.load(num_listed + entry)
        has_top_k, fits = (top_k > 0) & (top_k < size), count <= MAX_LISTED
        # These hold every token that is still in the draw.
        are_listed = has_top_k & fits
        kept, num_kept = listed if are_listed else vocabulary, count if are_listed else size

        bound = _least_kept(settings, top)
        if has_top_k:
            bound = _kth_largest(kept, num_kept, top_k, bound, top, block)
        token, log_prob = _race(
            listed if fits else vocabulary, count if fits else size, fits, bound, -INF, seed, position, block
        )
        top_k_log_mass = 0.0
        if (top_k > 0) | (top_p < 1):
            mass, ahead = _masses(kept, num_kept, bound, log_prob, block)
            top_k_log_mass = tl.where(top_k > 0, tl.log(mass), 0.0)
            while (ahead >= top_p * mass) & (ahead > 0) & (top_p < 1):
                token, log_prob = _race(kept, num_kept, are_listed, bound, log_prob, seed, position, block)
                _, ahead = _masses(kept, num_kept, bound, log_prob, block)
    tl.store(drawn + row, token)
    tl.store(draws + entry, token)
    tl.store(draws + tl.num_programs(0) + entry, log_prob.to(tl.int32, bitcast=True))
    tl.store(draws + 2 * tl.num_programs(0) + entry, top_k_log_mass.to(tl.int32, bitcast=True))


@triton.jit
def _kth_largest(log_probs: Pointer, size: int, k: Block, low: Block, high: Block, block: tl.constexpr) -> Block:
    """Returns the k-th largest log prob, or `low` if fewer than k reach that. `high` must be the largest.

    It bisects, and each end moves to a log prob that occurs, so ties cost no extra passes.
    """
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle > low, middle, high)
        counts = tl.zeros((block,), tl.int32)
        below, above = tl.full((block,), -INF, tl.float32), tl.full((block,), INF, tl.float32)
        for start in range(0, size, block):
            i = start + tl.arange(0, block)
            x = tl.load(log_probs + i, i < size, -INF)
            counts += (x >= middle).to(tl.int32)
            below = tl.where(x < middle, tl.maximum(below, x), below)
            above = tl.where(x < middle, above, tl.minimum(above, x))
        if tl.sum(counts) < k:
            high = tl.max(below)
        else:
            low = tl.min(above)
    return low


@triton.jit
def _masses(log_probs: Pointer, size: int, bound: Block, winner: Block, block: tl.constexpr) -> tuple[Block, Block]:
    """Returns the mass of the tokens that reach the bound, and of those that are likelier than the winner."""
    kept, ahead = tl.zeros((block,), tl.int64), tl.zeros((block,), tl.int64)
    for start in tl.range(0, size, block, loop_unroll_factor=2):
        i = start + tl.arange(0, block)
        x = tl.load(log_probs + i, i < size, -INF)
        mass = (tl.exp(x) * WHOLE_MASS).to(tl.int64)
        kept, ahead = kept + tl.where(x >= bound, mass, 0), ahead + tl.where(x > winner, mass, 0)
    return tl.sum(kept).to(tl.float32) / WHOLE_MASS, tl.sum(ahead).to(tl.float32) / WHOLE_MASS


@triton.jit
def _race(
    log_probs: Pointer,
    size: int,
    are_listed: Block,
    bound: Block,
    loser: Block,
    seed: Block,
    position: Block,
    block: tl.constexpr,
) -> tuple[Block, Block]:
    """Draws among the tokens that reach the bound and are likelier than `loser`. Returns the token and its log prob."""
    bests, winners = tl.full((block,), -INF, tl.float32), tl.full((block,), NO_TOKEN, tl.int32)
    winners_log_probs = tl.zeros((block,), tl.float32)
    for start in range(0, size, block):
        i = start + tl.arange(0, block)
        x = tl.load(log_probs + i, i < size, -INF)
        listed_tokens = tl.load(log_probs + MAX_LISTED + i, i < tl.where(are_listed, size, 0), 0.0).to(
            tl.int32, bitcast=True
        )
        tokens = tl.where(are_listed, listed_tokens, i)
        scores = tl.where((x >= bound) & (x > loser), x + _noise(seed, position, tokens), -INF)
        is_better = (scores > bests) | ((scores == bests) & (tokens < winners))
        bests, winners = tl.maximum(bests, scores), tl.where(is_better, tokens, winners)
        winners_log_probs = tl.where(is_better, x, winners_log_probs)
    is_best = bests == tl.max(bests)
    token = tl.min(tl.where(is_best, winners, NO_TOKEN))
    return token, tl.max(tl.where(is_best & (winners == token), winners_log_probs, -INF))


@triton.jit
def _mix(z: Block) -> Block:
    z = (z ^ (z >> 30)) * MIX_1
    z = (z ^ (z >> 27)) * MIX_2
    return z ^ (z >> 31)


@triton.jit
def _noise(seed: Block, position: Block, tokens: Block) -> Block:
    """Returns Gumbel noise. Winners draw a small u, so a series computes -log(1 - u) without losing its precision."""
    key = _mix(_mix(seed.to(tl.uint64)) + (position + 1).to(tl.uint64) * GOLDEN)
    bits = _mix(key + (tokens + 1).to(tl.uint64) * GOLDEN) >> 12
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-52, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))
