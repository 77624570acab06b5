"""How many cores this process can really use."""

import os
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> float:
    """A container sees all of its machine's cores, and its quota says how many it gets."""
    affinity = getattr(os, "sched_getaffinity", None)
    counts: list[float] = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    mount, own = root / "sys/fs/cgroup", Path()
    with suppress(OSError, IndexError):
        own = Path((root / "proc/self/cgroup").read_text().split("0::/")[1].strip())
    places = [[mount / group / "cpu.max"] for group in (own, *own.parents)]
    places.append([mount / "cpu/cpu.cfs_quota_us", mount / "cpu/cpu.cfs_period_us"])
    for files in places:
        with suppress(OSError, ValueError):  # With no quota, it reads "max" or -1.
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            counts += [quota / period] * (quota > 0)
    return min(counts)
