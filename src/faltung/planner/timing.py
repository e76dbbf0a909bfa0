"""Timing executables against each other, on memory of their own."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import cycle
from math import prod
from time import perf_counter
from typing import Any

import numpy as np

from faltung.algorithms.base import ALONE, Surroundings
from faltung.planner.executable import Executable
from faltung.problem.dtypes import FLOAT32, numpy_dtype
from faltung.problem.nest import Nest, Shape, Slot, View
from faltung.problem.quantization import Factor
from faltung.system.memory import Memory, check_memory, mapped

Contestant = Callable[[], object]
Clock = Callable[[Contestant], float]  # the seconds of one call

_VALUE = 2.0**-6  # of every operand: sums stay finite, and none is denormal
_SHORTEST_TURN = 3e-4  # seconds, as are the next two
_LONGEST_WARM_UP = 0.02
_BUDGET = 0.3
# After each round, how far behind the leader a contestant may be and stay in the race.
_MARGINS = (1.6, 1.3, 1.2, 1.12, 1.08, *[1.05] * 7)
_FEWEST_ROUNDS = 2
_MORE_THAN_CACHED = 96 << 20
_PATTERN = 1_000_003


class Testbed:
    """Stand-ins for a nest's operands, at the same strides. They are unmapped with it."""

    def __init__(self, nest: Nest, surroundings: Surroundings = ALONE) -> None:
        self._dtype, self._cold = nest.dtype, surroundings.cold
        self._memory: list[np.ndarray[Any, Any]] = []
        self._addresses = dict.fromkeys(Slot, 0)
        for view, extents in nest.operands():
            dtype = numpy_dtype(view.dtype) if view.dtype else nest.dtype
            self._addresses[Slot(view.slot)] = self._place(view, extents, dtype)
            if view is nest.x and surroundings.rectified:
                _clear_half(self._memory[-1])
        if prologue := nest.x.prologue:
            rows = View(0, prologue.sample, 1, ())
            extents = nest.axes[0].size, prologue.rows * prologue.pitch
            self._addresses[Slot.TABLE] = self._place(rows, extents, nest.dtype)
        if nest.quantized:
            words = Factor.CHANNELS + 2 * nest.groups * max(nest.inputs, nest.outputs)
            self._addresses[Slot.TABLE] = self._place(View(0, 1, 0, ()), (words, 1), FLOAT32)

    def race(self, executables: Sequence[Executable], packed: bool) -> list[float]:
        """The seconds that each takes."""
        _, x, w, y, bias, residual, table = self._addresses.values()
        workspace = mapped(max(each.workspace_bytes for each in executables), np.dtype(np.uint8))
        scratch = workspace.ctypes.data
        size = max(each.packed_bytes for each in executables) if packed else 0
        weights = mapped(size + _MORE_THAN_CACHED * self._cold, self._dtype)
        weights.fill(_VALUE)
        # Cold weights take turns among many copies.
        starts = cycle(range(0, weights.nbytes - size + 1, size or weights.nbytes + 1))
        memory, first = weights.view(np.uint8), weights.ctypes.data
        real: dict[Hashable, list[tuple[slice, Memory]]] = {}

        def run(executable: Executable, steering: list[tuple[slice, Memory]]) -> None:
            start = next(starts)
            for place, content in steering:
                memory[start:][place] = content
            executable.run(x, first + start if size else w, y, bias, residual, scratch, table)

        def steering(executable: Executable) -> list[tuple[slice, Memory]]:
            if packed and executable.steering and executable.packing not in real:
                own = mapped(executable.packed_bytes, np.dtype(np.uint8))
                executable.pack(w, own.ctypes.data, table)
                real[executable.packing] = [(at, own[at].copy()) for at in executable.steering]
            return real.get(executable.packing, [])

        return race([partial(run, each, steering(each)) for each in executables])

    def _place(self, view: View, extents: Shape, dtype: np.dtype[Any]) -> int:
        size = dtype.itemsize
        strides = [stride * size for stride in view.strides]
        reaches = [max(n - 1, 0) * stride for n, stride in zip(extents, strides, strict=True)]
        origin = -sum(reach for reach in reaches if reach < 0)
        distinct = [n if stride else 1 for n, stride in zip(extents, strides, strict=True)]
        check_memory(prod(distinct) * size, "an operand to measure on")
        memory = mapped(sum(map(abs, reaches)) + size, dtype)
        # Pages that were never written would all be one page of zeros, and flatter the caches.
        np.ndarray(distinct, dtype, memory, origin, strides).fill(_VALUE)
        self._memory.append(memory)
        return int(memory.ctypes.data) + origin


def _clear_half(memory: np.ndarray[Any, Any]) -> None:
    """As a ReLU does. The pattern is too long for a branch predictor to learn."""
    zeros = np.random.default_rng(0).random(min(len(memory), _PATTERN)) < 0.5
    for start in range(0, len(memory), _PATTERN):
        part = memory[start : start + _PATTERN]
        part[zeros[: len(part)]] = 0


def race(contestants: Sequence[Contestant], clock: Clock | None = None) -> list[float]:
    """The seconds that each call takes. All take turns, and the hopeless drop out early.

    A core's speed drifts, so a time counts only relative to the others of its round.
    """
    clock = clock or _seconds
    first_calls = [clock(run) for run in contestants]  # they compile, and touch new pages
    live = {index: list[float]() for index in range(len(contestants))}
    relative, began = [1.0] * len(contestants), perf_counter()
    for done, margin in enumerate(_MARGINS, start=1):
        for index in sorted(live, reverse=done % 2 == 0):
            times = live[index]
            times.append(
                _turn(contestants[index], times[-1] if times else first_calls[index], clock)
            )
        typical = np.median(list(live.values()), axis=0)
        scores = {i: _low_median(np.divide(times, typical)) for i, times in live.items()}
        for index, score in scores.items():
            relative[index] = score / min(scores.values())
        live = {index: times for index, times in live.items() if relative[index] <= margin}
        if done >= _FEWEST_ROUNDS and (len(live) == 1 or perf_counter() - began > _BUDGET):
            break
    best = _low_median(live[min(live, key=relative.__getitem__)])
    return [best * ratio for ratio in relative]


def _turn(run: Contestant, expected: float, clock: Clock) -> float:
    """The best of a few calls. The first pays for the previous contestant's use of the caches."""
    times = [clock(run)]
    if min(expected, times[0]) < _LONGEST_WARM_UP:
        times.append(clock(run))
    while sum(times) < _SHORTEST_TURN:
        times.append(clock(run))
    return min(times)


def _seconds(run: Contestant) -> float:
    began = perf_counter()
    run()
    return perf_counter() - began


def _low_median(values: Any) -> float:
    """Interference only ever adds time."""
    return float(sorted(values)[(len(values) - 1) // 2])
