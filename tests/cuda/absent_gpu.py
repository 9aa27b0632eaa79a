"""The real worker on a GPU that is not there: its tensors are on the meta device, and its kernels are never launched.

As a program, `absent_gpu.py CAPABILITY` compiles each launch for that GPU instead, and prints what it built.
"""

import copy
import json
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

import tokenloom as tl
from tokenloom.kernels.cuda.backend import CudaKernels
from tokenloom.kernels.interface import Activation, Attention, Batch, LayerCache, Norm
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.workers.seat import Seat

import twins
from gpu_shapes import SHAPES, stand_ins
from helpers import Engine, prompt_of, request

META = torch.device("meta")


class AbsentSeat(Seat):
    is_gpu = True
    free = 60 * 10**9

    def free_memory(self):
        return self.free

    def gpu_memory_held(self):
        return 17 * 10**9


@contextmanager
def absent_gpu(shape, num_layers=None):
    """Yields a maker of engines, and the list of read-backs, each of which gives zeros."""
    config, read_backs = copy.deepcopy(SHAPES[shape]), []
    config.num_hidden_layers = num_layers or config.num_hidden_layers
    tensors = stand_ins(config)

    def download(*on_device):
        read_backs.append(on_device)
        return lambda: [torch.zeros_like(each, device="cpu") for each in on_device]

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        config.save_pretrained(folder)
        for each in [
            patch.object(Checkpoint, "tensors", {name: (None, x) for name, x in tensors.items()}),
            patch.object(Checkpoint, "read", lambda _, name, part: tensors[name][part]),
            patch("tokenloom.workers.loading.take_seat", lambda *_: AbsentSeat(META, "cuda", 1, 1, True, True)),
            patch("tokenloom.sampling.sampler.download", download),
            patch("tokenloom.workers.runner.download", download),
        ]:
            stack.enter_context(each)
        yield lambda **fields: Engine(folder, **fields), read_backs


def add_traffic(engine):
    """Steps of every size, with every option that leaves the host no need to wait."""
    options = [
        {"top_k": 5, "repetition_penalty": 1.2, "min_tokens": 3, "end_id": 7},
        {"top_p": 0.9, "embedding_bias": [0.0] * engine.runner.limits.model.vocab_size, "top_log_probs": 2},
        {"bad_words": [[5]], "num_return_sequences": 2, "top_k": 3},
    ]
    engine.add(request(prompt_of(9000), 20, **options[0]))
    for i in range(200):
        engine.add(request(prompt_of(1 + i % 7, seed=i), 2 + i // 16, **options[i] if i < len(options) else {}))


def launch_every_variant():
    """What Llama does not use."""
    for dtype, size, feature in [
        *[(torch.bfloat16, 64, feature) for feature in ("soft cap", "alibi", "distance bias")],
        (torch.bfloat16, 80, "head norms"),
        (torch.bfloat16, 256, "window"),
        (torch.float32, 128, "rope"),
    ]:
        kernels = CudaKernels(META, dtype, batch_invariant=True)
        attention = twins.moved(kernels, replace(Attention(4, 2, size, 0.1), **twins.FEATURES[feature](4, size)))
        cache, ids = LayerCache(*kernels.zeros((2, 2, 9, 16, size), dtype), 16), kernels.zeros((300,), torch.int32)
        lengths = ids if feature == "distance bias" else None
        batch = kernels.plan(Batch(ids, ids, ids, kernels.zeros((4, 64), torch.int32), lengths), attention)
        qkv, out = kernels.activations(300, 8 * size), kernels.activations(300, 4 * size)
        kernels.write_kv(qkv, batch, attention, cache)
        kernels.attend(qkv[: 300 if lengths is None else 3], batch, attention, cache, out)
        for pack in kernels.pack, kernels.pack_int8:
            kernels.linear(qkv, table := pack(torch.empty(4 * size, 8 * size)), out)
        kernels.linear(qkv[:3], table, out[:3])
        kernels.embed(ids, table, range(9), qkv)

    kernels = CudaKernels(META, torch.bfloat16)
    x, bias = kernels.activations(3, 768), kernels.zeros((768,))
    for activation in Activation:
        matrix = kernels.pack(torch.empty(1536, 768), torch.empty(1536), activation, gated=True)
        kernels.linear(x, replace(matrix, soft_cap=30.0), x)
    for updates, norm in (None, Norm(bias, bias, 1e-5, centered=True, replaces_residual=True)), (x[None], None):
        kernels.add_norm(updates, kernels.zeros((3, 768)), norm, x)


class AbsentDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def main():
    triton.runtime.driver.set_active(AbsentDriver(int(sys.argv[1])))
    built, run = {}, triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        built[kernel.hash] = {"name": kernel.name, "shared": kernel.metadata.shared, "bytes": len(kernel.asm["cubin"])}

    triton.JITFunction.run = compile_only
    with absent_gpu("8B", num_layers=2) as (make_engine, _):
        engine = make_engine(batch_invariant=True, kv_cache_config=tl.KvCacheConfig(max_tokens=100_003))
        when_ready = set(built)
        add_traffic(engine)
        engine.add(request(prompt_of(70), 2, return_prompt_log_probs=True))
        engine.finish(1)
    late = [built[key]["name"] for key in built.keys() - when_ready]
    launch_every_variant()
    print(json.dumps({"triton": triton.__version__, "built": list(built.values()), "late": late}))


if __name__ == "__main__":
    main()
