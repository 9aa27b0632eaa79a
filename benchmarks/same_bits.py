"""Checks that this tree gives the same tokens and log-prob bits as another one, on this machine's CPU.

    python benchmarks/same_bits.py main                    # a git revision or a folder; all cases
    python benchmarks/same_bits.py ../other t5 'tp2*'      # some cases, by name or pattern

Each tree runs in a process of its own, through the public API. Checkpoints and results are kept in Tokenloom's cache
folder, by a digest of the sources that made them, so a tree that has not changed is not run again. A case is left out
if the other tree is older than its family.
"""

import argparse
import fnmatch
import json
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

import tokenloom as tl

from same_bits_cases import CASES, config_for, requests_for, save_checkpoint
from trees import CACHE, THIS_TREE, digest_of, environment_for, find_tree

DEADLINE_S = 1800  # for one case, the first of which compiles the kernels
SCORES = "log_probs", "cum_log_probs", "top_log_probs", "prompt_log_probs", "prompt_top_log_probs"


def exactly(value: Any) -> Any:
    """Spells floats in hexadecimal, so that comparing them compares every bit."""
    if isinstance(value, dict):
        return exactly(list(value.items()))
    if isinstance(value, list | tuple):
        return [exactly(item) for item in value]
    return value.hex() if isinstance(value, float) else value


def outputs_of(executor: tl.Executor, name: str, request_id: int) -> dict[str, Any]:
    outputs, is_final = {}, False
    while not is_final:
        if not (responses := executor.await_responses(request_id, DEADLINE_S)):
            raise TimeoutError(f"{name} did not answer")
        for result in (response.result for response in responses):
            is_final = result.is_final
            for field in "output_token_ids", "finish_reasons", *SCORES:
                outputs[f"{name}, sequence {result.sequence_index}, {field}"] = exactly(getattr(result, field))
    return outputs


def record(name: str, checkpoint: Path) -> dict[str, Any]:
    """Runs a case's requests all at once, which pauses some, and then each twice in a row, which reuses its prefix."""
    requests, outputs = requests_for(CASES[name], checkpoint), {}
    with tl.Executor(checkpoint, config_for(CASES[name])) as executor:
        for kind, request_id in zip(requests, executor.enqueue_requests(requests.values()), strict=True):
            outputs |= outputs_of(executor, f"{kind} (crowded)", request_id)
        for kind, request in requests.items():
            for way in "alone", "reused":
                outputs |= outputs_of(executor, f"{kind} ({way})", executor.enqueue_request(request))
        stats = executor.get_latest_iteration_stats()
    num_pauses = sum(step.inflight_batching_stats.num_paused_requests for step in stats)
    return {"outputs": outputs, "num_pauses": num_pauses, "num_reused": stats[-1].kv_cache_stats.reused_blocks}


def results_for(tree: Path, name: str, folder: Path) -> dict[str, Any]:
    """Returns what `record` gives in `tree`, from the case's folder if it is there already."""
    sources = digest_of([*(tree / "tokenloom").rglob("*.py")])
    file, checkpoint = folder / f"{sources}.json", folder / "checkpoint"
    with FileLock(folder / "checkpoint.lock"):
        if not checkpoint.exists():
            save_checkpoint(CASES[name], unfinished := folder / "unfinished")
            unfinished.rename(checkpoint)
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            command = [sys.executable, __file__, str(tree), name, "--record", str(file)]
            subprocess.check_call(command, env=environment_for(tree), timeout=DEADLINE_S)
    return json.loads(file.read_text())


def first_difference(theirs: Any, ours: Any) -> str:
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        index = next(i for i, (a, b) in enumerate(zip(theirs, ours, strict=True)) if a != b)
        return f"[{index}]{first_difference(theirs[index], ours[index])}"
    return f" is {theirs!s:.80} there and {ours!s:.80} here"


def has_family(tree: Path, family: str) -> bool:
    """Looks in the tree's table of families, which its own tests keep complete."""
    return f"| `{family}` |" in (tree / "docs" / "models.md").read_text()


def compare(other_tree: Path, name: str, folder: Path) -> bool:
    """Prints one case's verdict, and returns whether the bits are the same."""
    try:
        theirs, ours = (results_for(tree, name, folder) for tree in (other_tree, THIS_TREE))
    except subprocess.SubprocessError as error:
        print(f"{name:12} FAILED: {error}")
        return False
    pairs = {key: (theirs["outputs"].get(key), ours["outputs"].get(key)) for key in theirs["outputs"] | ours["outputs"]}
    differences = [key + first_difference(*pair) for key, pair in pairs.items() if pair[0] != pair[1]]
    counts = (f"{theirs[key]} there, {ours[key]} here" for key in ("num_pauses", "num_reused"))
    verdict = f"{len(differences)} OUTPUTS DIFFER" if differences else "same"
    print(
        f"{name:12} {verdict} (pauses: {next(counts)}; reused blocks: {next(counts)})", *differences[:5], sep="\n    "
    )
    return not differences


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tree", help="the other tree's folder or git revision")
    parser.add_argument("cases", nargs="*", default=["*"], help=", ".join(CASES))
    parser.add_argument("--results", type=Path, default=CACHE / "same-bits", help="where results are kept")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)  # the file for one tree's results
    args = parser.parse_args()
    tree = find_tree(args.tree)
    if args.record:
        assert Path(tl.__file__).is_relative_to(tree), f"{tl.__file__} was imported in place of {tree}"
        unfinished = args.record.with_suffix(".unfinished")
        unfinished.write_text(json.dumps(record(args.cases[0], args.record.with_name("checkpoint"))))
        unfinished.rename(args.record)
        return 0
    if unknown := [pattern for pattern in args.cases if not fnmatch.filter(CASES, pattern)]:
        parser.error(f"no case matches {unknown}")
    names = [name for name in CASES if any(fnmatch.fnmatch(name, pattern) for pattern in args.cases)]
    if newer := [name for name in names if not has_family(tree, CASES[name].family)]:
        print("Left out, since the other tree lacks their families:", ", ".join(newer))
        names = [name for name in names if name not in newer]
    recipe = digest_of([*THIS_TREE.glob("benchmarks/same_bits*.py"), THIS_TREE / "tests" / "tiny_models.py"])
    setting = "-".join([recipe, platform.node(), *map(version, ["numba", "torch", "transformers"])])
    num_same = sum(compare(tree, name, args.results / setting / name) for name in names)
    print(f"{num_same} of {len(names)} cases have the same bits as {args.tree}")
    return int(num_same < len(names))


if __name__ == "__main__":
    sys.exit(main())
