"""The mean and the variance of each group of an image's channels, from one pass over it.

Each block of pixels sums its distances from a centre of its own, and their squares. The centre is
near the block's mean, so little cancels, and equal numbers give exactly 0. Blocks are then merged
into channels, and channels into groups.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from operator import add
from typing import NamedTuple

from faltung.jit.builder import Builder
from faltung.jit.integers import ceil_div, is_known, minimum, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.vectors import Vector
from faltung.kernels.census import Piece, Records, images_at, pixel_of, some_pixels
from faltung.problem.frozen import dataclass
from faltung.problem.nest import View

_AT_ONCE = 8  # pixels, which are added in pairs. The mean of so many equal numbers is exact
_RUN = 32  # parts that are merged apart


class Moments(NamedTuple):
    """Of so many numbers: the sum of their distances from a centre, and that of the squares."""

    centre: Vector
    distances: Vector
    squares: Vector
    terms: Vector


def _load(record: Pointer, pitch: int, count: int | None = None, stride: int = 1) -> Moments:
    return Moments(*((record + i * pitch).load(count, stride) for i in range(len(Moments._fields))))


def _store(record: Pointer, pitch: int, moments: Moments) -> None:
    for i, vector in enumerate(moments):
        (record + i * pitch).store(vector)


@dataclass(frozen=True)
class BlockMoments:
    """A census of one image, which it fetches so many pixels `ahead`."""

    records: Records
    images: tuple[View, ...]
    ahead: int

    def take(self, builder: Builder, worker: Worker, piece: Piece) -> None:
        zero, pitch, extents = (
            builder.zero(self.records.dtype),
            self.records.pitch,
            piece.box.extents,
        )
        (x,), pixels = (
            images_at(builder, worker, self.images, zero.dtype, piece),
            math.prod(extents),
        )
        record = self.records.at(builder, worker, piece.number) + piece.first
        samples = [pixel_of(x, unravel(i * pixels // _AT_ONCE, extents)) for i in range(_AT_ONCE)]
        for start, count in builder.vectors(piece.channels, zero.lanes):
            middle = _in_pairs([each.load(start, count) for each in samples]) * (1 / _AT_ONCE)
            _store(record + start, pitch, Moments(middle, zero, zero, zero.like(pixels)))
        for (lines,) in some_pixels(builder, [x], extents, _AT_ONCE):
            for start, count in builder.vectors(piece.channels, zero.lanes):
                centre, distances, squares = (record + (i * pitch + start) for i in range(3))
                for line in () if is_known(self.ahead, 0) else lines:
                    line.at(self.ahead, start).start.prefetch()
                middle = centre.load()
                more = [line.load(start, count) - middle for line in lines]
                squares.store(squares.load() + _in_pairs([each * each for each in more]))
                distances.store(distances.load() + _in_pairs(more))


def channel_moments_kernel(
    builder: Builder, worker: Worker, totals: Records, parts: Records, blocks: int
) -> None:
    """A record for each sample, from those of its blocks. A task is a vector of channels."""
    lanes, pitch = builder.target.lanes(parts.dtype), parts.pitch

    def block(first: Pointer, index: int) -> Moments:
        return _load(first + index * (parts.rows * pitch), pitch)

    for task in worker.tasks(builder):
        sample, vector = unravel(task, (0, ceil_div(pitch, lanes)))
        first = parts.at(builder, worker, sample * blocks) + vector * lanes
        total = _merged(builder, partial(block, first), blocks)
        _store(totals.at(builder, worker, sample) + vector * lanes, pitch, total)


def group_statistics_kernel(
    builder: Builder,
    worker: Worker,
    totals: Records,
    channels: int,
    groups: int,
    epsilon: float | None,
) -> None:
    """For each sample, its channels' means and then their 1 / √(variance + ε), or variances."""
    lanes, size = builder.target.lanes(totals.dtype), channels // groups

    def channel(first: Pointer, count: int | None, index: int) -> Moments:
        return _load(first + index, totals.pitch, count, size)

    for sample in worker.tasks(builder):
        y = worker.operand(builder, 1, totals.dtype) + sample * 2 * channels
        for group, count in builder.vectors(groups, lanes):
            first = totals.at(builder, worker, sample) + group * size
            centre, distances, squares, terms = _merged(
                builder, partial(channel, first, count), size
            )
            shift, square = distances / terms, squares / terms
            variance = square.where(square < math.inf, (square - shift * shift).at_least(0.0))
            factor = variance if epsilon is None else 1.0 / (variance + epsilon).sqrt()
            for index in builder.range(size):
                place = y + (group * size + index)
                place.store(centre + shift, count, size)
                (place + channels).store(factor, count, size)


def _merged(builder: Builder, part: Callable[[int], Moments], parts: int) -> Moments:
    """Around the mean of all the terms."""

    def around(centre: Vector) -> Moments:
        zero = centre.like(0.0)
        totals = [builder.variable(zero) for _ in range(3)]
        for first in builder.range(parts, step=_RUN):
            distances, squares, terms = run = [builder.variable(zero) for _ in totals]
            for index in builder.range(minimum(first + _RUN, parts), first):
                own = part(index)
                offset = own.centre - centre
                moved = offset.fma(own.terms, own.distances)
                distances.value += moved
                more = offset.fma(moved + own.distances, own.squares)
                squares.value += own.squares.where(own.squares < math.inf, more)
                terms.value += own.terms
            for total, each in zip(totals, run, strict=True):
                total.value += each.value
        return Moments(centre, *(total.value for total in totals))

    rough = around(part(0).centre)
    return around(rough.centre + rough.distances / rough.terms)


def _in_pairs(terms: list[Vector]) -> Vector:
    while len(terms) > 1:
        terms = list(map(add, terms[::2], terms[1::2]))
    return terms[0]
