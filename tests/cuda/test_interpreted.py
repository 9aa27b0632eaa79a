"""Every Triton kernel against its torch twin in Triton's interpreter, which is quick because it compiles nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

from compiled import launched_kernels

HERE = Path(__file__).parent
CHECKS = [
    "linear, few rows",
    "int8, gated",
    "int8, stored",
    "LoRA, gated int8",
    "embedding",
    "weights of Q5_K",
    "product, FP8 blocks",
    "block copies",
    "norm of 3 normed updates",
    "long contexts, short",
    "experts, one token",
    "route, odd logits",
    "scale",
    "convolution",
    "recurrence, DeltaNet",
    "gated norm, by head",
    "sample 8",
    "top 1 of 9",
]


def test_every_kernel_agrees_with_its_twin():
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(map(str, HERE.parents[:2]))}
    command = [sys.executable, HERE / "interpreted.py", *CHECKS]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert set(json.loads(done.stdout)) == launched_kernels()
