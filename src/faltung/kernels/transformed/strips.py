"""Winograd's transforms of images, a strip (one row of tiles) and a slice of channels at a time.

So much stays in L1 while it passes through one axis after another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from operator import add, mul
from typing import Protocol

from faltung.jit.builder import Builder
from faltung.jit.integers import Const, ceil_div, maximum, minimum, unravel
from faltung.jit.pointers import Pointer
from faltung.kernels.operands import Operand
from faltung.kernels.transformed.transforms import ChannelRuns, Matrix, transform
from faltung.kernels.window import InputRules, Span, gather_window
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Axis, Box, Nest, Shape, View, dense_strides, dot
from faltung.problem.values import lazy

WEIGHT_SLICE = 16  # input channels whose weights are transformed at once


@dataclass(frozen=True)
class Transforms:
    """Bᵀ, G and Aᵀ of each of the last pixel axes. The axes before them have a single tap."""

    inputs: tuple[Matrix, ...]
    weights: tuple[Matrix, ...]
    outputs: tuple[Matrix, ...]

    @property
    def rank(self) -> int:
        return len(self.inputs)

    @lazy
    def name(self) -> str:
        outputs, taps = self.tile[-self.rank :], (matrix.width for matrix in self.weights)
        return f"F({'x'.join(map(str, outputs))},{'x'.join(map(str, taps))})"

    @lazy
    def points(self) -> Shape:
        return tuple(matrix.height for matrix in self.inputs)

    @lazy
    def tile(self) -> Shape:
        """Outputs a tile, on all four axes."""
        return (1,) * (4 - self.rank) + tuple(matrix.height for matrix in self.outputs)


@dataclass(frozen=True)
class Tiles:
    """A box of tiles, each of `size` outputs along these axes, which lie `gaps` apart.

    A dilated convolution is dense on the outputs that are a whole number of gaps apart. Each such
    line counts as a sample of its own, so the first axis of the box is the batch times the gaps.
    With `stacked`, the phases of the strides count as further channels of a dense convolution.
    """

    axes: tuple[Axis, ...]
    reading: InputRules
    size: Shape
    gaps: Shape
    box: Box
    stacked: bool = False

    def corner(self, strip: Shape) -> Shape:
        """A strip's first output pixel."""
        sample, *tile = map(add, self.box.start, (*strip, 0))
        sample, *lines = unravel(sample, self.gaps)
        steps = zip(lines, tile, self.size[1:], self.gaps[1:], strict=True)
        return (sample, *(line + index * outputs * gap for line, index, outputs, gap in steps))

    def number(self, strip: Shape) -> int:
        return dot(strip, dense_strides(self.box.extents[:3]))

    def outputs(self, strip: Shape) -> Box:
        """Those of a strip that are inside the image. On some lines there are none."""
        corner, size = self.corner(strip), (*self.size[:3], self.box.extents[3] * self.size[3])
        left = (maximum(a.outputs - start, 0) for a, start in zip(self.axes, corner, strict=True))
        return Box(corner, tuple(map(minimum, size, map(ceil_div, left, self.gaps))))


DENSE = (Const(1),) * 4


def gaps_of(nest: Nest) -> Shape:
    gaps = tuple(axis.dilation for axis in nest.axes)
    return DENSE if gaps == DENSE else gaps


def is_dense(gaps: Shape) -> bool:
    return all(type(gap) is Const for gap in gaps)


def tile_grid(pixels: Shape, size: Shape, gaps: Shape) -> Shape:
    spans = map(mul, size[1:], gaps[1:])
    return (pixels[0] * prod(gaps), *map(ceil_div, pixels[1:], spans))


def along_lines(nest: Nest, gaps: Shape) -> Nest:
    """The same nest for outputs that lie `gaps` apart. Their number is not changed."""
    if is_dense(gaps):
        return nest

    def spread(view: View) -> View:
        return replace(view, axes=tuple(map(mul, view.axes, gaps)))

    axes = tuple(replace(a, stride=a.stride * gap) for a, gap in zip(nest.axes, gaps, strict=True))
    return replace(
        nest, axes=axes, y=spread(nest.y), residual=nest.residual and spread(nest.residual)
    )


@dataclass(frozen=True)
class Planes:
    """Channel c of tile t at point e is at `channel(c) + e * plane + t * pitch`."""

    channel: Callable[[int], Pointer]
    plane: int
    pitch: int


