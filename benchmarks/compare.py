"""Times Tokenloom beside its peers. Each figure is the best of several rounds."""

import argparse
import json
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from engines import GGUF_KINDS, PEERS, gguf_file, in_own_process, tokenloom
from workloads import DEFAULT_MODEL, WARM_UP, WORKLOADS, Generate, seconds

SETTLE_S = 0.2  # for the last engine's threads to stop spinning

Times = dict[str, dict[str, float]]  # by workload, then engine


def print_table(engines: dict[str, Generate], names: list[str], num_rounds: int) -> Times:
    """Prints each engine's best time on each workload, and its ratio to the first engine's.

    The engines take turns, so that a slow spell of the machine falls on all alike.
    """
    for generate in engines.values():
        seconds(generate, WARM_UP)
    print("| seconds |", " | ".join(engines), "|\n" + "|---" * (1 + len(engines)) + "|")
    table: Times = {}
    for name in names:
        best = table[name] = {}
        for seed in range(num_rounds):
            for engine, generate in engines.items():
                time.sleep(SETTLE_S)
                with suppress(NotImplementedError):
                    best[engine] = min(round(seconds(generate, WORKLOADS[name], seed), 3), best.get(engine, 1e9))
        first, *others = map(best.get, engines)
        cells = [f"{first:.2f}", *(f"{other:.2f} ({other / first:.2f}x)" if other else "" for other in others)]
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", choices=GGUF_KINDS, default="16")
    parser.add_argument("--activation-dtype", choices=["float32", "bfloat16"], help="Tokenloom's")
    parser.add_argument("--gguf", action="store_true", help="one more column, for Tokenloom on llama.cpp's own file")
    parser.add_argument("--model-impl", nargs="+", choices=["native", "transformers"], help="a column for each")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["transformers"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save", metavar="FILE", type=Path, help="JSON for chart.py; the other rows in it are kept")
    args = parser.parse_args()
    peers = {name: in_own_process(name, args.model, args.weights) for name in args.peers}
    ways = {f"Tokenloom, {way}": way for way in args.model_impl or ()} or {"Tokenloom": None}
    load = partial(tokenloom, activation_dtype=args.activation_dtype)
    ours = {name: load(args.model, args.weights, model_impl=way) for name, way in ways.items()}
    if args.gguf:
        ours["Tokenloom, GGUF"] = load(gguf_file(args.model, GGUF_KINDS[args.weights]), "16")
    table = print_table(ours | peers, args.workloads, args.rounds)
    if args.save:
        runs = json.loads(args.save.read_bytes()) if args.save.exists() else {}
        width = "16 bits or wider" if args.weights == "16" else args.weights
        title = f"{Path(args.model).name.removesuffix('-Instruct')}, {width}"
        runs[title] = runs.get(title, {}) | table
        args.save.write_text(json.dumps(runs, indent=1) + "\n")


if __name__ == "__main__":
    main()
