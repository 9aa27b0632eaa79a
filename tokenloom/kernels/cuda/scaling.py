"""Multiplies activations by factors, element by element."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.functions import Pointer, await_inputs, own_row
from tokenloom.kernels.cuda.target import launch_options

ROW_BLOCK = 1024


def scale(x: Tensor, factors: Tensor) -> None:
    _scale[len(x), triton.cdiv(x.shape[1], ROW_BLOCK)](
        *(x, x.stride(0), x.shape[1], factors, factors.stride(0) if len(factors) > 1 else 0),
        *(factors.shape[1] > 1, ROW_BLOCK),
        **launch_options(),
    )


@triton.jit
def _scale(
    x: Pointer,
    stride: int,
    width: int,
    factors: Pointer,
    factor_stride: int,
    is_wide: tl.constexpr,
    block: tl.constexpr,
) -> None:
    await_inputs()
    i = tl.program_id(1) * block + tl.arange(0, block)
    own, own_factors = x + own_row(0) * stride + i, factors + own_row(0) * factor_stride
    factor = tl.load(own_factors + i, i < width, 0.0) if is_wide else tl.load(own_factors)
    tl.store(own, tl.load(own, i < width, 0.0).to(tl.float32) * factor.to(tl.float32), i < width)
