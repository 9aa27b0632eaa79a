"""The stages of `gpu.py`, which runs one as `gpu_stages.py NAME[:SHAPE] MODELS`. Each prints its figures as JSON."""

import gc
import json
import os
import shutil
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
import triton
import triton.testing

import tokenloom as tl
from tokenloom.bindings.checkup import examine
from tokenloom.executor.intake import Intake
from tokenloom.executor.protocol import Token
from tokenloom.executor.scheduling.scheduler import Scheduler
from tokenloom.kernels.cuda import attention, linear
from tokenloom.kernels.cuda.backend import CudaKernels
from tokenloom.kernels.interface import Attention, Batch, LayerCache
from tokenloom.workers.loading import load_rank
from tokenloom.workers.world import World

import twins
from gpu_shapes import SHAPES, bytes_per_step, write_checkpoint
from interpreted import prepare_interpreter
from workloads import Workload

IS_GPU = os.environ.get("TRITON_INTERPRET") != "1"
DEVICE, DTYPE = (torch.device("cuda"), torch.bfloat16) if IS_GPU else (torch.device("cpu"), torch.float16)
TRITON = {"device": DEVICE.type, "kernels": "cuda"}
H100_BYTES_PER_S = 3.35e12
WORKLOADS = {
    "1 stream": Workload(1, 32, 128),
    "64 streams": Workload(64, 32, 128),
    "256 streams": Workload(256, 32, 128),
    "1000 in, 1000 out": Workload(256, 1000, 1000),
}
SMALL_WORKLOADS = {"2 streams": Workload(2, 1, 2)}


def say(figures: dict[str, object]) -> None:
    print(json.dumps(figures), flush=True)


def seconds(work: Callable[[], object]) -> float:
    if IS_GPU:
        return triton.testing.do_bench(work, return_mode="median") / 1000
    started_s = time.perf_counter()
    work()
    return time.perf_counter() - started_s


def prompts_of(workload: Workload, vocab_size: int, seed: int = 0) -> list[list[int]]:
    return [[token % vocab_size for token in prompt] for prompt in workload.prompts(seed)]


def machine() -> None:
    versions = {module.__name__: module.__version__ for module in (torch, triton, transformers)}
    say(versions | {"device": torch.cuda.get_device_name() if IS_GPU else "interpreter"})
    size = 8192 if IS_GPU else 64
    source, square = (torch.randn(rows, size, dtype=DTYPE, device=DEVICE) for rows in (8 * size, size))
    say({"copy TB/s": 2 * source.nbytes / seconds(partial(torch.empty_like(source).copy_, source)) / 1e12})
    say({"matmul TFLOP/s": 2 * size**3 / seconds(lambda: square @ square) / 1e12})


def kernels(checks: dict[str, object] = twins.CHECKS) -> None:
    failures, names = {}, list(checks) if IS_GPU else ["attention, rope", "linear, few rows", "sample 7"]
    for name in names:
        torch.manual_seed(0)
        try:
            twins.CHECKS[name](CudaKernels(DEVICE, DTYPE, batch_invariant=name.startswith("linear")))
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"[-600:]
        say({"checked": f"{names.index(name) + 1} of {len(names)}", "failures": failures})
    assert not failures


small_kernels = partial(kernels, twins.IN_ANY_TYPE | twins.IN_FLOAT32)


def promises(model: str) -> None:
    """The interpreter would take minutes over these prompts, so there it is the CPU kernels that are examined."""
    findings = examine(model, tl.ExecutorConfig(device=DEVICE.type))
    say(asdict(findings))
    assert findings.has_passed


