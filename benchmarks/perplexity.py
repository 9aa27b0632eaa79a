"""Measures rounding's cost in perplexity, on the start of Lewis Carroll's Alice's Adventures in Wonderland (1865)."""

import argparse
import math
from pathlib import Path
from statistics import fmean

import tokenloom as tl

from engines import gguf_file
from workloads import DEFAULT_MODEL

TEXT = Path(__file__).with_name("alice.txt").read_text(encoding="utf-8")
WINDOW = 1000


def perplexity(model: str, quantization: str | None = None) -> float:
    with tl.LLM(model, quantization=quantization) as llm:
        ids = llm.codec.encode(TEXT)
        windows = [ids[start : start + WINDOW] for start in range(0, len(ids) - 1, WINDOW)]
        results = llm.generate(windows, tl.SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    scored = (pair for each in results for pair in zip(each.prompt_token_ids, each.prompt_logprobs, strict=True))
    return math.exp(-fmean(scores[token].logprob for token, scores in scored if scores))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--gguf", nargs="*", default=[], metavar="KIND", help="llama.cpp's files, such as Q4_0")
    args = parser.parse_args()
    exact = perplexity(args.model)
    print(f"| Weights | Perplexity | Rise |\n|---|---|---|\n| As stored | {exact:.3f} | |")
    cases = {name: (args.model, name) for name in ("int8", "int4")}
    for name, (model, quantization) in (
        cases | {kind: (gguf_file(args.model, kind), None) for kind in args.gguf}
    ).items():
        rounded = perplexity(model, quantization=quantization)
        print(f"| {name} | {rounded:.3f} | {rounded / exact - 1:+.2%} |", flush=True)
