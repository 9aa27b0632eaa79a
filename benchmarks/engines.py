"""Wraps Tokenloom and each peer in the same `Generate` function. docs/performance.md says how to install the peers."""

import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import platformdirs

import tokenloom as tl

from workloads import Generate

NUM_THREADS = len(os.sched_getaffinity(0))
CONVERTED = platformdirs.user_cache_path("tokenloom") / "peers"
GGUF_KINDS = {"16": "F16", "int8": "Q8_0", "int4": "Q4_K_M"}  # by the width of the weights, as `compare.py` names it


def through(executor: tl.Executor, options: Callable[[int], dict[str, Any]] = lambda _: {}) -> Generate:
    """Returns a function that generates through the public API. `options(i)` gives more fields for request i."""

    def generate(prompts: list[list[int]], max_tokens: int, beam_width: int) -> list[int]:
        configs = tl.SamplingConfig(beam_width), tl.OutputConfig(exclude_input_from_output=True)
        ids = executor.enqueue_requests(
            [tl.Request(prompt, max_tokens, False, *configs, **options(i)) for i, prompt in enumerate(prompts)]
        )
        return [len(final.result.output_token_ids[0]) for (final,) in executor.await_responses(ids, 600.0)]

    return generate


def tokenloom(model: str, weights: str, **fields: Any) -> Generate:
    quantization: Any = None if weights == "16" else weights
    return through(tl.Executor(model, tl.ExecutorConfig(max_beam_width=4, quantization=quantization, **fields)))


def transformers(model: str, weights: str) -> Generate:
    """Loads the model in float32, whatever `weights` says."""
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def generate(prompts: list[list[int]], max_tokens: int, beam_width: int) -> list[int]:
        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": max_tokens, "max_new_tokens": max_tokens}
        rows = network.generate(
            ids, attention_mask=torch.ones_like(ids), num_beams=beam_width, do_sample=False, **lengths
        )
        return [rows.shape[1] - ids.shape[1]] * len(rows)

    return generate


def ctranslate2(model: str, weights: str) -> Generate:
    from ctranslate2 import Generator, converters
    from transformers import AutoTokenizer

    kind = {"16": "float32", "int8": "int8"}[weights]
    folder = converted(
        model, f"ctranslate2-{kind}", lambda to: converters.TransformersConverter(model).convert(to, None, kind)
    )
    generator = Generator(folder, compute_type=kind, intra_threads=NUM_THREADS)
    to_pieces = AutoTokenizer.from_pretrained(model).convert_ids_to_tokens
    run = partial(generator.generate_batch, include_prompt_in_result=False)

    def generate(prompts: list[list[int]], max_tokens: int, beam_width: int) -> list[int]:
        results = run(list(map(to_pieces, prompts)), beam_size=beam_width, min_length=max_tokens, max_length=max_tokens)
        return [len(result.sequences_ids[0]) for result in results]

    return generate


def openvino(model: str, weights: str, use_defaults: bool = False) -> Generate:
    """Loads the model with float32 arithmetic. With `use_defaults`, OpenVINO uses bfloat16 if the CPU has it."""
    import numpy as np
    from openvino import Tensor
    from openvino_genai import ContinuousBatchingPipeline, GenerationConfig, SchedulerConfig

    kind = "fp16" if weights == "16" else weights
    export = ["optimum-cli", "export", "openvino", "--weight-format", kind, "--model", model]
    export += ["--group-size", "128", "--ratio", "1.0"] * (kind == "int4")
    folder = converted(model, f"openvino-{kind}", lambda to: subprocess.run([*export, to], check=True, stdout=2))
    batching = SchedulerConfig()
    batching.cache_size, batching.max_num_batched_tokens = 1, 1024
    hints = {} if weights != "16" or use_defaults else {"INFERENCE_PRECISION_HINT": "f32"}
    pipeline = ContinuousBatchingPipeline(folder, batching, "CPU", hints)
    endless = {"eos_token_id": 10**6, "stop_token_ids": {10**6}}  # its beam search ignores `ignore_eos`

    def generate(prompts: list[list[int]], max_tokens: int, beam_width: int) -> list[int]:
        configs = [GenerationConfig(max_new_tokens=max_tokens, num_beams=beam_width, **endless) for _ in prompts]
        results = pipeline.generate([Tensor(ids[None]) for ids in np.array(prompts)], configs)
        return [len(result.m_generation_ids[0]) for result in results]

    return generate


def llama(model: str, weights: str, flash_attention: bool = False, kind: str = "", **options: Any) -> Generate:
    """Loads the GGUF file of this `kind`, or else the usual one for `weights`."""
    import llama_loop

    return llama_loop.load(gguf_file(model, kind or GGUF_KINDS[weights]), NUM_THREADS, flash_attention, **options)


def gguf_file(model: str, kind: str) -> str:
    import llama_file

    return converted(model, f"{kind}.gguf", partial(llama_file.convert, model, kind))


PEERS = {
    "llama.cpp": llama,
    "llama.cpp-flash": partial(llama, flash_attention=True),
    "llama.cpp-Q4_0": partial(llama, kind="Q4_0"),
    "llama.cpp-Q4_0-flash": partial(llama, kind="Q4_0", flash_attention=True),
    "openvino": openvino,
    "openvino-default": partial(openvino, use_defaults=True),
    "ctranslate2": ctranslate2,
    "transformers": transformers,
}


def converted(model: str, kind: str, convert: Callable[[str], object]) -> str:
    """Returns the path of the model in a peer's format, after converting it if this is its first use."""
    if not (path := CONVERTED / f"{Path(model).name}-{kind}").exists():
        CONVERTED.mkdir(parents=True, exist_ok=True)
        convert(unfinished := f"{path}.{os.getpid()}")
        Path(unfinished).rename(path)
    return str(path)


def in_own_process(peer: str, model: str, weights: str = "16") -> Generate:
    """Runs a peer in a process of its own, since two OpenMP thread pools in one process slow each other down."""
    return partial(_ask, ProcessPoolExecutor(1, mp_context=get_context("spawn")), (peer, model, weights))


def _ask(process: ProcessPoolExecutor, *call: Any) -> list[int]:
    return process.submit(_answer, *call).result(1800)


def _answer(engine: tuple[str, str, str], *call: Any) -> list[int]:
    return _load(*engine)(*call)


@cache
def _load(peer: str, model: str, weights: str) -> Generate:
    return PEERS[peer](model, weights)
