"""A dense layer, a depthwise one and perhaps a 1 x 1 in one task, with their tensors in scratch.

    x ── head ──> window ── depthwise ──> band ── tail ──> y

A task is a block of the depthwise layer's pixels. For one slice of channels after another, the head
writes what these read into a window, where the strips find it while it is still in L1. A thread
that goes on with the next rows has kept each slice's halo, and any other computes it again.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import Const, ceil_div, is_known, maximum, minimum, select, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.vectors import Vector
from faltung.kernels.chain_strips import Filters, Slice, slide
from faltung.kernels.direct import DirectBlocks, DirectTask
from faltung.kernels.epilogue import Output
from faltung.kernels.operands import Operand, block_at
from faltung.kernels.reductions import Reduced
from faltung.kernels.sliding import Strip
from faltung.kernels.streams import Runs, Stream
from faltung.problem.dtypes import INT32
from faltung.problem.formula import COPY
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Axis, Box, Nest, Shape, Slot, View

KEPT = Const(-1)  # the slot of a view that lies in the thread's scratch
_SLOTS = len(Slot) - 1  # of each layer. The sums take the place of the tail's x


@dataclass(frozen=True)
class Link:
    """A dense layer, whose own scratch begins at this byte."""

    nest: Nest
    blocks: DirectBlocks
    scratch: int


@dataclass(frozen=True)
class Chain:
    """`nest` is the depthwise layer, with its groups as channels and the window as its x.

    The window has so many `rows` and `columns`, and its pitch is the width of a slice. `halos` is
    the distance from there to the first slice's halo, or 0 if none are kept. `sums` has an entry
    for each block: the sums of its results by channel, and after those their low parts.
    """

    head: Link
    nest: Nest
    tail: Link | None
    sums: View | None
    strip: Strip
    panel: int  # the width of the depthwise layer's
    block: Shape
    chunk: int
    rows: int
    columns: int
    halos: int
    lookahead: int  # how much of y to fetch for each row of a task

    @property
    def grid(self) -> Shape:
        """Samples, blocks of columns, chunks of channels, and last the rows."""
        samples, _, rows, columns = map(ceil_div, self.nest.pixels, self.block)
        return samples, columns, ceil_div(self.nest.outputs, self.chunk), rows


@dataclass(frozen=True)
class _LayerWorker(Worker):
    """As one layer of the chain sees it."""

    layer: int = 0

    def operand(self, builder: Builder, slot: int, dtype: np.dtype[Any]) -> Pointer:
        if is_known(slot, KEPT):
            return self.scratch(builder).cast(dtype)
        return super().operand(builder, self.layer * _SLOTS + slot, dtype)


def chain_kernel(builder: Builder, worker: Worker, chain: Chain) -> None:
    nest, grid, (height, width) = chain.nest, chain.grid, chain.nest.axes[2:]
    first_worker, own, last_worker = (_LayerWorker(worker.record, None, i) for i in range(3))
    head = _task(builder, first_worker, chain.head)
    tail = chain.tail and _task(builder, last_worker, chain.tail)
    window = Operand.bind(builder, own, nest.x, nest.dtype)
    line, pitch = window.axes[2:]
    halo = height.span(1, height.taps) - height.stride
    previous, prepared, staged = (builder.variable(-2) for _ in range(3))
    for task in worker.tasks(builder):
        sample, column, chunk, row = unravel(task, grid)
        box = block_at((sample, 0, row, column), chain.block, nest.pixels)
        top, bottom = _reach(height, box.start[2], box.extents[2])
        left, right = _reach(width, box.start[3], box.extents[3])
        follows: Any = (task == previous.value + 1) & (row > 0) & (chain.halos > 0)
        previous.value, known = task, select(follows, halo, 0)
        rows, columns = _real(height, top + known, bottom), _real(width, left, right)
        new = Box((sample, 0, rows[0], columns[0]), (1, 1, rows[1], columns[1]))
        corner = (0, 0, rows[0] - top, columns[0] - left)

        with builder.when(column != prepared.value):
            prepared.value = column
            _clear_sides(builder, window, (chain.rows, chain.columns), corner[3], columns[1])
            _fill_tables(head, chain.head, columns[1])
            if tail and chain.tail:
                _fill_tables(tail, chain.tail, box.extents[3])
        inputs = chain.head.nest.within(new)
        place = select(grid[3] == 1, task // grid[2], task)  # chunks of an image read the same
        with builder.when((rows[1] > 0) & (place != staged.value)):
            staged.value = place
            head.begin_block(inputs)
        writer, last = (last_worker, chain.tail.nest) if chain.tail else (own, nest)
        y = Operand.bind(builder, writer, last.y, last.dtype).at(pixel=box.start)
        following, _ = head.blocks.lookahead.streams(builder, first_worker, inputs, inputs.y)
        streams = following, Stream(y, Runs(chain.lookahead * box.extents[2]))

        first = chunk * chain.chunk
        slices = ceil_div(minimum(chain.chunk, nest.outputs - first), pitch)
        for index in builder.range(slices):
            channel = first + index * pitch
            count = minimum(pitch, nest.outputs - channel)
            with builder.when(rows[1] > 0):
                part = chain.head.nest.crop(0, channel, count, new)
                part = replace(part, y=chain.head.nest.y.moved(pixel=corner))
                head.convolve(part, [stream.part(index, slices) for stream in streams])
            kept = chain.halos + index * halo * line
            x = Slice(window, nest.within(box).axes[2], box.extents[3], known, kept)
            results = _run_depthwise(builder, own, chain, x, channel, count, box)
            with builder.when((chain.halos > 0) & (row + 1 < grid[3])):
                source = window.start + (bottom - top - halo) * line
                _copy_bytes(builder, source, window.start + kept, halo * line * source.itemsize)
            if chain.sums:
                entry = chain.sums.moved(0, channel, (sample, 0, row, column))
                sums = Operand.bind(builder, last_worker, entry, nest.dtype)
                _sum_pixels(builder, results, box.extents[2:], count, sums)
        if tail and chain.tail:
            # Empty streams let it share the routines of a layer that runs by itself.
            _run_tail(tail, chain.tail.nest, box, [replace(each, runs=Runs()) for each in streams])


def _run_depthwise(
    builder: Builder, worker: Worker, chain: Chain, x: Slice, channel: int, count: int, box: Box
) -> Operand:
    """Returns where it has written. A band holds only the task's own pixels."""
    nest = chain.nest
    part = nest.crop(0, channel, count, box)
    if chain.tail:
        part = replace(part, y=nest.y.moved(channel=channel))
    filters = Filters(Operand.bind(builder, worker, nest.w, nest.dtype), chain.panel, channel)
    output = Output.bind(builder, worker, part)
    slide(builder, chain.strip, nest.axes[3].dilation, x, filters, count, output)
    return output.y


