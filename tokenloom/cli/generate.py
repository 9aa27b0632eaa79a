"""Answer a prompt, or a file of prompts."""

import argparse
import gc
import logging
import sys
import time
from pathlib import Path

from tokenloom.cli.batch import Batch
from tokenloom.cli.batch.formats import READERS
from tokenloom.cli.batch.prompts import params_of
from tokenloom.cli.options import add_model_arguments, add_text_arguments, config_fields
from tokenloom.text.generation_config import sampling_defaults
from tokenloom.text.llm import LLM
from tokenloom.text.params import SamplingParams

logger = logging.getLogger("tokenloom")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?")
    parser.add_argument("--input", metavar="FILE", type=Path, help="prompts as JSON Lines, JSON, CSV, TSV or text")
    parser.add_argument("--format", choices=list(READERS), help="of --input (default: by its extension, or jsonl)")
    parser.add_argument(
        "--output", metavar="FILE", type=Path, help="for the answers; an unfinished run goes on (default: stdout)"
    )
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    add_text_arguments(parser)
    parser.add_argument("--max-tokens", metavar="N", type=int, default=256, help="(default: %(default)s)")
    parser.add_argument("--temperature", metavar="T", type=float, help="(default: 0, or 1 with --top-k or --top-p)")
    parser.add_argument("--top-k", metavar="K", type=int, help="(default: all tokens)")
    parser.add_argument("--top-p", metavar="P", type=float, help="(default: 1)")
    parser.add_argument("--seed", metavar="N", type=int, help="(default: random)")
    parser.add_argument("--stop", metavar="TEXT", action="append", help="end at this text; may be repeated")


def main(args: argparse.Namespace) -> int:
    if (args.prompt is None) == (args.input is None):
        args.error("give either PROMPT or --input")
    if (args.output or args.format) and not args.input:
        args.error(f"{'--output' if args.output else '--format'} goes with --input")
    if args.output and args.output.exists() and args.output.samefile(args.input):
        args.error("--output would overwrite --input")
    flags = {name: x for name, x in vars(args).items() if name in SamplingParams.__struct_fields__ and x is not None}
    params_of(flags, {})  # checks them
    batch = args.input and Batch(args)
    logger.info("Starting %s", args.model)
    with _start(args) as llm:
        if not llm.executor.can_enqueue_requests():  # under mpirun, the other ranks only serve
            return 0
        flags = sampling_defaults(llm.executor.model_identity, args.generation_config) | flags
        as_chat = llm.codec.has_chat_template and not args.raw
        return batch.answer(llm, flags, as_chat) if batch else _stream(llm, args.prompt, params_of(flags, {}), as_chat)


def _start(args: argparse.Namespace) -> LLM:
    """Starts the model. Garbage collection skips what its imports make, which saves a twentieth of the wait."""
    gc.disable()
    try:
        text_options = {name: getattr(args, name) for name in ("parse_special_tokens", "chat_template")}
        llm = LLM(args.model, **text_options, **config_fields(args))
        gc.freeze()
    finally:
        gc.enable()
    return llm


def _stream(llm: LLM, text: str, params: SamplingParams, as_chat: bool) -> int:
    """Prints the answer to one prompt as it is generated, and then the speed."""
    if as_chat:
        steps = llm.chat_async([{"role": "user", "content": text}], params, streaming=True)
    else:
        steps = llm.generate_async(text, params, streaming=True)
    started_s = time.perf_counter()
    for result in steps:
        print(result.outputs[0].text_diff, end="", flush=True)
    elapsed_s, count = time.perf_counter() - started_s, len(result.outputs[0].token_ids)
    print(flush=True)
    print(f"{count} tokens in {elapsed_s:.2f} s: {count / elapsed_s:.1f} tokens/s", file=sys.stderr)
    return 0
