"""Each engine behind one call. Peers other than transformers must be installed by hand."""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from typing import Any

import tokenloom as tl

from workloads import Generate


def through(executor: tl.Executor) -> Generate:
    """The public API, from enqueue to final response."""

    def generate(prompts: list[list[int]], max_tokens: int, beam_width: int) -> list[int]:
        sampling, output = tl.SamplingConfig(beam_width), tl.OutputConfig(exclude_input_from_output=True)
        ids = executor.enqueue_requests([tl.Request(prompt, max_tokens, False, sampling, output) for prompt in prompts])
        return [len(final.result.output_token_ids[0]) for (final,) in executor.await_responses(ids, 600.0)]

    return generate


def tokenloom(model: str) -> Generate:
    return through(tl.Executor(model, tl.ExecutorConfig(max_beam_width=4)))


def transformers(model: str) -> Generate:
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


def ctranslate2(model: str) -> Generate:
    from ctranslate2 import Generator, converters
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        converters.TransformersConverter(model).convert(folder, quantization="float32", force=True)
        generator = Generator(folder, compute_type="float32", intra_threads=len(os.sched_getaffinity(0)))
    to_pieces = AutoTokenizer.from_pretrained(model).convert_ids_to_tokens
    run = partial(generator.generate_batch, include_prompt_in_result=False)

    def generate(prompts: list[list[int]], max_tokens: int, beam_width: int) -> list[int]:
        results = run(list(map(to_pieces, prompts)), beam_size=beam_width, min_length=max_tokens, max_length=max_tokens)
        return [len(result.sequences_ids[0]) for result in results]

    return generate


PEERS = {"transformers": transformers, "ctranslate2": ctranslate2}


def in_own_process(peer: str, model: str) -> Generate:
    """Two OpenMP thread pools in one process slow each other down."""
    return partial(_ask, ProcessPoolExecutor(1, mp_context=get_context("spawn")), peer, model)


def _ask(process: ProcessPoolExecutor, *call: Any) -> list[int]:
    return process.submit(_answer, *call).result(1800)


def _answer(peer: str, model: str, *call: Any) -> list[int]:
    return _load(peer, model)(*call)


@cache
def _load(peer: str, model: str) -> Generate:
    return PEERS[peer](model)
