"""Winograd's convolution, y = Aᵀ[(G w) ⊙ (Bᵀ x)] on each axis, in blocks that meet in cache.

A task is a block of tiles times a chunk of output channels. With e a point of the transform, t a
tile, and the input channels c cut into pieces:

    inputs   [piece][e][t][c]             scratch; kept for the block's next chunk
    weights  [panel][piece][e][c][k]      packed, or one piece at a time in scratch
    sums     [e][t][k]                    scratch
"""

from __future__ import annotations

from dataclasses import replace
from math import prod
from operator import mul

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import Const, ceil_div, maximum, minimum, select, unravel
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.kernels.census import Piece, Sequel
from faltung.kernels.copies import fill_with_zeros
from faltung.kernels.direct import DirectBlocks, sum_pixels
from faltung.kernels.epilogue import Output, store_block
from faltung.kernels.operands import Operand, bind_input, block_at
from faltung.kernels.streams import Lookahead, Stream
from faltung.kernels.tile import Product, Series, multiply
from faltung.kernels.transformed.guard import Guard, StripGuard, StripVerdict
from faltung.kernels.transformed.strips import (
    Planes,
    Tiles,
    along_lines,
    tile_grid,
    transform_tiles,
)
from faltung.kernels.transformed.transforms import ChannelRuns, transform
from faltung.kernels.transformed.weights import Panels, transform_weights
from faltung.kernels.window import InputRules
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Box, Nest, Shape, View, dense_strides, dot


@dataclass(frozen=True)
class TransformedBlocks:
    """`packed` is None for raw weights. The last five fields are offsets into scratch."""

    panels: Panels
    packed: View | None
    gaps: Shape
    block: Shape
    chunk: int
    slice: int
    input_plane: int
    sums_plane: int
    lookahead: Lookahead
    inputs: int
    sums: int
    weights: int
    buffers: tuple[int, int]

    def tiles(self, nest: Nest) -> Shape:
        return tile_grid(nest.pixels, self.panels.transforms.tile, self.gaps)

    def grid(self, nest: Nest) -> Shape:
        blocks = map(ceil_div, self.tiles(nest), self.block)
        return (nest.groups, *blocks, ceil_div(nest.outputs, self.chunk))


@dataclass(frozen=True)
class StripRepair:
    """The guard, and the direct summation of the outputs that it doubts."""

    guard: Guard
    direct: DirectBlocks


