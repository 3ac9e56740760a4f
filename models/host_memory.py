"""Free host memory under the limits that psutil's figures ignore: cgroups v1 and v2, and ulimit."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def free_host_bytes() -> int:
    """What this process and its neighbours may still use together."""
    available: int = psutil.virtual_memory().available
    return min([available, *free_in_cgroups()])


def free_in_cgroups(root: Path = Path("/")) -> Iterator[int]:
    """The room under each limit of this process's cgroup and its ancestors. The page cache counts as free."""
    for folder in _cgroup_folders(root):
        with suppress(OSError):  # a container sees only part of the hierarchy
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            if "total_rss" in stat:  # v1
                limit, used = (
                    stat["hierarchical_memory_limit"],
                    (stat["total_rss"], stat.get("total_shmem", 0)),
                )
            else:
                limit, used = (folder / "memory.max").read_text(), (stat["anon"], stat.get("shmem", 0))
            if limit.strip() != "max":
                yield max(1, int(limit) - sum(map(int, used)))


def free_under_ulimit() -> int | None:
    """What this process alone may still map under `ulimit -v` and `ulimit -d`. None if neither is set."""
    used = psutil.Process().memory_info()
    limits = ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data))
    room = [
        soft - size
        for kind, size in limits
        if (soft := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return min(room, default=None)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    membership, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):  # v2 names none
            own = Path(path.lstrip("/"))
            yield from (mount / controllers / each for each in (own, *own.parents))
