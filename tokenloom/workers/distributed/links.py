"""Notices when the network between rank 0 and a rank on another host stops carrying packets.

MPI does not: a rank that waits sends nothing, and would wait for ever. So each such rank keeps a silent TCP connection
to rank 0, which the two kernels probe. A kernel answers whatever its process is doing, so unlike with a heartbeat, no
step, load or hold on the GIL is long enough to look like a cut.
"""

import logging
import math
import os
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.workers.distributed.process_group import ProcessGroup

logger = logging.getLogger("tokenloom")

TIMEOUT_VARIABLE = "TOKENLOOM_LINK_TIMEOUT_S"
DEFAULT_TIMEOUT_S, MAX_TIMEOUT_S = 30, 86_400
MAX_PROBES = 30  # within one timeout. The link counts as cut only if all of them are lost
CONNECT_S = 3.0  # for each of rank 0's addresses
ACCEPT_S = 5.0  # for connections that their ranks have already made
KEY_BYTES = 16

Links = dict[int, socket.socket]  # by the rank at the other end


@contextmanager
def watching_links(world: ProcessGroup, on_cut: Callable[[str], None]) -> Iterator[None]:
    """Watches the links while the code within runs. All ranks enter it together.

    At the first cut, a thread calls `on_cut` with the words that follow "Rank N" in the error.
    """
    hosts = world.exchange(_own_addresses(), set[str])
    if all(hosts[0] <= each for each in hosts):  # on one host, no port is opened
        yield
        return
    timeout_s = world.from_leader(_timeout_s, int)
    links = _connect(world, sorted(hosts[0] - hosts[world.rank]))
    stop, stopped = socket.socketpair()
    with ExitStack() as stack:
        for each in stop, stopped, *links.values():
            stack.enter_context(each)
        for link in links.values():
            _keep_alive(link, timeout_s)
        watcher = threading.Thread(target=_watch, args=(links, stopped, on_cut), name="tokenloom-links", daemon=True)
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(stop.shutdown, socket.SHUT_RDWR)
        yield


def _watch(links: Links, stopped: socket.socket, on_cut: Callable[[str], None]) -> None:
    with selectors.DefaultSelector() as selector:
        selector.register(stopped, selectors.EVENT_READ)
        for rank, link in links.items():
            selector.register(link, selectors.EVENT_READ, rank)
        while True:
            for key, _ in selector.select():
                if key.fileobj is stopped:
                    return None
                try:
                    links[key.data].recv(1)
                except OSError as error:
                    return on_cut(f"has lost its network link to rank {key.data} ({error.strerror})")
                selector.unregister(key.fileobj)  # that rank has closed it. If it has died, the launcher knows


def _connect(world: ProcessGroup, addresses: list[str]) -> Links:
    """Returns this rank's links. `addresses` are those of rank 0's host that this host lacks.

    Rank 0 listens only during this call, and keeps only connections that bring a key which it has sent through MPI.
    """
    with ExitStack() as stack:
        listener = None if world.rank else stack.enter_context(_listen())
        offer = (listener.getsockname()[1], secrets.token_bytes(KEY_BYTES)) if listener else None
        port, key = world.exchange(offer, tuple[int, bytes] | None)[0] or (0, b"")
        link = _dial(addresses, port, key + world.rank.to_bytes(4))
        ranks = {rank for rank, has_dialled in enumerate(world.exchange(link is not None, bool)) if has_dialled}
        links = _accept(listener, key, ranks) if listener else {}
        # A rank that has reached something else, such as a proxy, must not take that for its link.
        accepted = world.exchange(set(links), set[int])[0]
    if link and world.rank in accepted:
        return {0: link}
    if link:
        link.close()
    if addresses:
        logger.warning("Rank %d cannot reach rank 0 over TCP, so it will not notice a cut link", world.rank)
    return links


def _listen() -> socket.socket:
    has_both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_both else socket.AF_INET
    return socket.create_server(("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=has_both)


def _dial(addresses: list[str], port: int, greeting: bytes) -> socket.socket | None:
    """Connects to the first address that answers. One that MPI is using goes first, as that is the link to watch."""
    in_use = {each.raddr.ip for each in psutil.Process().net_connections("tcp") if each.raddr} if addresses else ()
    for address in sorted(addresses, key=lambda each: each not in in_use):
        with suppress(OSError):
            link = socket.create_connection((address, port), CONNECT_S)
            link.sendall(greeting)
            return link
    return None


def _accept(listener: socket.socket, key: bytes, ranks: set[int]) -> Links:
    links, deadline = Links(), time.monotonic() + ACCEPT_S
    while ranks - links.keys() and (left_s := deadline - time.monotonic()) > 0:
        listener.settimeout(left_s)
        with suppress(OSError), ExitStack() as stack:
            link = stack.enter_context(listener.accept()[0])
            link.settimeout(min(1.0, left_s))
            if secrets.compare_digest((greeting := link.recv(KEY_BYTES + 4))[:KEY_BYTES], key):
                links[int.from_bytes(greeting[KEY_BYTES:])] = link
                stack.pop_all()
    return links


def _keep_alive(link: socket.socket, timeout_s: int) -> None:
    """Has the kernel fail a connection whose other end has answered no probe for this long."""
    interval_s = math.ceil(timeout_s / MAX_PROBES)
    idle = getattr(socket, "TCP_KEEPIDLE", None) or vars(socket)["TCP_KEEPALIVE"]  # the second is macOS's name
    link.setsockopt(socket.IPPROTO_TCP, idle, interval_s)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval_s)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, timeout_s // interval_s - 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _timeout_s() -> int:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(DEFAULT_TIMEOUT_S)
    if not (text.isdecimal() and 2 <= int(text) <= MAX_TIMEOUT_S):
        raise InvalidArgumentError(f"{TIMEOUT_VARIABLE}={text!r}: expected whole seconds, from 2 to {MAX_TIMEOUT_S}")
    return int(text)


def _own_addresses() -> set[str]:
    """Returns this host's IP addresses, without those that mean something only together with an interface."""
    try:
        found = [each for addresses in psutil.net_if_addrs().values() for each in addresses]
    except OSError:  # a sandbox may forbid asking
        return set()
    families = socket.AF_INET, socket.AF_INET6
    return {each.address for each in found if each.family in families and "%" not in each.address}
