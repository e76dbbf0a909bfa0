"""The guard of a transformed convolution: which outputs of a strip can be trusted.

A transform spreads the rounding errors of a tile's inputs over all its outputs. An output is kept
only if its own sum of magnitudes, conv(|x|, |w|), stands far enough above them. Both sides are
estimated from the filters' profile and from two numbers for each input pixel:

    size = Σ_c lower[c] |x[c]|            energy = Σ_c (upper[c] x[c])²

An output's size is that of its pixels, summed by the profile's taps. Its noise is their energy,
passed through the squares of the matrices. Its size must also come from enough terms, since a few
may all meet small weights. NaN, Inf and overflow fail every comparison.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from operator import and_, mul
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import ceil_div, minimum, round_up, select
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.vectors import Mask, Vector
from faltung.kernels.copies import fill_with_zeros, lane_sums
from faltung.kernels.tile import Offsets, fill_offsets, offset_at
from faltung.kernels.transformed.filter_profile import LIFT, FilterProfile, Tables, Trait
from faltung.kernels.transformed.strips import Tiles, Transforms
from faltung.kernels.transformed.transforms import ChannelRuns, Coefficients
from faltung.kernels.wholeness import are_whole
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape, dense_strides, dot

UNROLL = 4  # vectors of a map that are summed at once, and so the most that a sum overruns
_EMPTY = (
    1 << 16
)  # a word has a bit for each doubtful output of a vector, and here for each empty one
_TRUSTED, _OTHERS, _HEADER = 0, 1, 2  # before those words, whether there are any of each sort


@dataclass(frozen=True)
class Guard:
    """An output is trusted if its squared size exceeds its noise times `margin`.

    The last fields are offsets into scratch: a table of taps, the maps, and the strips' verdicts.
    """

    profile: FilterProfile
    margin: float
    vectors: int  # a constant: how many of a pixel's channels are measured at once
    verdict_words: int
    taps: int
    maps: Shape
    verdicts: int

    def verdict(self, scratch: Pointer, strip: int) -> StripVerdict:
        return StripVerdict((scratch + self.verdicts).cast(WORDS) + strip * self.verdict_words)


def verdict_words(outputs: Shape, lanes: int) -> int:
    return _HEADER + prod(outputs[:-1]) * ceil_div(outputs[-1], lanes)


@dataclass(frozen=True)
class StripVerdict:
    """On one strip's outputs. Each is trusted, doubtful, or empty: all that it reads is zero."""

    words: Pointer

    @property
    def trusts_any(self) -> object:
        return self.words[_TRUSTED] != 0

    @property
    def doubts_any(self) -> object:
        return self.words[_OTHERS] != 0

    def others(
        self, builder: Builder, outputs: Shape, lanes: int
    ) -> Iterator[tuple[Shape, object]]:
        """Loop over the outputs that are not trusted: their places, and whether doubtful."""
        entry = builder.variable(self.words + _HEADER)
        for row in builder.grid(outputs[:-1]):
            for first in builder.range(outputs[-1], step=lanes):
                word = entry.value[0]
                entry.value += 1
                for lane in builder.range(select(word == 0, 0, lanes)):
                    with builder.when(word & (1 << lane) * (1 + _EMPTY) != 0):
                        yield (*row, first + lane), word & (1 << lane) != 0


