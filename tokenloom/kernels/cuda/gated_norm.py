"""The norm and the gate that follow a recurrence. A program takes some groups of one token."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.functions import Pointer, activate, await_inputs, own_row
from tokenloom.kernels.cuda.target import launch_options
from tokenloom.kernels.interface import GatedNorm

MIN_ELEMENTS = 1024  # of a program


def gated_norm(x: Tensor, gate: Tensor, norm: GatedNorm) -> None:
    num_groups, block = x.shape[1] // norm.group_size, triton.next_power_of_2(norm.group_size)
    height = min(max(MIN_ELEMENTS // block, 1), triton.next_power_of_2(num_groups))
    _gated_norm[len(x), triton.cdiv(num_groups, height)](
        *(x, x.stride(0), gate, gate.stride(0), norm.weight, norm.eps, norm.gates_first),
        *(num_groups, norm.group_size, height, block),
        num_warps=min(max(height * block // 256, 1), 16),
        **launch_options(),
    )


@triton.jit
def _gated_norm(
    x: Pointer,
    x_stride: int,
    gate: Pointer,
    gate_stride: int,
    weight: Pointer,
    eps: float,
    gates_first: tl.constexpr,
    num_groups: tl.constexpr,
    group_size: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
) -> None:
    await_inputs(is_light=True)
    groups, i = tl.program_id(1) * height + tl.arange(0, height)[:, None], tl.arange(0, block)[None, :]
    features, is_real = groups * group_size + i, (groups < num_groups) & (i < group_size)
    own = x + own_row(0) * x_stride + features
    values = tl.load(own, is_real, 0.0).to(tl.float32)
    factors = activate(tl.load(gate + own_row(0) * gate_stride + features, is_real, 0.0).to(tl.float32), "SILU")
    if gates_first:
        values *= factors
    values /= tl.sqrt_rn(tl.sum(values * values, 1, keep_dims=True) / group_size + eps)
    values *= tl.load(weight + features, is_real, 0.0)
    tl.debug_barrier()  # a short row is held by several threads, and all must have read it
    tl.store(own, values if gates_first else values * factors, is_real)
