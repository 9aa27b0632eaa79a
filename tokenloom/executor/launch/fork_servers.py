"""Starts this process's fork servers when they are needed. `workers/forking/` says how a rank comes from one."""

import atexit
import os
import secrets
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

from tokenloom.workers.forking import proxy

SERVER_MODULE = "tokenloom.workers.forking.server"
IDLE_S = 60.0  # how long a server that has no ranks waits for another executor before it ends


class _Server:
    """Starts one fork server. Its socket listens from the first, so that proxies can queue while it imports."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.name = f"tokenloom-{secrets.token_hex(16)}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(proxy.address_of(self.name))
            listener.listen()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", SERVER_MODULE, str(os.getpid()), str(IDLE_S)],
                env=environment,
                stdin=listener.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # so that the terminal's Ctrl-C reaches only the caller
            )

    def is_running(self) -> bool:
        """Says whether it can answer a proxy: it has neither ended nor been stopped by a signal."""
        with suppress(psutil.NoSuchProcess):
            return self._process.poll() is None and psutil.Process(self._process.pid).status() != psutil.STATUS_STOPPED
        return False

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class _Servers:
    """Keeps a server for each fingerprint that ranks have been started with. All executors of a process share them."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Empties the table. A fork of the caller does this, because its parent's servers end with that parent."""
        self._by_fingerprint: dict[str, _Server] = {}
        self._lock = threading.Lock()

    def find_or_start(self, environment: dict[str, str]) -> _Server:
        fingerprint = proxy.fingerprint(environment)
        with self._lock:
            for key in [key for key, server in self._by_fingerprint.items() if not server.is_running()]:
                self._by_fingerprint.pop(key).kill()
            if fingerprint not in self._by_fingerprint:
                self._by_fingerprint[fingerprint] = _Server(environment)
            return self._by_fingerprint[fingerprint]

    def kill_all(self) -> None:
        with self._lock:
            while self._by_fingerprint:
                self._by_fingerprint.popitem()[1].kill()


_servers = _Servers()
os.register_at_fork(after_in_child=_servers.forget)
atexit.register(_servers.kill_all)


def through_fork_server(command: list[str], environment: dict[str, str], *, needs_cpu_kernels: bool) -> list[str]:
    """Starts a server for this environment unless one is running, and returns the command of a proxy for `command`."""
    try:
        server = _servers.find_or_start(environment)
    except OSError:  # a sandbox may forbid what a server needs, which the rank itself can do without
        return command
    kernels = "cpu" if needs_cpu_kernels else "other"
    return [sys.executable, "-P", "-S", proxy.__file__, server.name, kernels, *command]
