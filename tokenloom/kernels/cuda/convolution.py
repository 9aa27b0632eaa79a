"""The short causal convolution of a recurrent layer. A program takes some channels through one sequence's tokens."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.functions import Bundle, Pointer, activate, await_inputs
from tokenloom.kernels.cuda.target import launch_options
from tokenloom.kernels.interface import Convolution, Sequences

# Tokens and channels. Each result is the same sum in either, so its bits do not depend on the tile.
DECODING_TILE, PROMPT_TILE = (1, 512), (32, 64)


def convolve(
    x: Tensor, sequences: Sequences, convolution: Convolution, states: Tensor, out: Tensor, is_decoding: bool
) -> None:
    num_taps, width = convolution.weights.shape
    height, block = DECODING_TILE if is_decoding else PROMPT_TILE
    height = height if is_decoding else max(height, triton.next_power_of_2(num_taps))
    _convolve[len(sequences.firsts), triton.cdiv(width, block)](
        *(x, x.stride(0), out, out.stride(0), width, *sequences, states, states.stride(0)),
        *(convolution.weights, convolution.bias, convolution.activation.name, num_taps, height, block),
        **launch_options(),
    )


@triton.jit
def _convolve(
    x: Pointer,
    x_stride: int,
    out: Pointer,
    out_stride: int,
    width: int,
    firsts: Pointer,
    counts: Pointer,
    sources: Pointer,
    targets: Pointer,
    states: Pointer,
    state_stride: int,
    weights: Pointer,
    bias: Pointer,
    activation: tl.constexpr,
    num_taps: tl.constexpr,
    height: tl.constexpr,  # only the first tile reaches back into the state, which may be a target too
    block: tl.constexpr,
) -> None:
    await_inputs()
    sequence, i = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)[None, :]
    first, count, source = tl.load(firsts + sequence), tl.load(counts + sequence), tl.load(sources + sequence)
    history = states + source.to(tl.int64) * state_stride + (num_taps - 1) * width + i  # just past its last row
    for start in range(0, count, height):
        offsets = start + tl.arange(0, height)[:, None]
        tokens, is_real = (first + offsets).to(tl.int64), (offsets < count) & (i < width)
        total = tl.zeros((height, block), tl.float32)
        if bias is not None:
            total += tl.load(bias + i, i < width, 0.0)
        taps: Bundle = ()
        for tap in tl.static_range(num_taps):
            back = num_taps - 1 - tap
            inputs = tl.load(x + (tokens - back) * x_stride + i, is_real & (offsets >= back), 0.0).to(tl.float32)
            if back:
                is_kept = offsets < tl.where(source >= 0, back, 0)
                inputs += tl.load(history + (offsets - back) * width, is_real & is_kept, 0.0)
            total += inputs * tl.load(weights + tap * width + i, i < width, 0.0)
            taps += (inputs,)
        tl.store(out + tokens * out_stride + i, activate(total, activation), is_real)

        tl.debug_barrier()  # every thread must have read the state
        target = tl.load(targets + tokens, offsets < count, -1).to(tl.int64)
        for row in tl.static_range(num_taps - 1):
            tl.store(states + target * state_stride + row * width + i, taps[row + 1], is_real & (target >= 0))
