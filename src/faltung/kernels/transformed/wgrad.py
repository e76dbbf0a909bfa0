"""Winograd's weight gradient, dw = Gᵀ[Σ_t (A dy) ⊙ (Bᵀ x)] over the tiles t: the adjoint of his
convolution. With e a point of the transform, scratch holds:

    inputs     [slice of c][e][t][c]      for one block of tiles
    gradients  [panel][e][t][k]           likewise
    products   [panel][e][c][k]           summed over the task's blocks
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from faltung.jit.builder import Builder
from faltung.jit.integers import Const, ceil_div, minimum
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.kernels.operands import Operand
from faltung.kernels.patches import PatchShare
from faltung.kernels.streams import Lookahead
from faltung.kernels.tile import Product, Series, Tile, fill_offsets, multiply
from faltung.kernels.transformed.strips import (
    WEIGHT_SLICE,
    Planes,
    Tiles,
    Transforms,
    tile_grid,
    transform_outer_axes,
    transform_tiles,
)
from faltung.kernels.transformed.transforms import ChannelRuns, transform
from faltung.kernels.transformed.wgrad_guard import PatchGuard
from faltung.kernels.window import InputRules
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Axis, Shape, dense_strides


@dataclass(frozen=True)
class Transforming:
    """The planes are the distances between points. Later fields are offsets into scratch."""

    transforms: Transforms
    tile: Tile
    block: Shape
    gaps: Shape
    tiles_plane: int
    products_plane: int
    lookahead: Lookahead
    guard: PatchGuard
    rows: int
    inputs: int
    gradients: int
    products: int
    buffers: tuple[int, int]

    def sum_share(self, builder: Builder, worker: Worker, share: PatchShare) -> None:
        part, transforms, width = share.part, self.transforms, self.tile.width
        inputs, gradients, products, *buffers = (
            (share.scratch + offset).cast(part.dtype)
            for offset in (self.inputs, self.gradients, self.products, *self.buffers)
        )
        x, dy = (Operand.bind(builder, worker, view, part.dtype) for view in (part.x, part.w))
        points, rows = prod(transforms.points), (share.scratch + self.rows).cast(WORDS)
        panel = points * self.tiles_plane
        fill_offsets(builder, rows, (1, 1, ceil_div(part.inputs, width), width), (0, 0, panel, 1))

        def planes(start: Pointer) -> Planes:
            return Planes(lambda c: start + c // width * panel, self.tiles_plane, width)

        grid = tile_grid(part.pixels, transforms.tile, self.gaps)
        adjoints = tuple(matrix.transposed for matrix in transforms.outputs)
        x_observer, dy_observer = self.guard.observers(builder, share.sums)
        for earlier, box in share.blocks(builder, self.block, grid):
            tiles = Tiles(part.axes, InputRules.of(part), transforms.tile, self.gaps, box)
            slices, target = (part.inputs, width), planes(inputs)
            transform_tiles(
                builder, x, tiles, transforms.inputs, slices, buffers, target, x_observer
            )
            tiles = replace(
                tiles, axes=tuple(Axis(n, n) for n in part.pixels), reading=InputRules()
            )
            slices, target = (part.outputs, width), planes(gradients)
            transform_tiles(builder, dy, tiles, adjoints, slices, buffers, target, dy_observer)
            pixels = box.times(transforms.tile)
            outputs = part.w.moved(pixel=pixels.start)
            streams = self.lookahead.streams(builder, worker, part.within(pixels), outputs)
            panels = ceil_div(part.outputs, width)
            for index in builder.range(panels):
                w, sums = gradients + index * panel, products + index * points * self.products_plane
                depth, plane = prod(box.extents), self.tiles_plane
                product = Product(
                    inputs, rows, Const(width), part.inputs, depth, w, sums, width, earlier
                )
                ahead = tuple(stream.part(index, panels) for stream in streams)
                series = Series(points, plane, plane, self.products_plane, w + panel, ahead)
                multiply(builder, self.tile, product, series, None)
        self._transform_products(builder, share, products, buffers)

    def _transform_products(
        self, builder: Builder, share: PatchShare, products: Pointer, buffers: list[Pointer]
    ) -> None:
        part, points, width = share.part, self.transforms.points, self.tile.width
        adjoints = tuple(matrix.transposed for matrix in self.transforms.weights)
        rank, (by_channel, *by_tap) = len(points), share.strides
        for k in builder.range(part.outputs, step=width):
            outputs = minimum(width, part.outputs - k)
            panel = products + k // width * prod(points) * self.products_plane
            for c in builder.range(part.inputs, step=WEIGHT_SLICE):
                count = minimum(WEIGHT_SLICE, part.inputs - c)
                strides = (*dense_strides(points, self.products_plane), width)
                array = ChannelRuns(panel + c * width, (*points, count), strides)
                array = transform_outer_axes(builder, adjoints, array, buffers, width, outputs)
                place, counts = (
                    share.sums + (c * by_channel + k),
                    array.after(adjoints[-1], rank - 1),
                )
                result = ChannelRuns(place, counts, (*by_tap[-rank:], by_channel))
                transform(builder, adjoints[-1], rank - 1, array, result, outputs)
