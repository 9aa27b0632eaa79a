"""Makes two hosts of this machine: network namespaces with names of their own, joined by one virtual cable."""

import json
import shlex
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import psutil
import pytest

from helpers import wait_until
from jobs import MPICH, OPEN_MPI

ADDRESSES = "10.0.0.1", "10.0.0.2"  # nothing outside the namespaces can see them
DEVICE = "eth0"
# Stands in for ssh. The far side gets a session of its own, so the launcher reaches it only over the cable.
REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
shift
exec setsid --fork --wait {enter} sh -c "$*"
"""


def ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True, check=True, timeout=30).stdout


class Host(NamedTuple):
    name: str
    address: str

    @property
    def enter(self):
        """The start of a command that runs on this host, which has a name and shared memory of its own."""
        script = 'hostname "$0" && mount -t tmpfs tmpfs /dev/shm && exec "$@"'
        return ["ip", "netns", "exec", self.name, "unshare", "--uts", "--ipc", "--mount", "sh", "-c", script, self.name]

    def processes(self):
        found = []
        for pid in ip("netns", "pids", self.name).split():
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return found

    def link(self):
        return json.loads(ip("-n", self.name, "-json", "-stats", "link", "show", DEVICE))[0]

    def bytes_received(self):
        return self.link()["stats64"]["rx"]["bytes"]

    def kill_all(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Hosts:
    def __init__(self, near, far, folder):
        self.near, self.far, self._shell = near, far, folder / "remote-shell"
        self._shell.write_text(REMOTE_SHELL.format(enter=shlex.join(far.enter)))
        self._shell.chmod(0o755)

    def launcher(self, kind):
        """Returns the start of a command that runs rank 0 on the near host, and rank 1 on the far one."""
        hosts = f"{self.near.address},{self.far.address}"
        if kind == "mpich":
            options = "-launcher", "ssh", "-launcher-exec", self._shell, "-iface", DEVICE, "-hosts", hosts
            options += "-genv", "UCX_TLS", "tcp,self"  # UCX sees through the names, and would use shared memory
            return [*self.near.enter, *MPICH, *options, "-n", 2]
        options = "--mca", "plm_rsh_agent", self._shell, "--bind-to", "none", "--host", hosts
        return [*self.near.enter, *OPEN_MPI, *options, "-n", 2]

    def cut(self):
        """Has every packet vanish without an error at its sender, by addressing it to a card that is not there."""
        nobody = "lladdr", "02:00:00:00:00:00", "nud", "permanent"
        for here, there in (self.near, self.far), (self.far, self.near):
            ip("-n", here.name, "neighbour", "replace", there.address, "dev", DEVICE, *nobody)


@contextmanager
def two_hosts(folder):
    """Yields the hosts, or skips the test where they cannot be made. No process or namespace is left."""
    key = uuid.uuid4().hex[:8]
    near, far = hosts = [Host(f"tokenloom-{key}-{i}", address) for i, address in enumerate(ADDRESSES)]
    with ExitStack() as stack:
        try:
            for host in hosts:
                ip("netns", "add", host.name)
                stack.callback(ip, "netns", "del", host.name)
                stack.callback(host.kill_all)
            ip("-n", near.name, "link", "add", DEVICE, "type", "veth", "peer", "name", DEVICE, "netns", far.name)
            subprocess.run([*near.enter, "true"], capture_output=True, text=True, check=True, timeout=30)
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {getattr(error, 'stderr', error)}")
        for host in hosts:
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", DEVICE)
            for device in "lo", DEVICE:
                ip("-n", host.name, "link", "set", device, "up")
        wait_until(lambda: all(host.link()["operstate"] == "UP" for host in hosts))  # or MPI would pass it over
        yield Hosts(near, far, folder)
