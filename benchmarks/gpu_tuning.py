"""The stages of `gpu.py` that say where a GPU's time goes, and whether other tiles would suit it better."""

import time
from collections.abc import Callable
from functools import partial
from itertools import islice, product
from unittest.mock import patch

import torch
import transformers
from quantized_twins import E4M3, matrix_of

import tokenloom as tl
from tokenloom.kernels.interface import Attention, Batch, Kernels, LayerCache

import twins
from gpu_setting import DEVICE, DTYPE, IS_GPU, Worker, has_fp8_units, prompts_of, say
from gpu_speeds import WORKLOADS

NUM_PROFILED_STEPS = 4 if IS_GPU else 1


def microseconds(work: Callable[[], object]) -> float:
    import triton.testing

    if IS_GPU:
        return round(1000 * triton.testing.do_bench(work, rep=30, return_mode="median"), 1)
    started_s = time.perf_counter()
    work()
    return round(1e6 * (time.perf_counter() - started_s), 1)


def machine() -> None:
    import triton

    versions = {module.__name__: module.__version__ for module in (torch, triton, transformers)}
    say(versions | {"device": torch.cuda.get_device_name() if IS_GPU else "simulator"})
    size = 8192 if IS_GPU else 64
    source, square = (torch.randn(rows, size, dtype=DTYPE, device=DEVICE) for rows in (8 * size, size))
    say({"copy TB/s": 2 * source.nbytes / microseconds(partial(torch.empty_like(source).copy_, source)) / 1e6})
    say({"matmul TFLOP/s": 2 * size**3 / microseconds(lambda: square @ square) / 1e6})


def profile(model: str) -> None:
    """Times each kernel of a workload's decoding step, or of its prompt step if it does not decode.

    A kernel that starts while the one before it runs is charged for its wait, so the times add up to more than a step.
    """
    largest = max(each.num_requests * (each.prompt_len + each.max_tokens + 16) for each in WORKLOADS.values())
    worker = Worker(model, is_invariant=False, max_tokens=largest)
    for name, workload in WORKLOADS.items():
        prompts = prompts_of(workload, worker.vocab_size)
        steps = worker.steps([tl.Request(prompt, workload.max_tokens) for prompt in prompts])
        plan = next(plan for plan in steps if workload.max_tokens == 1 or plan.num_decoding == len(prompts))
        if IS_GPU:
            torch.cuda.synchronize()
        with torch.profiler.profile() as profiler:
            count = max(1, len(list(islice(steps, NUM_PROFILED_STEPS))))
        clock = "self_device_time_total" if IS_GPU else "self_cpu_time_total"
        events = sorted(profiler.key_averages(), key=lambda event: -getattr(event, clock))[:14]
        times = {
            each.key[:60]: f"{each.count / count:g} calls, {getattr(each, clock) / count:.0f} us" for each in events
        }
        say({name: {"tokens in the step": len(plan.step.tokens)} | times})


