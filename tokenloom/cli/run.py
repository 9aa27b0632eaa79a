"""Run a Python program written for TensorRT-LLM's Executor, unchanged."""

import argparse
import runpy
import sys
from pathlib import Path

from tokenloom.bindings.upstream import install_alias


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", metavar="SCRIPT", type=Path)
    parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="passed to the script")


def main(args: argparse.Namespace) -> int:
    if not args.script.is_file():
        args.error(f"there is no file {args.script}")
    install_alias()
    sys.argv = [str(args.script), *args.arguments]
    sys.path.insert(0, str(args.script.resolve().parent))
    runpy.run_path(str(args.script), run_name="__main__")
    return 0
