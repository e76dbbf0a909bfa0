"""A filter, block by block: gather a window, run the passes in it, and store the result."""

from __future__ import annotations

from dataclasses import replace
from operator import add, sub
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.kernels.filters.endings import Ending
from faltung.kernels.filters.sums import WIDE, Doubts, Form, Rows, Taps, Walk, sum_rows
from faltung.kernels.filters.windows import (
    Cut,
    Line,
    Window,
    block_of,
    gather,
    parts_of,
    restore_padding,
)
from faltung.kernels.operands import Operand
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Box, Shape, Slot, View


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
    """Scratch holds the window and, so many bytes on, its `places`.

    A single sweep may have taps with which to read x `in_place`, where it meets no padding.
    """

    dtype: np.dtype[Any]
    x: View
    y: View
    cuts: tuple[Cut, ...]
    pitches: Shape
    places: int
    fill: float
    in_place: Listing | None


def filter_kernel(
    builder: Builder, worker: Worker, blocks: FilterBlocks, chains: tuple[Chain, ...]
) -> None:
    x = Operand.bind(builder, worker, blocks.x, blocks.dtype)
    (lines, first) = chains[0].lines, chains[0].sweeps[0]
    for task in worker.tasks(builder):
        block = block_of(blocks.cuts, task)
        if blocks.in_place is None:
            following = _moved(x, block_of(blocks.cuts, task + 1).start)
            _filter_block(builder, worker, blocks, chains, block, [following])
            continue
        for part, unpadded in parts_of(builder, block, lines, first.form.columns * x.start.lanes):
            for in_place in builder.branch(unpadded):
                if in_place:
                    source = _moved(x, tuple(map(sub, part.start, (line.before for line in lines))))
                    sweep = replace(first, taps=blocks.in_place)
                    _run_sweep(builder, worker, blocks, sweep, part, source, [])
                else:
                    _filter_block(builder, worker, blocks, chains, part, [])


def _moved(image: Operand, corner: Shape) -> Operand:
    return replace(image, start=image.at(0, corner))


def _filter_block(
    builder: Builder,
    worker: Worker,
    blocks: FilterBlocks,
    chains: tuple[Chain, ...],
    block: Box,
    ahead: list[Operand],
) -> None:
    scratch, last = worker.scratch(builder), chains[-1].sweeps[-1]
    source = Operand(scratch.cast(blocks.dtype), 0, blocks.pitches)
    window = Window(
        source.start, blocks.pitches, (scratch + blocks.places).cast(WORDS), blocks.fill
    )
    x, y = (Operand.bind(builder, worker, view, blocks.dtype) for view in (blocks.x, blocks.y))
    for chain in chains:
        gather(builder, x.start, chain.lines, block.start, block.extents, window)
        halo = tuple(line.halo for line in chain.lines)
        for sweep in chain.sweeps:
            if sweep.padded:
                extents = tuple(map(add, block.extents, halo))
                axes = zip(chain.lines, block.start, extents, sweep.padded, strict=True)
                insides = [line.inside(at, n) if pads else (0, n) for line, at, n, pads in axes]
                restore_padding(builder, window, extents, insides)
            _run_sweep(
                builder, worker, blocks, sweep, block, source, ahead if sweep is last else []
            )
            halo = sweep.halo
    if last.target is not None:
        for index in builder.grid(block.extents[:-1]):
            row, target = (each.at(0, (*index, 0)) for each in (source, _moved(y, block.start)))
            _scatter(builder, row, block.extents[-1], target, y.axes[-1])


def _run_sweep(
    builder: Builder,
    worker: Worker,
    blocks: FilterBlocks,
    sweep: Sweep,
    block: Box,
    inputs: Operand,
    ahead: list[Operand],
) -> None:
    taps, doubts = sweep.taps.bind(builder, worker, blocks.dtype), None
    if check := sweep.recheck:
        doubts = Doubts(check.form, check.taps.bind(builder, worker, WIDE), check.parts)
    if sweep.target is None:
        result = _moved(Operand.bind(builder, worker, blocks.y, blocks.dtype), block.start)
    else:
        result = replace(inputs, start=inputs.start + sweep.target)
    (*outer, length), along = map(add, block.extents, sweep.halo), sweep.along
    for index in builder.grid([1 if axis == along else n for axis, n in enumerate(outer)]):
        source, target, *fetched = (
            Rows(each.at(0, (*index, 0)), each.axes[along]) for each in (inputs, result, *ahead)
        )
        walk = Walk(outer[along], length, sweep.target is None, sweep.downwards, tuple(fetched))
        sum_rows(builder, sweep.form, taps, source, sweep.ending, target, walk, doubts)


@routine
def _scatter(builder: Builder, row: Pointer, length: int, target: Pointer, stride: int) -> None:
    for column, count in builder.vectors(length, row.lanes):
        (target + column * stride).store((row + column).load(), count, stride)
