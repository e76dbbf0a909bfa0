"""The first stage of sums over an image's pixels: a record for each block, by channel.

It may be a pass of its own. Or it is the *sequel* of the convolution that makes the image, whose
tasks then each take their own block while it is still in the core's cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.integers import ceil_div, is_known, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.kernels.matrices import Matrix
from faltung.kernels.operands import Operand, block_at, runs
from faltung.kernels.streams import Runs, Stream
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Box, Shape, View


class Piece(NamedTuple):
    """Some channels of a block."""

    number: int
    box: Box
    first: int
    channels: int


@dataclass(frozen=True)
class Records:
    """Each has so many `rows`, with a number for each channel."""

    slot: int
    dtype: np.dtype[Any]
    rows: int
    pitch: int

    def at(self, builder: Builder, worker: Worker, number: int) -> Pointer:
        return worker.operand(builder, self.slot, self.dtype) + number * (self.rows * self.pitch)


class Census(Protocol):
    def take(self, builder: Builder, worker: Worker, piece: Piece) -> None:
        """Fill its part of a record."""


@dataclass(frozen=True)
class Sequel:
    """A census after each task of a convolution, which meanwhile fetches its `others`."""

    census: Census
    others: tuple[View, ...]

    def streams(
        self, builder: Builder, worker: Worker, piece: Piece, dtype: np.dtype[Any]
    ) -> list[Stream]:
        """They are exact where a block is an interval of the pixels."""
        images, pixels = (
            images_at(builder, worker, self.others, dtype, piece),
            prod(piece.box.extents),
        )
        return [Stream(x.start, Runs(piece.channels, pixels, x.axes[3])) for x in images]


def census_kernel(
    builder: Builder, worker: Worker, census: Census, pixels: Shape, block: Shape, channels: int
) -> None:
    for task in worker.tasks(builder):
        box = block_at(unravel(task, tuple(map(ceil_div, pixels, block))), block, pixels)
        census.take(builder, worker, Piece(task, box, 0, channels))


def images_at(
    builder: Builder, worker: Worker, views: Sequence[View], dtype: np.dtype[Any], piece: Piece
) -> list[Operand]:
    moved = (view.moved(0, piece.first, piece.box.start) for view in views)
    return [Operand.bind(builder, worker, view, dtype) for view in moved]


def pixel_of(image: Operand, pixel: Shape) -> Matrix:
    return Matrix(image.at(pixel=pixel), image.axes[3], image.channel)


def some_pixels(
    builder: Builder, images: Sequence[Operand], extents: Shape, at_once: int
) -> Iterator[list[list[Matrix]]]:
    """Loop over a block, so many pixels at a time and then one by one. Each image has those pixels,
    or one that stands for all."""
    for first, length in runs(builder, extents, [image.axes for image in images]):
        starts, whole = [pixel_of(image, first) for image in images], length // at_once * at_once
        for begin, end, step in (0, whole, at_once), (whole, length, 1):
            for row in builder.range(end, begin, step):
                yield [
                    [start]
                    if is_known(start.row, 0)
                    else [start.at(row + i, 0) for i in range(step)]
                    for start in starts
                ]
