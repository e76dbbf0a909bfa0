"""Pooling and resizing: each result combines a few inputs, which each axis locates on its own.

Each input passes through one formula, and each result through another. The operands are the
workspace, y and x, and then the words and the fractions of a resize's outputs, and the words of
its last axis again as int32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.integers import ceil_div, maximum, minimum, select, unravel
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.jit.storage import Storage
from faltung.jit.vectors import Vector
from faltung.kernels.formulas import evaluate
from faltung.kernels.reductions import REDUCTIONS
from faltung.problem.dtypes import BYTES
from faltung.problem.formula import Formula
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape, dot

Load = Callable[[Pointer], list[Vector]]  # neighbouring vectors of one input
LOWEST_PLACE = -2  # further out, every tap reads the first input
_AHEAD = 16  # inputs along the last axis, which a pool fetches


class StencilSpan(NamedTuple):
    """`length` inputs, `step` elements apart. An average takes them for `counted` ones."""

    offset: int
    length: int
    step: int
    counted: int


class Taps(NamedTuple):
    offsets: Sequence[int]
    weights: Sequence[Vector]


@dataclass(frozen=True)
class PoolWindow:
    """It slides over `size` inputs. With an `end`, an average counts all taps before that."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    end: int | None

    def locate(self, builder: Builder, output: int, step: int) -> StencilSpan:
        start = output * self.stride - self.before
        skipped = self._taps_before(builder, start, 0)
        count = self._taps_before(builder, start, self.size) - skipped
        counted = count if self.end is None else self._taps_before(builder, start, self.end)
        return StencilSpan(
            (start + skipped * self.dilation) * step, count, self.dilation * step, counted
        )

    def _taps_before(self, builder: Builder, start: int, place: int) -> int:
        """It divides only for the few windows that straddle the place."""
        taps = builder.variable(select(start < place, self.taps, 0))
        with builder.when((start < place) & (start + (self.taps - 1) * self.dilation >= place)):
            taps.value = ceil_div(place - start, self.dilation)
        return taps.value


@dataclass(frozen=True)
class AdaptiveWindow:
    """Each output takes the inputs that its part of the axis touches."""

    size: int
    outputs: int

    @property
    def taps(self) -> int:
        return ceil_div(self.size, self.outputs)

    def locate(self, builder: Builder, output: int, step: int) -> StencilSpan:
        first = output * self.size // self.outputs
        count = ceil_div((output + 1) * self.size, self.outputs) - first
        return StencilSpan(first * step, count, step, count)


@dataclass(frozen=True)
class Pooling:
    """The "max", "sum" or "mean". An average is multiplied by `owed`, and divided by `due`.

    So a pool that takes one axis at a time hands on sums, and only its last stage rounds.
    """

    kind: str
    axes: tuple[PoolWindow | AdaptiveWindow, ...]
    owed: int = 1
    due: int = 1

    vectors: ClassVar = 4, 2, 1  # finished at once

    @property
    def taps(self) -> int:
        return prod(axis.taps for axis in self.axes)

    @property
    def reads_once(self) -> bool:
        """Otherwise its time goes to inputs that are in cache already."""
        return all(isinstance(a, PoolWindow) and a.taps <= a.stride for a in self.axes)

    def locate(self, builder: Builder, _: object, axis: int, output: int, step: int) -> StencilSpan:
        return self.axes[axis].locate(builder, output, step)

    def reduction(self, storage: Storage | None) -> tuple[float, Callable[..., Vector]]:
        """The neutral number and the operation, for inputs that are stored so."""
        neutral, combine = REDUCTIONS["sum" if self.kind == "mean" else self.kind]
        has_no_nan = storage is not None and storage.name in BYTES
        return neutral, _greater if self.kind == "max" and has_no_nan else combine

    def combine(
        self, builder: Builder, spans: Sequence[StencilSpan], x: Pointer, load: Load, vectors: int
    ) -> list[Vector]:
        neutral, combine = self.reduction(x.storage)
        zero = builder.zero(x.dtype)
        totals = [builder.variable(zero.like(neutral)) for _ in range(vectors)]
        for place in _places(builder, spans, x):
            for total, value in zip(totals, load(place), strict=True):
                total.value = combine(total.value, value)
        if self.kind != "mean":
            return [total.value for total in totals]
        counted = maximum(prod(span.counted for span in spans), 1)
        owed, due = (select(counted == self.owed, 1, each) for each in (self.owed, counted))
        return [total.value * owed / (due * self.due) for total in totals]


