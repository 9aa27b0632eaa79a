"""Compiles kernels for a GPU that is not there, and prints what each needs of it.

    compiled.py CAPABILITY JOB...

It is a program so that a test can choose its Triton.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import triton
from quantized_twins import E4M3, WITH_FP8, matrix_of

import tokenloom as tl
import tokenloom.kernels.cuda
from tokenloom.kernels.cuda.backend import CudaKernels
from tokenloom.kernels.interface import (
    Activation,
    Attention,
    Batch,
    Convolution,
    GateClamp,
    GatedNorm,
    LayerCache,
    Norm,
    Recurrence,
    Router,
    Sequences,
)
from tokenloom.kernels.lora_table import WIDTH, LoraTable

import twins
from absent_gpu import META, absent_gpu
from ptxsim.driver import Driver

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
DEFAULT, INVARIANT = False, True

# Every head size meets both widths of type and both modes, and every group and feature occurs. 80 and 96 are both
# padded to 128, so in float32 they share the modes.
# A row is like the model that it names, unless another group is harder.
ATTENTIONS = {
    "16-bit attention, default": [
        (BF16, DEFAULT, 64, 7, "rope"),  # Qwen2.5-0.5B
        (F16, DEFAULT, 80, 1, "alibi"),  # BLOOM-3B
        (F16, DEFAULT, 96, 3, "partial rope"),
        (BF16, DEFAULT, 128, 16, "head norms"),
        (BF16, DEFAULT, 256, 2, "soft cap"),  # Gemma 2
    ],
    "16-bit attention, invariant": [
        (F16, INVARIANT, 64, 1, "distance bias"),  # T5
        (BF16, INVARIANT, 80, 6, "partial rope"),
        (BF16, INVARIANT, 96, 1, "rope"),  # Phi-3
        (F16, INVARIANT, 128, 5, "head norms"),  # Qwen3-14B
        (BF16, INVARIANT, 256, 8, "head norms"),
    ],
    "float32 attention, default": [
        (F32, DEFAULT, 64, 1, "distance bias"),  # T5
        (F32, DEFAULT, 80, 1, "partial rope"),  # Pythia-2.8B
        (F32, DEFAULT, 128, 8, "rope"),  # Llama-3.1-70B
        (F32, DEFAULT, 256, 4, "head norms"),  # Gemma-3-1B
    ],
    "float32 attention, invariant": [
        (F32, INVARIANT, 64, 1, "plain"),  # GPT-2
        (F32, INVARIANT, 96, 1, "alibi"),  # BLOOM-1B1
        (F32, INVARIANT, 128, 16, "rope"),  # Llama-3.1-405B
        (F32, INVARIANT, 256, 2, "soft cap"),  # Gemma 2
    ],
    "sinks and value norms": [
        (BF16, DEFAULT, 64, 8, "sinks"),  # gpt-oss
        (BF16, INVARIANT, 64, 8, "sinks"),
        (BF16, DEFAULT, 256, 2, "value norms"),  # Gemma 4
        (BF16, INVARIANT, 256, 8, "value norms"),
    ],
    "heads of 512": [  # Gemma 4's full layers
        (BF16, DEFAULT, 512, 8, "value norms"),
        (BF16, INVARIANT, 512, 8, "value norms"),
        (F32, INVARIANT, 512, 4, "value norms"),
    ],
    # What needs the most shared memory or registers, beside the 8B.
    "widest attention": [
        (BF16, DEFAULT, 256, 2, "soft cap"),
        (F32, INVARIANT, 256, 2, "soft cap"),
        (BF16, INVARIANT, 128, 1, "distance bias"),  # T5-3B
    ],
}
FP8_ATTENTIONS = [
    (BF16, DEFAULT, 128, 4, "rope"),  # Llama-3.1-8B
    (BF16, INVARIANT, 128, 4, "head norms"),
    (F16, INVARIANT, 64, 8, "sinks"),
    (BF16, DEFAULT, 256, 2, "soft cap"),
    (BF16, DEFAULT, 512, 8, "value norms"),
]
# Each has a layout, a type, a mode, and the rows of x. Every tile occurs, and so do the layouts with the most scales.
GRID_PRODUCTS = [
    ("Q4_K", BF16, DEFAULT, 1),
    ("Q5_K", BF16, INVARIANT, 50),
    ("Q6_K", F16, INVARIANT, 1000),
    ("Q8_0", BF16, INVARIANT, 200),
    ("NVFP4", BF16, INVARIANT, 1),
    ("Q4_K", F32, INVARIANT, 200),
    ("FP8 blocks", BF16, DEFAULT, 1),
    ("AWQ", BF16, DEFAULT, 1000),
]
FP8_PRODUCTS = [
    ("FP8 by row", BF16, DEFAULT, 1),
    ("FP8 by row", BF16, INVARIANT, 1000),
    ("FP8 blocks", F16, INVARIANT, 50),
    ("FP8 blocks", BF16, DEFAULT, 1000),
]


def launch_attentions(rows, kv_dtype=None):
    for dtype, is_invariant, size, group, feature in rows:
        yield f"{dtype}, {'invariant' if is_invariant else 'default'}, {group} heads of {size}, {feature}"
        kernels, heads = CudaKernels(META, dtype, kv_dtype=kv_dtype, batch_invariant=is_invariant), 8 * group
        attention = twins.moved(kernels, Attention(heads, 8, size, 0.1, **twins.FEATURES[feature](heads, size)))
        cache, ids = (
            LayerCache(*kernels.zeros((2, 8, 9, 16, size), kernels.kv_dtype), 16),
            kernels.zeros((300,), torch.int32),
        )
        qkv, out = kernels.activations(300, (heads + 16) * size), kernels.activations(300, heads * size)
        for is_decoding in False, True:
            lengths = ids if feature == "distance bias" and not is_decoding else None  # as in an encoder
            batch = Batch(ids, ids, ids, kernels.zeros((4, 64), torch.int32), lengths, is_decoding=is_decoding)
            kernels.write_and_attend(qkv, kernels.plan(batch, attention), attention, cache, out)


def launch_latent_attention(kv_dtype=None):
    """Launches DeepSeek-V3's attention on one of 4 ranks, and the products on either side of it."""
    for dtype, is_invariant in (BF16, DEFAULT), (BF16, INVARIANT), (F32, INVARIANT):
        yield f"{dtype}, {is_invariant=}"
        kernels = CudaKernels(META, dtype, kv_dtype=kv_dtype, batch_invariant=is_invariant)
        ids = torch.empty(300, device=META).int()
        attention = Attention(32, 1, 64, 0.1, rope=kernels.zeros((600, 2, 32)), latent_size=512)
        cache = LayerCache(*(kernels.zeros((1, 9, 16, size), kernels.kv_dtype) for size in (64, 512)), 16)
        qkv, out = kernels.activations(300, 33 * 576), kernels.activations(300, 32 * 512)
        for is_decoding in False, True:
            batch = Batch(ids, ids, ids, kernels.zeros((4, 64), torch.int32), is_decoding=is_decoding)
            kernels.write_and_attend(qkv, kernels.plan(batch, attention), attention, cache, out)
        values = kernels.make_set([kernels.pack(twins.stored(torch.empty(128, 512, device=META)))] * 32)
        for height in 1, 300:
            kernels.linear_by_head(out[:height], values, kernels.activations(height, 32 * 128))


