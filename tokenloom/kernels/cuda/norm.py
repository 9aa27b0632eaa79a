"""The residual addition and the norm that follows it, one token a program."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.functions import Block, Pointer, await_inputs, own_row
from tokenloom.kernels.cuda.target import launch_options
from tokenloom.kernels.interface import Norm


def add_norm(
    updates: Tensor | None, residual: Tensor, norm: Norm | None, out: Tensor, update_norm: Norm | None = None
) -> None:
    block = triton.next_power_of_2(out.shape[1])
    _add_norm[(len(out),)](
        *((None, 0, 0, 0) if updates is None else (updates, len(updates), *updates.stride()[:2])),
        *(residual, residual.stride(0), out, out.stride(0), out.shape[1]),
        *(*_fields_of(update_norm), *_fields_of(norm), bool(norm and norm.replaces_residual), block),
        num_warps=min(max(block // 512, 1), 16),
        **launch_options(),
    )


def _fields_of(norm: Norm | None) -> tuple[Tensor | None, Tensor | None, float, bool]:
    return (norm.weight, norm.bias, norm.eps, norm.centered) if norm else (None, None, 0.0, False)


@triton.jit
def _add_norm(
    updates: Pointer,
    num_updates: tl.constexpr,
    between_updates: int,
    update_stride: int,
    residual: Pointer,
    residual_stride: int,
    out: Pointer,
    out_stride: int,
    width: int,
    update_weight: Pointer,
    update_bias: Pointer,
    update_eps: float,
    is_update_centered: tl.constexpr,
    weight: Pointer,
    bias: Pointer,
    eps: float,
    centered: tl.constexpr,
    replaces_residual: tl.constexpr,
    block: tl.constexpr,
) -> None:
    await_inputs(is_light=True)
    row, i = own_row(0), tl.arange(0, block)
    # The gains are asked for now, so that they arrive with the row, unless that takes too many registers.
    is_wide: tl.constexpr = block > 8192
    if weight is not None and not is_wide:
        gains = tl.load(weight + i, i < width, 0.0)
    x = tl.load(residual + row * residual_stride + i, i < width, 0.0).to(tl.float32)
    if num_updates:
        update = updates + row * update_stride
        total = x if update_weight is None else tl.zeros_like(x)
        for _ in tl.static_range(num_updates):
            total += tl.load(update + i, i < width, 0.0).to(tl.float32)
            update += between_updates
        if update_weight is not None:
            update_gains = tl.load(update_weight + i, i < width, 0.0)
            total = x + _normalize(total, width, update_gains, update_bias, update_eps, is_update_centered)
        x = total
    tl.debug_barrier()  # a short row is held by several threads, and all must have read it
    if num_updates > 0 and not replaces_residual:
        tl.store(residual + row * residual_stride + i, x, i < width)
    if weight is not None:
        if is_wide:
            gains = tl.load(weight + i, i < width, 0.0)
        x = _normalize(x, width, gains, bias, eps, centered)
    if replaces_residual:
        tl.store(residual + row * residual_stride + i, x, i < width)
    tl.store(out + row * out_stride + i, x, i < width)


@triton.jit
def _normalize(x: Block, width: int, gains: Block, bias: Pointer, eps: float, centered: tl.constexpr) -> Block:
    """Returns the norm of one row. Past `width`, x must be zero, and so is the result."""
    i = tl.arange(0, x.shape[0])
    if centered:
        x = tl.where(i < width, x - tl.sum(x) / width, 0.0)
    x = x / tl.sqrt_rn(tl.sum(x * x) / width + eps) * gains
    if bias is not None:
        x += tl.load(bias + i, i < width, 0.0)
    return x