class StripGuard:
    """Measures the windows of each strip of a block as they are gathered, and then judges it."""

    def __init__(
        self,
        builder: Builder,
        guard: Guard,
        tables: Tables,
        scratch: Pointer,
        tiles: Tiles,
        transforms: Transforms,
    ) -> None:
        self._builder, self._guard, self._tables, self._scratch = builder, guard, tables, scratch
        self._tiles, self._transforms = tiles, transforms
        self._maps = tuple((scratch + offset).cast(tables.lower.dtype) for offset in guard.maps)
        self._whole = builder.variable(0)

    def begin(self, window: Shape) -> None:
        for pixels in self._maps[:2]:
            fill_with_zeros(self._builder, pixels, prod(window))
        self._whole.value = select((self._tables.trait(Trait.WHOLE) > 0).any(), 1, 0)

    def measure(self, window: ChannelRuns, first: int, channels: int) -> None:
        builder, tables = self._builder, self._tables
        pixels, pitch = prod(window.counts), window.strides[-1]
        with builder.when(self._whole.value != 0):
            self._whole.value = are_whole(builder, window.start, channels, pixels, pitch)
        sizes = tables.lower + first, tables.upper + first
        shape, vectors = (pixels, channels), self._guard.vectors
        _measure(builder, vectors, window.start, shape, pitch, sizes, self._maps[:2])

    def end(self, strip: Shape, window: Shape) -> None:
        builder, guard, tiles, forms = self._builder, self._guard, self._tiles, self._transforms
        dtype, axes = self._maps[0].dtype, []
        steps = [1 if tiles.stacked else axis.stride for axis in tiles.axes]
        outputs = tiles.outputs(strip).extents
        for i in range(-forms.rank, 0):
            bt, g, at = forms.inputs[i], forms.weights[i], forms.outputs[i]
            table = _gains(builder, bt.coefficients, g.coefficients, at.coefficients, dtype)
            tile = builder.pointer(table, dtype), bt.width, g.width, at.height
            axes.append(_StripAxis(*tile, window[i], steps[i], outputs[i]))
        verdict, rule = (
            guard.verdict(self._scratch, tiles.number(strip)),
            (guard.margin, self._whole.value),
        )
        taps = (self._scratch + guard.taps).cast(WORDS)
        _judge(builder, tuple(axes), self._tables, rule, self._maps, taps, verdict)


@routine
def _measure(
    builder: Builder,
    vectors: int,
    window: Pointer,
    shape: tuple[int, int],
    pitch: int,
    sizes: tuple[Pointer, Pointer],
    maps: tuple[Pointer, ...],
) -> None:
    """Add some channels to each pixel's size and energy. It reads up to a vector of pixels more."""
    (pixels, channels), lanes = shape, window.lanes
    integers = np.dtype(f"i{window.dtype.itemsize}")
    for first in builder.range(channels, step=vectors * lanes):
        starts = [first + j * lanes for j in range(vectors)]
        lower, upper = ([(table + c).load() for c in starts] for table in sizes)
        # One `and` takes the magnitude, and clears whatever follows the last channel.
        masks = [
            builder.zero(integers).where(
                Mask.first(builder.code, minimum(channels - c, lanes), lanes),
                np.iinfo(integers).max,
            )
            for c in starts
        ]
        place = builder.variable(window + first)
        for pixel in builder.range(pixels, step=lanes):
            rows: tuple[list[Vector], ...] = [], []
            for _ in range(lanes):
                bits = [
                    (place.value + j * lanes).load().as_bits_of(integers) for j in range(vectors)
                ]
                x = [v.as_bits_of(window.dtype) for v in map(and_, bits, masks)]
                scaled = list(map(mul, x, upper))
                rows[0].append(_dot(x, lower))
                rows[1].append(_dot(scaled, scaled))
                place.value += pitch
            for sums, row in zip(maps, rows, strict=True):
                (sums + pixel).store((sums + pixel).load() + lane_sums(row))


def _dot(first: list[Vector], second: list[Vector]) -> Vector:
    total = first[0] * second[0]
    for a, b in zip(first[1:], second[1:], strict=True):
        total = a.fma(b, total)
    return total


@routine
def _gains(
    builder: Builder, bt: Coefficients, g: Coefficients, at: Coefficients, dtype: np.dtype[Any]
) -> int:
    """The address of a table: how much of each input's energy becomes noise in each output."""
    inputs, weights, outputs = (np.square(matrix.rows) for matrix in (bt, g, at))
    gains = (outputs @ (weights.sum(axis=1, keepdims=True) * inputs)).T
    padded = np.pad(gains, ((0, 0), (0, -len(outputs) % builder.target.lanes(dtype))))
    return builder.constants(padded.astype(dtype)).address


@dataclass(frozen=True)
class _StripAxis:
    """Of a strip. The first four fields describe one tile."""

    gains: Pointer
    span: int
    taps: int
    tile: int
    window: int
    step: int
    outputs: int

    @property
    def pitch(self) -> int:
        return round_up(self.tile, self.gains.lanes)


