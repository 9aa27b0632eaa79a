"""The stages of `gpu.py` that time the executor, from the enqueue to the last response. Rates count output tokens."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers

import tokenloom as tl

from gpu_setting import DEVICE, DTYPE, IS_GPU, config_of, has_fp8_units, prompts_of, say
from gpu_shapes import bytes_per_step, write_adapter
from workloads import Workload

H100_BYTES_PER_S = 3.35e12
FP8_TARGET = 12_000  # output tokens/s of THROUGHPUT, for the 8B shape on an H100
ONE, BATCH, PROMPT, THROUGHPUT = "1 stream", "64 streams", "8,000 in, 1 out", "200 streams, 1,000 in, 1,000 out"
WORKLOADS = {
    ONE: Workload(1, 32, 256),
    BATCH: Workload(64, 32, 128),
    "256 streams": Workload(256, 32, 128),
    PROMPT: Workload(1, 8000, 1),
    THROUGHPUT: Workload(200, 1000, 1000),  # as many as an 80 GB GPU holds at once, at 8B
}
LONG_CONTEXT, SHORT_STREAMS = Workload(1, 32_768, 128), Workload(40, 32, 128)
NUM_ADAPTERS, ADAPTER_RANK = 4, 16
if not IS_GPU:
    WORKLOADS = {ONE: Workload(1, 1, 2), BATCH: Workload(2, 1, 2), PROMPT: Workload(1, 9, 1)}
    LONG_CONTEXT, SHORT_STREAMS = Workload(1, 20, 2), Workload(2, 1, 2)

Generate = Callable[[list[list[int]], int], int]  # (prompts, max_tokens) -> how many tokens it made


def seconds(generate: Generate, workload: Workload, vocab_size: int) -> float:
    """Times a workload after a short warm-up. No two calls share a prompt, so nothing is reused."""
    generate(prompts_of(workload._replace(prompt_len=min(workload.prompt_len, 32)), vocab_size, time.time_ns()), 2)
    prompts, started_s = prompts_of(workload, vocab_size, time.time_ns()), time.perf_counter()
    count = generate(prompts, workload.max_tokens)
    elapsed_s = time.perf_counter() - started_s
    assert count == workload.num_requests * workload.max_tokens
    return elapsed_s


def measure(label: str, name: str, generate: Generate, vocab_size: int) -> float:
    """Reports a rate, or the time where there is only a prompt. Returns the time."""
    workload = WORKLOADS[name]
    elapsed_s = seconds(generate, workload, vocab_size)
    rate = workload.num_requests * workload.max_tokens / elapsed_s
    say({f"{name}, {label}": f"{1000 * elapsed_s:.0f} ms" if name == PROMPT else f"{rate:.1f} tokens/s"})
    return elapsed_s


def through(
    executor: tl.Executor,
    prompts: list[list[int]],
    max_tokens: int,
    sampling: tl.SamplingConfig | None = None,
    adapters: list[tl.LoraConfig] | None = None,
) -> int:
    requests = [tl.Request(prompt, max_tokens, sampling_config=sampling or tl.SamplingConfig()) for prompt in prompts]
    for i, request in enumerate(requests if adapters else ()):
        request.lora_config = adapters[i % len(adapters)]
    responses = executor.await_responses(executor.enqueue_requests(requests))
    return sum(final.result.decoding_iter for (final,) in responses)


def measure_all(label: str, executor: tl.Executor, names: list[str], **options: object) -> dict[str, float]:
    generate, vocab_size = partial(through, executor, **options), executor.model_info.vocab_size
    return {name: measure(label, name, generate, vocab_size) for name in names}


def speed(model: str) -> None:
    step_bytes, times = bytes_per_step(transformers.AutoConfig.from_pretrained(model)), []
    for label in "default", "batch_invariant":
        with tl.Executor(model, config_of(batch_invariant=label != "default")) as executor:
            times.append(measure_all(label, executor, list(WORKLOADS)))
            pool = executor.get_latest_iteration_stats()[-1].kv_cache_stats
        share = WORKLOADS[ONE].max_tokens / times[-1][ONE] * step_bytes / H100_BYTES_PER_S
        say({f"share of an H100's bandwidth, {label}": round(share, 3)})
        say({"tokens in the pool": pool.max_num_blocks * pool.tokens_per_block})
    say({"cost of batch_invariant": {name: round(times[1][name] / times[0][name] - 1, 3) for name in WORKLOADS}})


def fp8(model: str) -> None:
    """Measures FP8 weights and activations, with an FP8 KV cache and without, and holds the first to its target."""
    if not has_fp8_units():
        return say({"skipped": "needs a GPU with FP8 units"})
    name = THROUGHPUT if IS_GPU else BATCH
    with tl.Executor(model, config_of(quantization="fp8", kv_cache_dtype="fp8")) as executor:
        rate = WORKLOADS[name].num_requests * WORKLOADS[name].max_tokens / measure_all("FP8", executor, [name])[name]
        say({f"share of the target of {FP8_TARGET:,} tokens/s": round(rate / FP8_TARGET, 3)})
        measure_all("FP8", executor, [each for each in WORKLOADS if each != name])
    with tl.Executor(model, config_of(quantization="fp8")) as executor:
        measure_all("FP8 with a 16-bit cache", executor, [name])
    return None


def features(model: str) -> None:
    """Measures what top-p, a long context, adapters, int8 and int4 cost, beside the same workload without them."""
    config, names = transformers.AutoConfig.from_pretrained(model), [ONE, BATCH, PROMPT]
    with tl.Executor(model, config_of()) as executor, tempfile.TemporaryDirectory() as scratch:
        measure_all("plain", executor, names)
        measure_all("top-p 0.9", executor, names[:2], sampling=tl.SamplingConfig(top_p=0.9))
        measure_all("top-k 50", executor, names[:2], sampling=tl.SamplingConfig(top_k=50))
        time_long_context(executor)
        adapters = [tl.LoraConfig(i, path=Path(scratch) / str(i)) for i in range(NUM_ADAPTERS)]
        for adapter in adapters:
            write_adapter(config, adapter.path, ADAPTER_RANK, seed=adapter.task_id)
        measure_all("adapters", executor, names, adapters=adapters)
    for quantization in "int8", "int4":
        with tl.Executor(model, config_of(quantization=quantization)) as executor:
            measure_all(quantization, executor, names)


def time_long_context(executor: tl.Executor) -> None:
    """Times decoding beside a long context, whose prompt is computed beforehand and then reused."""
    vocab_size = executor.model_info.vocab_size
    through(executor, long := prompts_of(LONG_CONTEXT, vocab_size), 1)
    for label, others in ("alone", []), ("beside a 32k context", long):
        prompts, started_s = others + prompts_of(SHORT_STREAMS, vocab_size, time.time_ns()), time.perf_counter()
        through(executor, prompts, SHORT_STREAMS.max_tokens)
        step_ms = 1000 * (time.perf_counter() - started_s) / SHORT_STREAMS.max_tokens
        say({f"40 streams, {label}": f"{step_ms:.2f} ms a step"})


def peers(model: str) -> None:
    """Measures the plain-torch kernels, which stand in when the self-check fails, and transformers' own `generate`."""
    with tl.Executor(model, tl.ExecutorConfig(device=DEVICE.type, kernels="reference")) as executor:
        measure_all("plain torch", executor, [ONE, BATCH, PROMPT])

    def generate(prompts: list[list[int]], max_tokens: int) -> int:
        ids = torch.tensor(prompts, device=DEVICE)
        options = {"max_new_tokens": max_tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return peer.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu().numel() - ids.numel()

    peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=DTYPE).to(DEVICE)
    for name in ONE, BATCH, PROMPT:
        measure("transformers", name, generate, peer.config.vocab_size)


STAGES = {stage.__name__: stage for stage in (speed, fp8, features, peers)}
