"""Refusing what will not fit in the memory of the machine, or of the container."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

CHECKED_BYTES = 64 << 20
ROOT = Path("/")
# By the controller's name in /proc/self/cgroup, for versions 2 and 1: folder, limit, usage, and prefix of statistics.
CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def require_memory(needed_bytes: int, purpose: str) -> None:
    """Zeroed pages are taken only when touched, so without this the process would be killed, not told."""
    if needed_bytes > CHECKED_BYTES:
        import psutil  # slow to import

        if needed_bytes > (free := min([psutil.virtual_memory().available, *_free_in_cgroups()])):
            sizes = f"needs {needed_bytes // 10**6:,} MB, but {free // 10**6:,.0f} MB of memory is free"
            raise MemoryError(f"{purpose} this network {sizes}; use fewer or narrower layers")


def _free_in_cgroups() -> Iterator[int]:
    """The bytes left under each limit on this process's cgroup and those above it."""
    with contextlib.suppress(OSError, ValueError):  # not Linux
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for controller in CGROUPS.keys() & controllers.split(","):
                mount, limit, usage, prefix = CGROUPS[controller]
                own = Path(path.lstrip("/"))
                for folder in (ROOT / mount / group for group in (own, *own.parents)):
                    with contextlib.suppress(OSError, ValueError):  # hidden from the container, or the limit is "max"
                        free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                        sizes = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                        # The kernel drops cached files before it kills a process.
                        cached = sum(int(sizes.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                        yield max(0, free + cached)
