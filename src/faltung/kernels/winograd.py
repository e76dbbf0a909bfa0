"""Winograd's convolution, y = Aᵀ[(G w) ⊙ (Bᵀ x)] on each axis, in blocks that meet in cache.

A task is a block of tiles times a chunk of output channels. With e a point of the transform, t a
tile, and the input channels c cut into pieces:

    inputs   [piece][e][t][c]             scratch; kept for the block's next chunk
    weights  [panel][piece][e][c][k]      packed, or one piece at a time in scratch
    sums     [e][t][k]                    scratch
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

from faltung.jit.builder import Builder
from faltung.jit.integers import Const, ceil_div, maximum, minimum, select, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.kernels.direct import Blocks, convolve_alone
from faltung.kernels.epilogue import Output, store_block
from faltung.kernels.operands import Operand, bind_input, block_at
from faltung.kernels.streams import Lookahead, Stream
from faltung.kernels.strips import (
    Planes,
    Tiles,
    along_lines,
    tile_grid,
    transform_tiles,
)
from faltung.kernels.tile import Product, Series, multiply
from faltung.kernels.transforms import Array, transform
from faltung.kernels.window import Reading
from faltung.kernels.winograd_weights import Panels, transform_weights
from faltung.problem.nest import Box, Nest, Shape, View, dense_strides, dot


@dataclass(frozen=True)
class Tiling:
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


def winograd_kernel(
    builder: Builder, worker: Worker, nest: Nest, tiling: Tiling, repair: Blocks
) -> None:
    """`repair` sums a strip directly where a NaN or Inf has spread through the transforms."""
    task, grid = _Task(builder, worker, nest, tiling, repair), tiling.grid(nest)
    transformed = builder.variable(-1)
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
        task.multiply(group, first, channels, prod(tiles.extents), streams)
        task.transform_outputs(group, first, channels, tiles)


@dataclass(frozen=True)
class _Task:
    builder: Builder
    worker: Worker
    nest: Nest
    tiling: Tiling
    repair: Blocks

    def transform_inputs(self, group: int, tiles: Box) -> None:
        nest, tiling, piece = self.nest, self.tiling, self.tiling.panels.piece
        transform_tiles(
            self.builder,
            bind_input(self.builder, self.worker, nest, nest.x.moved(group)),
            self._tiles(tiles),
            tiling.panels.transforms.inputs,
            (nest.inputs, tiling.slice),
            self._buffers(),
            Planes(lambda c: self._inputs(c // piece) + c % piece, tiling.input_plane, piece),
        )

    def multiply(
        self, group: int, first: int, channels: int, tiles: int, streams: list[Stream]
    ) -> None:
        builder, nest, tiling, panels = self.builder, self.nest, self.tiling, self.tiling.panels
        width, pieces = panels.tile.width, ceil_div(panels.depth(nest), panels.piece)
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
                    transform_weights(builder, self.worker, nest, panels, where, w, self._buffers())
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

    def transform_outputs(self, group: int, first: int, channels: int, tiles: Box) -> None:
        builder, nest, tiling, buffers = self.builder, self.nest, self.tiling, self._buffers()
        transforms, across = tiling.panels.transforms, tiles.extents[3]
        rank, last = transforms.rank, transforms.outputs[-1]
        planes = dense_strides(transforms.points, tiling.sums_plane)
        size = (*transforms.tile[:3], across * last.height)
        for strip in builder.grid(tiles.extents[:3]):
            corner = self._tiles(tiles).corner(strip)
            left = (maximum(end - start, 0) for end, start in zip(nest.pixels, corner, strict=True))
            box = Box(corner, tuple(map(minimum, size, map(ceil_div, left, tiling.gaps))))
            first_tile = dot((*strip, 0), dense_strides(tiles.extents))
            for k in builder.range(channels, step=tiling.slice):
                count = minimum(tiling.slice, channels - k)
                place = self._scratch(tiling.sums) + (first_tile * tiling.chunk + k)
                sums = Array(place, (*transforms.points, across), (*planes, tiling.chunk))
                array = Array.dense(buffers[0], (*transforms.points[:-1], size[3], 1), tiling.slice)
                rows = array.in_tiles(last.height, last.height, across)
                spoilt = transform(builder, last, rank - 1, sums, rows, count, rank == 1)
                for turn, axis in enumerate(reversed(range(rank - 1))):
                    matrix = transforms.outputs[axis]
                    result = Array.dense(
                        buffers[1 - turn % 2], array.after(matrix, axis), tiling.slice
                    )
                    spoilt = transform(builder, matrix, axis, array, result, count, axis == 0)
                    array = result
                part = along_lines(nest.crop(group, first + k, count, box), tiling.gaps)
                with builder.when(prod(box.extents) > 0):  # some lines are a tile shorter
                    self._store(part, array, size, spoilt)

    def _tiles(self, box: Box) -> Tiles:
        nest, size = self.nest, self.tiling.panels.transforms.tile
        return Tiles(
            nest.axes, Reading.of(nest), size, self.tiling.gaps, box, self.tiling.panels.stacked
        )

    def _store(self, part: Nest, results: Array, size: Shape, spoilt: int) -> None:
        builder = self.builder
        for finite in builder.branch(self.nest.quantized or spoilt == 0):
            if finite:
                output = Output.bind(builder, self.worker, part)
                strides = dense_strides(size, self.tiling.slice)
                store_block(builder, results.start, strides, part.pixels, part.outputs, output)
            else:
                convolve_alone(builder, self.worker, part, self.repair)

    def _scratch(self, offset: int) -> Pointer:
        return (self.worker.scratch(self.builder) + offset).cast(self.nest.dtype)

    def _buffers(self) -> list[Pointer]:
        return [self._scratch(offset) for offset in self.tiling.buffers]

    def _inputs(self, piece: int) -> Pointer:
        points = prod(self.tiling.panels.transforms.points)
        return self._scratch(self.tiling.inputs) + piece * points * self.tiling.input_plane
