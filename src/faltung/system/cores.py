"""How many cores this process may use, and how much memory."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from faltung.problem.checks import integer
from faltung.system.environment import read_variable

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"


def usable_cores() -> int:
    """The least of the CPU affinity, the CPU quota and OMP_NUM_THREADS."""
    affinity = getattr(os, "sched_getaffinity", None)  # macOS has none
    cores = len(_cores_before_binding() or affinity(0)) if affinity else os.cpu_count() or 1
    return min(cores, read_variable("OMP_NUM_THREADS", _outermost_team, cores), *cpu_quotas())


@contextmanager
def unbound() -> Iterator[None]:
    """Threads that start in this block do not inherit the place that OpenMP gave the caller."""
    if not (cores := _cores_before_binding()):
        yield
        return
    place = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, place)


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


def _cores_before_binding() -> set[int] | None:
    """Those of all OpenMP's places, if it has bound this thread to one, as libgomp does on load."""
    if not any(map(os.environ.get, _BINDING_VARIABLES)):
        return None
    from threadpoolctl import ThreadpoolController

    for runtime in ThreadpoolController().select(user_api="openmp").lib_controllers:
        places = list(_places(runtime.dynlib))
        if places and os.sched_getaffinity(0) in places:
            return set().union(*places)
    return None


def _places(openmp: ctypes.CDLL) -> Iterator[set[int]]:
    has_places = hasattr(openmp, "omp_get_num_places")  # old wheels bundle one from before them
    for place in range(openmp.omp_get_num_places() if has_places else 0):
        cores = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cores)
        yield set(cores)


def _control_groups(controller: str, membership: Path, root: Path) -> Iterator[Path]:
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                # A parent's quota binds too, and a container sees its own group as the root.
                yield from (root / controllers / level for level in (group, *group.parents))


def _outermost_team(text: str) -> int:
    return integer("a thread count", int(text.partition(",")[0]), minimum=1)
