"""The limits that a container's cgroups put on this process. Only Linux has any."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from boxps import _core

_PROC = Path("/proc")
# The first version of cgroups writes a number near 2^63 for no limit.
_UNLIMITED = 1 << 60


class MemoryLimit(NamedTuple):
    """As the core takes it."""

    bytes: int
    usage: Path
    stat: Path
    cache_entries: list[str]


@contextmanager
def threads_within_quota(
    get: Callable[[], int], set: Callable[[int], object], asked: int
) -> Iterator[None]:
    """For a library that takes a thread for each of the host's cores, whatever the CPU quota.

    A user who has `asked` boxps for more threads than the quota gets that many.
    """
    allowed = max(cpu_quota() or sys.maxsize, asked)
    if "OMP_NUM_THREADS" in os.environ or (before := get()) <= allowed:
        yield
        return
    set(allowed)
    try:
        yield
    finally:
        set(before)


@cache
def cpu_quota() -> int | None:
    """In cores. `None` unless it is less than the cores that the process may run on."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    threads = _core.default_threads(None)
    return threads if threads < len(os.sched_getaffinity(0)) else None


@contextmanager
def watching_memory() -> Iterator[None]:
    """Meanwhile, the core raises `MemoryError` for an allocation that would near a limit."""
    _core.start_watching_memory(memory_limits())
    try:
        yield
    finally:
        _core.stop_watching_memory()


def memory_limits() -> list[MemoryLimit]:
    """Those of its cgroup and of that one's parents, each with the swap that it may use."""
    limits = []
    for folder in _memory_cgroups():
        if (limit := _number(folder / "memory.max")) is not None:
            swap = _number(folder / "memory.swap.max")
            usage, prefix = "memory.current", ""
        elif (limit := _number(folder / "memory.limit_in_bytes")) is not None:
            with_swap = _number(folder / "memory.memsw.limit_in_bytes")
            swap = None if with_swap is None else with_swap - limit
            usage, prefix = "memory.usage_in_bytes", "total_"
        else:
            continue
        limit += min(_meminfo("SwapFree") or 0, _UNLIMITED if swap is None else swap)
        cached = [f"{prefix}inactive_file", f"{prefix}active_file"]
        limits.append(MemoryLimit(limit, folder / usage, folder / "memory.stat", cached))
    return limits


def free_memory() -> int:
    """The bytes that the process could still get. The page cache counts as free."""
    free = _meminfo("MemAvailable")
    if free is None:
        # Other systems tell only how much there is.
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    for limit in memory_limits():
        entries = (line.split() for line in _lines(limit.stat))
        cached = sum(
            int(words[1]) for words in entries if words and words[0] in limit.cache_entries
        )
        free = min(free, limit.bytes - (_number(limit.usage) or 0) + cached)
    return max(free, 0)


def _memory_cgroups() -> Iterator[Path]:
    paths: dict[str, PurePosixPath] = {}
    for line in _lines(_PROC / "self/cgroup"):
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in _lines(_PROC / "self/mountinfo"):
        (_, _, _, root, mounted, *_), (kind, *_, options) = map(str.split, line.split(" - ", 1))
        has_memory = kind == "cgroup" and "memory" in options.split(",")
        own = paths.get("memory" if has_memory else "" if kind == "cgroup2" else kind)
        if own is not None and own.is_relative_to(root):
            below = own.relative_to(root)
            yield from (Path(mounted, part) for part in (below, *below.parents))


def _meminfo(name: str) -> int | None:
    lines = (line.split() for line in _lines(_PROC / "meminfo"))
    return next((int(words[1]) << 10 for words in lines if words[:1] == [f"{name}:"]), None)


def _number(file: Path) -> int | None:
    """`None` if the file is missing, or says that there is no limit."""
    text = "".join(_lines(file))
    return int(text) if text.isdigit() and int(text) < _UNLIMITED else None


def _lines(file: Path) -> list[str]:
    try:
        return [os.fsdecode(line) for line in file.read_bytes().splitlines()]
    except OSError:
        return []
