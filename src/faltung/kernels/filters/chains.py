"""A filter, block by block: gather a window, run the passes in it, and store the result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from operator import add
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import select, unravel
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.jit.storage import Storage
from faltung.jit.vectors import Vector
from faltung.kernels.filters.sums import Form, Rows, Taps, sum_tile, tiles
from faltung.kernels.filters.windows import Line, Window, gather, restore_padding
from faltung.problem.nest import Shape, Slot, dot

# With the same low bits, and with squares that stay in the range of the conversion.
_SIGNED = {"uint16": "int16", "uint32": "int64", "uint64": "int64"}


@dataclass(frozen=True)
class Cut:
    """An axis of y in nearly equal pieces, none of them shorter than its `grain`."""

    outputs: int
    pieces: int
    grain: int

    def start(self, piece: int) -> int:
        whole = self.outputs // self.grain * piece // self.pieces * self.grain
        return select(piece == self.pieces, self.outputs, whole)


@dataclass(frozen=True)
class Ending:
    """What becomes of a sum, in this order. With `cast`, results are integers at every step."""

    divisor: float | None = None
    cast: Storage | None = None
    squares: bool = False
    adds: bool = False  # the earlier chains' total
    root: bool = False

    def applied(self, total: Vector, earlier: Pointer) -> Vector:
        def through(storage: Storage | None, vector: Vector) -> Vector:
            return (
                storage.decode(total.code, storage.encode(vector), total.dtype)
                if storage
                else vector
            )

        if self.divisor is not None:
            total /= self.divisor
        if not (self.squares or self.adds):
            return through(self.cast, total)
        signed = self.cast and replace(self.cast, name=_SIGNED.get(self.cast.name, self.cast.name))
        total = through(signed, total)
        if self.squares:
            total = through(signed, total * total)
        if self.adds:
            total = through(signed, total + earlier.load())
        return through(self.cast, total).sqrt() if self.root else total


@dataclass(frozen=True)
class Sweep:
    """One pass over a window, whose rows follow one another `along` an axis.

    `halo` is what later passes need around the block. The sums go so many elements on from the
    window, or with a `target` of None to y. On the axes that are `padded`, if any, the constant is
    first put back.
    """

    form: Form
    along: int
    halo: Shape
    target: int | None
    ending: Ending
    table: int
    weights: int
    runs: int
    pairs: int
    padded: tuple[bool, ...] | None


@dataclass(frozen=True)
class Chain:
    lines: tuple[Line, ...]
    sweeps: tuple[Sweep, ...]


@dataclass(frozen=True)
class Image:
    slot: int
    storage: Storage | None

    def bind(self, builder: Builder, worker: Worker, dtype: np.dtype[Any]) -> Pointer:
        return worker.operand(builder, self.slot, dtype).cast(dtype, self.storage)


@dataclass(frozen=True)
class FilterBlocks:
    """Scratch holds the window, the `totals` so many elements on, and from a byte on `places`."""

    dtype: np.dtype[Any]
    x: Image
    y: Image
    y_strides: Shape
    cuts: tuple[Cut, ...]
    pitches: Shape
    totals: int
    places: int
    fill: float


def filter_kernel(
    builder: Builder, worker: Worker, blocks: FilterBlocks, chains: tuple[Chain, ...]
) -> None:
    dtype, cuts, scratch = blocks.dtype, blocks.cuts, worker.scratch(builder)
    places = (scratch + blocks.places).cast(WORDS)
    window = Window(scratch.cast(dtype), blocks.pitches, places, blocks.fill)
    for task in worker.tasks(builder):
        position = unravel(task, [cut.pieces for cut in cuts])
        corner = tuple(map(Cut.start, cuts, position))
        block = tuple(
            cut.start(i + 1) - at for cut, i, at in zip(cuts, position, corner, strict=True)
        )
        x, y = (image.bind(builder, worker, dtype) for image in (blocks.x, blocks.y))
        y += dot(corner, blocks.y_strides)
        for chain in chains:
            gather(builder, x, chain.lines, corner, block, window)
            extents = tuple(map(add, block, (line.halo for line in chain.lines)))
            for sweep in chain.sweeps:
                if sweep.padded:
                    axes = zip(chain.lines, corner, extents, sweep.padded, strict=True)
                    insides = [line.inside(at, n) if pads else (0, n) for line, at, n, pads in axes]
                    restore_padding(builder, window, extents, insides)
                extents = tuple(map(add, block, sweep.halo))
                _run_sweep(builder, worker, blocks, sweep, extents, window.start, y)
        if chains[-1].sweeps[-1].target is not None:
            for index in builder.grid(block[:-1]):
                row = window.start + dot(index, blocks.pitches[:-1])
                target = y + dot(index, blocks.y_strides[:-1])
                _scatter(builder, row, block[-1], target, blocks.y_strides[-1])


def _run_sweep(
    builder: Builder,
    worker: Worker,
    blocks: FilterBlocks,
    sweep: Sweep,
    extents: Shape,
    window: Pointer,
    y: Pointer,
) -> None:
    table = worker.operand(builder, Slot.TABLE, WORDS) + sweep.table
    weights = worker.operand(builder, Slot.W, blocks.dtype) + sweep.weights
    taps, along = Taps(table, weights, sweep.runs, sweep.pairs), sweep.along
    target, strides = (
        (y, blocks.y_strides) if sweep.target is None else (window + sweep.target, blocks.pitches)
    )
    for index in builder.grid([1 if axis == along else n for axis, n in enumerate(extents[:-1])]):
        _sum_rows(
            builder,
            sweep.form,
            taps,
            Rows(window + dot(index, blocks.pitches[:-1]), blocks.pitches[along]),
            blocks.totals,
            sweep.ending,
            Rows(target + dot(index, strides[:-1]), strides[along]),
            (extents[along], extents[-1]),
            sweep.target is None,
        )


@routine
def _sum_rows(
    builder: Builder,
    form: Form,
    taps: Taps,
    source: Rows,
    totals: int,
    ending: Ending,
    target: Rows,
    shape: tuple[int, int],
    inside: bool,
) -> None:
    lanes = source.start.lanes
    for row, column in tiles(builder, form, lanes, shape, inside):
        corner = Rows(source.at(row, column), source.pitch)
        for i, sums in enumerate(sum_tile(builder, form, taps, corner)):
            earlier = corner.at(i, totals)
            results = [ending.applied(total, earlier + j * lanes) for j, total in enumerate(sums)]
            target.at(row + i, column).store_all(results)


@routine
def _scatter(builder: Builder, row: Pointer, length: int, target: Pointer, stride: int) -> None:
    for column, count in builder.vectors(length, row.lanes):
        (target + column * stride).store((row + column).load(), count, stride)
