"""The recurrence of Gated DeltaNet and Mamba-2, token by token, so that a prompt has the same bits in any chunks.

The rows of a head's state do not depend on each other. A piece takes a band of them that stays in the core's cache,
through all tokens of a sequence.
"""

import math
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from torch import Tensor

from tokenloom.kernels.cpu.functions import fill, sum_of_squares
from tokenloom.kernels.cpu.jit import Floats, Ints, Longs, Operator, arguments, function, given, inline
from tokenloom.kernels.cpu.simd import LANES, Vector, fma, lane_sum, load, load_first, splat, store_first
from tokenloom.kernels.cpu.thread_pool import Operation
from tokenloom.kernels.cpu.tile import prefetch
from tokenloom.kernels.interface import UNIT_EPS, Recurrence, Sequences
from tokenloom.messages.sentinels import NO_STATE

BAND = 64  # rows
SEQUENCES_PER_PIECE = 16
CACHE_LINE = 16  # floats

T = TypeVar("T")
Four: TypeAlias = tuple[T, T, T, T]


class Recur(NamedTuple):
    qkv: Floats
    qkv_stride: int
    gates: Floats
    gate_stride: int
    out: Floats
    out_stride: int
    num_heads: int
    num_key_heads: int
    key_size: int
    value_size: int
    rates: Floats
    step_bias: Floats
    is_delta: bool
    skip: Floats
    min_step: float
    max_step: float
    firsts: Ints
    counts: Ints
    sources: Ints
    targets: Ints
    num_sequences: int
    states: Floats
    state_stride: int
    scratch: Floats  # [threads, `scratch_size`]
    scratch_stride: int


def scratch_size(recurrence: Recurrence) -> int:
    """Returns how many floats a thread needs: a band of the state, and what is written to each of its rows."""
    return BAND * (recurrence.key_size + 1)


