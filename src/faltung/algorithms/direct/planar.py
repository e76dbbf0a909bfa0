"""Schedules for layers with too few channels to fill a vector, which vectorise over space."""

from __future__ import annotations

from collections.abc import Hashable
from math import prod

from faltung.algorithms.base import Family, Request
from faltung.algorithms.costs import SCATTERED, Counts, Work, add, add_traffic
from faltung.algorithms.direct.blocking import LONGEST_SUM, TASK_MULTIPLICATIONS
from faltung.algorithms.direct.packed import PanelSchedule
from faltung.algorithms.shapes import CACHED_IMAGE, even_box, even_part
from faltung.jit.integers import ceil_div, round_up
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.kernels.operands import along_axis
from faltung.kernels.planar import PlanarBlocks, phase_count, planar_kernel, plane_extent
from faltung.kernels.tile import BUSY_SUMS, Tile, tiles_for
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape, dense_strides, dot
from faltung.problem.values import changed, lazy
from faltung.system.caches import lay_out, odd_lines

_MOST_TERMS, _FEWEST_PIXELS = 1 << 17, 256
_WIDEST_BLOCK = 512  # of an image; wider ones have too few rows to share a halo


def planar_tile(target: Target, lanes: int, outputs: int) -> Tile:
    """A row for each output, if two vectors then fit the registers, and as many more as do."""
    tiles = tiles_for(target, lanes)
    rows = even_part(min(outputs, lanes), tiles[-2].rows)
    if rows <= 2:  # a vector of pixels is dropped too soon to need a register of its own
        return Tile(rows, BUSY_SUMS // rows, lanes)
    return Tile(rows, max(tile.vectors for tile in tiles if tile.rows >= rows), lanes)


def planar_families(nest: Nest, request: Request) -> list[Family]:
    lanes, depth = request.target.lanes(nest.dtype), prod(nest.reduction)
    # Outputs that fill vectors gain only if they are stored by planes, and take little summing.
    by_planes = nest.y.channel != 1 and nest.y.axes[3] == 1 and depth <= LONGEST_SUM
    if not (nest.outputs < lanes or by_planes) or depth > _MOST_TERMS:
        return []
    product = planar_tile(request.target, lanes, nest.outputs)
    planes = nest.inputs * prod(map(phase_count, nest.axes))
    cached = request.target.l2_bytes // (4 * planes * nest.dtype.itemsize)

    def build(pixels: int) -> PlanarSchedule:
        short = TASK_MULTIPLICATIONS // (depth * nest.outputs)
        pixels = max(product.width, min(pixels, short, max(cached, _FEWEST_PIXELS)))
        halo = any(taps > 1 for taps in nest.kernel[:3])
        width = even_part(nest.pixels[3], min(pixels, _WIDEST_BLOCK) if halo else pixels)
        block = (1, *even_box(nest.pixels[1:3], pixels // width), width)
        return PlanarSchedule(nest, Tile(8, 1, lanes), product, block)

    floor = nest.multiplications / lanes / 2
    return [
        Family(
            "planar", build, {"pixels": (256, 1024, 4096, 16384)}, [(256,), (1024,), (4096,)], floor
        )
    ]


@dataclass(frozen=True)
class PlanarSchedule(PanelSchedule):
    product: Tile
    block: Shape

    @property
    def description(self) -> str:
        return f"planes of {prod(self.block)} pixels, {self.product.width} at once"

    @property
    def arithmetic(self) -> Hashable:
        return "planar"

    @property
    def scratch_bytes(self) -> int:
        return self._layout[1]

    def steps(self, slot: int, offset: int) -> list[Step]:
        nest, piece = self.nest, even_part(prod(self.nest.reduction), LONGEST_SUM)
        by_rows = changed(
            nest,
            w=self.reading_panels(slot, offset).w,
            y=along_axis(nest.y),
            residual=nest.residual and along_axis(nest.residual),
        )
        planes = PlanarBlocks(
            self.product,
            self.block,
            piece,
            self._extents,
            self._plane,
            self._pitch,
            self._lookahead,
            self._layout[0],
        )
        return [Step(planar_kernel, (by_rows, planes), prod(planes.grid(nest)), self.scratch_bytes)]

    def work(self, target: Target) -> Work:
        nest, tile, size = self.nest, self.product, self.nest.dtype.itemsize
        tasks = nest.groups * prod(map(ceil_div, nest.pixels, self.block))
        depth, tiles = prod(nest.reduction), ceil_div(nest.outputs, tile.rows)
        segments, pieces = (
            tasks * self._positions / tile.width * tiles,
            ceil_div(depth, LONGEST_SUM),
        )
        # Most loads straddle two lines, and take twice as long.
        cycles = max(tile.rows * tile.vectors, tile.rows + 1.6 * tile.vectors) / 2
        lines, rows = (
            tasks * self._plane_count * prod(self._extents[:3]),
            tasks * nest.outputs * prod(self.block[:3]),
        )
        counts: Counts = {
            "fma_cycle": segments * depth * cycles,
            "tile": segments * pieces,
            "product": tasks * (pieces * ceil_div(nest.outputs, tile.lanes) + self._plane_count),
            "task": tasks,
            "row": 3 * lines + rows,
        }
        x_step, y_step = nest.x.axes[3] * nest.axes[3].stride, nest.y.axes[3]
        for step, vectors in (
            (x_step, lines * ceil_div(self._extents[3], tile.lanes)),
            (y_step, rows * ceil_div(self.block[3], tile.lanes)),
        ):
            add(counts, "copy" if step == 1 else "gather", vectors)
            # A strided access brings a line for each number, which the next group may find cached.
            touched = tile.lanes * min(abs(step) * size, 64)
            add_traffic(
                counts, target, vectors * touched, vectors / tasks * tile.lanes * abs(step) * size
            )
            add(counts, "line", vectors * tile.lanes * (abs(step) * size >= 64))
        window = self._plane_count * self._plane * size  # each tile of outputs reads it again
        add_traffic(counts, target, SCATTERED * tasks * tiles * window, window)
        add_traffic(counts, target, tasks * tiles * self.scratch_bytes / 2, self.scratch_bytes)
        # In a large result, each run starts on a page that is far away.
        add(counts, "plane", 10 * tasks * nest.outputs * (self._lookahead > 0))
        return Work(tasks, counts)

    @lazy
    def _extents(self) -> Shape:
        return tuple(map(plane_extent, self.nest.axes, self.block))

    @property
    def _lookahead(self) -> int:
        """A block's pixels, where they are one run in each plane of a large image."""
        nest, pixels = self.nest, prod(self.block)
        size = nest.groups * nest.outputs * prod(nest.pixels) * nest.itemsize(nest.y)
        dense = dot([n - 1 for n in self.block], nest.y.axes) + 1 == pixels
        return pixels if dense and size > CACHED_IMAGE else 0

    @property
    def _positions(self) -> int:
        last = dot([n - 1 for n in self.block], dense_strides(self._extents))
        return round_up(last + 1, self.product.width)

    @property
    def _plane_count(self) -> int:
        return self.nest.inputs * prod(map(phase_count, self.nest.axes))

    @property
    def _plane(self) -> int:
        """With room for the last segment, which reads past the last row."""
        return odd_lines(prod(self._extents) + self.product.width, self.nest.dtype)

    @property
    def _pitch(self) -> int:
        return odd_lines(self._positions + self.tile.lanes, self.nest.dtype)

    @lazy
    def _layout(self) -> tuple[Shape, int]:
        nest, size = self.nest, self.nest.dtype.itemsize
        return lay_out(
            8 * prod(nest.reduction),
            size * min(nest.outputs, self.tile.lanes) * self._pitch,
            size * self._plane_count * self._plane,
        )
