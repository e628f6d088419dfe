"""How many cores this process may really use: its affinity, and the quotas of its cgroups."""

import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """A quota is rounded down, as threads that overrun it are all stopped for the period's rest."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min([cores, *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, own = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(own.lstrip("/"))
        for each in (group, *group.parents):  # a container may see only its own, as the topmost
            folder = root / "sys/fs/cgroup" / controllers / each
            words = " ".join(_text(folder / name) for name in files).split()
            if len(words) == 2 and words[0].isdigit():  # with no quota it is "max", or -1
                yield int(words[0]) // int(words[1])


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
