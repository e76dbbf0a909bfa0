"""A formula of strided arrays, reduced over some of their axes. The operands are those of a map.

A sum adds its terms in pairs of pairs, and those to a total of twice the precision. So its error
does not grow with its length, and the mean of equal numbers is exact.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from faltung.jit.builder import Builder
from faltung.jit.integers import minimum
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.vectors import Mask, Vector
from faltung.kernels import functions
from faltung.kernels.formulas import evaluate
from faltung.kernels.maps import Sweep
from faltung.kernels.wide import Wide
from faltung.problem.formula import Formula
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape, dot

_RUN = 64  # terms, after which a total is settled
REDUCTIONS: dict[str, tuple[float, Callable[[Vector, Vector], Vector]]] = {
    "sum": (0.0, operator.add),
    "prod": (1.0, operator.mul),
    "max": (-math.inf, functions.maximum),
    "min": (math.inf, functions.minimum),
}
Lines = Sequence[tuple[Pointer, int]]


@dataclass(frozen=True)
class Reduced:
    """The axes that are reduced, with each operand's strides, and what becomes of each total.

    A long sum has two stages. The first also stores each total's low part, `low` elements further
    on. The second is not `paired`, since that would round them away.
    """

    kind: str
    extents: Shape
    strides: tuple[Shape, ...]
    divisor: tuple[float, float]  # its high and low parts
    after: Formula
    low: int | None
    paired: bool

    def runs(self, builder: Builder, length: int) -> Iterator[tuple[Shape, int]]:
        """Cover them in runs along the last axis: (first index, length)."""
        for outer in builder.grid(self.extents[:-1]):
            for first in builder.range(self.extents[-1], step=length):
                yield (*outer, first), minimum(length, self.extents[-1] - first)

    def neutral(self, zero: Vector) -> Wide:
        return Wide(zero.like(REDUCTIONS[self.kind][0]), zero)

    def joined(self, total: Wide, more: Wide | Vector) -> Wide:
        if self.kind == "sum":
            return total + more
        high = more.high if isinstance(more, Wide) else more
        return Wide(REDUCTIONS[self.kind][1](total.high, high), total.low)

    def added(self, total: Wide, term: Vector) -> Wide:
        is_plain = self.kind == "sum" and self.paired
        return total.plus_smaller(term) if is_plain else self.joined(total, term)

    def extended(
        self, builder: Builder, total: Wide, count: int, term: Callable[[int], Vector], lanes: int
    ) -> Wide:
        """A total, after so many more terms. Each has `lanes` of the reduced elements."""
        combine, done = REDUCTIONS[self.kind][1], 0
        running = _Running(builder, total)
        for step in (4, 1) if self.paired else (1,):
            end = count // step * step
            for first in builder.range(end, done, step):
                terms = [term(first + i) for i in range(step)]
                while len(terms) > 1:
                    terms = list(map(combine, terms[::2], terms[1::2]))
                running.value = self.added(running.value, terms[0])
            done = end
        if self.kind == "sum":
            with builder.when(math.prod(self.extents) > _RUN * lanes):
                running.value = running.value.settled()
        return running.value

    def in_each_lane(self, builder: Builder, zero: Vector, term: Callable[[Shape], Vector]) -> Wide:
        """The total of whole vectors, each of which is a term for all lanes."""

        def vector(first: Shape, i: int) -> Vector:
            return term((*first[:-1], first[-1] + i))

        running = _Running(builder, self.neutral(zero))
        for first, length in self.runs(builder, _RUN):
            running.value = self.extended(builder, running.value, length, partial(vector, first), 1)
        return running.value

    def by_lane(
        self, builder: Builder, zero: Vector, term: Callable[[Shape, int | None], Vector]
    ) -> Wide:
        """Each lane's total, of vectors along the last axis. A term takes its index and count."""
        neutral, lanes = self.neutral(zero), zero.lanes

        def vector(first: Shape, i: int, count: int | None = None) -> Vector:
            return term((*first[:-1], first[-1] + i * lanes), count)

        running = _Running(builder, neutral)
        for first, length in self.runs(builder, _RUN * lanes):
            whole, left, terms = length // lanes, length % lanes, partial(vector, first)
            running.value = self.extended(builder, running.value, whole, terms, lanes)
            with builder.when(left > 0):
                real = Mask.first(builder.code, left, lanes)
                last = neutral.high.where(real, vector(first, whole, left))
                running.value = self.added(running.value, last)
        return running.value

    def store(self, total: Wide, y: Pointer, count: int | None, step: int) -> None:
        value, zero = total.high, total.high.like(0.0)
        if self.low is not None:
            (y + self.low).store(zero.where(abs(total.low) < math.inf, total.low), count, step)
        elif self.kind == "sum":
            value = (total / Wide(*map(zero.like, self.divisor))).rounded()
        y.store(evaluate(self.after, [value], zero), count, step)