def launch_experts():
    """Launches gpt-oss's experts with each tile, and the routers that Qwen3 does not use."""
    for dtype, int8 in (BF16, False), (BF16, True), (F32, False):
        kernels, weight = CudaKernels(META, dtype, batch_invariant=True), torch.empty(5760, 2880, device=META)
        up = replace(kernels.pack(twins.stored(weight, int8), weight[:, 0], gated=True), gate_clamp=GateClamp(7, 1.7))
        down = kernels.pack(twins.stored(weight[:2880], int8), weight[0])
        for height in 1, 200, 8000:
            yield f"{dtype}, {int8=}, {height} rows"
            x, logits = kernels.activations(height, 2880), kernels.activations(height, 32, F32)
            routing = kernels.route(logits, Router(4, range(32)), kernels.zeros((height,), torch.int32))
            kernels.mix_experts(x, routing, kernels.make_set([up] * 32), kernels.make_set([down] * 32), x, adds=True)
    for count, groups in (256, 8), (160, 1), (384, 1):  # DeepSeek-V3, GLM-4.5 and Kimi K2
        yield f"a sigmoid router of {count}"
        logits = kernels.zeros((3, count))
        router = Router(8, range(count), True, True, logits[0], logits[0], groups, -(-groups // 2))
        kernels.route(logits, router, kernels.zeros((3,), torch.int32))


def launch_scaling():
    kernels = CudaKernels(META, BF16)
    x = kernels.activations(3, 256)
    for factors in x, x[:, :1]:
        yield f"{factors.shape[1]} factors"
        kernels.scale(x, factors)


def launch_recurrent_layers():
    """Launches the kernels of Qwen 3.5's DeltaNet, and of Mamba-2 with Granite 4's norm and the largest state."""
    for dtype, is_delta in itertools.product([BF16, F32], [True, False]):
        yield f"{dtype}, {is_delta=}"
        kernels, ids = CudaKernels(META, dtype), torch.empty(300, device=META).int()
        x, states, floats = kernels.activations(300, 8192), kernels.zeros((3, 2**21)), kernels.zeros((4, 8192))
        sizes, skip = ((32, 16, 128, 128), None) if is_delta else ((128, 1, 256, 64), floats)
        for is_decoding in False, True:
            batch = Batch(ids, ids, ids, ids, is_decoding=is_decoding, sequences=Sequences(ids, ids, ids, ids))
            kernels.convolve(x, batch, Convolution(floats, skip, Activation.SILU), states, x)
        kernels.recur(x, x, batch, Recurrence(*sizes, is_delta, 0.0, torch.inf, floats, floats, skip), states, x)
        kernels.gated_norm(x, x, GatedNorm(floats, 128 if is_delta else 8192, 1e-6, not is_delta))


def launch_products(dtypes):
    """Launches each tile, for floats and for int8, with the epilogue that takes the most registers."""
    for dtype in dtypes:
        kernels = CudaKernels(META, dtype, batch_invariant=True)
        weight, bias = torch.empty(1536, 768, device=META), torch.empty(1536, device=META)
        for int8, height in itertools.product([False, True], [1, 100, 200, 1000]):
            yield f"{dtype}, {int8=}, {height} rows"
            x = kernels.activations(height, 768)
            matrix = kernels.pack(twins.stored(weight, int8), bias, Activation.GELU, gated=True)
            kernels.linear(x, matrix, x)
        yield f"{dtype}, adapters"
        lora_table = LoraTable(kernels.zeros((5, WIDTH), torch.int64), 64)
        kernels.linear(x, replace(matrix, lora_table=lora_table), x, kernels.zeros((len(x),), torch.int32))


def launch_odd_products():
    """Launches widths that cannot be vectorised: GPT-2's head, and an MLP that ranks have split."""
    kernels = CudaKernels(META, BF16, batch_invariant=True)
    for int8, height in itertools.product([False, True], [1, 50, 200, 1000]):
        x, inner = kernels.activations(height, 768), kernels.activations(height, 1365)
        shapes = (50_257, 768), (2 * 1365, 768), (768, 1365)
        head, gate_and_up, down = (twins.stored(torch.empty(shape, device=META), int8) for shape in shapes)
        yield f"{int8=}, {height} rows, a head"
        kernels.linear(x, kernels.pack(head), kernels.zeros((height, 50_257)))
        yield f"{int8=}, {height} rows, to an odd width"
        kernels.linear(x, kernels.pack(gate_and_up, None, Activation.GELU, gated=True), inner)
        yield f"{int8=}, {height} rows, from an odd width"
        kernels.linear(inner, kernels.pack(down), x)


def grid_on_meta(layout, outputs, inputs):
    return matrix_of(layout, 1, inputs).map_rows(lambda row: row.to(META).expand(outputs, -1))


def launch_grid_products(rows, **options):
    """Launches the 8B's gate and up projection."""
    for layout, dtype, is_invariant, height in rows:
        yield f"{layout}, {dtype}, {is_invariant=}, {height} rows"
        kernels = CudaKernels(META, dtype, batch_invariant=is_invariant, **options)
        matrix = kernels.pack(grid_on_meta(layout, 28672, 4096), None, Activation.SILU, gated=True)
        kernels.linear(kernels.activations(height, 4096), matrix, kernels.activations(height, 14336))


def launch_grid_experts(layout, **options):
    """Launches gpt-oss's experts, whose width is no multiple of a tile's depth."""
    kernels, bias = CudaKernels(META, BF16, **options), torch.empty(5760, device=META)
    up = replace(kernels.pack(grid_on_meta(layout, 5760, 2880), bias, gated=True), gate_clamp=GateClamp(7, 1.7))
    down = kernels.pack(grid_on_meta(layout, 2880, 2880), bias[:2880])
    for height in 1, 8000:
        yield f"{layout}, {height} rows"
        x, logits = kernels.activations(height, 2880), kernels.activations(height, 32, F32)
        routing = kernels.route(logits, Router(4, range(32)), kernels.zeros((height,), torch.int32))
        kernels.mix_experts(x, routing, kernels.make_set([up] * 32), kernels.make_set([down] * 32), x, adds=True)


def launch_the_rest():
    """Launches the activations and norms that Llama does not use."""
    kernels = CudaKernels(META, BF16)
    x, bias = kernels.activations(300, 768), kernels.zeros((768,))
    for activation in Activation:
        yield activation.name
        matrix = kernels.pack(twins.stored(torch.empty(1536, 768)), torch.empty(1536), activation, gated=True)
        kernels.linear(x, replace(matrix, soft_cap=30.0), x)
    for dtype, width in (F16, 768), (F32, 16384):
        yield f"{dtype}, norms of {width}"
        x, bias = kernels.activations(3, width, dtype), kernels.zeros((width,))
        norm = Norm(bias, bias, 1e-5, centered=True, replaces_residual=True)
        for updates, own_norm, update_norm in (None, norm, None), (x[None], None, None), (x[None], norm, norm):
            kernels.add_norm(updates, kernels.zeros((3, width)), own_norm, x, update_norm)


def start(shape, is_invariant, num_layers=1):
    yield f"the {shape}, {'invariant' if is_invariant else 'default'}"
    with absent_gpu(shape, num_layers) as (make_engine, _):
        make_engine(batch_invariant=is_invariant, kv_cache_config=tl.KvCacheConfig(max_tokens=100_003))


# Each yields a description of what it launches next.
JOBS = {
    **{name: partial(launch_attentions, rows) for name, rows in ATTENTIONS.items()},
    "8B, default": partial(start, "8B", DEFAULT),
    "8B, invariant": partial(start, "8B", INVARIANT),
    "30B-A3B, default": partial(start, "30B-A3B", DEFAULT),
    "30B-A3B, invariant": partial(start, "30B-A3B", INVARIANT),
    "0.8B-hybrid, invariant": partial(start, "0.8B-hybrid", INVARIANT, num_layers=2),
    "experts": launch_experts,
    "latent attention": launch_latent_attention,
    "scaling": launch_scaling,
    "recurrent layers": launch_recurrent_layers,
    "bfloat16 products": partial(launch_products, [BF16]),
    "other products": partial(launch_products, [F16, F32]),
    "odd products": launch_odd_products,
    "the rest": launch_the_rest,
    "grid products": partial(launch_grid_products, GRID_PRODUCTS),
    "grid experts": partial(launch_grid_experts, "MXFP4"),
    "FP8 products": partial(launch_grid_products, FP8_PRODUCTS, **WITH_FP8),
    "FP8 experts": partial(launch_grid_experts, "FP8 blocks", **WITH_FP8),
    "FP8 attention": partial(launch_attentions, FP8_ATTENTIONS, E4M3),
    "FP8 latent attention": partial(launch_latent_attention, E4M3),
}


def launched_kernels():
    """Returns the names of the kernels that the sources launch."""
    sources = "".join(path.read_text() for path in Path(tokenloom.kernels.cuda.__file__).parent.glob("*.py"))
    return set(re.findall(r"^ +(_\w+)\[.*\]\(", sources, re.MULTILINE))


def resources_of(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"name": kernel.name, "registers": registers, "stack": stack, "shared": kernel.metadata.shared}


def main():
    capability, *jobs = sys.argv[1:]
    triton.runtime.driver.set_active(Driver(int(capability)))
    built, cases, run = {}, [], triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel.hash not in built:
            built[kernel.hash] = resources_of(kernel) | {"case": cases[-1]}

    triton.JITFunction.run = compile_only
    for job in jobs:
        for case in JOBS[job]():
            cases.append(case)
    print(json.dumps({"triton": triton.__version__, "built": list(built.values())}))


if __name__ == "__main__":
    main()
