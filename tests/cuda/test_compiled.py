"""What the compiler makes of the kernels: none spills much, and each fits the GPU's shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from compiled import JOBS, launched_kernels
from ptxsim.driver import GPUS, OLDEST_TRITON, OLDEST_VERSION
from selection import exhaustive_unless

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
MAX_STACK_BYTES = 128
SHARED_BYTES = {gpu.capability: gpu.max_shared_mem for gpu in GPUS}
# Compiling is slow, so everything goes through one compiler for one GPU, and the other pairs get every kernel once.
EVERY_KERNEL = ["8B, default", "30B-A3B, default", "scaling", "recurrent layers", "grid products", "FP8 products"]
WITHOUT_FP8, ONLY_WITH_FP8 = EVERY_KERNEL[:-1], {"_round_inputs"}
CASES = [
    *(("oldest", 90, [job]) for job in JOBS if job not in EVERY_KERNEL),
    ("oldest", 90, EVERY_KERNEL),
    ("oldest", 89, ["FP8 products", "FP8 attention"]),
    ("oldest", 80, WITHOUT_FP8),
    ("oldest", 80, ["8B, invariant", "widest attention", "latent attention", "heads of 512"]),
    ("installed", 90, EVERY_KERNEL),
    ("installed", 90, ["8B, invariant", "latent attention", "FP8 attention"]),
    ("installed", 80, WITHOUT_FP8),
]
IN_SLOW_SUITE = "installed", 90, EVERY_KERNEL


@pytest.mark.parametrize(
    ("version", "capability", "jobs"),
    [pytest.param(*case, marks=exhaustive_unless(case == IN_SLOW_SUITE)) for case in CASES],
    ids=str,
)
def test_kernels_keep_to_registers_and_shared_memory(version, capability, jobs):
    paths = [HERE.parents[1], HERE.parent, HERE.parents[1] / "benchmarks"] + [OLDEST_TRITON] * (version == "oldest")
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, HERE / "compiled.py", str(capability), *jobs]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=290)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert version != "oldest" or report["triton"].startswith(OLDEST_VERSION), "`make test` installs it"

    built = report["built"]
    too_large = [x for x in built if x["stack"] > MAX_STACK_BYTES or x["shared"] > SHARED_BYTES[capability]]
    assert not too_large, "\n".join(map(str, too_large))
    assert built
    if jobs in (EVERY_KERNEL, WITHOUT_FP8):
        assert launched_kernels() - {kernel["name"] for kernel in built} == (
            ONLY_WITH_FP8 if capability < 89 else set()
        )
