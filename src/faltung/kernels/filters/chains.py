"""A filter, block by block: gather a window, run the passes in it, and store the result."""

from __future__ import annotations

from dataclasses import replace
from operator import add
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.kernels.filters.endings import Ending
from faltung.kernels.filters.sums import WIDE, Doubts, Form, Rows, Taps, Walk, sum_rows
from faltung.kernels.filters.windows import Cut, Line, Window, block_of, gather, restore_padding
from faltung.kernels.operands import Operand
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape, Slot, View, dot


@dataclass(frozen=True)
class Listing:
    """As `Taps`, at so many words into the operand that stands for the weights."""

    table: int
    weights: int
    runs: int
    pairs: int

    def bind(self, builder: Builder, worker: Worker, dtype: np.dtype[Any]) -> Taps:
        words = worker.operand(builder, Slot.W, WORDS)
        return Taps(words + self.table, (words + self.weights).cast(dtype), self.runs, self.pairs)


@dataclass(frozen=True)
class Recheck:
    """As `Doubts`."""

    form: Form
    taps: Listing
    parts: int


@dataclass(frozen=True)
class Sweep:
    """One pass over a window, whose rows follow one another `along` an axis.

    `halo` is what later passes need around the block. The sums go so many elements on from the
    window, or with a `target` of None to y. On the axes that are `padded`, if any, the constant is
    first put back.
    """

    form: Form
    taps: Listing
    recheck: Recheck | None
    along: int
    downwards: bool
    halo: Shape
    target: int | None
    ending: Ending
    padded: tuple[bool, ...] | None


@dataclass(frozen=True)
class Chain:
    lines: tuple[Line, ...]
    sweeps: tuple[Sweep, ...]


@dataclass(frozen=True)
class FilterBlocks:
    """Scratch holds the window and, so many bytes on, its `places`."""

    dtype: np.dtype[Any]
    x: View
    y: View
    cuts: tuple[Cut, ...]
    pitches: Shape
    places: int
    fill: float


def filter_kernel(
    builder: Builder, worker: Worker, blocks: FilterBlocks, chains: tuple[Chain, ...]
) -> None:
    dtype, scratch = blocks.dtype, worker.scratch(builder)
    places = (scratch + blocks.places).cast(WORDS)
    window = Window(scratch.cast(dtype), blocks.pitches, places, blocks.fill)
    for task in worker.tasks(builder):
        block, following = block_of(blocks.cuts, task), block_of(blocks.cuts, task + 1)
        x, y = (Operand.bind(builder, worker, view, dtype) for view in (blocks.x, blocks.y))
        y, ahead = (
            replace(y, start=y.at(0, block.start)),
            replace(x, start=x.at(0, following.start)),
        )
        for chain in chains:
            gather(builder, x.start, chain.lines, block.start, block.extents, window)
            extents = tuple(map(add, block.extents, (line.halo for line in chain.lines)))
            for sweep in chain.sweeps:
                if sweep.padded:
                    axes = zip(chain.lines, block.start, extents, sweep.padded, strict=True)
                    insides = [line.inside(at, n) if pads else (0, n) for line, at, n, pads in axes]
                    restore_padding(builder, window, extents, insides)
                extents = tuple(map(add, block.extents, sweep.halo))
                fetched = [ahead] if sweep is chains[-1].sweeps[-1] else []
                _run_sweep(builder, worker, blocks, sweep, extents, y, fetched)
        if chains[-1].sweeps[-1].target is not None:
            for index in builder.grid(block.extents[:-1]):
                row = window.start + dot(index, blocks.pitches[:-1])
                _scatter(builder, row, block.extents[-1], y.at(0, (*index, 0)), y.axes[-1])


def _run_sweep(
    builder: Builder,
    worker: Worker,
    blocks: FilterBlocks,
    sweep: Sweep,
    extents: Shape,
    y: Operand,
    ahead: list[Operand],
) -> None:
    taps, doubts = sweep.taps.bind(builder, worker, blocks.dtype), None
    if check := sweep.recheck:
        doubts = Doubts(check.form, check.taps.bind(builder, worker, WIDE), check.parts)
    window, along = (
        Operand(worker.scratch(builder).cast(blocks.dtype), 0, blocks.pitches),
        sweep.along,
    )
    result = y if sweep.target is None else replace(window, start=window.start + sweep.target)
    for index in builder.grid([1 if axis == along else n for axis, n in enumerate(extents[:-1])]):
        source, target, *fetched = (
            Rows(each.at(0, (*index, 0)), each.axes[along]) for each in (window, result, *ahead)
        )
        walk = Walk(
            extents[along], extents[-1], sweep.target is None, sweep.downwards, tuple(fetched)
        )
        sum_rows(builder, sweep.form, taps, source, sweep.ending, target, walk, doubts)


@routine
def _scatter(builder: Builder, row: Pointer, length: int, target: Pointer, stride: int) -> None:
    for column, count in builder.vectors(length, row.lanes):
        (target + column * stride).store((row + column).load(), count, stride)
