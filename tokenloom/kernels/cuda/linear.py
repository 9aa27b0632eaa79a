"""Linear layers. The weights keep their stored layout, a row for each output."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.embedding import GROUP
from tokenloom.kernels.cuda.fp8 import Inputs, sum_rounded
from tokenloom.kernels.cuda.functions import (
    Block,
    Pointer,
    activate,
    await_inputs,
    clip,
    logistic,
    own_row,
    prefetch,
    tanh,
)
from tokenloom.kernels.cuda.grid_layout import layout_of
from tokenloom.kernels.cuda.linear_tiles import Tile
from tokenloom.kernels.cuda.target import launch_options
from tokenloom.kernels.cuda.widening import sum_widened
from tokenloom.kernels.interface import Matrix

ROW_BLOCK = 2048
SLAB_BYTES = 2**28
BAND = tl.constexpr(8)  # rows of tiles that run together, so that the weights they share stay in L2


def multiply_with_cublas(x: Tensor, matrix: Matrix, out: Tensor, read_rows: Callable[..., None]) -> None:
    """Computes the product alone, without an epilogue. `read_rows` dequantises weights for it, a slab at a time."""
    if not matrix.format.is_quantized:
        _product(x, matrix.weights, out)
        return
    height, stride = matrix.shape[0], triton.cdiv(x.shape[1], GROUP.value) * GROUP.value  # aligns each row
    step = max(1, SLAB_BYTES // (stride * x.itemsize) // 256) * 256
    slab = x.new_empty((min(step, height), stride))[:, : x.shape[1]]
    for start in range(0, height, step):
        read_rows(None, matrix, range(-start, height - start), widened := slab[: height - start])
        _product(x, widened, out[:, start : start + step])


def _product(x: Tensor, weights: Tensor, out: Tensor) -> None:
    if out.dtype == x.dtype:
        torch.mm(x, weights.T, out=out)
    else:
        torch.mm(x, weights.T, out_dtype=out.dtype, out=out)


def multiply(inputs: Inputs, matrix: Matrix, out: Tensor, tile: Tile) -> None:
    """Computes the whole layer except LoRA. One program sums all inputs of an output, so rows stay independent."""
    x = inputs.values
    _multiply[(triton.cdiv(len(x), tile.height) * triton.cdiv(len(matrix.weights), tile.width),)](
        *operands_of(inputs, matrix, out),
        *(len(x), out.shape[1], x.shape[1], tile.prefetched, *constants_of(matrix, tile)),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **launch_options(),
    )


def operands_of(inputs: Inputs, matrix: Matrix, out: Tensor) -> tuple[object, ...]:
    """Returns a product's arguments from `x` to `out_stride`."""
    (x, x_scales), weights = inputs, matrix.weights
    scales_stride = 0 if matrix.scales is None else matrix.scales.stride(0)
    own = weights, weights.stride(0), matrix.scales, scales_stride, matrix.bias
    return x, x.stride(0), x_scales, 0 if x_scales is None else x_scales.stride(0), *own, out, out.stride(0)


def constants_of(matrix: Matrix, tile: Tile) -> tuple[object, ...]:
    """Returns the arguments of `multiply_tile` from `is_depth_even` on."""
    shape = tile.height, tile.width, tile.depth, tile.num_stages, tile.is_transposed
    return matrix.shape[1] % tile.depth == 0, layout_of(matrix), *_epilogue_of(matrix), *shape


def _epilogue_of(matrix: Matrix) -> tuple[object, ...]:
    return matrix.activation.name, matrix.gated, *(matrix.gate_clamp or (0.0, 0.0)), matrix.soft_cap


