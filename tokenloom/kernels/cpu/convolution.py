"""The short causal convolution of a recurrent layer."""

from typing import NamedTuple

from torch import Tensor

from tokenloom.kernels.cpu.functions import activate, copy, fill
from tokenloom.kernels.cpu.jit import Floats, Ints, Longs, Operator, arguments, function, given, inline
from tokenloom.kernels.cpu.simd import LANES, fma, load_first, store_first
from tokenloom.kernels.cpu.thread_pool import Operation
from tokenloom.kernels.interface import Convolution, Sequences
from tokenloom.messages.sentinels import NO_STATE

SLAB = 1024  # channels of one piece
SEQUENCES_PER_PIECE = 16


class Convolve(NamedTuple):
    x: Floats
    x_stride: int
    out: Floats
    out_stride: int
    width: int
    weights: Floats
    num_taps: int
    bias: Floats
    activation: int
    firsts: Ints
    counts: Ints
    sources: Ints
    targets: Ints
    num_sequences: int
    states: Floats
    state_stride: int
    scratch: Floats  # [threads, taps, SLAB]


def convolve(
    x: Tensor, sequences: Sequences, convolution: Convolution, states: Tensor, out: Tensor, scratch: Tensor
) -> Operation:
    (num_taps, width), num_sequences = convolution.weights.shape, len(sequences.firsts)
    operands = Convolve(
        x=x,
        x_stride=x.stride(0),
        out=out,
        out_stride=out.stride(0),
        width=width,
        num_taps=num_taps,
        **vars(convolution),
        **sequences._asdict(),
        num_sequences=num_sequences,
        states=states,
        state_stride=states.stride(0),
        scratch=scratch,
    )
    return Operation(_convolve, -(-num_sequences // SEQUENCES_PER_PIECE) * -(-width // SLAB), operands)


@Operator
def _convolve(frame: Longs, piece: int, thread: int) -> None:
    a = arguments(frame, Convolve)
    part, slab = divmod(piece, -(-a.width // SLAB))
    for sequence in range(part * SEQUENCES_PER_PIECE, min(a.num_sequences, (part + 1) * SEQUENCES_PER_PIECE)):
        if a.counts[sequence]:
            _run_sequence(a, sequence, slab * SLAB, a.scratch + thread * a.num_taps * SLAB)


@inline
def _input(x: Floats, stride: int, history: Floats, depth: int, offset: int) -> Floats:
    """Returns the input at an offset from the sequence's first token. Those before it are in the history."""
    return x + offset * stride if offset >= 0 else history + (depth + offset) * SLAB


@function
def _add_products(x: Floats, weights: Floats, sums: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        n = count - i
        store_first(
            sums + i, n, fma(load_first(x + i, n, 0.0), load_first(weights + i, n, 0.0), load_first(sums + i, n, 0.0))
        )


@function
def _run_sequence(a: Convolve, sequence: int, start: int, history: Floats) -> None:
    """Convolves one slab of a sequence's channels. Its state is copied first, since it may be a target too."""
    first, source, depth, count = a.firsts[sequence], a.sources[sequence], a.num_taps - 1, min(SLAB, a.width - start)
    for row in range(depth):
        if source == NO_STATE:
            fill(history + row * SLAB, 0.0, count)
        else:
            copy(a.states + (source * a.state_stride + row * a.width + start), history + row * SLAB, count)

    x = a.x + (first * a.x_stride + start)
    for offset in range(a.counts[sequence]):
        out = a.out + ((first + offset) * a.out_stride + start)
        if given(a.bias):
            copy(a.bias + start, out, count)
        else:
            fill(out, 0.0, count)
        for tap in range(a.num_taps):
            inputs = _input(x, a.x_stride, history, depth, offset + tap - depth)
            _add_products(inputs, a.weights + (tap * a.width + start), out, count)
        for i in range(0, count, LANES):
            store_first(out + i, count - i, activate(load_first(out + i, count - i, 0.0), a.activation))
        target = a.targets[first + offset]
        for row in range(0 if target == NO_STATE else depth):
            kept = a.states + (target * a.state_stride + row * a.width + start)
            copy(_input(x, a.x_stride, history, depth, offset + 1 + row - depth), kept, count)
