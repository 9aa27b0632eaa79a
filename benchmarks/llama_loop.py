"""Runs llama.cpp as a bare greedy loop over its C API. That favours it: there is no server, scheduler or sampler."""

from collections.abc import Callable
from functools import cache
from typing import Any

import llama_cpp
import numpy as np

from workloads import Generate

MAX_BATCH = 2048
_quiet = llama_cpp.llama_log_callback(lambda *_: None)


def load(
    path: str, num_threads: int, flash_attention: bool, after_prompts: Callable[[], object] = lambda: None
) -> Generate:
    llama_cpp.llama_log_set(_quiet, None)
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
    vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    batch = llama_cpp.llama_batch_init(MAX_BATCH, 0, 1)

    @cache
    def context_for(num_sequences: int, length: int) -> Any:
        settings = llama_cpp.llama_context_default_params()
        settings.n_seq_max, settings.n_ctx = num_sequences, num_sequences * -(-length // 256) * 256
        settings.n_threads = settings.n_threads_batch = num_threads
        settings.flash_attn_type = int(flash_attention)
        return llama_cpp.llama_init_from_model(model, settings)

    def decode(context: Any, entries: list[tuple[int, int, int]], last: int) -> list[int]:
        """Takes (sequence, position, token), and gives the best token after each that is at the last position."""
        batch.n_tokens = len(entries)
        for i, (sequence, position, token) in enumerate(entries):
            batch.seq_id[i][0], batch.n_seq_id[i], batch.pos[i] = sequence, 1, position
            batch.token[i], batch.logits[i] = token, position == last
        assert not llama_cpp.llama_decode(context, batch)
        rows = (llama_cpp.llama_get_logits_ith(context, i) for i, entry in enumerate(entries) if entry[1] == last)
        return [int(np.ctypeslib.as_array(row, [vocab_size]).argmax()) for row in rows]

    def generate(prompts: list[list[int]], max_tokens: int, beam_width: int) -> list[int]:
        if beam_width > 1:
            raise NotImplementedError
        length = len(prompts[0])
        context = context_for(len(prompts), length + max_tokens)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        entries = [(i, *each) for i, prompt in enumerate(prompts) for each in enumerate(prompt)]
        chunks = (entries[start : start + MAX_BATCH] for start in range(0, len(entries), MAX_BATCH))
        tokens = [token for chunk in chunks for token in decode(context, chunk, length - 1)]
        after_prompts()
        for position in range(length, length + max_tokens - 1):
            tokens = decode(context, [(i, position, token) for i, token in enumerate(tokens)], position)
        return [max_tokens] * len(tokens)

    return generate