def winograd_kernel(
    builder: Builder,
    worker: Worker,
    nest: Nest,
    tiling: TransformedBlocks,
    repair: StripRepair | None,
    sequel: Sequel | None = None,
) -> None:
    """Integers are exact, and have no `repair`."""
    task, grid = _TransformedTask(builder, worker, nest, tiling, repair), tiling.grid(nest)
    transformed = builder.variable(-1)
    pixels = tuple(map(mul, tiling.block, tiling.panels.transforms.tile))
    for index in worker.tasks(builder):
        group, *position, chunk = unravel(index, grid)
        tiles, first = block_at(position, tiling.block, tiling.tiles(nest)), chunk * tiling.chunk
        channels = minimum(tiling.chunk, nest.outputs - first)
        with builder.when(index // grid[-1] != transformed.value):
            transformed.value = index // grid[-1]
            task.transform_inputs(group, tiles)
        block = nest.crop(group, 0, nest.outputs, tiles.times(tiling.panels.transforms.tile))
        streams = [
            s.part(chunk, grid[-1])
            for s in tiling.lookahead.streams(builder, worker, block, block.y)
        ]
        box = block_at(position, pixels, nest.pixels)
        piece = Piece(index // grid[-1], box, first, channels)
        streams += sequel.streams(builder, worker, piece, nest.dtype) if sequel else []
        with builder.when(task.trusts_any(prod(tiles.extents[:3]))):
            task.multiply(group, first, channels, prod(tiles.extents), streams)
        task.transform_outputs(group, first, channels, tiles)
        if sequel:
            sequel.census.take(builder, worker, piece)


@dataclass(frozen=True)
class _TransformedTask:
    builder: Builder
    worker: Worker
    nest: Nest
    tiling: TransformedBlocks
    repair: StripRepair | None

    def transform_inputs(self, group: int, tiles: Box) -> None:
        builder, nest, tiling, panels = self.builder, self.nest, self.tiling, self.tiling.panels
        piece, observer = panels.piece, None
        if self.repair:
            guard, scratch = self.repair.guard, self.worker.scratch(builder)
            tables = guard.profile.bind(builder, self.worker, nest.dtype, group)
            observer = StripGuard(
                builder, guard, tables, scratch, self._tiles(tiles), panels.transforms
            )
        transform_tiles(
            self.builder,
            bind_input(self.builder, self.worker, nest, nest.x.moved(group)),
            self._tiles(tiles),
            tiling.panels.transforms.inputs,
            (nest.inputs, tiling.slice),
            self._buffers(),
            Planes(lambda c: self._inputs(c // piece) + c % piece, tiling.input_plane, piece),
            observer,
        )

    def trusts_any(self, strips: int) -> object:
        if self.repair is None:
            return True
        count = self.builder.variable(0)
        for strip in self.builder.range(strips):
            count.value += select(self._verdict(self.repair, strip).trusts_any, 1, 0)
        return count.value > 0

    def multiply(
        self, group: int, first: int, channels: int, tiles: int, streams: list[Stream]
    ) -> None:
        builder, nest, tiling, panels = self.builder, self.nest, self.tiling, self.tiling.panels
        width, pieces = panels.tile.width, ceil_div(panels.depth(nest), panels.piece)
        profile = self.repair.guard.profile if self.repair else None
        # A piece of the inputs stays in cache for all panels.
        for piece in builder.range(pieces):
            for k in builder.range(channels, step=width):
                c = piece * panels.piece
                if tiling.packed:
                    view = tiling.packed.moved(group, first + k)
                    w = Operand.bind(builder, self.worker, view, nest.dtype).start
                    w += piece * panels.piece_size
                    # The next panel of this piece, else the next piece, else the next chunk.
                    panel = pieces * panels.piece_size
                    rewind = select(piece < pieces - 1, k // width * panel, 0)
                    following = w + select(k + width < channels, panel, panels.piece_size - rewind)
                else:
                    w = following = self._scratch(tiling.weights)
                    where = group, first + k, c
                    transform_weights(
                        builder,
                        self.worker,
                        nest,
                        panels,
                        where,
                        w,
                        self._buffers(),
                        profile,
                    )
                product = Product(
                    x=self._inputs(piece),
                    rows=panels.piece,
                    steps=Const(1),
                    height=tiles,
                    depth=minimum(panels.piece, panels.depth(nest) - c),
                    w=w,
                    sums=self._scratch(tiling.sums) + k,
                    pitch=tiling.chunk,
                    resume=piece,
                )
                points = prod(panels.transforms.points)
                series = Series(
                    points, tiling.input_plane, panels.plane, tiling.sums_plane, following
                )
                count = ceil_div(channels, width)
                call, calls = piece * count + k // width, count * pieces
                series = replace(series, streams=tuple(s.part(call, calls) for s in streams))
                multiply(builder, panels.tile, product, series, None)

    def transform_outputs(self, group: int, first: int, channels: int, box: Box) -> None:
        builder, nest, tiling, repair = self.builder, self.nest, self.tiling, self.repair
        transforms, tiles, across = tiling.panels.transforms, self._tiles(box), box.extents[3]
        size = (*transforms.tile[:3], across * transforms.tile[3])
        results = ChannelRuns.dense(self._buffers()[(transforms.rank - 1) % 2], size, tiling.slice)
        lifts = repair and repair.guard.profile.lifts(builder, self.worker, nest.dtype, group)
        for strip in builder.grid(box.extents[:3]):
            pixels, number = tiles.outputs(strip), tiles.number(strip)
            verdict = repair and self._verdict(repair, number)
            for k in builder.range(
                select(prod(pixels.extents) > 0, channels, 0), step=tiling.slice
            ):
                count = minimum(tiling.slice, channels - k)
                part = along_lines(nest.crop(group, first + k, count, pixels), tiling.gaps)
                with builder.when(verdict.trusts_any if verdict else True):
                    sums = self._scratch(tiling.sums) + (number * across * tiling.chunk + k)
                    self._transform_strip(sums, across, count)
                    if lifts:
                        shape = prod(size), count
                        lifts.apply(
                            builder, results.start, shape, tiling.slice, first + k, undo=True
                        )
                if repair and verdict:
                    with builder.when(verdict.doubts_any):
                        _mend(builder, self.worker, part, repair.direct, verdict, results)
                output = Output.bind(builder, self.worker, part)
                store_block(builder, results.start, results.strides, part.pixels, count, output)

    def _transform_strip(self, start: Pointer, across: int, channels: int) -> None:
        """From the sums into each buffer in turn, the last axis first."""
        tiling, buffers, transforms = self.tiling, self._buffers(), self.tiling.panels.transforms
        rank, last = transforms.rank, transforms.outputs[-1]
        planes = dense_strides(transforms.points, tiling.sums_plane)
        sums = ChannelRuns(start, (*transforms.points, across), (*planes, tiling.chunk))
        counts = (*transforms.points[:-1], across * last.height, 1)
        array = ChannelRuns.dense(buffers[0], counts, tiling.slice)
        rows = array.in_tiles(last.height, last.height, across)
        transform(self.builder, last, rank - 1, sums, rows, channels)
        for turn, axis in enumerate(reversed(range(rank - 1))):
            matrix = transforms.outputs[axis]
            result = ChannelRuns.dense(
                buffers[1 - turn % 2], array.after(matrix, axis), tiling.slice
            )
            transform(self.builder, matrix, axis, array, result, channels)
            array = result

    def _verdict(self, repair: StripRepair, strip: int) -> StripVerdict:
        return repair.guard.verdict(self.worker.scratch(self.builder), strip)

    def _tiles(self, box: Box) -> Tiles:
        nest, size = self.nest, self.tiling.panels.transforms.tile
        return Tiles(
            nest.axes, InputRules.of(nest), size, self.tiling.gaps, box, self.tiling.panels.stacked
        )

    def _scratch(self, offset: int) -> Pointer:
        return (self.worker.scratch(self.builder) + offset).cast(self.nest.dtype)

    def _buffers(self) -> list[Pointer]:
        return [self._scratch(offset) for offset in self.tiling.buffers]

    def _inputs(self, piece: int) -> Pointer:
        points = prod(self.tiling.panels.transforms.points)
        return self._scratch(self.tiling.inputs) + piece * points * self.tiling.input_plane


@routine
def _mend(
    builder: Builder,
    worker: Worker,
    part: Nest,
    direct: DirectBlocks,
    verdict: StripVerdict,
    results: ChannelRuns,
) -> None:
    """Replace the results of a strip that are not trusted: by zeros, or by direct sums."""
    rows, count = (worker.scratch(builder) + direct.scratch.x_rows).cast(WORDS), builder.variable(0)
    lows, highs = ([builder.variable(n) for n in ends] for ends in (part.pixels, (0, 0, 0, 0)))
    for pixel, doubtful in verdict.others(builder, part.pixels, results.start.lanes):
        with builder.when(doubtful):
            rows[count.value] = dot(pixel, direct.source.pixel_strides)
            count.value += 1
            for low, high, at in zip(lows, highs, pixel, strict=True):
                low.value, high.value = minimum(low.value, at), maximum(high.value, at + 1)
    with builder.when(count.value > 0):
        start = tuple(low.value for low in lows)
        around = Box(start, tuple(high.value - low for high, low in zip(highs, start, strict=True)))
        sum_pixels(builder, worker, part, direct, around, count.value)
    sums = builder.variable((worker.scratch(builder) + direct.scratch.sums).cast(part.dtype))
    for pixel, doubtful in verdict.others(builder, part.pixels, results.start.lanes):
        place = results.start + dot(pixel, results.strides)
        for summed in builder.branch(doubtful):
            if summed:
                for k in builder.range(part.outputs, step=place.lanes):
                    (place + k).store((sums.value + k).load())
                sums.value += direct.chunk
            else:
                fill_with_zeros(builder, place, part.outputs)
