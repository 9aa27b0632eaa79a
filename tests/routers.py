"""Builds the Rust workspace, and starts its router before a server."""

import functools
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

WORKSPACE = Path(__file__).parents[1] / "router"
BUILT = WORKSPACE / "target/debug"

needs_cargo = pytest.mark.skipif(not shutil.which("cargo"), reason="needs cargo, to build the Rust client and router")


@functools.cache
def build():
    """Builds the router and the client's example."""
    subprocess.run(
        ["cargo", "build", "--locked", "--quiet", "--bins", "--examples"], cwd=WORKSPACE, check=True, timeout=280
    )


@contextmanager
def socket_path():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are too long for a socket
        yield Path(folder) / "socket"


@contextmanager
def started(*command):
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def router_on(path, *options, max_files=None):
    """Starts the router, and yields its URL."""
    build()
    limited = ["sh", "-c", f'ulimit -n {max_files} && exec "$@"', "sh"] if max_files else []
    with started(*limited, BUILT / "tokenloom-router", "--socket", path, "--port", 0, *options) as router:
        yield router.stderr.readline().split()[-1]
