"""How many cores this process can keep busy, and how much each can keep in its cache."""

from __future__ import annotations

import functools
import math
import os
import pathlib
import re
from collections.abc import Iterator


def cores() -> int:
    """The cores that this process may run on, or as many as its container's CPU quota pays for if that is fewer."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, cpu_quota()))


@functools.cache
def second_cache_bytes() -> int:
    """The size of a core's second cache. Where the system does not say, it is the smallest that is in use today."""
    try:
        return 1024 * int(pathlib.Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().rstrip("K\n"))
    except (OSError, ValueError):
        return 512 << 10


@functools.cache
def cpu_quota(process: pathlib.Path = pathlib.Path("/proc/self")) -> float:
    """The smallest quota, in cores, of the control groups that hold the process. Infinite if none is set."""
    try:
        groups, mounts = (os.fsdecode((process / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:
        return math.inf
    return min(map(_quota_in, _group_folders(groups, mounts)), default=math.inf)


def _group_folders(groups: str, mounts: str) -> Iterator[pathlib.Path]:
    # Version 2 has one hierarchy, listed with no controller. Version 1 has one for each set of controllers.
    group_of = {name: path for names, path in re.findall(r"^\d+:(.*?):(.*)", groups, re.M) for name in names.split(",")}
    for root, point, kind, options in re.findall(r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S* (\S+)", mounts, re.M):
        if kind == "cgroup" and "cpu" not in options.split(","):
            continue
        group, root = pathlib.PurePath(group_of.get("cpu" if kind == "cgroup" else "", "/")), _unescaped(root)
        # A container often mounts only its own part of the hierarchy.
        below = group.relative_to(root) if group.is_relative_to(root) else pathlib.PurePath()
        yield from (pathlib.Path(_unescaped(point), each) for each in (below, *below.parents))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _quota_in(folder: pathlib.Path) -> float:
    try:
        names = ["cpu.max"] if (folder / "cpu.max").exists() else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
    except (OSError, ValueError):  # Version 2 writes no limit as "max", and version 1 as -1.
        return math.inf
    return quota / period if quota > 0 else math.inf
