"""The fork server: `python -m tokenloom.workers.forking.server OWNER_PID IDLE_S`, with a listening socket as stdin.

It imports what a rank needs, and then forks a rank for each proxy that connects. It ends with its owner, and when it
has had no ranks for IDLE_S seconds. Ranks do not depend on it once they are forked.

A fork has only the thread that made it, and cannot use its parent's CUDA context or MPI. So this process keeps to one
thread, and is woken by signals where another program would start a second.
"""

import fcntl
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple, NoReturn

import psutil

from tokenloom.workers import spawned_rank
from tokenloom.workers.forking import preload, proxy

OWNER_POLL_S = 0.25
REQUEST_TIMEOUT_S = 10.0
MAX_DESCRIPTORS = 253  # the most that Linux passes in one message


class _Fork(NamedTuple):
    """What a new fork needs in order to become a rank."""

    connection: socket.socket  # to its proxy
    request: proxy.ForkRequest
    descriptors: list[int]


class ForkServer:
    """Forks ranks for proxies, and tells each proxy how its rank ended."""

    def __init__(self, listener: socket.socket, fingerprint: str, idle_s: float) -> None:
        self._listener, self._fingerprint, self._idle_s = listener, fingerprint, idle_s
        self._proxies: dict[int, socket.socket] = {}  # by the pid of their rank
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # only a signal that has a handler writes to the waker

    def serve(self) -> _Fork | None:
        """Serves proxies, and returns None when it has been idle for too long. Each new fork returns a `_Fork`."""
        busy_at_s = time.monotonic()
        while True:
            readable, _, _ = select.select([self._listener, self._woken], [], [])
            if self._woken in readable:
                self._woken.recv(4096)
            if self._listener in readable and (fork := self._accept()):
                return fork
            if self._proxies:
                busy_at_s = time.monotonic()
            elif time.monotonic() - busy_at_s > self._idle_s:
                return None
            self._report_exits()

    def _accept(self) -> _Fork | None:
        """Forks a rank for one proxy, and returns a `_Fork` in that rank alone.

        It refuses by hanging up, after which the proxy starts its rank afresh.
        """
        with suppress(OSError, ValueError), ExitStack() as closing, ExitStack() as closing_descriptors:
            connection = closing.enter_context(self._listener.accept()[0])
            if not proxy.is_same_user(connection):
                return None
            connection.settimeout(REQUEST_TIMEOUT_S)
            _, descriptors, _, _ = socket.recv_fds(connection, 1, MAX_DESCRIPTORS)
            for descriptor in descriptors:
                closing_descriptors.callback(os.close, descriptor)
            with connection.makefile("rb") as stream:
                request: proxy.ForkRequest = json.loads(stream.readline())
            connection.settimeout(None)
            if request["fingerprint"] != self._fingerprint or len(descriptors) != len(request["descriptors"]):
                return None
            if request["needs_cpu_kernels"]:
                preload.load_cpu_kernels()
            _exit_unless_single_threaded()
            gc.freeze()  # a collection in a rank would write to every object, and so copy the pages that they share
            pid = os.fork()
            closing.pop_all()
            if pid == 0:
                closing_descriptors.pop_all()
                self._close()
                return _Fork(connection, request, descriptors)
            self._proxies[pid] = connection
            connection.sendall(proxy.FORKED)
        return None

    def _report_exits(self) -> None:
        for pid in list(self._proxies):
            has_ended, status = os.waitpid(pid, os.WNOHANG)
            if has_ended:
                with self._proxies.pop(pid) as connection, suppress(OSError):
                    connection.sendall(proxy.EXIT_CODE.pack(os.waitstatus_to_exitcode(status)))

    def _close(self) -> None:
        """Takes the server's signal handlers and sockets away from a new fork. It has not inherited the timer."""
        signal.set_wakeup_fd(-1)
        for number in signal.SIGCHLD, signal.SIGALRM:
            signal.signal(number, signal.SIG_DFL)
        for each in self._listener, self._woken, self._waker, *self._proxies.values():
            each.close()


def _die_with(owner_pid: int) -> None:
    """Ends this process soon after its parent, even in the middle of an import."""
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == owner_pid or os._exit(0))
    signal.siginterrupt(signal.SIGALRM, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM, signal.SIGCHLD])
    signal.setitimer(signal.ITIMER_REAL, OWNER_POLL_S, OWNER_POLL_S)


def _exit_unless_single_threaded() -> None:
    """Gives up if a library or a `sitecustomize` has started a thread, as starting CUDA does. A fork could hang."""
    if psutil.Process().num_threads() > 1:
        os._exit(1)


def _discard(descriptor: int) -> None:
    """Points a standard stream at /dev/null."""
    null = os.open(os.devnull, os.O_RDWR)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)


def _take_over_from_proxy(fork: _Fork, set_by_imports: dict[str, str]) -> None:
    """Gives this fork the state that it would have had if it had been started in its proxy's place."""
    request = fork.request
    os.setsid()
    os.chdir(request["directory"])
    os.umask(request["umask"])
    os.environ.clear()
    os.environ.update(set_by_imports | request["environment"])
    sys.argv[:] = [spawned_rank.__file__, *request["arguments"]]
    importlib.invalidate_caches()

    # All are first moved above the numbers that are wanted, so that placing one cannot overwrite another.
    first_free = max([2, *request["descriptors"]]) + 1
    held = [fork.connection.detach(), *fork.descriptors]
    connection, *moved = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, first_free) for each in held]
    for descriptor in held:
        os.close(descriptor)
    for descriptor, number in zip(moved, request["descriptors"], strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)

    threading.Thread(target=_die_with_proxy, args=(connection,), daemon=True).start()


def _die_with_proxy(connection: int) -> NoReturn:
    """Ends this rank when its proxy is killed. The proxy sends nothing more, so the read returns only then."""
    with suppress(OSError):
        os.read(connection, 1)
    os._exit(1)


def main() -> None:
    owner_pid, idle_s = int(sys.argv[1]), float(sys.argv[2])
    _die_with(owner_pid)
    listener, environment = socket.socket(fileno=fcntl.fcntl(0, fcntl.F_DUPFD_CLOEXEC, 3)), dict(os.environ)
    _discard(0)
    server = ForkServer(listener, proxy.fingerprint(environment), idle_s)
    _exit_unless_single_threaded()
    gc.disable()  # the imports leave about a megabyte of garbage, which is not worth the time that collecting takes
    try:
        preload.import_worker()
    except Exception:  # each rank then starts afresh, meets the same error, and reports it to the caller
        os._exit(1)
    _discard(2)  # whoever reads the caller's stderr up to its end must not have to wait for this process
    set_by_imports = dict(os.environ.items() - environment.items())
    if (fork := server.serve()) is None:
        os._exit(0)
    _take_over_from_proxy(fork, set_by_imports)
    gc.enable()
    spawned_rank.main()


if __name__ == "__main__":
    main()
