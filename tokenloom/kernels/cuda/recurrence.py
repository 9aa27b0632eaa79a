"""The recurrence of Gated DeltaNet and Mamba-2, token by token, so that a prompt has the same bits in any chunks.

The rows of a head's state do not depend on each other. A program is one warp, which keeps a band of them in its
registers through all tokens of a sequence.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.functions import Block, Bundle, Pointer, await_inputs, logistic
from tokenloom.kernels.cuda.target import launch_options
from tokenloom.kernels.interface import UNIT_EPS, Recurrence, Sequences

BAND_ELEMENTS = 1024


def recur(qkv: Tensor, gates: Tensor, sequences: Sequences, rule: Recurrence, states: Tensor, out: Tensor) -> None:
    block_size = triton.next_power_of_2(rule.key_size)
    band = min(max(BAND_ELEMENTS // block_size, 1), triton.next_power_of_2(rule.value_size))
    _recur[triton.cdiv(rule.value_size, band), rule.num_heads, len(sequences.firsts)](
        *(qkv, qkv.stride(0), gates, gates.stride(0), out, out.stride(0), *sequences, states, states.stride(0)),
        *(rule.rates, rule.step_bias, rule.skip, rule.min_step, rule.max_step, UNIT_EPS, rule.is_delta),
        *(rule.num_heads, rule.num_key_heads, rule.key_size, rule.value_size, band, block_size),
        num_warps=1,
        **launch_options(),
    )


@triton.jit
def _recur(
    qkv: Pointer,
    qkv_stride: int,
    gates: Pointer,
    gate_stride: int,
    out: Pointer,
    out_stride: int,
    firsts: Pointer,
    counts: Pointer,
    sources: Pointer,
    targets: Pointer,
    states: Pointer,
    state_stride: int,
    rates: Pointer,
    step_bias: Pointer,
    skip: Pointer,
    min_step: tl.constexpr,
    max_step: tl.constexpr,
    eps: tl.constexpr,
    is_delta: tl.constexpr,
    num_heads: tl.constexpr,
    num_key_heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    band: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    await_inputs()
    head, sequence = tl.program_id(1), tl.program_id(2)
    first, count, source = tl.load(firsts + sequence), tl.load(counts + sequence), tl.load(sources + sequence)
    if count == 0:
        return
    rows, i = tl.program_id(0) * band + tl.arange(0, band)[:, None], tl.arange(0, block_size)[None, :]
    features, is_row, is_column = head * value_size + rows, rows < value_size, i < key_size
    own_states, is_inside = states + features * key_size + i, is_row & is_column
    is_kept = rows < tl.where(source >= 0, value_size, 0)
    state = tl.load(own_states + source.to(tl.int64) * state_stride, is_kept & is_column, 0.0)
    rate, bias = tl.load(rates + head), tl.load(step_bias + head)

    queries = qkv + head // (num_heads // num_key_heads) * key_size + i
    heads = queries, queries + num_key_heads * key_size, qkv + 2 * num_key_heads * key_size + features
    places = heads, qkv_stride, gates + head, gate_stride, targets, is_row, is_column
    following = _load_token(places, first, is_delta, num_heads)
    for token in range(first, first + count):
        # The next token is asked for now, so that it arrives while this one is computed.
        query, key, value, step_logit, strength_logit, target = following
        following = _load_token(places, tl.minimum(token + 1, first + count - 1), is_delta, num_heads)
        query, key, value = query.to(tl.float32), key.to(tl.float32), value.to(tl.float32)
        step = _softplus(step_logit.to(tl.float32) + bias)
        step = tl.where(step < min_step, min_step, tl.where(step > max_step, max_step, step))
        state *= tl.exp(-rate * step)
        if is_delta:
            key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + eps)
            query *= tl.rsqrt((tl.sum(query * query, 1, keep_dims=True) + eps) * key_size)
            written = (value - tl.sum(state * key, 1, keep_dims=True)) * logistic(strength_logit.to(tl.float32))
        else:
            written = value * step
        state = tl.fma(written, key, state)
        result = tl.sum(state * query, 1, keep_dims=True)
        if skip is not None:
            result += tl.load(skip + head) * value
        tl.store(out + tl.cast(token, tl.int64) * out_stride + features, result, is_row)
        if target >= 0:
            tl.store(own_states + target.to(tl.int64) * state_stride, state, is_inside)


@triton.jit
def _load_token(places: Bundle, token: Block, is_delta: tl.constexpr, num_heads: tl.constexpr) -> Bundle:
    """Returns a token's query, key, values, the logits of its step and of its strength, and its target."""
    heads, qkv_stride, gates, gate_stride, targets, is_row, is_column = places
    queries, keys, values = heads
    at, own_gates = tl.cast(token, tl.int64) * qkv_stride, gates + tl.cast(token, tl.int64) * gate_stride
    return (
        tl.load(queries + at, is_column, 0.0),
        tl.load(keys + at, is_column, 0.0),
        tl.load(values + at, is_row, 0.0),
        tl.load(own_gates),
        tl.load(own_gates + num_heads * is_delta),
        tl.load(targets + token),
    )


@triton.jit
def _softplus(x: Block) -> Block:
    """Returns log(1 + exp(x)). Where the sum would round a small term away, it takes the series."""
    e = tl.exp(-tl.abs(x))
    return tl.where(x < 0, 0, x) + tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))