def _run_tail(task: DirectTask, nest: Nest, box: Box, streams: list[Stream]) -> None:
    part = nest.crop(0, 0, nest.outputs, box)
    part = replace(part, x=part.x.moved(pixel=(0, 0, -box.start[2], -box.start[3])))
    task.begin_block(part)
    task.convolve(part, streams)


def _task(builder: Builder, worker: Worker, link: Link) -> DirectTask:
    return DirectTask(builder, worker, link.blocks, worker.scratch(builder) + link.scratch)


def _fill_tables(task: DirectTask, link: Link, columns: int) -> None:
    """Fewer rows use their first entries."""
    if not link.blocks.contiguous_steps:
        task.fill_step_table()
    task.fill_row_tables(link.nest.within(Box((0, 0, 0, 0), (*link.blocks.block[:3], columns))))


def _reach(axis: Axis, first: int, outputs: int) -> tuple[int, int]:
    """Where the inputs of some outputs begin and end, the padding included."""
    start = first * axis.stride - axis.before
    return start, start + axis.span(outputs, axis.taps)


def _real(axis: Axis, start: int, end: int) -> tuple[int, int]:
    """The first of these inputs that is no padding, and how many there are."""
    start = maximum(start, 0)
    return start, minimum(end, axis.size) - start


@routine
def _clear_sides(builder: Builder, window: Operand, shape: Shape, first: int, count: int) -> None:
    """All but the columns that the head writes."""
    for row in builder.range(shape[0]):
        line, pitch = window.at(pixel=(0, 0, row, 0)), window.axes[3]
        for start, end in ((0, first), (first + count, shape[1])):
            for place in builder.range(end * pitch, start * pitch, line.lanes):
                (line + place).store(builder.zero(line.dtype))


def _copy_bytes(builder: Builder, source: Pointer, target: Pointer, count: int) -> None:
    """Whole vectors of them."""
    source, target = source.cast(INT32), target.cast(INT32)
    for word in builder.range(count // INT32.itemsize, step=source.lanes):
        (target + word).store((source + word).load())


@routine
def _sum_pixels(builder: Builder, y: Operand, shape: Shape, channels: int, sums: Operand) -> None:
    """Their low parts go one step of the depth further on."""
    rows, columns = shape
    is_dense = y.axes[2] == columns * y.axes[3]
    extents = select(is_dense, 1, rows), select(is_dense, rows * columns, columns)
    reduced = Reduced("sum", extents, (), (1.0, 0.0), COPY, sums.axes[1], paired=True)
    for k, count in builder.vectors(channels, y.start.lanes):

        def term(pixel: Shape, k: int = k, count: int | None = count) -> Vector:
            return y.at(k, (0, 0, *pixel)).load(count)

        total = reduced.in_each_lane(builder, builder.zero(y.start.dtype), term)
        reduced.store(total, sums.at(k), count, 1)


def kept_view(like: View, offset: int, row: int, pitch: int) -> View:
    """Rows of pixels in scratch, with the elements of another view."""
    return replace(
        like, slot=KEPT, group=0, channel=Const(1), axes=(0, 0, row, pitch), offset=offset
    )
