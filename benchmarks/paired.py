"""Times this tree beside another one on the CPU, and prints each ratio with its noise.

    python benchmarks/paired.py main                                    # a git revision or a folder; all measures
    python benchmarks/paired.py HEAD~1 batch 'int8-*' --seconds 120     # some measures, by name or pattern, for longer

Each tree runs in a process of its own. They take turns on the same prompts, so that a slow spell of the machine falls
on both. A ratio is this tree's time over the other's: the geometric mean of the pairs, with its 95% interval.
The exit status is 1 if a measure is over 3% slower beyond doubt.
"""

import argparse
import compileall
import fnmatch
import math
import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, median, stdev

import paired_measures
from paired_measures import MEASURES
from trees import THIS_TREE, environment_for, find_tree

ALLOWED_RATIO = 1.03
FEWEST_PAIRS = 3
DEADLINE_S = 900  # for one figure, the first of which may compile the kernels
SETTLE_S = 0.05  # for the other tree's threads to stop spinning

Timer = Callable[[str, int], float]  # takes a measure's name and a seed, and returns seconds
Pairs = list[tuple[float, float]]  # the other tree's seconds, then this one's


@contextmanager
def timer_for(tree: Path, setup: str) -> Iterator[Timer]:
    """Starts a process that imports Tokenloom from `tree`, and yields a function that has it take one figure."""
    command, pipe = [sys.executable, paired_measures.__file__, setup], subprocess.PIPE
    with subprocess.Popen(command, cwd=tree, env=environment_for(tree), stdin=pipe, stdout=pipe, text=True) as process:

        def seconds(measure: str, seed: int) -> float:
            time.sleep(SETTLE_S)
            print(measure, seed, file=process.stdin, flush=True)
            if not (select.select([process.stdout], [], [], DEADLINE_S)[0] and (line := process.stdout.readline())):
                raise SystemExit(f"{measure} gave no figure in {tree}")
            return float(line)

        try:
            yield seconds
            process.communicate(timeout=DEADLINE_S)
        finally:
            process.kill()


def take_pairs(theirs: Timer, ours: Timer, measure: str, budget_s: float) -> Pairs:
    """Takes pairs of figures until the time is spent, after one that only warms up. The trees go first by turns."""
    for timer in theirs, ours:
        timer(measure, 0)
    pairs: Pairs = []
    end_s = time.monotonic() + budget_s
    while len(pairs) < FEWEST_PAIRS or time.monotonic() < end_s:
        seed = len(pairs) + 1
        figures = {timer: timer(measure, seed) for timer in ((ours, theirs) if seed % 2 else (theirs, ours))}
        pairs.append((figures[theirs], figures[ours]))
    return pairs


def ratio_of(pairs: Pairs) -> tuple[float, float, float]:
    """Returns our time over theirs, and the low and high ends of its 95% interval."""
    logs, degrees = [math.log(ours / theirs) for theirs, ours in pairs], len(pairs) - 1
    student_t = 1.96 + 2.3 / degrees + 4.7 / degrees**2  # within 4% of the table from two degrees of freedom on
    mean, margin = fmean(logs), student_t * stdev(logs) / math.sqrt(len(logs))
    return math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)


def verdict_on(pairs: Pairs) -> str:
    _, low, high = ratio_of(pairs)
    return "SLOWER" if low > ALLOWED_RATIO else "unclear" if high > ALLOWED_RATIO else "ok"


def row_for(measure: str, pairs: Pairs) -> str:
    (theirs, ours), (ratio, low, high) = zip(*pairs, strict=True), ratio_of(pairs)
    medians = f"{1000 * median(theirs):9.2f} | {1000 * median(ours):9.2f}"
    ratios = f"{ratio:5.3f} | {low:5.3f} to {high:5.3f} | {min(ours) / min(theirs):12.3f}"
    return f"| {measure:12} | {len(pairs):5} | {medians} | {ratios} | {verdict_on(pairs):7} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("tree", help="the other tree's folder or git revision")
    add("measures", nargs="*", default=["*"], help=", ".join(MEASURES))
    add("--seconds", type=float, default=22, help="the time to spend on each measure (default: %(default)s)")
    add("--starts", type=int, default=1, help="spread that time over this many starts of the processes (default: 1)")
    args = parser.parse_intermixed_args()
    if unknown := [pattern for pattern in args.measures if not fnmatch.filter(MEASURES, pattern)]:
        parser.error(f"no measure matches {unknown}")
    if args.starts < 1:
        parser.error(f"--starts {args.starts}: expected 1 or more")
    chosen = [name for name in MEASURES if any(fnmatch.fnmatch(name, pattern) for pattern in args.measures)]
    other_tree = find_tree(args.tree)
    for tree in other_tree, THIS_TREE:  # a tree without bytecode would start more slowly
        compileall.compile_dir(tree / "tokenloom", quiet=1)

    print("| measure      | pairs | theirs ms |   ours ms | ratio | 95% interval   | best of each | verdict |")
    print("|---" * 8 + "|", flush=True)
    pairs: dict[str, Pairs] = {name: [] for name in chosen}
    for setup in dict.fromkeys(MEASURES[name] for name in chosen):
        for start in range(1, args.starts + 1):
            with timer_for(other_tree, setup) as theirs, timer_for(THIS_TREE, setup) as ours:
                for name in (name for name in chosen if MEASURES[name] == setup):
                    pairs[name] += take_pairs(theirs, ours, name, args.seconds / args.starts)
                    if start == args.starts:
                        print(row_for(name, pairs[name]), flush=True)
    return int("SLOWER" in map(verdict_on, pairs.values()))


if __name__ == "__main__":
    sys.exit(main())
