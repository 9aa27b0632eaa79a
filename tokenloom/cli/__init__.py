"""The `tokenloom` command.

Each subcommand is a module with `add_arguments(parser)` and `main(args)`, and its docstring is its help text.
"""

import argparse
import gc
import os
import sys

from tokenloom.api.errors import TokenloomError
from tokenloom.cli import bench, check, generate, run, serve
from tokenloom.cli.abbreviations import spell_out
from tokenloom.cli.help import WithDefaults
from tokenloom.cli.log import LEVELS, logging_to_stderr
from tokenloom.cli.options import positive
from tokenloom.executor.launch.placement import default_sizes
from tokenloom.version import __version__


def main() -> int:
    """Runs the subcommand that the command line names, and returns the exit status."""
    parser = argparse.ArgumentParser(prog="tokenloom", description="Run Hugging Face language models.")
    parser.add_argument("--version", action="version", version=f"tokenloom {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in generate, serve, run, check, bench:
        name, summary = command.__name__.rpartition(".")[2], command.__doc__
        subparser = commands.add_parser(name, help=summary, description=summary, formatter_class=WithDefaults)
        command.add_arguments(subparser)
        if command is not run:
            subparser.add_argument(
                "--log-level", choices=LEVELS, type=str.lower, default="info", help="the least that is shown"
            )
        subparser.add_argument(
            "--tp",
            metavar="N",
            type=positive,
            help="tensor-parallel ranks (default: 1, or under mpirun its ranks over --pp)",
        )
        subparser.add_argument("--pp", metavar="N", type=positive, help="pipeline stages (default: 1)")
        subparser.set_defaults(command=command, error=subparser.error)
    arguments = spell_out(sys.argv[1:])
    if arguments[:1] == ["generate"]:  # only a subcommand's own parser takes options between its positional arguments
        args = commands.choices["generate"].parse_intermixed_args(arguments[1:])
    else:
        args = parser.parse_args(arguments)
    default_sizes.tensor_parallel_size, default_sizes.pipeline_parallel_size = args.tp, args.pp
    if args.command is run:  # the script's own errors are for its author to see in full
        return run.main(args)

    gc.set_threshold(50_000)  # importing a tokenizer brings in torch, and collecting would take a fifth of that time
    try:
        with logging_to_stderr(args.log_level, is_server=args.command is serve):
            return int(args.command.main(args))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
        return 141
    except (TokenloomError, OSError) as error:
        print(f"tokenloom: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
