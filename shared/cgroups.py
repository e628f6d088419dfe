"""How many cores and how much memory this process may really use, within its cgroups."""

import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use, by its affinity and its cgroups' quotas.

    A quota is rounded down, as threads that overrun it are all stopped for the period's rest.
    """
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min([cores, *_quotas(root)]))


def memory_limit(root: Path = Path("/")) -> int | None:
    """The lowest limit in bytes of any cgroup that holds this process."""
    files = "memory.max", "memory.limit_in_bytes"  # of cgroups v2, and of v1
    texts = (_text(folder / name).strip() for folder in _cgroups(root, "memory") for name in files)
    return min((int(text) for text in texts if text.isdigit()), default=None)


def _quotas(root: Path) -> Iterator[int]:
    files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    for folder in _cgroups(root, "cpu"):
        words = " ".join(_text(folder / name) for name in files).split()
        if len(words) == 2 and words[0].isdigit():  # with no quota it is "max", or -1
            yield int(words[0]) // int(words[1])


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, own = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(own.lstrip("/"))
            for each in (group, *group.parents):  # a container may see only its own, as the topmost
                yield root / "sys/fs/cgroup" / controllers / each


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
