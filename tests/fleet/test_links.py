"""How ranks on different hosts connect, so that a cut can be seen. `test_two_hosts.py` cuts a real link."""

import socket

import pytest

import tokenloom as tl
from tokenloom.workers.distributed import links

from helpers import DEADLINE_S


def test_rank_0_keeps_only_the_connections_that_bring_its_key():
    key = b"k" * links.KEY_BYTES
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        stranger, rank = (links._dial(["127.0.0.1"], port, each + (3).to_bytes(4)) for each in (key.upper(), key))
        accepted = links._accept(listener, key, {3})
    with stranger, rank, accepted[3]:
        stranger.settimeout(DEADLINE_S)
        assert accepted[3].getpeername() == rank.getsockname() and stranger.recv(1) == b""


@pytest.mark.parametrize("timeout_s", [2, 30, 100, links.MAX_TIMEOUT_S])
def test_the_probes_add_up_to_the_timeout(timeout_s):
    with socket.socket() as link:
        links._keep_alive(link, timeout_s)
        options = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT
        idle_s, interval_s, count = (link.getsockopt(socket.IPPROTO_TCP, each) for each in options)
    assert timeout_s - interval_s < idle_s + count * interval_s <= timeout_s


@pytest.mark.parametrize("text", ["1", "2.5", "never"])
def test_a_bad_timeout_is_named(monkeypatch, text):
    monkeypatch.setenv("TOKENLOOM_LINK_TIMEOUT_S", text)
    with pytest.raises(tl.InvalidArgumentError, match=f"TOKENLOOM_LINK_TIMEOUT_S='{text}'"):
        links._timeout_s()
