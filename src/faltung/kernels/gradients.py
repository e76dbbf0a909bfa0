"""What a backward pass needs beyond formulas and convolutions. Vectors lie along the channels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from math import inf
from operator import add
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.integers import ceil_div, maximum, minimum, unravel
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.jit.vectors import Vector
from faltung.kernels.census import Piece, Records, images_at, some_pixels
from faltung.kernels.formulas import evaluate_all
from faltung.kernels.stencil import PoolWindow, StencilSpan
from faltung.problem.formula import Formula
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape, View, dot

_AT_ONCE = 4  # pixels


@dataclass(frozen=True)
class BlockTally:
    """A census: the sums of g, and of g (x - centre).

    The `images` are x, the centre, and the operands of the formula that gives g. If it `stores` g,
    the place for that comes last.
    """

    formula: Formula
    stores: bool
    records: Records
    images: tuple[View, ...]
    ahead: int

    def take(self, builder: Builder, worker: Worker, piece: Piece) -> None:
        zero, pitch = builder.zero(self.records.dtype), self.records.pitch
        images = images_at(builder, worker, self.images, zero.dtype, piece)
        record = self.records.at(builder, worker, piece.number) + piece.first
        for start in builder.range(piece.channels, step=zero.lanes):
            for row in (0, pitch):
                (record + (row + start)).store(zero)
        for lines in some_pixels(builder, images, piece.box.extents, _AT_ONCE):
            step, written = max(map(len, lines)), lines.pop() if self.stores else []
            for start, count in builder.vectors(piece.channels, zero.lanes):
                x, centres, *operands = (
                    [line.load(start, count) for line in own] * (step // len(own)) for own in lines
                )
                g = evaluate_all(self.formula, list(zip(*operands, strict=True)), zero)
                for line, value in zip(written, g, strict=False):
                    line.store(value, start, count)
                products = [a * (b - c) for a, b, c in zip(g, x, centres, strict=True)]
                for place, terms in (record + start, g), (record + pitch + start, products):
                    place.store(place.load() + reduce(add, terms))


@dataclass(frozen=True)
class Blend:
    """y[a, i, b, c] = Σ weight[k] x[a, source[k], b, c], for k from start[i] to start[i + 1].

    The operands are the workspace, y, x, the starts, the sources and the weights. The `extents`
    are y's, and a task is a block of i and b.
    """

    dtype: np.dtype[Any]
    extents: Shape
    block: Shape
    y_strides: Shape
    x_strides: Shape

    @property
    def grid(self) -> Shape:
        return (self.extents[0], *map(ceil_div, self.extents[1:3], self.block))


def blend_kernel(builder: Builder, worker: Worker, of: Blend) -> None:
    y, x, weights = (worker.operand(builder, slot, of.dtype) for slot in (1, 2, 5))
    starts, sources = (worker.operand(builder, slot, WORDS) for slot in (3, 4))
    for task in worker.tasks(builder):
        a, *position = unravel(task, of.grid)
        rows, columns = (
            (minimum((at + 1) * size, extent), at * size)
            for at, size, extent in zip(position, of.block, of.extents[1:3], strict=True)
        )
        for i in builder.range(*rows):
            first, stop = starts[i], starts[i + 1]
            for b in builder.range(*columns):
                source, target = x + dot((a, 0, b), of.x_strides), y + dot((a, i, b), of.y_strides)
                for c, count in builder.vectors(of.extents[3], y.lanes):
                    total = builder.variable(builder.zero(of.dtype))
                    for k in builder.range(stop, first):
                        term = (source + c + sources[k] * of.x_strides[1]).load(count)
                        total.value = term.fma((weights + k).broadcast(), total.value)
                    (target + c).store(total.value, count)


@dataclass(frozen=True)
class Unpooling:
    """A max pool's gradient. The operands are the workspace, dx, x and dy.

    Each has its `strides` for the batch and the spatial axes. A task owns a `band` of dx on the
    first of those, and visits all windows that reach it.
    """

    dtype: np.dtype[Any]
    windows: tuple[PoolWindow, ...]
    outputs: Shape
    channels: int
    band: int
    strides: tuple[Shape, ...]

    @property
    def bands(self) -> int:
        return ceil_div(self.windows[0].size, self.band)


def unpooling_kernel(builder: Builder, worker: Worker, of: Unpooling) -> None:
    zero, (window, *later) = builder.zero(of.dtype), of.windows
    dx_strides, x_strides, dy_strides = (each[1:] for each in of.strides)
    for task in worker.tasks(builder):
        sample, band = unravel(task, (0, of.bands))
        dx, x, dy = (
            worker.operand(builder, slot, of.dtype) + sample * by[0]
            for slot, by in enumerate(of.strides, 1)
        )
        top, bottom = band * of.band, minimum((band + 1) * of.band, window.size)
        for row, *rest in builder.grid((bottom - top, *(each.size for each in later))):
            pixel = dx + dot((top + row, *rest), dx_strides)
            for c, count in builder.vectors(of.channels, zero.lanes):
                (pixel + c).store(zero, count)
        reach = (window.taps - 1) * window.dilation
        first = ceil_div(maximum(top + window.before - reach, 0), window.stride)
        stop = minimum((bottom - 1 + window.before) // window.stride + 1, of.outputs[0])
        for row, *rest in builder.grid((stop - first, *of.outputs[1:])):
            output = first + row, *rest
            spans = [w.locate(builder, at, 1) for w, at in zip(of.windows, output, strict=True)]
            for c, count in builder.vectors(of.channels, zero.lanes):
                chosen = _chosen(builder, spans, x + c, x_strides, count)
                gradient = (dy + (dot(output, dy_strides) + c)).load(count)
                for tap, place in _taps(builder, spans, zero):
                    with builder.when((place[0] >= top) & (place[0] < bottom)):
                        target = dx + (dot(place, dx_strides) + c)
                        share = zero.where(chosen.equals(tap), gradient)
                        target.store(target.load(count) + share, count)


def _chosen(
    builder: Builder, spans: Sequence[StencilSpan], x: Pointer, strides: Shape, count: int | None
) -> Vector:
    """The number of the first greatest tap, or of the last NaN, as in PyTorch."""
    zero = builder.zero(x.dtype)
    best, chosen = builder.variable(zero.like(-inf)), builder.variable(zero)
    for tap, place in _taps(builder, spans, zero):
        value = (x + dot(place, strides)).load(count)
        wins = (value > best.value) | value.is_nan()
        best.value, chosen.value = best.value.where(wins, value), chosen.value.where(wins, tap)
    return chosen.value


def _taps(
    builder: Builder, spans: Sequence[StencilSpan], zero: Vector
) -> Iterator[tuple[Vector, Shape]]:
    """Loop over a window: each tap's number, and its pixel."""
    number = builder.variable(zero)
    for steps in builder.grid([span.length for span in spans]):
        pairs = zip(spans, steps, strict=True)
        yield number.value, tuple(span.offset + i * span.step for span, i in pairs)
        number.value += 1.0
