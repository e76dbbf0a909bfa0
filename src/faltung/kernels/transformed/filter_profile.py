"""What the guard must know of a layer's weights, found when they are packed.

Each filter is taken to be a scale of its own times a size for each input channel and each tap:

    lower[c] * taps[t]  ≲  |w[k, c, t]| / scale[k]  ≲  upper[c]

The lower side bounds an output's sum of magnitudes, and the upper side its rounding errors. Four
steps make the profile: vectors of filters are weighed, the channels' sizes follow, each vector is
compared with those, and the worst of all stands for the layer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import partial, reduce
from itertools import accumulate
from math import inf, prod
from operator import and_
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import Const, ceil_div, minimum, round_up, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.vectors import Vector
from faltung.kernels.copies import copy_rows, fill_with_zeros, lane_sums
from faltung.kernels.denormals import Lifts
from faltung.kernels.operands import Operand
from faltung.kernels.panels import RawWeights
from faltung.kernels.transformed.weights import Filters, pack_phases
from faltung.kernels.wholeness import whole_lanes
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape, View, dense_strides, dot

# No size is zero, and `lower` is lifted by as much, so only zeros have a sum of magnitudes of zero.
_LEAST_CHANNEL, _LEAST_TAP = 2.0**-30, 2.0**-20
LIFT = 1 / (_LEAST_CHANNEL * _LEAST_TAP)
_LEAST_UPPER = 2.0**-20  # so that no output is trusted for its dead channels alone
_UNEVENNESS = 3.0  # the mean over the harmonic mean, up to which a channel counts in full
_LARGEST_SHARE = 2.0  # of one weight in a tap's size, in typical weights
_NEGLIGIBLE, _WEAK_KERNEL = 1 / 128, 1 / 16  # a weight, and the mean of a kernel, in typical ones
_BUNCH = 3
_MOST_NEGLIGIBLE = 0.2  # of a tap's weights; a tap with more counts as masked
_FEWEST_TERMS = 10.0  # fewer may all meet small weights by chance
_SQUARING_LIFT = 2.0**40  # keeps the squares of a nearly dead filter's weights in range


class Trait(IntEnum):
    """Of a layer's filters. Reports negate the first three, so that less is always worse."""

    TERMS = 0  # that a sum must have in effect, for some to meet weights that are not negligible
    FLOOR = 1  # the square of a sum of magnitudes so small that products underflow
    WHOLE = 2  # whether any is, but for those of zeros
    FINITE = 3
    UNLIFTED = 4


@dataclass(frozen=True)
class FilterProfile:
    """Of a group's `vectors` of filters, the first few size the channels.

    Each vector has a report, which its task hands to the next step.
    """

    summaries: View
    reports: View
    channels: int  # with room for a panel's overrun
    taps: int
    vectors: int
    sampled: int
    report: int

    @staticmethod
    def summary_size(channels: int, taps: int) -> int:
        return round_up(4 * channels + 2 * taps + len(Trait), 16)

    def bind(self, builder: Builder, worker: Worker, dtype: np.dtype[Any], group: int) -> Tables:
        views = self.summaries.moved(group), self.reports.moved(group)
        start, reports = (Operand.bind(builder, worker, view, dtype).start for view in views)
        sizes = [self.channels] * 4 + [self.taps] * 2
        return Tables(reports, *accumulate(sizes, Pointer.__add__, initial=start))

    def lifts(self, builder: Builder, worker: Worker, dtype: np.dtype[Any], group: int) -> Lifts:
        """They stay at the end of the reports."""
        tables = self.bind(builder, worker, dtype, group)
        start = tables.reports + (self.taps + len(Trait)) * tables.reports.lanes
        return Lifts(start, self.report, tables.trait(Trait.UNLIFTED).equals(0).bits())


@dataclass(frozen=True)
class Tables:
    """One group's profile."""

    reports: Pointer
    lower: Pointer
    upper: Pointer
    over_lower: Pointer
    over_upper: Pointer
    taps: Pointer
    squared_taps: Pointer
    traits: Pointer

    def trait(self, which: Trait) -> Vector:
        return (self.traits + which).broadcast()


