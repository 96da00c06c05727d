"""The cores and memory that this process may really use. In a container, that is less than it can see."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil


@dataclass(frozen=True)
class Machine:
    cores: int
    memory: int  # Bytes.


def inspect(root: Path = Path("/"), visible_cores: int | None = None) -> Machine:
    if sys.platform != "linux":  # For --device mps.
        return Machine(psutil.cpu_count() or 1, psutil.virtual_memory().available)
    cores = [visible_cores or len(os.sched_getaffinity(0))]
    memory = [int(size) * 1024 for size in re.findall(r"MemAvailable: +(\d+)", (root / "proc/meminfo").read_text())]
    for group in _control_groups(root):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if quota:
            cores.append(max(1, quota[0] // quota[1]))
        memory += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return Machine(min(cores), min(memory))


def oom_kills() -> int:
    """How many processes the kernel has killed for want of memory."""
    if sys.platform != "linux":
        return 0
    return sum(map(int, re.findall(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)))


def _control_groups(root: Path) -> Iterator[Path]:
    """This process's cgroups, of either version, and their ancestors, whose limits bind it too."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own = PurePosixPath(path.lstrip("/"))
        for group in own, *own.parents:
            yield root / "sys/fs/cgroup" / controllers / group


def _numbers(*files: Path) -> list[int]:
    """Nothing if a file is absent, or spells "no limit" as max or -1."""
    words = [word for file in files if file.exists() for word in file.read_text().split()]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
