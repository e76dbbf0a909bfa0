"""A layer with few outputs in a group, as a filter for each of them over planes of its inputs."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from operator import mul, sub
from typing import Any

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import ceil_div, minimum
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.kernels.copies import interleaved
from faltung.kernels.epilogue import Output
from faltung.kernels.filters.endings import Ending
from faltung.kernels.filters.sums import Form, Rows, Taps, Walk, sum_rows
from faltung.kernels.filters.windows import Cut, Line, Window, block_of, gather, parts_of
from faltung.kernels.operands import Operand
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Box, Nest, Shape, dense_strides, dot


@dataclass(frozen=True)
class RowBlocks:
    """`cuts` are of the groups and the pixel axes. `offsets` place the parts of scratch.

    Taps that lie a `period` apart on the last axis, or else all down a column, form runs.
    Where x or y has several channels `side_by_side`, a task has all groups. Sums go straight to
    y, unless they are `staged` at this distance between channels. x may be read `in_place`, where
    the taps meet no padding.
    """

    form: Form
    period: int | None
    cuts: tuple[Cut, ...]
    pitches: Shape
    plane: int
    mode: int
    side_by_side: tuple[int, int]
    staged: int | None
    in_place: bool
    offsets: Shape


def rows_kernel(builder: Builder, worker: Worker, nest: Nest, blocks: RowBlocks) -> None:
    places, start = ((worker.scratch(builder) + at).cast(nest.dtype) for at in blocks.offsets[3:])
    window = Window(
        start, blocks.pitches, places.cast(WORDS), 0.0, blocks.side_by_side[0], blocks.plane
    )
    planes = Operand(start, blocks.plane, (nest.inputs * blocks.plane, *blocks.pitches))
    lines = tuple(
        Line(axis.size, stride, 1, axis.before, axis.span(1, axis.taps) - 1, blocks.mode)
        for axis, stride in zip(nest.axes[1:], nest.x.axes[1:], strict=True)
    )

    def image(group: int, *pixel: int) -> Operand:
        """With the groups in place of the batch."""
        x = Operand.bind(builder, worker, nest.x.moved(group, 0, pixel), nest.dtype)
        return replace(x, axes=(nest.x.group, *x.axes[1:]))

    def gather_planes(block: Box) -> None:
        x = image(*block.start[:2], 0, 0, 0)
        for g, c in builder.grid((block.extents[0], nest.inputs) if window.planes == 1 else (1, 1)):
            there = replace(window, start=planes.at(c, (g, 0, 0, 0)))
            gather(builder, x.at(c, (g, 0, 0, 0)), lines, block.start[2:], block.extents[2:], there)

    for task in worker.tasks(builder):
        block = block_of(blocks.cuts, task)
        if not blocks.in_place:
            gather_planes(block)
            following = image(*block_of(blocks.cuts, task + 1).start)
            _sum_block(builder, worker, nest, blocks, block, planes, following)
            continue
        for part, unpadded in parts_of(builder, block, lines, blocks.form.columns * start.lanes):
            for in_place in builder.branch(unpadded):
                if not in_place:
                    gather_planes(part)
                corner = map(sub, part.start, (0, *(axis.before for axis in nest.axes)))
                _sum_block(
                    builder,
                    worker,
                    nest,
                    blocks,
                    part,
                    image(*corner) if in_place else planes,
                    None,
                )


def _sum_block(
    builder: Builder,
    worker: Worker,
    nest: Nest,
    blocks: RowBlocks,
    block: Box,
    inputs: Operand,
    following: Operand | None,
) -> None:
    table, weights, stage = (
        (worker.scratch(builder) + at).cast(nest.dtype) for at in blocks.offsets[:3]
    )
    (first, sample, plane, top, left), (groups, _, depths, rows, length) = (
        block.start,
        block.extents,
    )
    table, depth, runs = table.cast(WORDS), prod(nest.reduction), builder.variable(0)
    for g, k in builder.grid((groups, nest.outputs)):
        w = Operand.bind(builder, worker, nest.w.moved(first + g), nest.dtype).start + k
        own = weights + (g * nest.outputs + k) * depth
        runs.value = _list_taps(builder, nest, blocks, inputs, w, table, own)
    height = rows if blocks.staged is None else blocks.form.rows
    for z, number in builder.grid((depths, ceil_div(rows, height))):
        row = number * height
        band = Box(
            (sample, plane + z, top + row, left), (1, 1, minimum(height, rows - row), length)
        )
        for g, k in builder.grid((groups, nest.outputs)):
            channel, source = (
                g * nest.outputs + k,
                Rows(inputs.at(0, (g, z, row, 0)), inputs.axes[2]),
            )
            taps = Taps(table, weights + channel * depth, runs.value, 0)
            output = Output.bind(builder, worker, nest.crop(first + g, k, 1, band))
            # Channels that lie side by side each fetch their share of the rows.
            x_share, y_share = (channel % n * length for n in blocks.side_by_side)
            y, ahead = Rows(output.y.start, output.y.axes[2]), []
            if following:
                ahead.append(Rows(following.at(0, (0, z, row, 0)) + x_share, following.axes[2]))
            if blocks.staged is None:
                bias: Any = output.bias and output.bias.start.broadcast().first()
                ending, target = Ending(bias=bias, activation=nest.activation), y
            else:
                ending, target = Ending(), Rows(stage + channel * blocks.staged, source.pitch)
                ahead.append(Rows(y.start + y_share, y.pitch))
            walk = Walk(band.extents[2], length, blocks.staged is None, False, tuple(ahead))
            sum_rows(builder, blocks.form, taps, source, ending, target, walk, None)
        if blocks.staged is not None:
            _store_band(builder, worker, nest, blocks, first, groups, band, stage)


def _list_taps(
    builder: Builder,
    nest: Nest,
    blocks: RowBlocks,
    inputs: Operand,
    w: Pointer,
    table: Pointer,
    weights: Pointer,
) -> int:
    """One output's, from its panel. Returns the number of runs."""
    axis, period = (2, 1) if blocks.period is None else (3, blocks.period)
    steps = (inputs.channel, *map(mul, inputs.axes[1:], (a.dilation for a in nest.axes[1:])))
    strides = dense_strides((*nest.kernel[1:], nest.inputs), w.lanes)
    strides, starts = (strides[3], *strides[:3]), list(nest.reduction)
    starts[axis] = minimum(starts[axis], period)
    runs, weight = builder.variable(0), builder.variable(weights)
    for tap in builder.grid(starts):
        length = ceil_div(nest.reduction[axis] - tap[axis], period)
        table[2 * runs.value], table[2 * runs.value + 1] = dot(tap, steps), length
        runs.value += 1
        for i in builder.range(length):
            weight.value.store((w + (dot(tap, strides) + i * period * strides[axis])).broadcast())
            weight.value += 1
    return runs.value


