"""Reducing a problem's nest to parts that algorithms serve. They run in order, by strides alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from math import gcd, prod

from faltung.algorithms.shapes import even_box
from faltung.jit.integers import ceil_div
from faltung.kernels.operands import block_at
from faltung.kernels.window import padded_source
from faltung.problem.frozen import dataclass
from faltung.problem.limits import MOST_PARTS, MOST_TERMS
from faltung.problem.nest import Axis, Nest, View, dot
from faltung.problem.values import changed

_PIXELS_AT_ONCE = 1 << 21  # of a weight gradient: bounds its tasks' time and running sums
_PHASES = "phase of the stride and each place of padding that repeats an edge"


def parts_of(nest: Nest, may_depend_on_strides: bool) -> list[Nest]:
    if nest.kind == "wgrad":
        return list(_wgrad_parts(nest))
    if nest.axes[0].size == 0:
        return []
    terms = (nest.outputs if nest.kind == "dgrad" else nest.inputs) * prod(nest.kernel)
    if terms > MOST_TERMS:
        raise ValueError(
            f"w is too large: {terms} of its elements meet in one channel of the result, "
            f"and the limit is {MOST_TERMS}"
        )
    if nest.kind == "dgrad":
        return list(_dgrad_parts(_rows_as_channels(nest) if may_depend_on_strides else nest))
    return [nest]


def _check_count(parts: int, cause: str) -> None:
    if parts > MOST_PARTS:
        raise ValueError(
            f"the problem is too large: it splits into {parts} parts or more, "
            f"one for each {cause}, and the limit is {MOST_PARTS}"
        )


def _rows_as_channels(nest: Nest) -> Nest:
    """Where patches do not overlap, a row of one can be the channels of a single pixel.

    That takes one phase in place of many, and fills the vectors when channels are few.
    """
    row = nest.axes[3]
    patches = Axis(row.outputs * row.taps, row.outputs, row.taps, row.taps)
    images = [view for view in (nest.y, nest.residual) if view]
    if row != patches or row.taps == 1 or nest.groups > 1 or nest.bias or nest.quantized:
        return nest
    strides = [(nest.w.axes[0], nest.w.axes[3]), *((view.channel, view.axes[3]) for view in images)]
    if any(column != nest.inputs * channel for channel, column in strides):
        return nest

    def widened(view: View) -> View:
        return changed(view, axes=(*view.axes[:3], view.axes[3] * row.taps))

    return changed(
        nest,
        inputs=nest.inputs * row.taps,
        axes=(*nest.axes[:3], Axis(row.outputs, row.outputs)),
        y=widened(nest.y),
        residual=nest.residual and widened(nest.residual),
    )


def _accumulating(nest: Nest) -> Nest:
    return changed(nest, bias=None, residual=nest.y)


def _wgrad_parts(nest: Nest) -> Iterator[Nest]:
    if prod(nest.pixels) == 0:
        yield changed(nest, kind="fill", axes=tuple(Axis(n, n) for n in nest.reduction))
        return
    block = even_box(nest.pixels, _PIXELS_AT_ONCE)
    grid = tuple(map(ceil_div, nest.pixels, block))
    _check_count(prod(grid), f"{_PIXELS_AT_ONCE} pixels of dy")
    for position in product(*map(range, grid)):
        box = block_at(position, block, nest.pixels)
        part = changed(nest.within(box), w=nest.w.moved(pixel=box.start))
        yield _accumulating(part) if any(position) else part


@dataclass(frozen=True)
class _PaddedStretch:
    """Positions of the padded input, `length` from `first` on, and the coordinates they read."""

    first: int
    length: int
    coordinate: int
    direction: int = 1


@dataclass(frozen=True)
class _StridePhase:
    """The coordinates of dx that one subset of the taps reaches, as an axis of a forward nest."""

    axis: Axis
    coordinate: int
    step: int
    tap: int = 0
    tap_step: int = 0


def _dgrad_parts(nest: Nest) -> Iterator[Nest]:
    """dx[i] = Σ dy[(i + before - t * dilation) / stride] * w[t], over the taps t that divide.

    Which taps do depends on i modulo the stride, so each phase is a dense forward convolution with
    its taps reversed. What padding read is then added to the places that it was read from.
    """
    w = nest.w
    swapped = changed(
        nest,
        kind="forward",
        inputs=nest.outputs,
        outputs=nest.inputs,
        padding_mode="zeros",
        w=changed(w, channel=w.axes[0] if nest.inputs > 1 else 1, axes=(w.channel, *w.axes[1:])),
    )
    image = [_PaddedStretch(axis.before, axis.size, 0) for axis in nest.axes]
    reached = [_phases(axis, [whole]) for axis, whole in zip(nest.axes, image, strict=True)]
    borders = [_phases(axis, _padding(axis, nest.padding_mode)) for axis in nest.axes]
    both = list(map(list.__add__, reached, borders))
    _check_count(prod(map(len, both)), _PHASES)
    for phases in _unreached(nest, reached):
        yield changed(_with_phases(swapped, phases), kind="fill")
    for phases in product(*reached):
        yield _with_phases(swapped, phases)
    for phases in _outside(reached, borders, both):
        yield _accumulating(_with_phases(swapped, phases))


def _phases(axis: Axis, stretches: Iterable[_PaddedStretch]) -> list[_StridePhase]:
    return [phase for stretch in stretches for phase in _phases_within(axis, stretch)]


def _phases_within(axis: Axis, stretch: _PaddedStretch) -> Iterator[_StridePhase]:
    common = gcd(axis.stride, axis.dilation)
    period, gap = axis.stride // common, axis.dilation // common
    first_taps: Sequence[int] = range(min(period, axis.taps))
    _check_count(min(len(first_taps), stretch.length), _PHASES)
    if stretch.length < len(first_taps):  # then it is quicker to ask which tap reaches each place
        places = range(stretch.first, stretch.first + stretch.length)
        solved = (p // common * pow(gap, -1, period) % period for p in places if p % common == 0)
        first_taps = sorted(tap for tap in solved if tap < axis.taps)
    for first_tap in first_taps:
        taps = ceil_div(axis.taps - first_tap, period)
        skipped = (first_tap * axis.dilation - stretch.first) % axis.stride
        count = max(0, ceil_div(stretch.length - skipped, axis.stride))
        origin = (stretch.first + skipped - first_tap * axis.dilation) // axis.stride
        if count:
            yield _StridePhase(
                Axis(
                    axis.outputs, count, taps, 1, gap if taps > 1 else 1, (taps - 1) * gap - origin
                ),
                stretch.coordinate + stretch.direction * skipped,
                stretch.direction * axis.stride,
                first_tap + (taps - 1) * period,
                -period,
            )


def _unreached(nest: Nest, reached: list[list[_StridePhase]]) -> Iterator[tuple[_StridePhase, ...]]:
    """Cover the outputs that no tap reaches. They still get the epilogue."""
    sizes = [axis.size for axis in nest.axes]
    everything = [[_StridePhase(Axis(size, size), 0, 1)] for size in sizes]
    if [sum(phase.axis.outputs for phase in phases) for phases in reached] == sizes:
        return
    if nest.residual is None:
        # One dense pass is quicker, and nothing reads the outputs before they are overwritten.
        yield from product(*everything)
        return
    missed = []
    _check_count(sum(min(axis.stride, axis.size) - 1 for axis in nest.axes), _PHASES)
    for axis, phases in zip(nest.axes, reached, strict=True):
        firsts = sorted(set(range(min(axis.stride, axis.size))) - {p.coordinate for p in phases})
        counts = [ceil_div(axis.size - first, axis.stride) for first in firsts]
        missed.append(
            [_StridePhase(Axis(n, n), i, axis.stride) for i, n in zip(firsts, counts, strict=True)]
        )
    inner = [prod(map(len, reached[:axis])) for axis in range(len(missed))]
    _check_count(dot(inner, list(map(len, missed))), _PHASES)
    yield from _outside(reached, missed, everything)


def _outside(
    inner: list[list[_StridePhase]], outer: list[list[_StridePhase]], both: list[list[_StridePhase]]
) -> Iterator[tuple[_StridePhase, ...]]:
    """Cover once each what lies in an outer phase on some axis, by the first such axis."""
    for axis in range(len(inner)):
        yield from product(*inner[:axis], outer[axis], *both[axis + 1 :])


def _padding(axis: Axis, mode: str) -> Iterator[_PaddedStretch]:
    if mode == "zeros":
        return
    end = axis.before + axis.size
    for first, length in ((0, axis.before), (end, axis.span(axis.outputs, axis.taps) - end)):
        start, second = (padded_source(first - axis.before + i, axis.size, mode)[0] for i in (0, 1))
        if second == start:  # one step must not write a coordinate twice
            _check_count(length, _PHASES)
            yield from (_PaddedStretch(first + i, 1, start) for i in range(length))
        elif length > 0:
            yield _PaddedStretch(first, length, start, second - start)


def _with_phases(nest: Nest, phases: tuple[_StridePhase, ...]) -> Nest:
    def strided(view: View, starts: list[int], steps: list[int]) -> View:
        axes = tuple(stride * step for stride, step in zip(view.axes, steps, strict=True))
        return changed(view.moved(pixel=tuple(starts)), axes=axes)

    image = [p.coordinate for p in phases], [p.step if p.axis.outputs > 1 else 1 for p in phases]
    taps = (
        [0, *(p.tap for p in phases[1:])],
        [1, *(p.tap_step * (p.axis.taps > 1) for p in phases[1:])],
    )
    return changed(
        nest,
        axes=tuple(phase.axis for phase in phases),
        w=strided(nest.w, *taps),
        y=strided(nest.y, *image),
        residual=nest.residual and strided(nest.residual, *image),
    )
