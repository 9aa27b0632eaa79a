"""Finds how much memory and how many cores this process may really use."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def free_memory() -> int:
    """Returns the free bytes, within the limit of every cgroup above this process. Cached files count as free."""
    free = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        for limit_file, usage_file, prefix in [
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),  # beyond it, the group is throttled nearly to a halt
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ]:
            limit, usage, stat = _words(group / limit_file), _words(group / usage_file), _words(group / "memory.stat")
            if limit and usage and limit[0].isdigit():
                sizes = dict(zip(stat[::2], stat[1::2], strict=True))
                droppable = sum(int(sizes.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                free = min(free, int(limit[0]) - int(usage[0]) + droppable)
    return max(0, free)


def return_freed_memory() -> None:
    """Gives freed heap memory back to the system. glibc would keep what loading and compiling have used."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def num_cores() -> int:
    """Counts the physical cores within the affinity mask and cgroup quotas. Hyperthreads share their vector units."""
    allowed = len(allowed_cpus())
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    for group in _cgroups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroups and of their ancestors, for cgroups v1 and v2."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, path = CGROUPS / controller if controllers else CGROUPS, Path(group.lstrip("/"))
            yield from (root / folder for folder in (path, *path.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
