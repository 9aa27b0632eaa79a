"""Finds out whether Triton can launch kernels on this machine at all."""

import os
import shutil
import subprocess
import sysconfig
from importlib import import_module

from tokenloom.api.errors import summary_of

TIMEOUT_S = 60


def find_obstacle() -> str | None:
    """Returns why Triton cannot launch kernels here, or None if it can.

    It tries the C compiler itself, because Triton's cache can hide a missing one until a request needs a new launcher.
    """
    try:
        import triton
    except ImportError as error:
        return f"Triton, which comes with torch on Linux, cannot be imported ({summary_of(error)})"
    if not triton.knobs.build.impl and (lack := _try_compiler()):
        return f"Triton needs a C compiler and Python.h, and {lack}"
    try:
        import_module("tokenloom.kernels.cuda.backend")
        import_module("tokenloom.kernels.cuda.target").target()  # which builds Triton's link to the driver
    except Exception as error:
        return f"Triton {triton.__version__} cannot load the kernels or reach the driver ({summary_of(error)})"
    return None


def _try_compiler() -> str | None:
    """Finds the compiler and Python.h as Triton does, and returns what goes wrong with them, if anything."""
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if compiler is None:
        return "neither gcc nor clang is on the PATH, nor is CC set"
    headers = sysconfig.get_path("include", sysconfig.get_default_scheme().replace("posix_local", "posix_prefix"))
    command = [compiler, "-fsyntax-only", f"-I{headers}", "-x", "c", "-"]
    try:
        done = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, timeout=TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{compiler!r} does not run ({summary_of(error)})"
    complaint = done.stderr.decode(errors="replace").partition("\n")[0] or f"status {done.returncode}"
    return f"{compiler!r} fails on that header ({complaint})" if done.returncode else None
