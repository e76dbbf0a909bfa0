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
from typing import Any, NamedTuple

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.integers import ceil_div, minimum, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.vectors import Vector
from faltung.kernels.matrices import Matrices
from faltung.problem.frozen import dataclass

_AT_ONCE = 8  # pixels, which are added in pairs. The mean of so many equal numbers is exact
_RUN = 32  # parts that are merged apart


class Moments(NamedTuple):
    """Of some numbers: the sum of their distances from a centre, and that of the squares."""

    centre: Vector
    distances: Vector
    squares: Vector


@dataclass(frozen=True)
class Census:
    """An image's sizes. A record holds `Moments` for all channels, in three rows of the `pitch`."""

    dtype: np.dtype[Any]
    pixels: int
    channels: int
    height: int  # the pixels in a block
    pitch: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.pixels, self.height)

    def record(self, builder: Builder, worker: Worker, slot: int, index: int) -> Pointer:
        return worker.operand(builder, slot, self.dtype) + index * (3 * self.pitch)

    def load(self, record: Pointer, count: int | None = None, stride: int = 1) -> Moments:
        return Moments(*((record + i * self.pitch).load(count, stride) for i in range(3)))

    def store(self, record: Pointer, moments: Moments) -> None:
        for i, vector in enumerate(moments):
            (record + i * self.pitch).store(vector)


def block_moments_kernel(builder: Builder, worker: Worker, of: Census, image: Matrices) -> None:
    """A record for each block. The image has a row for each pixel."""
    zero = builder.zero(of.dtype)
    for task in worker.tasks(builder):
        sample, block = unravel(task, (0, of.blocks))
        record, top = of.record(builder, worker, 1, task), block * of.height
        x = image.bind(builder, worker, of.dtype, (sample,)).at(top, 0)
        rows = minimum(of.height, of.pixels - top)
        lines = [x.at(i * rows // _AT_ONCE, 0) for i in range(_AT_ONCE)]
        for start, count in builder.vectors(of.channels, zero.lanes):
            centre = _in_pairs([line.load(start, count) for line in lines]) * (1 / _AT_ONCE)
            of.store(record + start, Moments(centre, zero, zero))
        whole = rows // _AT_ONCE * _AT_ONCE
        for begin, end, step in (0, whole, _AT_ONCE), (whole, rows, 1):
            for first in builder.range(end, begin, step):
                lines = [x.at(first + i, 0) for i in range(step)]
                for start, count in builder.vectors(of.channels, zero.lanes):
                    centre, distances, squares = of.load(record + start)
                    for line in lines:
                        line.at(of.height, start).start.prefetch()
                    more = [line.load(start, count) - centre for line in lines]
                    squares += _in_pairs([each * each for each in more])
                    of.store(record + start, Moments(centre, distances + _in_pairs(more), squares))


def channel_moments_kernel(builder: Builder, worker: Worker, of: Census) -> None:
    """A record for each sample, from those of its blocks. A task is a vector of channels."""
    lanes = builder.target.lanes(of.dtype)

    def block(first: Pointer, index: int) -> tuple[Moments, int]:
        size = minimum(of.height, of.pixels - index * of.height)
        return of.load(first + index * (3 * of.pitch)), size

    for task in worker.tasks(builder):
        sample, vector = unravel(task, (0, ceil_div(of.channels, lanes)))
        first = of.record(builder, worker, 2, sample * of.blocks) + vector * lanes
        total = _merged(builder, partial(block, first), of.blocks, of.pixels)
        of.store(of.record(builder, worker, 1, sample) + vector * lanes, total)


def group_statistics_kernel(
    builder: Builder, worker: Worker, of: Census, groups: int, epsilon: float | None
) -> None:
    """For each sample, its channels' means and then their 1 / √(variance + ε), or variances."""
    lanes, size = builder.target.lanes(of.dtype), of.channels // groups

    def channel(first: Pointer, count: int | None, index: int) -> tuple[Moments, int]:
        return of.load(first + index, count, size), of.pixels

    for sample in worker.tasks(builder):
        y = worker.operand(builder, 1, of.dtype) + sample * 2 * of.channels
        for group, count in builder.vectors(groups, lanes):
            first, terms = of.record(builder, worker, 2, sample) + group * size, size * of.pixels
            centre, distances, squares = _merged(
                builder, partial(channel, first, count), size, terms
            )
            shift, square = distances / terms, squares / terms
            variance = square.where(square < math.inf, (square - shift * shift).at_least(0.0))
            factor = variance if epsilon is None else 1.0 / (variance + epsilon).sqrt()
            for index in builder.range(size):
                place = y + (group * size + index)
                place.store(centre + shift, count, size)
                (place + of.channels).store(factor, count, size)


def _merged(
    builder: Builder, part: Callable[[int], tuple[Moments, int]], parts: int, terms: int
) -> Moments:
    """Around the mean of all the terms. Each part comes with the number of its own."""

    def around(centre: Vector) -> Moments:
        zero = centre.like(0.0)
        totals = builder.variable(zero), builder.variable(zero)
        for first in builder.range(parts, step=_RUN):
            distances, squares = builder.variable(zero), builder.variable(zero)
            for index in builder.range(minimum(first + _RUN, parts), first):
                own, size = part(index)
                offset = own.centre - centre
                moved = offset.fma(size, own.distances)
                distances.value += moved
                more = offset.fma(moved + own.distances, own.squares)
                squares.value += own.squares.where(own.squares < math.inf, more)
            for total, run in zip(totals, (distances, squares), strict=True):
                total.value += run.value
        return Moments(centre, *(total.value for total in totals))

    rough = around(part(0)[0].centre)
    return around(rough.centre + rough.distances / terms)


def _in_pairs(terms: list[Vector]) -> Vector:
    while len(terms) > 1:
        terms = list(map(add, terms[::2], terms[1::2]))
    return terms[0]
