"""The arguments of every command that loads a model."""

import argparse
from pathlib import Path
from typing import Any

import msgspec

from tokenloom.text.generation_config import AUTO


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
    parser.add_argument(
        "--kv-cache-dtype", choices=["fp8"], help="on a GPU, round the keys and values (default: as --dtype)"
    )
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


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of the commands that answer text."""
    parser.add_argument(
        "--parse-special-tokens", action="store_true", help="let special tokens in a chat's messages count as such"
    )
    parser.add_argument(
        "--chat-template", metavar="FILE", type=_template_in, help="a Jinja file (default: the model's template)"
    )
    parser.add_argument(
        "--generation-config",
        metavar="PATH",
        nargs="?",
        const=AUTO,
        help="sample by default as the checkpoint's generation_config.json says, or as this one does",
    )


def _template_in(path: str) -> str:
    """Returns the template in a Jinja file, or in one of transformers' JSON files."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
        return msgspec.json.decode(text, type=_TemplateFile).chat_template if path.endswith(".json") else text
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8: save it as that") from None
    except (OSError, msgspec.DecodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error}") from None


class _TemplateFile(msgspec.Struct):
    chat_template: str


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
