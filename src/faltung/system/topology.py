"""How the CPUs that Linux lists are related: SMT siblings, L3 caches, NUMA nodes and speed."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import NamedTuple

Cpus = frozenset[int]
_SYSTEM = Path("/sys/devices/system")


class Core(NamedTuple):
    cpus: Cpus  # its SMT siblings
    node: int
    l3: int | None  # the first CPU that shares it
    capacity: int  # its relative speed, or 0 if that is not known


class Topology(NamedTuple):
    cores: tuple[Core, ...]

    @property
    def fast_cores(self) -> int:
        """Without those that every step would wait for: under half as fast, or cut off from L3."""
        fastest = max(self.cores, key=lambda core: core.capacity)
        near = [core for core in self.cores if core.l3 is not None] or self.cores
        return sum(not 0 < 2 * core.capacity < fastest.capacity for core in near) or 1

    @property
    def nodes(self) -> int:
        return len({core.node for core in self.cores})

    @property
    def groups(self) -> list[Cpus]:
        """The CPUs that share both an L3 cache and a node. Either may span several of the other."""
        groups: dict[tuple[int, int | None], Cpus] = {}
        for cpus, node, l3, _ in self.cores:
            groups[node, l3] = groups.get((node, l3), frozenset()) | cpus
        return list(groups.values())


@cache
def read_topology(allowed: Cpus, system: Path = _SYSTEM) -> Topology:
    """Of these CPUs only. Where a sandbox hides the files, each counts as a core of one group."""

    def siblings(cpu: int) -> Cpus:
        return _cpus(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")

    def sharing_l3(cpu: int) -> Cpus:
        caches = (system / f"cpu/cpu{cpu}/cache").glob("index*")
        third = (folder for folder in caches if _text(folder / "level") == "3")
        return next((_cpus(folder / "shared_cpu_list") for folder in third), frozenset())

    nodes = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in system.glob("node/node[0-9]*")
        for cpu in _cpus(folder / "cpulist")
    }
    cores, l3s = _sets_of(allowed, siblings), _sets_of(allowed, sharing_l3)
    found = []
    for cpus in dict.fromkeys(cores[cpu] & allowed | {cpu} for cpu in sorted(allowed)):
        cpu = min(cpus)
        capacity = _text(system / f"cpu/cpu{cpu}/cpu_capacity")
        speed = int(capacity) if capacity.isdecimal() else 0
        found.append(Core(cpus, nodes.get(cpu, 0), min(l3s[cpu], default=None), speed))
    return Topology(tuple(found))


def _sets_of(cpus: Collection[int], read: Callable[[int], Cpus]) -> dict[int, Cpus]:
    """The set of each CPU. It is read for one member only, since a server has hundreds."""
    sets: dict[int, Cpus] = {}
    for cpu in cpus:
        if cpu not in sets:
            members = read(cpu)
            sets |= dict.fromkeys([cpu, *members], members)
    return sets


def _cpus(path: Path) -> Cpus:
    """From a list such as "0-3,8"."""
    ranges = [part.split("-") for part in _text(path).split(",")]
    if not all(end.isdecimal() for ends in ranges for end in ends):
        return frozenset()
    return frozenset(cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1))


def _text(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="replace").strip()
    except OSError:
        return ""
