"""Measures what prompt lookup gains where there is much to copy, and costs where there is nothing.

With --draft-model, it measures what that gains on one stream of chat, and costs in a large batch.
"""

import argparse
import time
from functools import partial
from typing import NamedTuple

import tokenloom as tl

from perplexity import TEXT
from workloads import DEFAULT_MODEL, WARM_UP, WORKLOADS, seconds

PASSAGE = "\n\n".join(TEXT.split("\n\n")[:2])
CODE = """def summarise(orders):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        amount = order.quantity * order.unit_price
        if order.discount is not None:
            amount = amount * (1 - order.discount)
        totals[order.customer] = totals.get(order.customer, 0) + amount
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [(customer, round(amount, 2)) for customer, amount in ranked]"""
MESSAGES = {
    "copy and edit code": f"```python\n{CODE}\n```\n\nRename the function to rank_customers. Show the whole function.",
    "copy and edit prose": f"{PASSAGE}\n\nCopy the text above word for word, but write Mary in place of Alice.",
    "nothing to copy": "Write a long story about a lighthouse keeper.",
}
CHATS = [
    "What is the difference between a virus and a bacterium?",
    "I have a job interview tomorrow and I am nervous. What can I do tonight to prepare?",
    "Write a short email to my landlord, asking him to fix the heating.",
    "Write a Python function that checks whether a string is a palindrome, and explain it.",
    "Tell me a story about a lighthouse keeper.",
]
COPYING = tl.SamplingParams(max_tokens=128, temperature=0, logprobs=0)
GREEDY = tl.SamplingParams(max_tokens=96, temperature=0, logprobs=0)
SAMPLED = tl.SamplingParams(max_tokens=96, temperature=0.7, top_p=0.9, seed=0, logprobs=0)
NO_REUSE = tl.KvCacheConfig(enable_block_reuse=False)
TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


class Answer(NamedTuple):
    seconds: float
    num_steps: int
    tokens: list[int]
    log_prob: float | None


def answer(llm: tl.LLM, message: str, params: tl.SamplingParams) -> Answer:
    """Times one stream, from its prompt to its last token."""
    llm.executor.get_latest_iteration_stats()
    started_s = time.perf_counter()
    output = llm.chat([{"role": "user", "content": message}], params).outputs[0]
    elapsed_s = time.perf_counter() - started_s
    return Answer(
        elapsed_s, len(llm.executor.get_latest_iteration_stats()), output.token_ids, output.cumulative_logprob
    )


def compare(plain: tl.LLM, ahead: tl.LLM, messages: list[str], params: tl.SamplingParams, num_rounds: int) -> str:
    """Gives each message to the two engines in turn, and describes the sums of their best rounds."""
    plain_s = ahead_s = num_tokens = num_steps = 0.0
    for message in messages:
        rounds = [(answer(plain, message, params), answer(ahead, message, params)) for _ in range(num_rounds)]
        without, drafted = map(min, zip(*rounds, strict=True))
        assert (drafted.tokens, drafted.log_prob) == (without.tokens, without.log_prob)
        plain_s, ahead_s = plain_s + without.seconds, ahead_s + drafted.seconds
        num_tokens, num_steps = num_tokens + without.num_steps, num_steps + drafted.num_steps
    return (
        f"{num_tokens:.0f} tokens in {plain_s:.2f} s, and in {ahead_s:.2f} s with drafts: {plain_s / ahead_s:.2f}x, "
        f"at {num_tokens / num_steps:.2f} tokens a step"
    )


def generate(llm: tl.LLM, prompts: list[list[int]], max_tokens: int, _beam_width: int) -> list[int]:
    params = tl.SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, detokenize=False)
    return [len(result.outputs[0].token_ids) for result in llm.generate(prompts, params, use_tqdm=False)]


def measure_lookup(args: argparse.Namespace) -> None:
    load = partial(tl.LLM, args.model or DEFAULT_MODEL, kv_cache_config=NO_REUSE, quantization=args.quantization)
    with load() as plain, load(prompt_lookup_tokens=11) as ahead:
        for name, message in MESSAGES.items():
            print(f"{name}: {compare(plain, ahead, [message], COPYING, args.rounds or 5)}", flush=True)


def measure_draft_model(args: argparse.Namespace) -> None:
    load = partial(tl.LLM, args.model or TARGET, kv_cache_config=NO_REUSE, quantization=args.quantization)
    with load() as plain, load(draft_model=args.draft_model) as ahead:
        engines, num_rounds = [partial(generate, llm) for llm in (plain, ahead)], args.rounds or 1
        for engine in engines:
            seconds(engine, WARM_UP)
        print(f"chat, greedy: {compare(plain, ahead, CHATS, GREEDY, num_rounds)}", flush=True)
        print(f"chat, sampled: {compare(plain, ahead, CHATS[:2], SAMPLED, num_rounds)}", flush=True)

        ahead.executor.get_latest_iteration_stats()
        rounds = [[seconds(engine, WORKLOADS["batch"], seed) for engine in engines] for seed in range(num_rounds)]
        plain_s, ahead_s = map(min, zip(*rounds, strict=True))
        steps = ahead.executor.get_latest_iteration_stats()
        print(
            f"batch: {plain_s:.2f} s, and {ahead_s:.2f} s with the draft model: {plain_s / ahead_s:.2f}x, "
            f"with drafts in {sum(step.specdec_stats is not None for step in steps)} of {len(steps)} steps"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"(default: {DEFAULT_MODEL}, and with a draft model {TARGET})")
    parser.add_argument("--draft-model", nargs="?", const=DEFAULT_MODEL, help=f"(default: {DEFAULT_MODEL})")
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, help="(default: 5, and with a draft model 1)")
    arguments = parser.parse_args()
    (measure_draft_model if arguments.draft_model else measure_lookup)(arguments)
