"""Decides how many connections the ports may have, so that a restart of the workers always finds file descriptors."""

import logging
import resource
from contextlib import suppress

import psutil

from tokenloom.api.errors import InvalidArgumentError

logger = logging.getLogger("tokenloom")

NUM_RESERVED = 96  # for the listeners, the ranks' sockets and pipes, and adapters' files
MIN_CONNECTIONS = 4


def raise_limit_on_files() -> None:
    with suppress(ValueError):  # it fails where the hard limit is infinite
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def share_connections(max_connections: int, num_others: int, *, has_http: bool, has_grpc: bool) -> tuple[int, int]:
    """Returns the most connections of HTTP and of gRPC, beside `num_others` that another server may take.

    Beside HTTP, gRPC gets a quarter, since its calls share connections.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = psutil.Process().num_fds() + NUM_RESERVED + num_others
    if limit != resource.RLIM_INFINITY and limit - needed < max_connections:
        if limit - needed < MIN_CONNECTIONS:
            raise InvalidArgumentError(f"`ulimit -n` is {limit}, and a server needs {needed + MIN_CONNECTIONS} or more")
        max_connections = limit - needed
        logger.warning("`ulimit -n` is %d, which leaves room for only %d connections", limit, max_connections)
    if not (has_http and has_grpc):
        return max_connections, max_connections
    max_grpc = max(1, max_connections // 4)
    return max(1, max_connections - max_grpc), max_grpc