def _store_band(
    builder: Builder,
    worker: Worker,
    nest: Nest,
    blocks: RowBlocks,
    first: int,
    groups: int,
    band: Box,
    stage: Pointer,
) -> None:
    together, (*_, rows, length) = blocks.side_by_side[1], band.extents
    for channel in builder.range(groups * nest.outputs, step=together):
        numbers = [channel + c for c in range(together)]
        parts = (nest.crop(first + n // nest.outputs, n % nest.outputs, 1, band) for n in numbers)
        outputs = tuple(Output.bind(builder, worker, part) for part in parts)
        distance: Any = blocks.staged
        sums = Rows(stage + channel * distance, blocks.pitches[1])
        _store_channels(builder, sums, distance, outputs, rows, length)


@routine
def _store_channels(
    builder: Builder, sums: Rows, distance: int, outputs: tuple[Output, ...], rows: int, length: int
) -> None:
    """Several of them lie side by side."""
    for row in builder.range(rows):
        lines = [output.moved((0, 0, row, 0)) for output in outputs]
        for column, count in builder.vectors(length, sums.start.lanes):
            pixel = (0, 0, 0, column)
            totals = [(sums.at(row, column) + c * distance).load() for c in range(len(lines))]
            if count is None and len(lines) > 1:
                results = [
                    line.finish_row(t, 0, pixel) for line, t in zip(lines, totals, strict=True)
                ]
                lines[0].y.at(0, pixel).store_all(interleaved(results))
                continue
            for line, total in zip(lines, totals, strict=True):
                line.store_row(total, 0, pixel, count)
