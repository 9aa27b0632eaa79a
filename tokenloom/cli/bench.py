"""Measure throughput and latency under a given concurrency or arrival rate."""

import argparse
import math
from pathlib import Path

import msgspec
import uvloop

from tokenloom.api.config import ExecutorConfig
from tokenloom.cli.load import Figures, Load, measure
from tokenloom.cli.options import add_model_arguments, config_fields, positive
from tokenloom.executor.async_executor import AsyncExecutor

DEFAULT_CONCURRENCY = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--concurrency", metavar="N", type=positive, help=f"requests open at once (default: {DEFAULT_CONCURRENCY})")
    add(
        "--rate",
        metavar="R",
        type=float,
        help="requests a second, arriving at random (default: none, so --concurrency holds)",
    )
    for name, default in ("requests", 32), ("prompt-tokens", 64), ("max-tokens", 64):
        parser.add_argument(f"--{name}", metavar="N", type=positive, default=default, help="(default: %(default)s)")
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="of the prompts and their arrivals")
    parser.add_argument("--json", metavar="FILE", help="write the figures here too; - prints them in the table's place")


def main(args: argparse.Namespace) -> int:
    if args.rate is not None and not 0 < args.rate < math.inf:
        args.error(f"argument --rate: expected a positive number, not {args.rate}")
    concurrency = None if args.rate else args.concurrency or DEFAULT_CONCURRENCY
    load = Load(args.requests, args.prompt_tokens, args.max_tokens, concurrency, args.rate, args.seed)
    if (figures := uvloop.run(_run(args.model, ExecutorConfig(**config_fields(args)), load))) is None:
        return 0
    report = {"model": args.model, "config": config_fields(args), "load": load} | msgspec.structs.asdict(figures)
    text = msgspec.json.format(msgspec.json.encode(report)).decode()
    print(text if args.json == "-" else _table(figures))
    if args.json not in (None, "-"):
        Path(args.json).write_text(text + "\n", encoding="utf-8")
    return 0


async def _run(model: str, config: ExecutorConfig, load: Load) -> Figures | None:
    async with AsyncExecutor(model, config) as executor:
        return await measure(executor, load) if executor.is_leader else None


def _table(figures: Figures) -> str:
    spreads = {"Time to first token": figures.time_to_first_token_ms, "Time per token": figures.time_per_token_ms}
    return "\n".join(
        [
            f"{'Output tokens a second':24}{figures.output_tokens_per_second:12,.1f}",
            f"{'Requests a second':24}{figures.requests_per_second:12,.2f}",
            f"{'':24}{'median':>12}{'99th':>12}",
            *(f"{name + ', ms':24}{x.median:12,.1f}{x.p99:12,.1f}" for name, x in spreads.items() if x),
        ]
    )
