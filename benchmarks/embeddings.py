"""Times `LLM.embed` and `LLM.score` against sentence-transformers, on 512 texts of mixed length.

Both get the same texts, float32 and every core, and both times include tokenizing. sentence-transformers runs at each
of several batch sizes. Rounds are interleaved, and the best round of each counts.

    python benchmarks/embeddings.py [--rounds N] [embed] [score]
"""

import argparse
import math
import random
import time
from functools import partial
from pathlib import Path

import tokenloom as tl

MODELS = {"embed": "sentence-transformers/all-MiniLM-L6-v2", "score": "cross-encoder/ms-marco-MiniLM-L6-v2"}
NUM_TEXTS, MIN_WORDS, MAX_WORDS = 512, 4, 180
BATCH_SIZES = 8, 16, 32  # the last is the default
QUERY = "Why did Alice follow the White Rabbit?"
REST_S = 0.5  # lets the idle threads of the last to run stop spinning


def mixed_texts():
    """Returns passages whose numbers of words are spread evenly on a logarithmic scale, in random order."""
    words, rng = Path(__file__).with_name("alice.txt").read_text().split(), random.Random(0)
    lengths = (round(math.exp(rng.uniform(math.log(MIN_WORDS), math.log(MAX_WORDS)))) for _ in range(NUM_TEXTS))
    return [" ".join(words[(at := rng.randrange(len(words) - length)) : at + length]) for length in lengths]


def compare(task, num_rounds):
    import sentence_transformers

    texts = mixed_texts()
    with tl.LLM(MODELS[task], device="cpu") as llm:
        if task == "embed":
            ours = partial(llm.embed, texts, truncate_prompt_tokens=-1)
            theirs = partial(sentence_transformers.SentenceTransformer(MODELS[task], device="cpu").encode, texts)
        else:
            ours, pairs = partial(llm.score, QUERY, texts, truncate_prompt_tokens=-1), [(QUERY, x) for x in texts]
            theirs = partial(sentence_transformers.CrossEncoder(MODELS[task], device="cpu").predict, pairs)
        lengths = [len(llm.tokenizer.encode(text)) for text in texts]
        print(f"{MODELS[task]}: {len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all")
        print(f"  The largest difference is {abs(ours() - theirs()).max():.1e}")

        runs = {f"sentence-transformers, batch_size={size}": partial(theirs, batch_size=size) for size in BATCH_SIZES}
        runs["Tokenloom"] = ours
        times_s = {name: [] for name in runs}
        for _ in range(num_rounds):
            for name, run in runs.items():
                time.sleep(REST_S)
                started_s = time.perf_counter()
                run()
                times_s[name].append(time.perf_counter() - started_s)
    for name, own in times_s.items():
        rounds = " ".join(f"{each:.2f}" for each in own)
        ratio = (
            f"; Tokenloom is {min(own) / min(times_s['Tokenloom']):.2f} times as fast" if name != "Tokenloom" else ""
        )
        print(f"  {name:37}{len(texts) / min(own):6.0f} texts/s (rounds of {rounds} s){ratio}")


def compare_rounded():
    """Prints how near the embeddings of rounded weights stay to those of float32."""

    def embed(quantization):
        with tl.LLM(MODELS["embed"], device="cpu", quantization=quantization) as llm:
            return llm.embed(mixed_texts(), normalize=True, truncate_prompt_tokens=-1)

    exact = embed(None)
    for quantization in "int8", "int4":
        print(f"{quantization}: the lowest cosine with float32 is {(embed(quantization) * exact).sum(1).min():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tasks", nargs="*", metavar="|".join(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for each in args.tasks:
        compare(each, args.rounds)
    if "embed" in args.tasks:
        compare_rounded()