class _Running:
    """A total that changes across loops."""

    def __init__(self, builder: Builder, initial: Wide) -> None:
        self._high, self._low = builder.variable(initial.high), builder.variable(initial.low)

    @property
    def value(self) -> Wide:
        return Wide(self._high.value, self._low.value)

    @value.setter
    def value(self, total: Wide) -> None:
        self._high.value, self._low.value = total.high, total.low


@dataclass(frozen=True)
class _Totals:
    """In scratch, by the first of their lanes."""

    start: Pointer

    def __getitem__(self, lane: int) -> Wide:
        place = self.start + 2 * lane
        return Wide(place.load(), (place + place.lanes).load())

    def __setitem__(self, lane: int, total: Wide) -> None:
        (self.start + 2 * lane).store_all([total.high, total.low])


def reduce_across_kernel(builder: Builder, worker: Worker, sweep: Sweep, reduced: Reduced) -> None:
    """Each lane is a result of its own. A block is part of a row."""

    def term(lines: Lines, start: int, count: int | None, i: int) -> Vector:
        moved = zip(lines, reduced.strides, strict=True)
        lines = [(place + i * by[-1], step) for (place, step), by in moved]
        return sweep.value(builder, lines, start, count)

    for task in worker.tasks(builder):
        (y, *corners), (columns,) = sweep.corners(builder, worker, task)
        totals = _Totals(worker.scratch(builder).cast(sweep.dtype))
        for start in builder.range(columns, step=y.lanes):
            totals[start] = reduced.neutral(builder.zero(sweep.dtype))
        operands = list(zip(corners, reduced.strides, sweep.strides[1:], strict=True))
        for first, length in reduced.runs(builder, _RUN):
            lines = [(corner + dot(first, by), kept[-1]) for corner, by, kept in operands]
            for start, count in builder.vectors(columns, y.lanes):
                terms = partial(term, lines, start, count)
                totals[start] = reduced.extended(builder, totals[start], length, terms, 1)
        step = sweep.strides[0][-1]
        for start, count in builder.vectors(columns, y.lanes):
            reduced.store(totals[start], y + start * step, count, step)


def reduce_along_kernel(builder: Builder, worker: Worker, sweep: Sweep, reduced: Reduced) -> None:
    """Vectors lie along the last reduced axis. Their lanes are joined for many results at once."""
    neutral = reduced.neutral(builder.zero(sweep.dtype))
    lanes, step = neutral.high.lanes, sweep.strides[0][-1]

    def term(starts: Sequence[Pointer], index: Shape, count: int | None) -> Vector:
        operands = zip(starts, reduced.strides, strict=True)
        lines = [(start + dot(index[:-1], by[:-1]), by[-1]) for start, by in operands]
        return sweep.value(builder, lines, index[-1], count)

    for task in worker.tasks(builder):
        (y, *corners), (columns,) = sweep.corners(builder, worker, task)
        totals = _Totals(worker.scratch(builder).cast(sweep.dtype))
        for first in builder.range(columns, step=lanes):
            rows = minimum(lanes, columns - first)
            for row in builder.range(lanes, rows):
                totals[row * lanes] = neutral
            for row in builder.range(rows):
                operands = zip(corners, sweep.strides[1:], strict=True)
                starts = [corner + (first + row) * by[-1] for corner, by in operands]
                totals[row * lanes] = reduced.by_lane(builder, neutral.low, partial(term, starts))
            total = _by_row(reduced, [totals[row * lanes] for row in range(lanes)])
            for is_whole in builder.branch(rows == lanes):
                reduced.store(total, y + first * step, None if is_whole else rows, step)


def _by_row(reduced: Reduced, rows: list[Wide]) -> Wide:
    """Lane i of the result joins all the lanes of row i, in an order that does not depend on i."""
    lanes, bit = len(rows), 1

    def picked(a: Wide, b: Wide, half: int) -> Wide:
        picks = [i & ~bit | half | (lanes if i & bit else 0) for i in range(lanes)]
        return Wide(a.high.shuffle(b.high, picks), a.low.shuffle(b.low, picks))

    while len(rows) > 1:
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [reduced.joined(picked(a, b, 0), picked(a, b, bit)) for a, b in pairs]
        bit *= 2
    return rows[0]