class Worker:
    """The batcher's loop in this process, where its stream can be delayed, watched and profiled."""

    def __init__(self, model: str, is_invariant: bool = True, **switches: str) -> None:
        cache = tl.KvCacheConfig(enable_block_reuse=False, max_tokens=65_536)
        self._config = tl.ExecutorConfig(**TRITON, batch_invariant=is_invariant, kv_cache_config=cache)
        with patch.dict(os.environ, switches):
            self._runner = load_rank(model, self._config, World(), lambda *_: None)

    def run(self, workload: Workload, before_step: Callable[[], object] = lambda: None) -> list[tuple[int, int, float]]:
        """The requests end one after another, so the batch shrinks through its buckets."""
        limits, in_flight = self._runner.limits, deque()
        scheduler, intake = Scheduler(self._config, limits), Intake(self._config, limits)
        for i, prompt in enumerate(prompts_of(workload, limits.model.vocab_size)):
            sampling = tl.SamplingConfig(top_k=1 + 20 * (i % 2), seed=i, repetition_penalty=1.1)
            scheduler.add(intake.make_job(i, tl.Request(prompt, workload.max_tokens + i, False, sampling), False))
        while scheduler.requests:
            while len(in_flight) <= limits.runs_ahead and (plan := scheduler.schedule(0.0)):
                before_step()
                in_flight.append((plan, self._runner.launch(plan.step)))
            plan, finish = in_flight.popleft()
            scheduler.commit(plan, finish())
        tokens = [(each.request_id, each.token, each.log_prob) for each in scheduler.events if isinstance(each, Token)]
        return sorted(tokens, key=lambda each: each[0])


def replays(model: str) -> None:
    """Graphs and overlap change no bit, also when the host is far ahead, and nothing compiles or waits."""
    workload, compiled = Workload(40, 250, 4) if IS_GPU else Workload(2, 2, 2), []
    expected = Worker(model, TOKENLOOM_CUDA_GRAPHS="0", TOKENLOOM_OVERLAP="0").run(workload)
    same = {"graphs alone": Worker(model, TOKENLOOM_OVERLAP="0").run(workload) == expected}
    worker = Worker(model)
    same["graphs and overlap"] = worker.run(workload) == expected
    say(same)
    if IS_GPU:
        same["a delayed stream"] = worker.run(workload, lambda: torch.cuda._sleep(20_000_000)) == expected
        workers = worker, Worker(model, is_invariant=False)
        triton.knobs.runtime.jit_cache_hook = lambda **launch: compiled.append(launch["repr"])
        torch.cuda.set_sync_debug_mode("error")
        for each in workers:
            each.run(workload._replace(num_requests=200, prompt_len=45))
    say(same | {"compiled after warm-up": compiled})
    assert all(same.values()) and not compiled


def speed(model: str) -> None:
    """Output tokens a second, from enqueue to the last response."""
    config, workloads = transformers.AutoConfig.from_pretrained(model), WORKLOADS if IS_GPU else SMALL_WORKLOADS

    def measure(label: str, generate: Callable[[list[list[int]], int], int], name: str) -> float:
        workload = workloads[name]
        generate(prompts_of(workload, config.vocab_size, seed=1), 2)
        prompts, started_s = prompts_of(workload, config.vocab_size), time.perf_counter()
        count = generate(prompts, workload.max_tokens)
        rate = count / (time.perf_counter() - started_s)
        assert count == workload.num_requests * workload.max_tokens
        say({f"{name}, {label}": round(rate, 1)})
        return rate

    def ours(prompts: list[list[int]], max_tokens: int) -> int:
        ids = executor.enqueue_requests(tl.Request(prompt, max_tokens) for prompt in prompts)
        return sum(responses[0].result.decoding_iter for responses in executor.await_responses(ids))

    def theirs(prompts: list[list[int]], max_tokens: int) -> int:
        ids = torch.tensor(prompts, device=DEVICE)
        options = {"max_new_tokens": max_tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return peer.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu().numel() - ids.numel()

    rates = {}
    for label in "default", "batch_invariant":
        with tl.Executor(model, tl.ExecutorConfig(**TRITON, batch_invariant=label != "default")) as executor:
            rates[label] = [measure(label, ours, name) for name in workloads]
        say({f"share of an H100's bandwidth, {label}": rates[label][0] * bytes_per_step(config) / H100_BYTES_PER_S})
    say({"cost of batch_invariant": [round(a / b - 1, 3) for a, b in zip(*rates.values(), strict=True)]})
    peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=DTYPE).to(DEVICE)
    for name in list(workloads)[:3]:
        measure("transformers", theirs, name)


