"""Lists the causal model types of the installed transformers, and says of each whether it runs, and how.

It builds a tiny random model of each type, runs crowded and chunked requests on it, and compares their log probs with
transformers' own. It exits with 1 if any is wrong.
"""

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import tokenloom as tl
from tokenloom.api.errors import summary_of

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/models")]

from any_tiny_model import any_tiny_model, auto_class, causal_types, wrapper_types
from helpers import Engine, prompt_of, reference_logits, request

LIMIT = 1e-3
PROMPT_LENGTHS, NUM_NEW = (150, 1, 37, 70), 6  # most are longer than the tiny models' windows
MAX_NUM_TOKENS = 48  # in a step, so that prompts are cut and share their steps
NATIVE, THROUGH_TRANSFORMERS, REFUSED, NOT_BUILT, WRONG = "native", "transformers", "refused", "not built", "WRONG"


class Outcome(NamedTuple):
    kind: str
    detail: str


def try_type(model_type: str, model_impl: str | None = None, **changes: object) -> Outcome:
    """Runs a tiny model of this type, whose config may have some `changes`."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            (model := any_tiny_model(model_type, **changes)).save_pretrained(folder)
            plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
            reference = auto_class(model.config).from_pretrained(folder, dtype=torch.float32, **plain)
            reference_logits(reference, prompt_of(max(PROMPT_LENGTHS)))
        except Exception as error:  # transformers' checks raise many types
            return Outcome(NOT_BUILT, summary_of(error))
        try:
            engine = Engine(folder, model_impl=model_impl, max_num_tokens=MAX_NUM_TOKENS, num_threads=1)
        except tl.ModelError as error:
            return Outcome(REFUSED, str(error).replace(folder, "the model"))
        error = largest_error(engine, reference)
        return Outcome(engine.runner.limits.model.model_impl if error <= LIMIT else WRONG, f"within {error:.0e}")


def largest_error(engine: Engine, reference: torch.nn.Module) -> float:
    """Runs the prompts together, and returns how far a log prob of a new token is from transformers', at most."""
    room = engine.runner.limits.model.max_seq_len - NUM_NEW
    prompts = [prompt_of(min(length, room), seed) for seed, length in enumerate(PROMPT_LENGTHS)]
    ids = [engine.add(request(prompt, NUM_NEW, top_k=0, top_p=1.0, seed=1)) for prompt in prompts]
    errors = []
    for prompt, (tokens, log_probs) in zip(prompts, map(engine.finish, ids), strict=True):
        expected = reference_logits(reference, prompt + tokens).log_softmax(-1)[len(prompt) - 1 : -1]
        errors.append(expected[range(NUM_NEW), tokens] - torch.tensor(log_probs))
    return torch.cat(errors).abs().max().item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", metavar="TYPE", nargs="*", help="(default: all)")
    parser.add_argument("--model-impl", choices=[NATIVE, THROUGH_TRANSFORMERS])
    parser.add_argument("--multimodal", action="store_true", help="list the types that wrap a causal model instead")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts = Counter[str]()
    for model_type in args.types or (wrapper_types() if args.multimodal else causal_types()):
        outcome = try_type(model_type, args.model_impl)
        counts[outcome.kind] += 1
        print(f"{model_type:28} {outcome.kind:13} {outcome.detail.rpartition(', because ')[2]}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {kind}" for kind, n in counts.most_common()))
    return int(WRONG in counts)


if __name__ == "__main__":
    sys.exit(main())