@dataclass(frozen=True)
class _Filters:
    """A vector of them, in scratch. `spare` is what is left of that."""

    start: Pointer
    channels: int
    kernel: Shape
    strides: tuple[int, int]
    spare: Pointer

    @property
    def taps(self) -> int:
        return prod(self.kernel)

    def bunches(self, builder: Builder) -> Iterator[list[int]]:
        """Loop over the channels, a few at a time."""
        for first in builder.range(self.channels - (_BUNCH - 1), step=_BUNCH):
            yield [first + i for i in range(_BUNCH)]
        for c in builder.range(self.channels, self.channels // _BUNCH * _BUNCH):
            yield [c]

    def load(self, c: int, tap: int) -> Vector:
        return (self.start + (c * self.strides[0] + tap * self.strides[1])).load()


def _gathered(
    builder: Builder,
    worker: Worker,
    nest: Nest,
    panels: Filters,
    profile: FilterProfile,
    vectors: int,
) -> Iterator[tuple[_Filters, Tables, Pointer]]:
    """Loop over the first vectors of each group, and their reports. A task gathers a panel."""
    start, tile = worker.scratch(builder).cast(nest.dtype), panels.tile
    kernel, width = panels.kernel, tile.width
    channels, taps = panels.depth(nest), prod(kernel)
    spare = start + channels * taps * width
    for task in worker.tasks(builder):
        group, panel = unravel(task, (nest.groups, ceil_div(vectors, tile.vectors)))
        if panels.stacked:
            strides, where = (width, channels * width), (group, panel * width, 0)
            for (*_, by_tap), c, count in pack_phases(builder, worker, nest, panels, where, spare):
                shape = taps, count * width
                copy_rows(builder, spare, (by_tap, Const(1)), start + c * width, strides[1], shape)
        else:
            raw = RawWeights.bind(builder, worker, nest, group, panel * width, (0, 0, 0, 0))
            count = minimum(width, nest.outputs - panel * width)
            raw.pack(builder, panels.order, nest.reduction, count, start, width)
            by_channel, *_, by_tap = panels.order.strides(nest.reduction, width)
            strides = by_channel, by_tap
        tables, first = profile.bind(builder, worker, nest.dtype, group), panel * tile.vectors
        for j in builder.range(minimum(tile.vectors, vectors - first)):
            filters = _Filters(start + j * tile.lanes, channels, kernel, strides, spare)
            yield filters, tables, tables.reports + (first + j) * profile.report


def weighing_kernel(
    builder: Builder, worker: Worker, nest: Nest, panels: Filters, profile: FilterProfile
) -> None:
    for filters, _, report in _gathered(builder, worker, nest, panels, profile, profile.sampled):
        _weigh(builder, filters, report, report + profile.channels)


@routine
def _weigh(builder: Builder, filters: _Filters, parts: Pointer, inverses: Pointer) -> None:
    """Sum each channel's part in the filters, and its inverse. A last entry counts the filters.

    Filters of zeros are left out here and later: a transform gives their outputs exactly.
    """
    zero, lanes = builder.zero(parts.dtype), parts.lanes
    total = builder.variable(zero)
    for c in builder.range(filters.channels):
        size = builder.variable(zero)
        for tap in builder.range(filters.taps):
            size.value += abs(filters.load(c, tap))
        (filters.spare + c * lanes).store(size.value)
        total.value += size.value
    mean = total.value / filters.channels
    (filters.spare + filters.channels * lanes).store(mean)
    for first in builder.range(filters.channels + 1, step=lanes):
        rows = (minimum(first + c, filters.channels) for c in range(lanes))
        sizes = [(filters.spare + row * lanes).load() for row in rows]
        (parts + first).store(lane_sums([(s / mean).where(mean.equals(0), 0) for s in sizes]))
        (inverses + first).store(lane_sums([(mean / s).where(mean.equals(0), 0) for s in sizes]))


def channels_kernel(
    builder: Builder, worker: Worker, dtype: np.dtype[Any], profile: FilterProfile, channels: int
) -> None:
    """A channel that some filters lack has a small harmonic mean, and so a small lower size."""
    for group in worker.tasks(builder):
        tables = profile.bind(builder, worker, dtype, group)
        total = partial(_over_reports, builder, Vector.__add__, profile.sampled, profile.report)
        filters = total(tables.reports + channels, Pointer.broadcast)
        for c in builder.range(channels, step=filters.lanes):
            mean = total(tables.reports + c, Pointer.load) / filters
            harmonic = filters / total(tables.reports + (profile.channels + c), Pointer.load)
            upper = mean.where(mean.is_nan(), 1).at_least(_LEAST_UPPER)
            lower = (harmonic * _UNEVENNESS).clamped(_LEAST_CHANNEL, upper)
            (tables.lower + c).store(lower * LIFT)
            (tables.upper + c).store(upper)
            (tables.over_lower + c).store((1 / lower).where(lower.equals(_LEAST_CHANNEL), 0))
            (tables.over_upper + c).store(_SQUARING_LIFT / upper)
        for table in (tables.lower, tables.upper):
            fill_with_zeros(builder, table + channels, profile.channels - channels - filters.lanes)


def comparing_kernel(
    builder: Builder, worker: Worker, nest: Nest, panels: Filters, profile: FilterProfile
) -> None:
    for each in _gathered(builder, worker, nest, panels, profile, profile.vectors):
        _compare(builder, *each, minimum(panels.piece, panels.depth(nest)))


@routine
def _compare(
    builder: Builder, filters: _Filters, tables: Tables, report: Pointer, run: int
) -> None:
    """Report each tap's size, the traits and the lifts. `run` terms make a running sum."""
    zero, lanes, count = builder.zero(report.dtype), report.lanes, filters.channels * filters.taps
    tiny = float(np.finfo(report.dtype).smallest_normal)
    pitch = minimum(*filters.strides)
    whole = whole_lanes(builder, filters.start, count, pitch)
    moments, lift = [builder.variable(zero) for _ in range(3)], builder.variable(zero.like(1))
    with builder.loop() as leave_if:
        for variable, value in zip(
            moments, _moments(builder, filters, tables.over_upper, run), strict=True
        ):
            variable.value = value
        faint = (moments[0].value > 0) & (moments[1].value / count < tiny**0.8)
        leave_if((faint.bits() == 0) | (lift.value > 1).any())
        lift.value = lift.value.where(faint, 2.0 ** round(-0.6 * np.finfo(zero.dtype).minexp))
        for i in builder.range(count * pitch, step=pitch):
            (filters.start + i).store((filters.start + i).load() * lift.value)
    magnitude, energy, growth = (variable.value for variable in moments)
    typical = (energy / count).sqrt()
    over_typical, empty = _SQUARING_LIFT / typical, magnitude.equals(0)
    in_range = (typical > tiny**0.4) & (typical < inf)

    sums = filters.spare  # for each tap, its size and how many of its weights are negligible
    fill_with_zeros(builder, sums, 2 * filters.taps * lanes)
    terms = builder.variable(zero.like(_FEWEST_TERMS))
    for channels in filters.bunches(builder):
        over_lowers = [(tables.over_lower + c).broadcast() for c in channels]
        units = [over_lower * over_typical for over_lower in over_lowers]
        granted = [zero.where(each.equals(0), 1) for each in over_lowers]  # to a dead channel
        kernels = [builder.variable(zero) for _ in channels]
        for tap in builder.range(filters.taps):
            place = sums + 2 * tap * lanes
            size, lacking = place.load(), (place + lanes).load()
            for c, unit, least, kernel in zip(channels, units, granted, kernels, strict=True):
                share = abs(filters.load(c, tap)).fma(unit, least).at_most(_LARGEST_SHARE)
                lack = _shortfall(share, _NEGLIGIBLE)
                size, lacking, kernel.value = (
                    size + share,
                    lack.fma(lack, lacking),
                    kernel.value + share,
                )
            place.store_all([size, lacking])
        for kernel in kernels:
            lack = _shortfall(kernel.value / filters.taps, _WEAK_KERNEL)
            terms.value += zero.where(in_range, lack * lack * filters.taps)

    for tap in builder.range(filters.taps):
        size, lacking = ((sums + (2 * tap + i) * lanes).load() for i in range(2))
        counts = in_range & (lacking / filters.channels < _MOST_NEGLIGIBLE)
        terms.value += zero.where(counts, lacking)
        size = zero.where(counts, size / filters.channels / growth)
        (report + tap * lanes).store(size.where(empty, inf))
    underflow = zero.where(in_range, over_typical * (64 * tiny))
    traits = {
        Trait.TERMS: -terms.value,
        Trait.FLOOR: -(underflow * underflow).at_least(2**16 * tiny),
        Trait.FINITE: zero.where(magnitude < inf, 1),
        Trait.WHOLE: zero.where(whole & ~empty, -1),
        Trait.UNLIFTED: zero.where(lift.value.equals(1), 1),
    }
    (report + filters.taps * lanes).store_all([*(traits[trait] for trait in Trait), lift.value])


def _shortfall(share: Vector, bar: float) -> Vector:
    return share.fma(-1 / bar, 1).at_least(0)


def _moments(builder: Builder, filters: _Filters, units: Pointer, run: int) -> tuple[Vector, ...]:
    """In each channel's unit, a size that is 0 for zeros alone, and the sum of the squares. Then
    how much more noise each filter may make than one of independent weights."""
    zero, lanes, sums = builder.zero(units.dtype), units.lanes, filters.spare
    magnitude, energy, peak, aligned, corner = (builder.variable(zero) for _ in range(5))
    fill_with_zeros(builder, sums, 2 * filters.taps * lanes)  # each tap's sum, and that of squares
    for channels in filters.bunches(builder):
        factors = [(units + c).broadcast() for c in channels]
        for tap in builder.range(filters.taps):
            weights = [
                filters.load(c, tap) * unit for c, unit in zip(channels, factors, strict=True)
            ]
            total, squares = (place := sums + 2 * tap * lanes).load(), (place + lanes).load()
            for w in weights:
                total, squares = total + w, w.fma(w, squares)
            place.store_all([total, squares])
            peak.value = peak.value.at_least(reduce(Vector.at_least, map(abs, weights)))
    for index in builder.grid(filters.kernel):
        place = sums + 2 * lanes * dot(index, dense_strides(filters.kernel))
        total, squares = place.load(), (place + lanes).load()
        magnitude.value += abs(total)  # it keeps a NaN, which `peak` does not
        energy.value, aligned.value = energy.value + squares, total.fma(total, aligned.value)
        ends = [(t == 0) | (t == n - 1) for t, n in zip(index, filters.kernel, strict=True)]
        with builder.when(reduce(and_, ends)):
            corner.value = corner.value.at_least(squares)

    # The factors are the least that hold on hard data, with a margin.
    dominance = peak.value * peak.value / energy.value
    alignment = aligned.value / energy.value / filters.channels
    lone = dominance * dominance * 0.16  # every later addition rounds at one large term's size
    growing = alignment * 0.15  # terms of one sign make a running sum grow, and its roundings
    repeated = alignment * alignment * alignment * filters.channels * run / 1024  # alike each time
    amplified = (corner.value / energy.value * filters.taps * 0.75).at_least(1)  # by the matrices
    growth = ((lone + growing + repeated).fma(run, 1) * amplified).sqrt()
    return magnitude.value + peak.value, energy.value, growth


def summary_kernel(
    builder: Builder, worker: Worker, dtype: np.dtype[Any], profile: FilterProfile
) -> None:
    for group in worker.tasks(builder):
        tables = profile.bind(builder, worker, dtype, group)
        least = partial(_over_reports, builder, Vector.at_most, profile.vectors, profile.report)
        for entry in builder.range(profile.taps + len(Trait)):
            reported = least(tables.reports + entry * tables.taps.lanes, Pointer.load)
            worst = reported.across_lanes(Vector.at_most)
            for is_tap in builder.branch(entry < profile.taps):
                if is_tap:
                    size = worst.clamped(_LEAST_TAP, _LARGEST_SHARE)
                    (tables.taps + entry).store(size, count=1)
                    (tables.squared_taps + entry).store(size * size, count=1)
                else:
                    (tables.traits + (entry - profile.taps)).store(abs(worst), count=1)


def _over_reports(
    builder: Builder,
    combine: Callable[[Vector, Vector], Vector],
    count: int,
    distance: int,
    first: Pointer,
    read: Callable[[Pointer], Vector],
) -> Vector:
    result = builder.variable(read(first))
    for index in builder.range(count, start=1):
        result.value = combine(result.value, read(first + index * distance))
    return result.value
