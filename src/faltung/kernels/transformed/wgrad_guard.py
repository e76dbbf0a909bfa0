"""The guard of a transformed weight gradient: whether a patch's sums can be trusted.

The noise of dw[k, c] follows from the energy of channel c of x and of channel k of dy. A result is
right if its sum of magnitudes is at least `needed`, a fixed multiple of that noise, and no result
exceeds its sum of magnitudes. So only small results are suspect. Each of those is summed again
directly until its magnitudes reach `needed`, which is mostly soon, or else to the end.

Where two channels share many pixels and one has both signs, a small result is nearly always one
whose terms cancelled, and only the very smallest are tested. One that fails is a surprise. But
where all taps are small, the channels may live in different places, and all are tested.

An input channel is doubted, and left to the repair, if it has surprises or its tests take long.
"""

from __future__ import annotations

from enum import IntEnum
from functools import reduce
from math import inf, prod
from operator import and_
from typing import NamedTuple

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import ceil_div, maximum, minimum, select, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.vectors import Mask, Vector
from faltung.kernels.copies import fill_with_zeros
from faltung.kernels.operands import Operand
from faltung.kernels.transformed.transforms import ChannelRuns
from faltung.kernels.wholeness import are_whole
from faltung.kernels.window import Span, padded_source, run_length
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape

_MANY_SHARED = 8.0  # pixels in effect, which with padding and overlap stand for some 20 real ones
_WIDE_COVER = 0.05  # of the image. A channel with less may lie along an edge, where taps miss it
# Shares of `needed`. The smallest is well above the noise, and rarely reached by cancelling. Errors
# hardly ever exceed the tolerance of a small one.
_SMALLEST, _SMALL = 1e-3, 0.06
_SHALLOW = 0.5  # over the shared pixels, it takes the smallest's place where few terms cancel
# A sum so far above its channels' levels grew steadily. So did its errors, and the other taps'.
_STEADY, _STEADY_NOISE = 6.0, 0.15
_BALANCED = 0.5
_COLUMNS_AT_ONCE, _PIXELS_A_RUN = 32, 8
# A row's tests may read a pixel for so many products of its direct sums, and so many a vector.
_ROW_TESTS, _VECTOR_TESTS = 50, 3
_ADVANCE = 16  # the tests start with the income of one row in so many


class Doubt(IntEnum):
    NONE = 0
    ROWS = 1  # those of some input channels
    ALL = 2


class Moment(IntEnum):
    """Of each channel, over the windows of a share. A column is a window's pixels at one place."""

    MAGNITUDE = 0
    ENERGY = 1
    PEAK = 2  # the most energy in a column
    TOTAL = 3


def moments_size(inputs: int, outputs: int, lanes: int) -> int:
    """Both are whole vectors. One more says whether any number had a fraction. Doubts follow."""
    return len(Moment) * (inputs + outputs) + inputs + 2 * lanes


@dataclass(frozen=True)
class PatchGuard:
    """`gain` takes two channels' levels to `needed`, and `overlap` their spreads to shared pixels.

    A share's moments are `start` elements after its sums: those of x's `inputs`, then of dy's.
    Beyond each row's allowance, `tests` may read a pixel for so many products of direct sums.
    `by_rows`, the repair is the quicker the fewer channels it gets.
    """

    gain: float
    overlap: float
    start: int
    inputs: int
    outputs: int
    tests: int
    by_rows: bool

    def moments(self, sums: Pointer) -> tuple[Pointer, Pointer, Pointer]:
        x = sums + self.start
        dy = x + len(Moment) * self.inputs
        return x, dy, dy + len(Moment) * self.outputs

    def doubted(self, sums: Pointer) -> Pointer:
        """For each input channel, a number that is 0 unless it is doubted."""
        return self.moments(sums)[2] + sums.lanes

    def observers(self, builder: Builder, sums: Pointer) -> list[_MomentObserver]:
        x, dy, fraction = self.moments(sums)
        fill_with_zeros(builder, x, moments_size(self.inputs, self.outputs, x.lanes))
        return [_MomentObserver(builder, moments, fraction) for moments in (x, dy)]


