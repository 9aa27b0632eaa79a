import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "benchmarks/soak.py"


@pytest.mark.slow
def test_a_short_soak_of_every_model():
    command = [sys.executable, SOAK, "--requests=300", "--kills=1", "--cases=16"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 and "faults: {}" in done.stdout, done.stdout + done.stderr
