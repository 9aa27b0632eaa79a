"""Measures what prompt lookup gains where there is much to copy, and costs where there is nothing."""

import time

import tokenloom as tl

from perplexity import TEXT
from workloads import DEFAULT_MODEL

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
PARAMS = tl.SamplingParams(max_tokens=128, temperature=0)
NUM_ROUNDS = 5


def timed(llm: tl.LLM, message: str) -> tuple[float, str]:
    started_s = time.perf_counter()
    text = llm.chat([{"role": "user", "content": message}], PARAMS).outputs[0].text
    return time.perf_counter() - started_s, text


if __name__ == "__main__":
    no_reuse = {"kv_cache_config": tl.KvCacheConfig(enable_block_reuse=False)}
    with (
        tl.LLM(DEFAULT_MODEL, **no_reuse) as plain,
        tl.LLM(DEFAULT_MODEL, prompt_lookup_tokens=11, **no_reuse) as ahead,
    ):
        for name, message in MESSAGES.items():
            rounds = [(timed(plain, message), timed(ahead, message)) for _ in range(NUM_ROUNDS)]
            (plain_s, text), (ahead_s, same_text) = map(min, zip(*rounds, strict=True))
            assert text == same_text
            print(f"{name}: {plain_s:.2f} s, and {ahead_s:.2f} s with lookup ({plain_s / ahead_s:.2f}x): {text!r:.300}")