@dataclass(frozen=True)
class _MomentObserver:
    builder: Builder
    moments: Pointer
    fraction: Pointer

    def begin(self, window: Shape) -> None:
        pass

    def measure(self, window: ChannelRuns, first: int, channels: int) -> None:
        builder, pitch = self.builder, window.strides[-1]
        with builder.when(self.fraction.load().equals(0).any()):
            whole = are_whole(builder, window.start, channels, prod(window.counts), pitch)
            self.fraction.store(1 - builder.zero(window.start.dtype).like(whole))
        shape = prod(window.counts[:-2]), window.counts[-2], channels
        _measure(builder, window.start, shape, pitch, self.moments + len(Moment) * first)

    def end(self, strip: Shape, window: Shape) -> None:
        pass


@routine
def _measure(builder: Builder, window: Pointer, shape: Shape, pitch: int, moments: Pointer) -> None:
    (rows, columns, channels), lanes = shape, window.lanes
    for c in builder.range(channels, step=lanes):
        place = moments + len(Moment) * c
        magnitude, energy, peak, total = (
            builder.variable((place + m * lanes).load()) for m in Moment
        )
        for column in builder.range(columns):
            pixel = builder.variable(window + (column * pitch + c))
            sizes, squares, values = (
                builder.variable(builder.zero(window.dtype)) for _ in range(3)
            )
            for _ in builder.range(rows):
                value = pixel.value.load()
                sizes.value += abs(value)
                squares.value = value.fma(value, squares.value)
                values.value += value
                pixel.value += columns * pitch
            magnitude.value += sizes.value
            energy.value += squares.value
            total.value += values.value
            peak.value = peak.value.at_least(squares.value)
        place.store_all([magnitude.value, energy.value, peak.value, total.value])