@triton.jit(do_not_specialize=["height", "prefetched"])
def _multiply(
    x: Pointer,
    x_stride: int,
    x_scales: Pointer,
    x_scales_stride: tl.constexpr,
    weights: Pointer,
    stride: int,
    scales: Pointer,
    scales_stride: int,
    bias: Pointer,
    out: Pointer,
    out_stride: int,
    height: int,
    width: int,  # of `out`
    depth: int,
    prefetched: int,
    is_depth_even: tl.constexpr,
    layout: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    gate_limit: tl.constexpr,
    gate_slope: tl.constexpr,
    soft_cap: tl.constexpr,
    tile_height: tl.constexpr,
    tile_width: tl.constexpr,
    tile_depth: tl.constexpr,
    tile_stages: tl.constexpr,
    is_transposed: tl.constexpr,
) -> None:
    tile_outputs: tl.constexpr = tile_width // 2 if gated else tile_width
    tiles_per_band = BAND * tl.cdiv(width, tile_outputs)
    first, tile = tl.program_id(0) // tiles_per_band * BAND, tl.program_id(0) % tiles_per_band
    band_height = tl.minimum(BAND, tl.cdiv(height, tile_height) - first)
    rows = ((first + tile % band_height) * tile_height + tl.arange(0, tile_height)).to(tl.int64)[:, None]
    first_column = tile // band_height * tile_outputs

    if prefetched > 0:
        _prefetch_rows(weights, stride, first_column, width, prefetched, gated, tile_width)
    await_inputs()
    if x_scales is not None:
        x_scales += rows * x_scales_stride
    multiply_tile(
        *(x + rows * x_stride, x_scales, out + rows * out_stride, rows < height),
        *(weights, stride, scales, scales_stride, bias, first_column, width, depth, is_depth_even, layout),
        *(activation, gated, gate_limit, gate_slope, soft_cap),
        *(tile_height, tile_width, tile_depth, tile_stages, is_transposed),
    )


@triton.jit
def multiply_tile(
    x: Pointer,  # [tile height, 1]: where each row starts
    x_scales: Pointer,  # the same, if x is in FP8
    out: Pointer,  # the same
    is_real: Block,  # the same
    weights: Pointer,
    stride: int,
    scales: Pointer,
    scales_stride: int,
    bias: Pointer,
    first_column: Block,
    width: int,
    depth: int,
    is_depth_even: tl.constexpr,
    layout: tl.constexpr,  # of a grid, whose tiles are transposed
    activation: tl.constexpr,
    gated: tl.constexpr,
    gate_limit: tl.constexpr,
    gate_slope: tl.constexpr,
    soft_cap: tl.constexpr,
    tile_height: tl.constexpr,
    tile_width: tl.constexpr,
    tile_depth: tl.constexpr,
    tile_stages: tl.constexpr,
    is_transposed: tl.constexpr,
) -> None:
    """Computes and stores one tile of a linear layer."""
    tile_outputs: tl.constexpr = tile_width // 2 if gated else tile_width
    weight_rows, is_held = _weight_rows(first_column, tl.arange(0, tile_width)[:, None], width, gated)
    if scales is not None:
        scales += weight_rows * scales_stride
    weights += weight_rows * stride
    if layout is None:
        total = _sum_plain(x, is_real, weights, scales, is_held, depth, is_depth_even, tile_depth, is_transposed)
    elif x_scales is None:
        total = sum_widened(x, is_real, (weights, scales, is_held), layout, tile_depth)
    else:
        total = sum_rounded(x, x_scales, is_real, (weights, scales, is_held), layout, tile_depth, tile_stages)

    # Rounded as if it had gone through memory, so that a row has the same bits beside rows with adapters.
    sums = (tl.trans(total) if is_transposed else total).to(out.dtype.element_ty)
    gates, ups = tl.split(sums.reshape(tile_height, tile_outputs, 2)) if gated else (sums, sums)
    columns = first_column + tl.arange(0, tile_outputs)[None, :]
    result = _activate_sums(gates, ups, bias, columns, width, activation, gated, gate_limit, gate_slope, soft_cap)
    tl.store(out + columns, result, is_real & (columns < width))


