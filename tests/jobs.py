"""Runs commands as real jobs, alone or under an MPI launcher."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

BIN = Path(sys.executable).parent
MPICH = [BIN / "mpiexec"]
OPEN_MPI = [shutil.which("mpirun.openmpi"), "--allow-run-as-root", "--oversubscribe"]
needs_open_mpi = pytest.mark.skipif(not OPEN_MPI[0] and not os.environ.get("CI"), reason="needs Debian's openmpi-bin")


def job(*command, **options):
    """Returns a command's status, stdout and stderr. Whatever happens, no process of the job is left."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), text=True, **pipes, **options) as process:
        try:
            out, err = process.communicate(timeout=200)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in psutil.Process(process.pid).children(recursive=True):
                    member.kill()
            process.kill()
    return process.returncode, out, err
