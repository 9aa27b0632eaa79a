"""A small process that stands in for a forked rank: `python proxy.py SERVER_NAME KERNELS COMMAND...`.

The caller, or mpiexec, starts a proxy where it would have started COMMAND, the rank's own command. The proxy hands its
environment and its descriptors to the fork server, which forks a rank that takes them over. The proxy then ends when
and as the rank ends, and the rank ends if the proxy is killed, so whoever started it need not know of the fork.
If the server forks no rank, for whatever reason, the proxy becomes the rank by running COMMAND.

This file is run by its path and uses only the standard library, because importing `tokenloom` would cost each proxy
ten times the time and several times the memory. That is also why its request is JSON.
"""

import json
import os
import resource
import signal
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypedDict

FORKED = b"!"  # the server sends this when it has forked the rank
EXIT_CODE = struct.Struct("i")  # the server sends this when the rank has ended; -N means killed by signal N
UNKNOWN_EXIT_CODE = 125  # the server died before the rank, so nobody saw how the rank ended

# Variables that begin like these are read once, when Python starts or a library is imported: too early for a fork.
IMPORT_TIME_VARIABLES = (
    *("PYTHON", "LD_", "MALLOC_", "GLIBC_", "LANG", "LC_", "TZ", "HOME", "XDG_", "TMP", "TEMP", "SSL_", "OPENSSL_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "NUMPY_", "NUMBA_", "LLVMLITE_", "DNNL_", "ONEDNN_"),
    *("TORCH", "PYTORCH_", "ATEN_", "C10_", "CUDA_", "NVIDIA_", "CUBLAS", "NCCL_", "TRITON_"),
    *("HF_", "HUGGING", "TRANSFORMERS_", "DO_NOT_TRACK", "DISABLE_TELEMETRY", "TQDM_", "TOKENLOOM_"),
)


class ForkRequest(TypedDict):
    """What a proxy asks of the server. Its open descriptors travel beside it."""

    fingerprint: str
    needs_cpu_kernels: bool
    arguments: list[str]
    environment: dict[str, str]
    directory: str
    umask: int
    descriptors: list[int]  # the number that each has in the proxy, and so must have in the rank


def fingerprint(environment: dict[str, str]) -> str:
    """Describes all that a child of this process would inherit and that a fork cannot be given afterwards.

    A server forks only for a proxy that has the same fingerprint as itself.
    """
    variables = {name: value for name, value in environment.items() if name.startswith(IMPORT_TIME_VARIABLES)}
    limits = {name: resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")}
    user = os.getresuid(), os.getresgid(), os.getgroups()
    share = sorted(os.sched_getaffinity(0)), os.getpriority(os.PRIO_PROCESS, 0), _read("/proc/self/cgroup")
    return json.dumps([variables, limits, user, share], sort_keys=True)


def address_of(server_name: str) -> str:
    """Returns an address in Linux's abstract namespace, which leaves no file behind however the server ends."""
    return f"\0{server_name}"


def is_same_user(connection: socket.socket) -> bool:
    """Says if the other end belongs to this user. An abstract address has no permissions, so both ends check."""
    credentials = struct.Struct("iII")
    _, uid, _ = credentials.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
    return bool(uid == os.geteuid())


def main() -> NoReturn:
    server_name, kernels, *command = sys.argv[1:]
    parent_pid = os.getppid()
    with suppress(OSError):
        request = _describe_this_process(kernels, command)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address_of(server_name))
            if is_same_user(connection) and _ask_for_rank(connection, request):
                _end_as_rank_ends(connection)
    if os.getppid() != parent_pid:  # the server has ended with its owner, so nobody wants the rank
        os._exit(1)
    os.execv(command[0], command)


def _describe_this_process(kernels: str, command: list[str]) -> ForkRequest:
    os.umask(umask := os.umask(0))  # it can only be read by setting it
    listed = [int(entry.name) for entry in Path("/proc/self/fd").iterdir()]  # with the listing's own, closed since
    return ForkRequest(
        fingerprint=fingerprint(dict(os.environ)),
        needs_cpu_kernels=kernels == "cpu",
        arguments=command[command.index("-m") + 2 :],
        environment=dict(os.environ),
        directory=str(Path.cwd()),
        umask=umask,
        descriptors=[number for number in listed if _is_open(number)],
    )


def _ask_for_rank(connection: socket.socket, request: ForkRequest) -> bool:
    """Sends the descriptors and then the request, as one line. Returns whether a rank was forked."""
    socket.send_fds(connection, [b" "], request["descriptors"])
    connection.sendall(json.dumps(request).encode() + b"\n")
    return connection.recv(len(FORKED)) == FORKED


def _end_as_rank_ends(connection: socket.socket) -> NoReturn:
    try:
        (code,) = EXIT_CODE.unpack(connection.recv(EXIT_CODE.size, socket.MSG_WAITALL))
    except (OSError, struct.error):
        code = UNKNOWN_EXIT_CODE
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump of the proxy could overwrite the rank's
        with suppress(OSError):  # SIGKILL has no handler to take away
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)


def _is_open(descriptor: int) -> bool:
    try:
        os.fstat(descriptor)
    except OSError:
        return False
    return True


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


if __name__ == "__main__":
    main()