@triton.jit
def _sum_plain(
    x: Pointer,
    is_real: Block,
    weights: Pointer,  # [tile width, 1]: where each row starts
    scales: Pointer,  # the same
    is_held: Block,  # the same
    depth: int,
    is_depth_even: tl.constexpr,
    tile_depth: tl.constexpr,
    is_transposed: tl.constexpr,
) -> Block:
    """Returns a tile's sums for weights that are floats or int8."""
    step: tl.constexpr = tile_depth if scales is None or tile_depth < GROUP else GROUP
    k = tl.arange(0, step)[None, :]
    inputs_at, weights_at = x + k, weights + k
    total = tl.zeros((weights.shape[0], x.shape[0]) if is_transposed else (x.shape[0], weights.shape[0]), tl.float32)
    for start in range(0, depth, tile_depth):
        for j in tl.static_range(0, tile_depth, step):
            is_inside = (k < step) if is_depth_even else (start + j + k < depth)
            inputs = tl.load(inputs_at + (start + j), is_real & is_inside, 0.0)
            factors = tl.load(weights_at + (start + j), is_held & is_inside, 0)
            if scales is not None:
                own_scales = tl.load(scales + tl.minimum(start + j, depth - 1) // GROUP, is_held, 0.0)
                factors = _widen(factors, own_scales, inputs.dtype)
            if is_transposed:
                total = tl.dot(factors, tl.trans(inputs), total, input_precision="ieee")
            else:
                total = tl.dot(inputs, tl.trans(factors), total, input_precision="ieee")
    return total


@triton.jit
def _weight_rows(first_column: Block, i: Block, width: int, gated: tl.constexpr) -> tuple[Block, Block]:
    """Returns the matrix's rows for a tile's rows i, and whether they exist. A gate row precedes its up row."""
    column = first_column + (i // 2 if gated else i)
    return (column + i % 2 * width if gated else column).to(tl.int64), column < width


@triton.jit
def _prefetch_rows(
    weights: Pointer,
    stride: int,
    first_column: Block,
    width: int,
    num_bytes: int,
    gated: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    """Prefetches a tile's weights. They do not depend on the previous kernel, so this can overlap with it."""
    i = tl.arange(0, 256)  # at least one for each thread, or several would ask for the same
    rows, is_held = _weight_rows(first_column, i, width, gated)
    row_bytes = stride * (weights.dtype.element_ty.primitive_bitwidth // 8)
    prefetch(weights + rows * stride, tl.where(is_held & (i < tile_width), tl.minimum(num_bytes, row_bytes), 0))


@triton.jit
def _widen(integers: Block, scales: Block, dtype: tl.constexpr) -> Block:
    """Dequantises int8 weights to `dtype`.

    Integers and scales are both exact in bfloat16, so a bfloat16 product rounds as a float32 one would, and it handles
    two weights with each instruction.
    """
    if dtype == tl.bfloat16:
        product: tl.constexpr = "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }"
        factors = tl.inline_asm_elementwise(
            product, "=r,r,r", [integers.to(dtype), scales.to(dtype)], tl.bfloat16, is_pure=True, pack=2
        )
    else:
        factors = (integers.to(tl.float32) * scales).to(dtype)
    return factors


@triton.jit
def _activate_sums(
    sums: Block,
    ups: Block,
    bias: Pointer,
    columns: Block,
    width: int,
    activation: tl.constexpr,
    gated: tl.constexpr,
    gate_limit: tl.constexpr,  # 0 unless the gate is clamped
    gate_slope: tl.constexpr,
    soft_cap: tl.constexpr,
) -> Block:
    """Applies the bias, the activation, the gate and the cap."""
    x, up = sums.to(tl.float32), ups.to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, columns < width, 0.0)
        if gated:
            up += tl.load(bias + width + columns, columns < width, 0.0)
    x = activate(x, activation)
    if gate_limit != 0:
        x, up = tl.where(x > gate_limit, gate_limit, x), clip(up, -gate_limit, gate_limit) + 1
        x *= logistic(gate_slope * x)
    if gated:
        x *= up
    if soft_cap != 0:
        x = soft_cap * tanh(x / soft_cap)
    return x


def finish(sums: Tensor, matrix: Matrix, out: Tensor) -> None:
    """Applies the epilogue (bias, activation, gate and cap) to sums that are in memory. `sums` may be `out`."""
    _finish[len(out), triton.cdiv(out.shape[1], ROW_BLOCK)](
        *(sums, sums.stride(0), matrix.bias, out, out.stride(0), out.shape[1]),
        *(*_epilogue_of(matrix), ROW_BLOCK),
        **launch_options(),
    )


@triton.jit
def _finish(
    sums: Pointer,
    sums_stride: int,
    bias: Pointer,
    out: Pointer,
    out_stride: int,
    width: int,
    activation: tl.constexpr,
    gated: tl.constexpr,
    gate_limit: tl.constexpr,
    gate_slope: tl.constexpr,
    soft_cap: tl.constexpr,
    block: tl.constexpr,
) -> None:
    await_inputs()
    own, i = sums + own_row(0) * sums_stride, tl.program_id(1) * block + tl.arange(0, block)
    gates = tl.load(own + i, i < width, 0.0)
    ups = tl.load(own + width + i, i < width, 0.0) if gated else gates
    result = _activate_sums(gates, ups, bias, i, width, activation, gated, gate_limit, gate_slope, soft_cap)
    tl.store(out + own_row(0) * out_stride + i, result, i < width)