@dataclass(frozen=True)
class Interpolation:
    """Of 1, 2 or 4 inputs an axis: the nearest, or linear, or cubic with a `coefficient`.

    The outputs of an axis have their entries in the tables from its `firsts` on. The word of an
    output is the sum of its place's floor and ceiling, counted from `LOWEST_PLACE`.
    """

    width: int
    coefficient: float
    sizes: Shape
    firsts: Shape

    vectors: ClassVar = (1,)

    @property
    def taps(self) -> int:
        return prod([self.width] * len(self.sizes))

    def locate(
        self, builder: Builder, tables: tuple[Pointer, Pointer], axis: int, output: int, step: int
    ) -> Taps:
        """An output that falls on an input reads no other, so a NaN beside it stays in place."""
        words, fractions = (table + (self.firsts[axis] + output) for table in tables)
        floor, is_between = words[0] // 2 + LOWEST_PLACE, words[0] & 1
        places = (floor + is_between * (tap - (self.width - 1) // 2) for tap in range(self.width))
        offsets = [minimum(maximum(place, 0), self.sizes[axis] - 1) * step for place in places]
        return Taps(offsets, self.weights(fractions.broadcast()) if self.width > 1 else ())

    def combine(
        self, builder: Builder, taps: Sequence[Taps], x: Pointer, load: Load, vectors: int
    ) -> list[Vector]:
        if not taps:
            return load(x)
        (offsets, weights), *inner = taps
        values = [self.combine(builder, inner, x + at, load, vectors)[0] for at in offsets]
        return [self.blend(values, weights)]

    def blend_all(self, values: Sequence[Vector], weights: Sequence[Sequence[Vector]]) -> Vector:
        """As `combine`, from the values of all taps of some axes, and each axis' weights."""
        for own in reversed(weights):
            starts = range(0, len(values), self.width)
            values = [self.blend(values[i : i + self.width], own) for i in starts]
        return values[0]

    def blend(self, values: Sequence[Vector], weights: Sequence[Vector]) -> Vector:
        first, *rest = values
        if not rest:
            return first
        total, value = first * weights[0], first
        for other, weight in zip(rest, weights[1:], strict=True):
            total = other.fma(weight, total)
        if self.width == 2 and first.code.target.fma:
            return total  # two weights that add up to exactly 1 keep a constant
        for other in rest:  # equal inputs give that number, however the weights are rounded
            value = total.where(other.equals(first), value)
        return value

    def weights(self, t: Vector) -> list[Vector]:
        u, a = 1.0 - t, t.like(self.coefficient)
        if self.width == 2:
            # An output on an input reads that twice, and 0 times its Inf would be NaN.
            return [u.where(t.equals(0.0), 0.75), t.where(t.equals(0.0), 0.25)]
        left, right = (((a + 2.0) * d - (a + 3.0)).fma(d * d, 1.0) for d in (t, u))
        return [a * t * u * u, left, right, a * t * u * t]


@dataclass(frozen=True)
class Stencil:
    """The method's axes come after the plain ones. A task is a block of the last, and of channels.

    The channels are the plain axis that vectors lie along.
    """

    dtype: np.dtype[Any]
    storages: tuple[Storage | None, ...]  # of y and of x
    method: Pooling | Interpolation
    before: Formula
    after: Formula
    extents: Shape
    block: tuple[int, int]
    x_strides: Shape
    y_strides: Shape
    plain: int
    channels: int
    channel_strides: tuple[int, int]  # of y and of x
    prefetches: bool

    @property
    def grid(self) -> Shape:
        return (*self.extents[:-1], *map(ceil_div, (self.extents[-1], self.channels), self.block))


def stencil_kernel(builder: Builder, worker: Worker, stencil: Stencil) -> None:
    y, x = (worker.operand(builder, slot, stencil.dtype) for slot in (1, 2))
    y, x = y.cast(y.dtype, stencil.storages[0]), x.cast(x.dtype, stencil.storages[1])
    method: Any = stencil.method
    zero, lanes, plain = builder.zero(y.dtype), y.lanes, stencil.plain
    (y_step, x_step), tables = stencil.channel_strides, None
    if isinstance(method, Interpolation):
        tables = worker.operand(builder, 3, WORDS), worker.operand(builder, 4, stencil.dtype)

    def locate(axis: int, output: int) -> Any:
        return method.locate(builder, tables, axis - plain, output, stencil.x_strides[axis])

    def finish(
        located: list[Any],
        source: Pointer,
        target: Pointer,
        c: int,
        vectors: int,
        count: int | None,
    ) -> None:
        def load(place: Pointer) -> list[Vector]:
            for j in range(0, vectors * stencil.prefetches, 2):
                (place + (j * lanes + _AHEAD * stencil.x_strides[-1])).prefetch()
            values = ((place + j * lanes * x_step).load(count, x_step) for j in range(vectors))
            return [evaluate(stencil.before, [value], zero) for value in values]

        for j, total in enumerate(
            method.combine(builder, located, source + c * x_step, load, vectors)
        ):
            value = evaluate(stencil.after, [total], zero)
            (target + (c + j * lanes) * y_step).store(value, count, y_step)

    for task in worker.tasks(builder):
        *outer, row, panel = unravel(task, stencil.grid)
        first, lowest = row * stencil.block[0], panel * stencil.block[1]
        channels = minimum(stencil.block[1], stencil.channels - lowest)
        source = x + (dot(outer[:plain], stencil.x_strides[:plain]) + lowest * x_step)
        shared = [locate(axis, outer[axis]) for axis in range(plain, len(outer))]
        for column in builder.range(minimum(first + stencil.block[0], stencil.extents[-1]), first):
            target = y + (dot((*outer, column), stencil.y_strides) + lowest * y_step)
            output, done = partial(finish, [*shared, locate(len(outer), column)], source, target), 0
            for vectors in method.vectors:
                end = channels // (vectors * lanes) * (vectors * lanes)
                for c in builder.range(end, done, vectors * lanes):
                    output(c, vectors, None)
                done = end
            with builder.when(done < channels):
                output(done, 1, channels - done)


def _places(builder: Builder, spans: Sequence[StencilSpan], x: Pointer) -> Iterator[Pointer]:
    if not spans:
        yield x
        return
    place = builder.variable(x + spans[0].offset)
    for _ in builder.range(spans[0].length):
        yield from _places(builder, spans[1:], place.value)
        place.value += spans[0].step


def _greater(a: Vector, b: Vector) -> Vector:
    return b.where(a > b, a)
