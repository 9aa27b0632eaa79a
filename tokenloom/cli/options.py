"""The arguments of every command that loads a model."""

import argparse
from typing import Any


def positive(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"expected a positive number, not {text!r}")
    return int(text)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face hub id, a folder, a GGUF file or REPO:Q4_K_M")
    parser.add_argument("--revision", metavar="NAME", help="a hub model's branch, tag or commit (default: main)")
    parser.add_argument(
        "--model-impl", choices=["native", "transformers"], help="whose modelling code runs (default: ours if any)"
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU where there is one)")
    parser.add_argument(
        "--dtype", choices=["float32", "float16", "bfloat16"], help="(default: as the weights are stored)"
    )
    parser.add_argument("--quantization", choices=["int8", "int4", "fp8"], help="round the weights as they are loaded")
    parser.add_argument(
        "--activation-dtype",
        choices=["float32", "bfloat16"],
        help="what the weights multiply (default: rounded only beside quantised weights)",
    )
    parser.add_argument("--kv-cache-dtype", choices=["fp8"], help="on a GPU, round the keys and values")
    parser.add_argument("--draft-model", metavar="MODEL", help="a small model with the same tokenizer, to draft tokens")
    parser.add_argument(
        "--prompt-lookup-tokens",
        metavar="N",
        type=positive,
        default=0,
        help="draft up to N tokens from the text so far",
    )
    parser.add_argument("--threads", metavar="N", type=positive, help="on the CPU (default: one a core)")
    parser.add_argument("--batch-invariant", action="store_true", help="on a GPU, the same bits in any batch")


def config_fields(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the fields of `ExecutorConfig` that the model arguments set."""
    return {
        "device": args.device,
        "dtype": args.dtype,
        "quantization": args.quantization,
        "activation_dtype": args.activation_dtype,
        "kv_cache_dtype": args.kv_cache_dtype,
        "draft_model": args.draft_model,
        "prompt_lookup_tokens": args.prompt_lookup_tokens,
        "num_threads": args.threads,
        "batch_invariant": args.batch_invariant,
        "revision": args.revision,
        "model_impl": args.model_impl,
    }
