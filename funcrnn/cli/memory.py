"""Refuses work that cannot fit in memory, before any of it is allocated."""

from __future__ import annotations

import contextlib
import math
import os
import pathlib

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> float:
    """In bytes: the machine's, or the container's if that is less."""
    sizes = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no sysconf
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for limit in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(pathlib.Path(limit).read_text()))
    return min(sizes)


def check_fits(what: str, needed: float, available: float, fix: str) -> None:
    if needed > available:
        raise ValueError(
            f"{what} needs at least {needed / 1e9:,.1f} GB of memory, and there are {available / 1e9:,.1f} GB. {fix}"
        )