@routine
def _judge(
    builder: Builder,
    axes: tuple[_StripAxis, ...],
    tables: Tables,
    rule: tuple[float, int],
    maps: tuple[Pointer, ...],
    offsets: Pointer,
    verdict: StripVerdict,
) -> None:
    """`rule` is the margin, and whether both operands are whole: their sums must be exact."""
    (sizes, energies, own_sizes, own_energies, spare), (*outer, last) = maps, axes
    lanes, strides = sizes.lanes, dense_strides([axis.window for axis in axes])
    steps = [axis.step * stride for axis, stride in zip(axes, strides, strict=True)]
    taps, reach = [axis.taps for axis in axes], dot([a.outputs - 1 for a in axes], steps) + 1
    fill_offsets(builder, offsets, tuple(taps), strides)
    _sum_rows(builder, own_sizes, reach, sizes, offsets, tables.taps, 1, prod(taps))
    _sum_rows(builder, own_energies, reach, energies, offsets, tables.squared_taps, 1, prod(taps))

    noise, free, rows = energies, (sizes, spare), 1
    for turn, (axis, stride) in enumerate(zip(outer, strides, strict=False)):
        for done, i in builder.grid((rows, axis.outputs)):
            target = free[turn % 2] + (done * axis.outputs + i) * stride
            inputs = noise + done * axis.span * stride
            _sum_rows(
                builder, target, stride, inputs, stride, axis.gains + i, axis.pitch, axis.span
            )
        noise, rows = free[turn % 2], rows * axis.outputs

    line, entry = free[len(outer) % 2], builder.variable(verdict.words + _HEADER)
    found = [builder.variable(0), builder.variable(0)]
    margin = builder.zero(sizes.dtype).like(rule[0])
    margin, source = margin.where(margin.like(rule[1]) > 0, np.inf), builder.variable(noise)
    floor, terms, finite = map(tables.trait, (Trait.FLOOR, Trait.TERMS, Trait.FINITE))
    for row in builder.grid([axis.outputs for axis in outer]):
        _spread_along_row(builder, last, source.value, line)
        source.value += last.window
        for first in builder.range(last.outputs, step=lanes):
            at = dot((*row, first), steps)
            lifted, energy = (_every(builder, m + at, last.step) for m in (own_sizes, own_energies))
            square = (size := lifted * (1 / LIFT)) * size
            trusted = (square > (line + first).load().fma(margin, floor)) & (
                square > energy * terms
            )
            empty = lifted.equals(0) & (finite > 0)
            real = Mask.first(builder.code, minimum(last.outputs - first, lanes), lanes)
            word = (real & ~trusted & ~empty).bits() + (real & empty).bits() * _EMPTY
            entry.value[0] = word
            entry.value += 1
            found[_TRUSTED].value |= (real & trusted).bits()
            found[_OTHERS].value |= word
    for field, bits in enumerate(found):
        verdict.words[field] = bits.value


def _spread_along_row(
    builder: Builder, axis: _StripAxis, energies: Pointer, noise: Pointer
) -> None:
    """A tile's last vector overruns into the next tile's place, which is written later."""
    for first in builder.range(axis.outputs, step=axis.tile):
        source = energies + first * axis.step
        for i in builder.range(axis.tile, step=noise.lanes):
            total = builder.variable(builder.zero(noise.dtype))
            for j in builder.range(axis.span):
                gains = (axis.gains + (j * axis.pitch + i)).load()
                total.value = (source + j).broadcast().fma(gains, total.value)
            (noise + (first + i)).store(total.value)


def _every(builder: Builder, start: Pointer, step: int) -> Vector:
    loaded = builder.variable(start.load())
    with builder.when(step != 1):
        loaded.value = start.load(stride=step)
    return loaded.value


@routine
def _sum_rows(
    builder: Builder,
    target: Pointer,
    length: int,
    source: Pointer,
    offsets: Offsets,
    weights: Pointer,
    pitch: int,
    count: int,
) -> None:
    """target[i] = Σ_d weights[d * pitch] * source[offsets[d] + i], with a table or a stride."""
    lanes = target.lanes
    for first in builder.range(length, step=UNROLL * lanes):
        totals = [builder.variable(builder.zero(target.dtype)) for _ in range(UNROLL)]
        for d in builder.range(count):
            row = source + (first + offset_at(offsets, d))
            weight = (weights + d * pitch).broadcast()
            for j, total in enumerate(totals):
                total.value = (row + j * lanes).load().fma(weight, total.value)
        (target + first).store_all([total.value for total in totals])
