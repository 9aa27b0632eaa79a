"""Everything that a first meeting with a GPU should show, with no network, on random weights.

Each stage runs in a process of its own under a deadline, and its result is saved as it comes. `--cpu` runs the same
stages on a tiny model, with Triton's interpreter in place of the GPU, to show that this script works.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
# In order of worth. A name after the colon is the shape of model that the stage takes.
DEADLINES_S = {
    "machine": 60,
    "kernels": 420,
    "promises:1B": 300,
    "replays:1B": 240,
    "speed:1B": 240,
    "speed:8B": 480,
    "profile:1B": 120,
    "tiles": 240,
    "sanitizer": 300,
}


def run_stage(name: str, models: Path, is_cpu: bool) -> dict[str, object]:
    """Keeps the figures that a stage printed before it failed."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE.parent), str(HERE.parent / "tests"), *sys.path])}
    env |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(is_cpu))}
    command, started_s = [sys.executable, str(HERE / "gpu_stages.py"), name, str(models)], time.monotonic()
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            output = process.communicate(timeout=DEADLINES_S[name])[0]
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as cause:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(cause, KeyboardInterrupt):
                raise
            output = process.communicate()[0]
    result: dict[str, object] = {"passed": process.returncode == 0, "seconds": round(time.monotonic() - started_s)}
    for line in output.splitlines():
        result |= json.loads(line) if line.startswith("{") else {}
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"), help="(default: %(default)s)")
    parser.add_argument("--stages", nargs="+", choices=DEADLINES_S, default=list(DEADLINES_S))
    parser.add_argument("--models", type=Path, help="a folder that keeps the 19 GB of checkpoints between runs")
    parser.add_argument("--cpu", action="store_true")
    args = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.stages:
            results[name] = run_stage(name, args.models or Path(scratch), args.cpu)
            args.out.write_text(json.dumps(results, indent=2))
            print(name, json.dumps(results[name], indent=2), flush=True)
    return int(not all(result["passed"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
