import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_short_soak():
    command = [
        sys.executable,
        Path(__file__).parents[2] / "benchmarks/soak.py",
        "--requests=480",
        "--kills=1",
        "--cases=24",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 and "faults: {}" in done.stdout, done.stdout + done.stderr
