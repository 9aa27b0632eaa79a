"""Times Tokenloom beside its peers, which compute in float32 too. Each figure is the best of several rounds."""

import argparse
import time

from engines import PEERS, in_own_process, tokenloom
from workloads import DEFAULT_MODEL, WARM_UP, WORKLOADS, Generate, seconds

SETTLE_S = 0.3  # for the last engine's threads to stop spinning


def print_table(engines: dict[str, Generate], names: list[str], num_rounds: int) -> None:
    """The engines take turns, so that a slow spell of the machine falls on all alike. Ratios are to the first."""
    for generate in engines.values():
        seconds(generate, WARM_UP)
    print("| seconds |", " | ".join(engines), "|\n" + "|---" * (1 + len(engines)) + "|")
    for name in names:
        times: dict[str, list[float]] = {engine: [] for engine in engines}
        for seed in range(num_rounds):
            for engine, generate in engines.items():
                time.sleep(SETTLE_S)
                times[engine].append(seconds(generate, WORKLOADS[name], seed))
        first, *others = map(min, times.values())
        cells = [f"{first:.2f}", *(f"{other:.2f} ({other / first:.2f}x)" for other in others)]
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["transformers"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    engines = {"Tokenloom": tokenloom(args.model)} | {name: in_own_process(name, args.model) for name in args.peers}
    print_table(engines, args.workloads, args.rounds)


if __name__ == "__main__":
    main()
