"""Cutting an image into blocks: large enough to share their halos, and small enough for a cache."""

from __future__ import annotations

from functools import lru_cache
from math import log, prod
from typing import Any, NamedTuple

import numpy as np

from faltung.algorithms.base import LARGEST_WORKSPACE
from faltung.algorithms.costs import Work, fastest_team
from faltung.jit.integers import round_up
from faltung.jit.target import Target
from faltung.kernels.filters.windows import Cut
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape

_SMALLEST_WINDOW = 12 << 10  # bytes; it fits the stack
_LONGEST_TASK = 1e8  # cycles; an interrupt is seen between tasks
_TASK_CYCLES = 600.0
_CACHE_SHARE = 1 / 3


class Effort(NamedTuple):
    """A walk over a block and a halo: the cycles of a row's start, and of each `width` elements."""

    halo: Shape
    row: float
    width: int
    cycles: float


class Blocking(NamedTuple):
    cuts: tuple[Cut, ...]
    threads: int
    cycles: float


@dataclass(frozen=True)
class Job:
    """A `grain` as long as its axis leaves that whole. Each element has so many `buffers`."""

    outputs: Shape
    grains: Shape
    efforts: tuple[Effort, ...]
    buffers: int
    dtype: np.dtype[Any]

    def cuts(self, pieces: Shape) -> tuple[Cut, ...]:
        return tuple(map(Cut, self.outputs, pieces, self.grains))

    def estimate(self, pieces: Shape) -> tuple[float, float]:
        """The cycles of all blocks if they stay in a cache, and the bytes of one."""
        *block, length = (n / count for n, count in zip(self.outputs, pieces, strict=True))
        cycles, largest = _TASK_CYCLES, 0.0
        for (*halo, margin), row, width, each in self.efforts:
            rows = prod([n + more for n, more in zip(block, halo, strict=True)])
            cycles += rows * (row + (length + round_up(margin, width)) / width * each)
            largest = max(largest, rows * (length + margin + width))
        return cycles * prod(pieces), largest * self.buffers * self.dtype.itemsize


@lru_cache(maxsize=256)
def blockings(job: Job, target: Target, threads: int) -> list[Blocking]:
    """Halve the block again and again, wherever that costs least, and list the best first."""
    pieces, most = (
        (1,) * len(job.outputs),
        [n // g for n, g in zip(job.outputs, job.grains, strict=True)],
    )
    (cycles, size), found = job.estimate(pieces), []
    while True:
        tasks = prod(pieces)
        slowed = cycles * _slowdown(size, target) * max(1, cycles / tasks / _LONGEST_TASK)
        work = Work(tasks, {"fma_cycle": slowed})
        team = fastest_team(work.cycles, min(threads, tasks))[1]
        found += [(work.cycles(n), n, pieces) for n in {1, team, min(threads, tasks)}]
        halved = [
            (*pieces[:axis], min(2 * count, most[axis]), *pieces[axis + 1 :])
            for axis, count in enumerate(pieces)
            if count < most[axis]
        ]
        if not halved or (size < _SMALLEST_WINDOW and cycles / tasks < _LONGEST_TASK):
            break
        estimates = {each: job.estimate(each) for each in halved}
        pieces = min(
            halved, key=lambda p: log(estimates[p][0] / cycles) / log(size / estimates[p][1])
        )
        cycles, size = estimates[pieces]
    return [Blocking(job.cuts(pieces), n, cycles) for cycles, n, pieces in sorted(found)]


def _slowdown(size: float, target: Target) -> float:
    """Of a block of so many bytes. Only a halo that needs it makes one exceed the usual limit."""
    cached = target.l2_bytes * _CACHE_SHARE
    return (1 + 0.15 * log(max(1, size / cached))) * max(1, 2 * size / LARGEST_WORKSPACE)