@routine
def judge(
    builder: Builder,
    worker: Worker,
    part: Nest,
    guard: PatchGuard,
    sums: Pointer,
    strides: tuple[int, int],
    shares: tuple[int, int],
) -> int:
    """Mend a few of a patch's sums, and return a `Doubt`. Doubted rows are set to zero.

    `strides` are those of a channel and of a tap, and `shares` their number and distance.
    """
    (x, dy, fraction), lanes, taps = guard.moments(sums), sums.lanes, prod(part.kernel)
    _summarise(builder, x, part.inputs, shares)
    _summarise(builder, dy, part.outputs, shares)
    fractions = builder.variable(0)
    for share in builder.range(shares[0]):
        fractions.value |= ((fraction + share * shares[1]).load() > 0).bits()
    vectors = taps * ceil_div(part.outputs, lanes)
    products = vectors * prod(part.pixels)
    patience = products // _ROW_TESTS + vectors * _VECTOR_TESTS
    income = products // guard.tests  # paid row by row, so that hopeless tests end early
    spare = builder.variable(income * (part.inputs // _ADVANCE + 1))
    # Transforms would round sums that must be exact.
    doubt = builder.variable(select(fractions.value == 0, Doubt.ALL, Doubt.NONE))
    for c in builder.range(part.inputs):
        with builder.when(doubt.value != Doubt.ALL):
            row = _Row(part, c, sums + c * strides[0], strides[1])
            spent, own = _test_row(builder, worker, row, guard, (x, dy), patience, spare.value)
            left = spare.value + income - maximum(spent - patience, 0)
            spare.value = select(own == Doubt.NONE, maximum(left, 0), 0)
            doubt.value = maximum(
                doubt.value, own if guard.by_rows else Doubt.ALL * minimum(own, 1)
            )
            (guard.doubted(sums) + c).store(builder.zero(sums.dtype).like(own))
    for c in builder.range(select(doubt.value == Doubt.ROWS, part.inputs, 0)):
        is_doubted = ((guard.doubted(sums) + c).broadcast() > 0).any()
        for tap in builder.range(select(is_doubted, taps, 0)):
            fill_with_zeros(builder, sums + (c * strides[0] + tap * strides[1]), part.outputs)
    return doubt.value


class _Row(NamedTuple):
    """The sums of one input channel. Their taps lie `pitch` apart."""

    part: Nest
    channel: int
    sums: Pointer
    pitch: int


def _test_row(
    builder: Builder,
    worker: Worker,
    row: _Row,
    guard: PatchGuard,
    summaries: tuple[Pointer, Pointer],
    patience: int,
    spare: int,
) -> tuple[int, int]:
    """Mend its suspects, unless that would take too long. Returns the time, and a `Doubt`."""
    (part, c, sums, pitch), (x, dy), lanes = row, summaries, row.sums.lanes
    spent, surprises, doubt = (builder.variable(0) for _ in range(3))
    entry, taps = x + (c // lanes * lanes * len(Moment) + c % lanes), prod(part.kernel)
    level, spread, balance = ((entry + i * lanes).broadcast() for i in range(3))
    cover = spread * guard.overlap
    for k in builder.range(part.outputs, step=lanes):
        results, others, surprised = sums + k, dy + len(Moment) * k, builder.variable(0)
        real = Mask.first(builder.code, minimum(part.outputs - k, lanes), lanes)
        smallest, largest, finite = _extremes(builder, results, taps, pitch)
        levels, spreads = others.load() * level, (others + lanes).load()
        needed = largest.fma(_STEADY_NOISE, levels * guard.gain)
        cancels = (others + 2 * lanes).load().at_most(balance) < _BALANCED
        is_wide = (spreads * cover > _MANY_SHARED) & (cover > _WIDE_COVER)
        is_usual = (largest > needed * _SMALL) & (largest < levels * _STEADY)
        sampled = cancels & is_wide & is_usual
        share = (_SHALLOW / (spreads * cover)).at_least(_SMALLEST)
        share = share.where(spreads * guard.overlap < _WIDE_COVER, _SMALL)
        limit = needed.where(sampled, needed * share)
        doubt.value = select((real & ~(finite & (needed < inf))).any(), Doubt.ALL, doubt.value)
        for tap in builder.range(select((real & (smallest < limit)).any(), taps, 0)):
            place = results + tap * pitch
            suspect = real & (abs(place.load()) < limit)
            with builder.when(suspect.any() & (doubt.value == Doubt.NONE)):
                where = c, k, unravel(tap, part.kernel)
                wanted = builder.zero(sums.dtype).where(suspect, needed)
                total, size, pixels = _sum_until(builder, worker, part, where, wanted)
                place.store(place.load().where(size < wanted, total))
                surprised.value |= (sampled & (size < wanted)).bits()
                spent.value += pixels
                pace = patience * minimum(k + lanes + part.outputs // 4, part.outputs)
                is_slow = spent.value > spare + pace // part.outputs
                doubt.value = select(is_slow, Doubt.ROWS, Doubt.NONE)
        surprises.value += select(surprised.value != 0, 1, 0)
    # A lone surprise may be its output channel's doing, which would harm other rows too.
    is_lone = (surprises.value == 1) & (doubt.value == Doubt.NONE)
    blamed = select(is_lone, Doubt.ALL, select(surprises.value > 0, Doubt.ROWS, Doubt.NONE))
    return spent.value, maximum(doubt.value, blamed)


def _summarise(builder: Builder, moments: Pointer, channels: int, shares: tuple[int, int]) -> None:
    """Replace the first share's moments: by each channel's level, its pixels in effect, and the
    part of its magnitude that does not cancel."""
    lanes, tiny = moments.lanes, float(np.finfo(moments.dtype).smallest_normal)
    for c in builder.range(channels, step=lanes):
        place = moments + len(Moment) * c
        totals = [builder.variable(builder.zero(place.dtype)) for _ in Moment]
        for share in builder.range(shares[0]):
            for moment, each in zip(Moment, totals, strict=True):
                own = (place + (share * shares[1] + moment * lanes)).load()
                each.value = each.value.at_least(own) if moment == Moment.PEAK else each.value + own
        magnitude, energy, peak, total = (each.value for each in totals)
        level = (energy.sqrt() * peak.sqrt()).sqrt().at_least(tiny**0.45)  # squares may underflow
        spread = magnitude / energy.sqrt().at_least(tiny**0.45)
        place.store_all(
            [level.where(magnitude.equals(0), 0), spread * spread, abs(total) / magnitude]
        )


def _extremes(
    builder: Builder, first: Pointer, count: int, stride: int
) -> tuple[Vector, Vector, Mask]:
    """The least and the largest magnitude, and whether all are finite."""
    zero = builder.zero(first.dtype)
    smallest, largest, total = map(builder.variable, (zero.like(inf), zero, zero))
    for index in builder.range(count):
        size = abs((first + index * stride).load())
        smallest.value, largest.value = smallest.value.at_most(size), largest.value.at_least(size)
        total.value += size
    return smallest.value, largest.value, total.value < inf


def _sum_until(
    builder: Builder, worker: Worker, part: Nest, where: tuple[int, int, Shape], wanted: Vector
) -> tuple[Vector, Vector, int]:
    """A vector of outputs of one channel and tap, until their magnitudes reach what is wanted.

    Returns the sums, those magnitudes, and the time that it took, in pixels.
    """
    (c, k, tap), zero = where, builder.zero(part.dtype)
    x, dy = (Operand.bind(builder, worker, view, part.dtype) for view in (part.x, part.w))
    total, lost, size = (builder.variable(zero) for _ in range(3))
    pixel, spent, ended = (
        [builder.variable(0) for _ in part.axes],
        builder.variable(0),
        builder.variable(0),
    )
    row = part.axes[3]
    with builder.loop() as leave_if:
        leave_if((ended.value != 0) | ((size.value < wanted).bits() == 0))
        place = [index.value for index in pixel]
        positions = [
            p * a.stride + t * a.dilation - a.before
            for a, p, t in zip(part.axes, place, tap, strict=True)
        ]
        sources = [
            padded_source(at, a.size, part.padding_mode)
            for at, a in zip(positions, part.axes, strict=True)
        ]
        length = run_length(
            positions[3], Span(0, row.outputs, row.stride, row.size), part.padding_mode
        )
        length = minimum(minimum(length, _COLUMNS_AT_ONCE), row.outputs - place[3])
        with builder.when(reduce(and_, (exists for _, exists in sources))):
            values, gradients = x.at(c, [at for at, _ in sources]), dy.at(k, place)
            partial = builder.variable(lost.value)
            change = x.reading(builder, c, sources[0][0], Pointer.broadcast)
            for _, count in builder.vectors(minimum(part.outputs - k, zero.lanes), zero.lanes):
                for i in builder.range(length):
                    term = (gradients + i * dy.axes[3]).load(count, dy.channel)
                    term *= change((values + i * (row.stride * x.axes[3])).broadcast())
                    partial.value, size.value = partial.value + term, size.value + abs(term)
            # What an addition loses goes into the next one, so a long sum stays accurate.
            earlier, total.value = total.value, total.value + partial.value
            lost.value = partial.value - (total.value - earlier)
        spent.value += length + _PIXELS_A_RUN
        for index, extent in reversed(list(zip(pixel, part.pixels, strict=True))):
            carries = index.value + length == extent
            index.value, length = select(carries, 0, index.value + length), select(carries, 1, 0)
        ended.value = length
    return total.value, size.value, spent.value