def strip_extents(matrices: tuple[Matrix, ...], distance: int, tiles: int) -> Shape:
    """Of the window that a strip reads, on the transformed axes."""
    return (
        *(matrix.width for matrix in matrices[:-1]),
        (tiles - 1) * distance + matrices[-1].width,
    )


class Observer(Protocol):
    """It is shown each strip's window, a slice of the channels at a time."""

    def begin(self, window: Shape) -> None: ...

    def measure(self, window: ChannelRuns, first: int, channels: int) -> None: ...

    def end(self, strip: Shape, window: Shape) -> None: ...


def transform_tiles(
    builder: Builder,
    image: Operand,
    tiles: Tiles,
    matrices: tuple[Matrix, ...],
    slices: tuple[int, int],
    buffers: list[Pointer],
    target: Planes,
    observer: Observer | None = None,
) -> None:
    """`slices` is how many channels there are, and how many elements are made at once."""
    last, across, width = matrices[-1], tiles.box.extents[3], slices[1]
    rank, points = len(matrices), tuple(matrix.height for matrix in matrices)
    distance = tiles.size[3] * (1 if tiles.stacked else tiles.axes[3].stride)
    counts = strip_extents(matrices, distance, across)
    gather = _gather_phases if tiles.stacked else _gather_slices
    for strip in builder.grid(tiles.box.extents[:3]):
        whole, corner = (1,) * (4 - rank) + counts, tiles.corner(strip)
        spans = tuple(
            Span(start * axis.stride - axis.before, count, gap, axis.size)
            for start, axis, count, gap in zip(corner, tiles.axes, whole, tiles.gaps, strict=True)
        )
        first_tile = tiles.number(strip) * across
        if observer:
            observer.begin(counts)
        for pitch, first, count in gather(builder, image, tiles, spans, slices, buffers[0]):
            array = ChannelRuns.dense(buffers[0], (*counts, 1), pitch)
            if observer:
                observer.measure(array, first, count)
            array = transform_outer_axes(builder, matrices, array, buffers, width, count)
            place = target.channel(first) + first_tile * target.pitch
            result = ChannelRuns(
                place, (*points, across), (*dense_strides(points, target.plane), target.pitch)
            )
            transform(
                builder, last, rank - 1, array.in_tiles(last.width, distance, across), result, count
            )
        if observer:
            observer.end(strip, counts)


def _gather_slices(
    builder: Builder,
    image: Operand,
    tiles: Tiles,
    spans: tuple[Span, ...],
    slices: tuple[int, int],
    window: Pointer,
) -> Iterator[tuple[int, int, int]]:
    """Loop over a strip's channels: the window's pitch, its first element, and their number."""
    (channels, width), fold = slices, window.itemsize // image.start.dtype.itemsize
    strides = dense_strides([span.count for span in spans], width)
    for c in builder.range(channels, step=width * fold):
        count, source = minimum(width * fold, channels - c), image.from_channel(c)
        gather_window(builder, source, spans, count, tiles.reading, window, strides)
        yield width, c // fold, ceil_div(count, fold)


def _gather_phases(
    builder: Builder,
    image: Operand,
    tiles: Tiles,
    spans: tuple[Span, ...],
    slices: tuple[int, int],
    window: Pointer,
) -> Iterator[tuple[int, int, int]]:
    """The same for stacked phases. Those of the last axis are neighbours in a dense window."""
    channels, steps = slices[0], [axis.stride for axis in tiles.axes]
    pitch = ceil_div(channels, window.itemsize // image.start.dtype.itemsize)
    row, run = replace(spans[3], count=spans[3].count * steps[3]), pitch * steps[3]
    strides = dense_strides([span.count for span in (*spans[:3], row)], pitch)
    for phase in builder.grid(steps[1:3]):
        outer = [
            replace(span, origin=span.origin + first, step=step)
            for span, first, step in zip(spans[1:3], phase, steps[1:3], strict=True)
        ]
        gather_window(
            builder, image, (spans[0], *outer, row), channels, tiles.reading, window, strides
        )
        yield run, dot(phase, dense_strides(steps[1:3], run)), run


def transform_outer_axes(
    builder: Builder,
    matrices: tuple[Matrix, ...],
    array: ChannelRuns,
    buffers: list[Pointer],
    pitch: int,
    channels: int,
) -> ChannelRuns:
    """All axes but the last, back and forth between two buffers. The second is written first."""
    for axis, matrix in enumerate(matrices[:-1]):
        result = ChannelRuns.dense(buffers[1 - axis % 2], array.after(matrix, axis), pitch)
        transform(builder, matrix, axis, array, result, channels)
        array = result
    return array
