"""Times Flan-T5 on 16 sentences with 4 beams, beside CTranslate2 in float32, which you install yourself."""

import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import product
from multiprocessing import get_context
from typing import Any

import tokenloom as tl

MODEL, BEAM_WIDTH, MAX_TOKENS, NUM_ROUNDS = "google/flan-t5-base", 4, 48, 3
SENTENCES = [
    f"translate English to German: {who} {what}."
    for who, what in product(
        ["The old sailor", "My sister's neighbour", "A teacher from the village", "Nobody in the office"],
        [
            "knew why the tide comes in twice a day",
            "walked to the station before the rain began",
            "has read the long report about the new bridge",
            "wanted to buy bread, cheese and a bottle of milk at the market",
        ],
    )
]


@cache
def load_peer() -> Any:
    from ctranslate2 import Translator, converters

    with tempfile.TemporaryDirectory() as folder:
        converters.TransformersConverter(MODEL).convert(folder, quantization="float32", force=True)
        return Translator(folder, compute_type="float32", intra_threads=len(os.sched_getaffinity(0)))


def run_peer(encoder_inputs: list[list[str]]) -> tuple[float, list[list[str]]]:
    translator, started_s = load_peer(), time.perf_counter()
    results = translator.translate_batch(encoder_inputs, beam_size=BEAM_WIDTH, max_decoding_length=MAX_TOKENS)
    return time.perf_counter() - started_s, [result.hypotheses[0] for result in results]


def main() -> None:
    params, times = tl.SamplingParams(max_tokens=MAX_TOKENS, beam_width=BEAM_WIDTH), []
    llm = tl.LLM(MODEL, kv_cache_config=tl.KvCacheConfig(enable_block_reuse=False))
    with llm, ProcessPoolExecutor(1, get_context("spawn")) as peer:
        prompts, to_pieces = llm.tokenizer(SENTENCES).input_ids, llm.tokenizer.convert_ids_to_tokens
        for _ in range(NUM_ROUNDS):
            theirs_s, theirs = peer.submit(run_peer, list(map(to_pieces, prompts))).result(1800)
            time.sleep(0.3)  # for its threads to stop spinning
            started_s = time.perf_counter()
            ours = [to_pieces(result.outputs[0].token_ids) for result in llm.generate(prompts, params, use_tqdm=False)]
            times.append((time.perf_counter() - started_s, theirs_s))
    ours_s, theirs_s = map(min, zip(*times, strict=True))
    print(f"Tokenloom {ours_s:.2f} s, CTranslate2 {theirs_s:.2f} s ({theirs_s / ours_s:.2f}x)")
    print(
        f"{sum(map(len, ours))} and {sum(map(len, theirs))} tokens; {sum(map(list.__eq__, ours, theirs))} of 16 equal"
    )


if __name__ == "__main__":
    main()
