"""The quotas of the control groups around this process, as a container sets them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cpu_quotas(membership: Path = _MEMBERSHIP, root: Path = _ROOT) -> Iterator[int]:
    """The quota, in cores rounded up, of each control group around this process that has one."""
    for folder in _control_groups("cpu", membership, root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, v1
            with suppress(OSError, ValueError):  # no quota reads "max" in v2, and -1 in v1
                text = " ".join((folder / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0 and period > 0:
                    yield -(-quota // period)


def memory_quotas(membership: Path = _MEMBERSHIP, root: Path = _ROOT) -> Iterator[int]:
    """The limit, in bytes, of each control group around this process that has one."""
    for folder in _control_groups("memory", membership, root):
        for file in ("memory.max", "memory.limit_in_bytes"):  # v2, v1
            with suppress(OSError, ValueError):
                yield int((folder / file).read_text())


def _control_groups(controller: str, membership: Path, root: Path) -> Iterator[Path]:
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                # A parent's quota binds too, and a container sees its own group as the root.
                yield from (root / controllers / level for level in (group, *group.parents))
