"""What the Triton kernels share. They compute in float32, whatever type they read and write."""

from typing import TypeAlias

import triton
import triton.language as tl

from tokenloom.kernels.interface import Activation

Pointer: TypeAlias = tl.tensor  # a torch tensor, or None, where the kernel is launched
Block: TypeAlias = tl.tensor

SILU, GELU, GELU_TANH, RELU = (tl.constexpr(int(Activation[name])) for name in ("SILU", "GELU", "GELU_TANH", "RELU"))

# Unfused, the same source rounds the same way in every kernel that it is compiled into.
AS_WRITTEN: dict[str, int] = {"enable_fp_fusion": False}


@triton.jit
def own_row(axis: tl.constexpr) -> Block:
    """This program's number, wide enough to multiply by any stride."""
    return tl.program_id(axis).to(tl.int64)


@triton.jit
def logistic(x: Block) -> Block:
    return 1 / (1 + tl.exp(tl.where(x < -87, 87, -x)))


@triton.jit
def tanh(x: Block) -> Block:
    return 2 * logistic(2 * x) - 1


@triton.jit
def activate(x: Block, activation: tl.constexpr) -> Block:
    if activation == SILU:
        x *= logistic(x)
    elif activation == GELU_TANH:
        x *= logistic(1.5957691216057308 * x * (1 + 0.044715 * x * x))  # 2 * sqrt(2 / pi)
    elif activation == GELU:
        x *= 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
    elif activation == RELU:
        x = tl.where(x < 0, 0, x)
    return x