def variants(tile: tuple, field: str) -> list[tuple]:
    """Lists the tile in use, and that tile with one side halved, with it doubled, and with one stage less."""
    side = getattr(tile, field)
    changes = [{}, {field: max(side // 2, 16)}, {field: 2 * side}, {"num_stages": tile.num_stages - 1}]
    return [tile._replace(**change) for change in changes[: None if IS_GPU else 1]]


def time_tiles(tiles: list[tuple], run: Callable[[tuple], object]) -> dict[str, object]:
    from triton.runtime.errors import OutOfResources

    times: dict[str, object] = {}
    for tile in tiles:
        try:
            times[str(tuple(tile))] = microseconds(partial(run, tile))
        except OutOfResources:
            times[str(tuple(tile))] = "too large"
    return times


def tiles() -> None:
    """Times tiles at the 8B shapes, in microseconds. The first figure of each line is that of the tile in use."""
    from tokenloom.kernels.cuda import linear
    from tokenloom.kernels.cuda.backend import CudaKernels
    from tokenloom.kernels.cuda.formats import FORMATS
    from tokenloom.kernels.cuda.linear_tiles import tile_for
    from tokenloom.kernels.formats import StoredMatrix

    kernels, width = CudaKernels(DEVICE, DTYPE), 4096 if IS_GPU else 64
    matrix = kernels.pack(StoredMatrix.from_floats(weights := kernels.zeros((width, width), DTYPE).normal_()))
    for height in (1, 64, 256, 8192) if IS_GPU else (1,):
        x, out = kernels.activations(height, width).normal_(), kernels.activations(height, width)
        times = time_tiles(
            variants(tile_for(FORMATS[matrix.format].tiles, x, matrix, out, False), "width"),
            partial(linear.multiply, linear.Inputs(x), matrix, out),
        )
        say({f"{height} rows": times | {"cuBLAS": microseconds(partial(torch.mm, x, weights.T, out=out))}})
    time_attention(kernels)


def quantized_tiles() -> None:
    """Does what `tiles` does for 4-bit and FP8 weights, and for an FP8 cache. A product's time is without rounding."""
    from tokenloom.kernels.cuda import fp8, linear, widening
    from tokenloom.kernels.cuda.backend import CudaKernels
    from tokenloom.kernels.cuda.linear_tiles import grid_tiles, tile_for

    kernels, depth = CudaKernels(DEVICE, DTYPE, kv_dtype=E4M3), 4096 if IS_GPU else 128
    layouts = ["FP8 by row", "FP8 blocks"] * has_fp8_units() + ["AWQ", "Q4_K"]
    widths, heights = ((4096, 28672), (1, 64, 256, 8192)) if IS_GPU else ((64,), (1,))
    for layout, width in product(layouts, widths):
        matrix = kernels.pack(matrix_of(layout, width, depth))
        for height in heights:
            x, out = kernels.activations(height, depth).normal_(), kernels.activations(height, width)
            if fp8.can_multiply(matrix):
                inputs, others = fp8.round_inputs(x, matrix), {"rounding": partial(fp8.round_inputs, x, matrix)}
                if fp8.suits_torch(matrix, out):
                    others["torch"] = partial(fp8.multiply_with_torch, inputs, matrix, out)
            else:
                inputs = fp8.Inputs(x)
                others = {"widened for cuBLAS": partial(linear.multiply_with_cublas, x, matrix, out, widening.embed)}
            tile = tile_for(grid_tiles, inputs.values, matrix, out, False)
            times = time_tiles(variants(tile, "width"), partial(linear.multiply, inputs, matrix, out))
            times |= {name: microseconds(work) for name, work in others.items()}
            say({f"{layout}, {width} outputs, {height} rows": times})
    if has_fp8_units():
        time_attention(kernels)


def time_attention(kernels: Kernels) -> None:
    from tokenloom.kernels.cuda import attention_plan

    heads, length, num_rows = (Attention(32, 8, 128, 0.1), 4096, 64) if IS_GPU else (Attention(2, 1, 16, 0.1), 16, 2)
    table = torch.arange(num_rows * length // 16, dtype=torch.int32, device=DEVICE).view(num_rows, -1)
    pool = kernels.zeros((2, heads.num_kv_heads, table.numel(), 16, heads.head_size), DTYPE).normal_()
    pool = pool.to(kernels.kv_dtype)

    def attend(batch: Batch, qkv: torch.Tensor, out: torch.Tensor, tile: tuple) -> None:
        with patch.object(attention_plan.Tile, "of", return_value=tile):
            kernels.write_and_attend(qkv, kernels.plan(batch, heads), heads, LayerCache(*pool, 16), out)

    cases = {
        f"{num_rows} decoding": (range(num_rows), [length - 1] * num_rows),
        "a prompt": ([0] * length, range(length)),
    }
    for name, columns in cases.items():
        (rows, positions), is_prompt = (twins.ints(column, DEVICE) for column in columns), name == "a prompt"
        qkv = kernels.activations(len(rows), (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_size).normal_()
        out = kernels.activations(len(rows), heads.num_heads * heads.head_size)
        run = partial(attend, Batch(rows, positions, rows, table, is_decoding=not is_prompt), qkv, out)
        say({name: time_tiles(variants(attention_plan.Tile.of(heads, DTYPE, is_prompt, False), "keys"), run)})


STAGES = {stage.__name__: stage for stage in (machine, profile, tiles, quantized_tiles)}