def profile(model: str) -> None:
    worker = Worker(model, is_invariant=False)
    for name, workload in (WORKLOADS if IS_GPU else SMALL_WORKLOADS).items():
        with torch.profiler.profile() as profiler:
            worker.run(
                workload._replace(num_requests=min(workload.num_requests, 32), max_tokens=min(workload.max_tokens, 4))
            )
        clock = "self_device_time_total" if IS_GPU else "self_cpu_time_total"
        events = sorted(profiler.key_averages(), key=lambda event: -getattr(event, clock))[:14]
        say({name: {event.key[:60]: f"{event.count} calls, {getattr(event, clock):.0f} us" for event in events}})


def tiles() -> None:
    """Microseconds at the 8B shapes. The first figure of each line is that of the tile in use."""
    kernels, width, length = CudaKernels(DEVICE, DTYPE), *((4096, 1024) if IS_GPU else (64, 16))
    matrix = kernels.pack(weights := kernels.zeros((width, width), DTYPE).normal_())
    others = [(64, 16, 4, 8), (64, 64, 4, 6), (128, 64, 4, 4), (128, 256, 8, 3)]
    for height, name in [(1, "NARROW"), (64, "NARROW"), (length // 4, "WIDE"), (8 * length, "WIDE")]:
        x, out, times = kernels.activations(height, width).normal_(), kernels.activations(height, width), {}
        for tile in getattr(linear, name), *map(linear.Tile._make, others):
            with patch.multiple(linear, NARROW=tile, WIDE=tile):
                times[str(tuple(tile))] = round(1e6 * seconds(partial(linear.multiply_in_order, x, matrix, out)), 1)
        say({f"{height} rows": times | {"cuBLAS": round(1e6 * seconds(partial(torch.mm, x, weights.T, out=out)), 1)}})

    heads = Attention(32, 8, 128, 0.1) if IS_GPU else Attention(2, 1, 16, 0.1)
    in_use, size, num_rows = attention.Shape.of(heads, DTYPE), heads.head_size, length // 4
    table = torch.arange(num_rows * length // 16, dtype=torch.int32, device=DEVICE).view(num_rows, -1)
    cache = LayerCache(*kernels.zeros((2, heads.num_kv_heads, table.numel(), 16, size), DTYPE).normal_(), 16)
    cases = {f"{n} decoding": (range(n), [length - 1] * n) for n in (1, num_rows)} | {
        "a prompt": ([0] * length, range(length))
    }
    for name, columns in cases.items():
        (rows, positions), times = (twins.ints(column, DEVICE) for column in columns), {}
        qkv = kernels.activations(len(rows), (heads.num_heads + 2 * heads.num_kv_heads) * size).normal_()
        out = kernels.activations(len(rows), heads.num_heads * size)
        for change in {}, {"queries": 16}, {"keys": 32}, {"keys": 128}, {"num_stages": 3}:
            with patch.object(attention.Shape, "of", return_value=in_use._replace(**change)):
                batch = kernels.plan(Batch(rows, positions, rows, table), heads)
                times[str(change)] = round(1e6 * seconds(partial(kernels.attend, qkv, batch, heads, cache, out)), 1)
        say({name: times})


def sanitizer() -> None:
    """Without torch's caching allocator, a read past the end of a tensor is one past the end of an allocation."""
    if not (IS_GPU and (tool := shutil.which("compute-sanitizer"))):
        return say({"skipped": "needs a GPU and compute-sanitizer"})
    command, report = [tool, "--error-exitcode", "1", sys.executable, __file__, "small_kernels", "."], []
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if line.startswith("=====") and len(report) < 40:
                say({"report": (report := [*report, line.strip()])})
    assert process.returncode == 0
    return None


def main() -> None:
    gc.freeze()
    (name, _, shape), models = sys.argv[1].partition(":"), Path(sys.argv[2])
    if not IS_GPU:
        prepare_interpreter()
    if not shape:
        return globals()[name]()
    folder = models / (shape := shape if IS_GPU else "tiny")
    if not (folder / "model.safetensors.index.json").exists():
        write_checkpoint(SHAPES[shape], folder, DEVICE.type)
    return globals()[name](str(folder))


if __name__ == "__main__":
    main()
