"""The processor's name, and how many of its cores this process may use."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from threadpoolctl import ThreadpoolController

from faltung.system.cgroups import cpu_quotas
from faltung.system.environment import read_variable
from faltung.system.topology import Topology, read_topology

if sys.platform == "win32":
    from faltung.system import windows
elif sys.platform == "darwin":
    from faltung.system import macos

_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"


def cpu_model() -> str:
    with suppress(OSError):
        if sys.platform == "win32":
            return windows.cpu_model()
        if sys.platform == "darwin":
            return macos.cpu_model()
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def usable_cores() -> int:
    """The allowed ones, or fewer by OMP_NUM_THREADS."""
    cores = allowed_cores()
    return min(cores, read_variable("OMP_NUM_THREADS", _outermost_team, cores))


def allowed_cores() -> int:
    """The fast physical cores within the CPU affinity and the CPU quota.

    One thread keeps a core's vector units busy, so its SMT sibling would only halve its caches.
    """
    if sys.platform == "win32":
        return windows.physical_cores() or os.cpu_count() or 1
    if sys.platform == "darwin":
        return macos.fast_cores() or os.cpu_count() or 1
    return min([topology().fast_cores, *cpu_quotas()])


def topology() -> Topology:
    """Of the CPUs that this process may use. Only Linux's is read."""
    if sys.platform != "linux":
        return Topology(())
    return read_topology(frozenset(_cores_before_binding() or os.sched_getaffinity(0)))


@contextmanager
def unbound() -> Iterator[None]:
    """Threads that start in this block do not inherit the place that OpenMP gave the caller."""
    if sys.platform == "linux" and (cores := _cores_before_binding()):
        place = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores)
        try:
            yield
        finally:
            os.sched_setaffinity(0, place)
    else:
        yield


def _cores_before_binding() -> set[int] | None:
    """Those of all OpenMP's places, if it has bound this thread to one, as libgomp does on load."""
    if sys.platform != "linux" or not any(map(os.environ.get, _BINDING_VARIABLES)):
        return None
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


def _outermost_team(text: str) -> int:
    if (count := int(text.partition(",")[0])) < 1:
        raise ValueError(f"a thread count must be at least 1, got {count}")
    return count
