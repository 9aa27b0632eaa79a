"""The recurrence of Gated DeltaNet and Mamba-2, token by token, so that a prompt has the same bits in any chunks.

The rows of a head's state do not depend on each other. A piece takes a band of them that stays in L1, through all
tokens of a sequence.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tokenloom.kernels.cpu.functions import fill, sum_of_squares
from tokenloom.kernels.cpu.jit import Floats, Ints, Longs, Operator, arguments, function, given, inline
from tokenloom.kernels.cpu.simd import LANES, fma, lane_sum, load_first, splat, store_first
from tokenloom.kernels.cpu.thread_pool import Operation
from tokenloom.kernels.interface import UNIT_EPS, Recurrence, Sequences
from tokenloom.messages.sentinels import NO_STATE

BAND = 32  # rows
SEQUENCES_PER_PIECE = 16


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
    if source == NO_STATE:
        fill(scratch, 0.0, num_rows * size)

    for token in range(a.firsts[sequence], a.firsts[sequence] + a.counts[sequence]):
        own, gates = a.qkv + token * a.qkv_stride, a.gates + token * a.gate_stride
        query, key = own + key_head * size, own + (a.num_key_heads + key_head) * size
        values, out = own + (2 * a.num_key_heads * size + feature), a.out + (token * a.out_stride + feature)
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
        _update_and_multiply(before, after, num_rows, size, decay, written, key, query, out)
        before = after
        for row in range(num_rows):
            out[row] = out[row] * query_scale + (a.skip[head] * values[row] if given(a.skip) else np.float32(0))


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
def _four_rows(row: int, num_rows: int) -> tuple[int, int, int, int]:
    """Returns four rows from this one on, which run side by side to hide the latency of their sums.

    Past the end it repeats the last, which then gets the same result several times.
    """
    return row, min(row + 1, num_rows - 1), min(row + 2, num_rows - 1), min(row + 3, num_rows - 1)


@function
def _multiply(state: Floats, num_rows: int, size: int, key: Floats, out: Floats) -> None:
    """Writes each row's product with the key."""
    for row in range(0, num_rows, 4):
        r0, r1, r2, r3 = _four_rows(row, num_rows)
        t0 = t1 = t2 = t3 = splat(0.0)
        for i in range(0, size, LANES):
            n, own = size - i, state + i
            k = load_first(key + i, n, 0.0)
            t0, t1 = fma(load_first(own + r0 * size, n, 0.0), k, t0), fma(load_first(own + r1 * size, n, 0.0), k, t1)
            t2, t3 = fma(load_first(own + r2 * size, n, 0.0), k, t2), fma(load_first(own + r3 * size, n, 0.0), k, t3)
        out[r0], out[r1], out[r2], out[r3] = lane_sum(t0), lane_sum(t1), lane_sum(t2), lane_sum(t3)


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
) -> None:
    """Makes each row `decay * row + written[row] * key`, and writes its product with the query."""
    for row in range(0, num_rows, 4):
        r0, r1, r2, r3 = _four_rows(row, num_rows)
        w0, w1, w2, w3 = written[r0], written[r1], written[r2], written[r3]
        t0 = t1 = t2 = t3 = splat(0.0)
        for i in range(0, size, LANES):
            n, old, new = size - i, before + i, after + i
            k, q = load_first(key + i, n, 0.0), load_first(query + i, n, 0.0)
            s0 = fma(k, w0, load_first(old + r0 * size, n, 0.0) * decay)
            s1 = fma(k, w1, load_first(old + r1 * size, n, 0.0) * decay)
            s2 = fma(k, w2, load_first(old + r2 * size, n, 0.0) * decay)
            s3 = fma(k, w3, load_first(old + r3 * size, n, 0.0) * decay)
            store_first(new + r0 * size, n, s0)
            store_first(new + r1 * size, n, s1)
            store_first(new + r2 * size, n, s2)
            store_first(new + r3 * size, n, s3)
            t0, t1, t2, t3 = fma(s0, q, t0), fma(s1, q, t1), fma(s2, q, t2), fma(s3, q, t3)
        out[r0], out[r1], out[r2], out[r3] = lane_sum(t0), lane_sum(t1), lane_sum(t2), lane_sum(t3)