def recur(
    qkv: Tensor,
    gates: Tensor,
    sequences: Sequences,
    recurrence: Recurrence,
    states: Tensor,
    out: Tensor,
    scratch: Tensor,
) -> Operation:
    operands = Recur(
        qkv=qkv,
        qkv_stride=qkv.stride(0),
        gates=gates,
        gate_stride=gates.stride(0),
        out=out,
        out_stride=out.stride(0),
        **vars(recurrence),
        **sequences._asdict(),
        num_sequences=len(sequences.firsts),
        states=states,
        state_stride=states.stride(0),
        scratch=scratch,
        scratch_stride=scratch.stride(0),
    )
    num_bands = recurrence.num_heads * -(-recurrence.value_size // BAND)
    return Operation(_recur, -(-operands.num_sequences // SEQUENCES_PER_PIECE) * num_bands, operands)


@Operator
def _recur(frame: Longs, piece: int, thread: int) -> None:
    a = arguments(frame, Recur)
    bands_per_head = -(-a.value_size // BAND)
    part, band = divmod(piece, a.num_heads * bands_per_head)
    for sequence in range(part * SEQUENCES_PER_PIECE, min(a.num_sequences, (part + 1) * SEQUENCES_PER_PIECE)):
        if a.counts[sequence]:
            scratch = a.scratch + thread * a.scratch_stride
            _run_band(a, sequence, band // bands_per_head, band % bands_per_head * BAND, scratch)


@function
def _run_band(a: Recur, sequence: int, head: int, first_row: int, scratch: Floats) -> None:
    """Takes a band through a sequence's tokens. Each writes it to its target, or else to the scratch."""
    size, num_rows, feature = a.key_size, min(BAND, a.value_size - first_row), head * a.value_size + first_row
    key_head, written = head // (a.num_heads // a.num_key_heads), scratch + BAND * size
    bands, source = a.states + feature * size, a.sources[sequence]
    before = scratch if source == NO_STATE else bands + source * a.state_stride
    # In decoding each band comes from memory, so the next sequence's is prefetched, or else the next band.
    following = a.sources[sequence + 1] if sequence + 1 < a.num_sequences else NO_STATE
    ahead = before + BAND * size if following == NO_STATE else bands + following * a.state_stride
    if source == NO_STATE:
        fill(scratch, 0.0, num_rows * size)

    end = a.firsts[sequence] + a.counts[sequence]
    for token in range(a.firsts[sequence], end):
        own, gates = a.qkv + token * a.qkv_stride, a.gates + token * a.gate_stride
        query, key = own + key_head * size, own + (a.num_key_heads + key_head) * size
        values, out = own + (2 * a.num_key_heads * size + feature), a.out + (token * a.out_stride + feature)
        # The next token's inputs are too far away for the CPU to foresee.
        _prefetch_run(query + a.qkv_stride, size)
        _prefetch_run(key + a.qkv_stride, size)
        _prefetch_run(values + a.qkv_stride, num_rows)
        _prefetch_run(gates + a.gate_stride, 2 * a.num_heads)
        _prefetch_run(out + a.out_stride, num_rows)
        step = _step_of(gates[head] + a.step_bias[head], a.min_step, a.max_step)
        decay, query_scale = _flushed(np.exp(-a.rates[head] * step)), np.float32(1)
        if a.is_delta:  # the scales that make unit vectors of the key and the query go into the rows' scalars
            key_scale = np.float32(1 / math.sqrt(sum_of_squares(key, size) + UNIT_EPS))
            query_scale = np.float32(1 / math.sqrt((sum_of_squares(query, size) + UNIT_EPS) * size))
            strength = np.float32(key_scale / (1 + np.exp(-gates[a.num_heads + head])))
            _multiply(before, num_rows, size, key, written)
            for row in range(num_rows):
                written[row] = (values[row] - written[row] * decay * key_scale) * strength
        else:
            for row in range(num_rows):
                written[row] = values[row] * step

        target = a.targets[token]
        after = scratch if target == NO_STATE else bands + target * a.state_stride
        _update_and_multiply(before, after, num_rows, size, decay, written, key, query, out, ahead, token == end - 1)
        before = after
        for row in range(num_rows):
            out[row] = out[row] * query_scale + (a.skip[head] * values[row] if given(a.skip) else np.float32(0))


@inline
def _prefetch_run(start: Floats, count: int) -> None:
    for i in range(0, count, CACHE_LINE):
        prefetch(start + i)


@inline
def _step_of(x: float, least: float, most: float) -> float:
    """Returns the softplus of x, within limits. It passes NaN on."""
    step = x if x > 20 else np.log1p(np.exp(x))
    return least if step < least else most if step > most else step


@inline
def _flushed(decay: float) -> np.float32:
    """Makes a tiny decay 0, since its products would be subnormal, which some CPUs compute a hundred times slower."""
    return np.float32(0 if decay < 1e-20 else decay)


@inline
def _four_rows(row: int, num_rows: int) -> Four[int]:
    """Returns four rows from this one on, which run side by side to hide the latency of their sums.

    Past the end it repeats the last, which then gets the same result several times.
    """
    return row, min(row + 1, num_rows - 1), min(row + 2, num_rows - 1), min(row + 3, num_rows - 1)


@inline
def _starts_of(state: Floats, rows: Four[int], size: int) -> Four[Floats]:
    return state + rows[0] * size, state + rows[1] * size, state + rows[2] * size, state + rows[3] * size


@inline
def _load(starts: Four[Floats], i: int, count: int) -> Four[Vector]:
    a, b, c, d = starts[0] + i, starts[1] + i, starts[2] + i, starts[3] + i
    return load_first(a, count, 0.0), load_first(b, count, 0.0), load_first(c, count, 0.0), load_first(d, count, 0.0)


@inline
def _add_products(sums: Four[Vector], x: Four[Vector], y: Vector) -> Four[Vector]:
    return fma(x[0], y, sums[0]), fma(x[1], y, sums[1]), fma(x[2], y, sums[2]), fma(x[3], y, sums[3])


@inline
def _write_sums(sums: Four[Vector], rows: Four[int], out: Floats) -> None:
    out[rows[0]], out[rows[1]] = lane_sum(sums[0]), lane_sum(sums[1])
    out[rows[2]], out[rows[3]] = lane_sum(sums[2]), lane_sum(sums[3])


@inline
def _update(
    old: Four[Floats], new: Four[Floats], decay: float, written: Four[float], key: Floats, i: int, count: int
) -> Four[Vector]:
    """Makes a vector of each row `decay * row + written * key`, and returns them."""
    k, (a, b, c, d) = load_first(key + i, count, 0.0), _load(old, i, count)
    a, b = fma(k, written[0], a * decay), fma(k, written[1], b * decay)
    c, d = fma(k, written[2], c * decay), fma(k, written[3], d * decay)
    store_first(new[0] + i, count, a)
    store_first(new[1] + i, count, b)
    store_first(new[2] + i, count, c)
    store_first(new[3] + i, count, d)
    return a, b, c, d


@function
def _multiply(state: Floats, num_rows: int, size: int, key: Floats, out: Floats) -> None:
    """Writes each row's product with the key. Whole vectors have a loop of their own, which tests for no end."""
    whole, rest = size - size % LANES, size % LANES
    for row in range(0, num_rows, 4):
        rows = _four_rows(row, num_rows)
        starts, sums = _starts_of(state, rows, size), (splat(0.0), splat(0.0), splat(0.0), splat(0.0))
        for i in range(0, whole, LANES):
            sums = _add_products(sums, _load(starts, i, LANES), load(key + i))
        if rest:
            sums = _add_products(sums, _load(starts, whole, rest), load_first(key + whole, rest, 0.0))
        _write_sums(sums, rows, out)


@function
def _update_and_multiply(
    before: Floats,
    after: Floats,
    num_rows: int,
    size: int,
    decay: float,
    written: Floats,
    key: Floats,
    query: Floats,
    out: Floats,
    ahead: Floats,
    is_last: bool,
) -> None:
    """Updates each row, and writes its product with the query. A sequence's last token prefetches `ahead`."""
    whole, rest = size - size % LANES, size % LANES
    for row in range(0, num_rows, 4):
        rows = _four_rows(row, num_rows)
        old, new = _starts_of(before, rows, size), _starts_of(after, rows, size)
        own = written[rows[0]], written[rows[1]], written[rows[2]], written[rows[3]]
        sums = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
        _prefetch_run(ahead + row * size, 4 * size if is_last else 0)
        for i in range(0, whole, LANES):
            sums = _add_products(sums, _update(old, new, decay, own, key, i, LANES), load(query + i))
        if rest:
            last = _update(old, new, decay, own, key, whole, rest)
            sums = _add_products(sums, last, load_first(query + whole, rest, 0.0))
        _write_sums(sums, rows, out)
