"""What the planner needs of a kind of device. It ranks, measures and remembers alike on all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from faltung.algorithms import ALGORITHMS
from faltung.algorithms.base import LARGEST_WORKSPACE, Algorithm, Surroundings
from faltung.algorithms.parts import parts_of
from faltung.gpu import devices
from faltung.gpu.target import GpuTarget
from faltung.jit.target import Target, host_target
from faltung.planner.executable import Choice, Executable
from faltung.planner.timing import Testbed
from faltung.problem.nest import Nest
from faltung.system.fork import no_fork

AnyTarget = Any  # a Target or a GpuTarget. Each backend's algorithms know which they are given.


class Backend(NamedTuple):
    """`parts` splits a nest into those that are planned apart, and is told whether it may look at
    the strides. A `testbed` races executables. `fault_in` says why a choice must not run, and may
    try it to find out, so it is asked only of those that are about to be used."""

    kind: str
    has_threads: bool
    algorithms: Sequence[Algorithm]
    largest_workspace: int
    parts: Callable[[Nest, bool], list[Nest]]
    executable: type[Executable]
    testbed: Callable[[Nest, Surroundings, AnyTarget], Any]
    fault_in: Callable[[Choice], str | None] = lambda _: None


_CPU = Backend(
    "the CPU",
    True,
    ALGORITHMS,
    LARGEST_WORKSPACE,
    parts_of,
    Executable,
    lambda nest, surroundings, _: Testbed(nest, surroundings),
)


def target_of(device: str) -> Target | GpuTarget:
    return host_target() if device == "cpu" else devices.gpu(device).target


def backend_of(target: Target | GpuTarget) -> Backend:
    return _CPU if isinstance(target, Target) else _gpu()


@cache
def _gpu() -> Backend:
    with no_fork:  # a child would wait for ever on the half-done import
        from faltung.gpu import algorithms
        from faltung.planner import gpu

    return Backend(
        "a GPU",
        False,
        algorithms.ALGORITHMS,
        gpu.LARGEST_WORKSPACE,
        gpu.parts_of,
        gpu.GpuExecutable,
        gpu.GpuTestbed,
        gpu.fault_in,
    )
