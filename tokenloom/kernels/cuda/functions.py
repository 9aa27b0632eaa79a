"""What the Triton kernels share. They compute in float32, whatever type they read and write."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

Pointer: TypeAlias = tl.tensor  # a torch tensor, or None, where the kernel is launched
Block: TypeAlias = tl.tensor
Bundle: TypeAlias = tl.tuple  # of blocks and pointers

IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def await_inputs(is_light: tl.constexpr = False) -> None:
    """Waits for the kernel before this one to end, and lets the one after it start. See `launch_options`.

    A light kernel leaves the memory idle, so it lets the next one start even sooner, to fetch weights meanwhile.
    """
    if IS_COMPILED and tl.target_info.cuda_capability_geq(9):
        if is_light:
            gdc_launch_dependents()
            gdc_wait()
        else:
            gdc_wait()
            gdc_launch_dependents()


@triton.jit
def prefetch(starts: Pointer, num_bytes: Block) -> None:
    """Asks for runs of memory to be brought into L2. Both are multiples of 16 bytes, and a run may be empty."""
    if IS_COMPILED and tl.target_info.cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r",
            [starts, num_bytes],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def own_row(axis: tl.constexpr) -> Block:
    """Returns this program's index along an axis as int64, so that it can be multiplied by any stride."""
    return tl.program_id(axis).to(tl.int64)


@triton.jit
def sum_in_pairs(x: Block) -> Block:
    """Sums each row as a balanced tree. The order of `tl.sum` depends on the tile's layout, and this one does not."""
    if x.shape[1] > 1:
        x = sum_in_pairs(tl.sum(x.reshape(x.shape[0], x.shape[1] // 2, 2), 2))
    return x


@triton.jit
def logistic(x: Block) -> Block:
    return 1 / (1 + tl.exp(tl.where(x < -87, 87, -x)))


@triton.jit
def tanh(x: Block) -> Block:
    return 2 * logistic(2 * x) - 1


@triton.jit
def normal_cdf(x: Block) -> Block:
    return 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)


@triton.jit
def clip(x: Block, low: tl.constexpr, high: tl.constexpr) -> Block:
    """Clamps x to a range, and passes NaN on."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def to_fp8(x: Block) -> Block:
    """Rounds to the nearest e4m3, and saturates. Triton's own conversion rounds twice on sm_89."""
    if IS_COMPILED:
        rounded = tl.inline_asm_elementwise(
            "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;"
            " mov.b32 $0, {low, high}; }",
            "=r,f,f,f,f",
            [x.to(tl.float32)],
            tl.float8e4nv,
            is_pure=True,
            pack=4,
        )
    else:
        rounded = x.to(tl.float8e4nv)
    return rounded


@triton.jit
def activate(x: Block, name: tl.constexpr) -> Block:
    """Applies the `Activation` that has this name."""
    if name == "SILU":
        x *= logistic(x)
    elif name == "GELU":
        x *= normal_cdf(x)
    elif name == "GELU_TANH":
        x *= logistic(1.5957691216057308 * x * (1 + 0.044715 * x * x))  # 2 * sqrt(2 / pi)
    elif name == "GELU_QUICK":
        x *= logistic(1.702 * x)
    elif name == "GELU_CLIPPED":
        x = clip(x * normal_cdf(x), -10.0, 10.0)
    elif name == "RELU":
        x = tl.where(x < 0, 0, x)
    elif name == "RELU_SQUARED":
        x = tl.where(x < 0, 0, x * x)
    elif name == "RELU_6":
        x = clip(x, 0.0, 6.0)
    elif name == "RELU_LEAKY":
        x = tl.where(x < 0, 0.01 * x, x)
    elif name == "SIGMOID":
        x = logistic(x)
    elif name == "TANH":
        x = tanh(x)
    elif name == "MISH":
        e = tl.exp(clip(x, -87.0, 20.0))
        x *= e * (e + 2) / (e * (e + 2) + 2)
    elif name == "HARDSWISH":
        x *= clip(x + 3, 0.0, 6.0) / 6
    elif name == "LAPLACE":
        x = normal_cdf((x - 0.707107) / 0.282095)
    else:
        tl.static_assert(name == "NONE")
    return x
