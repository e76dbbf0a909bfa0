"""Few outputs from many inputs: the lanes hold input channels, and are added up at the end.

    y[k, p] = Σ_lanes Σ_d x[p + steps[d], :] * w[k, d, :]

A vector of neighbouring pixels is finished at once.
"""

from __future__ import annotations

from math import prod

from faltung.jit.builder import Builder
from faltung.jit.integers import ceil_div, minimum, unravel
from faltung.jit.pointers import WORDS
from faltung.jit.runner import Worker
from faltung.jit.vectors import Vector
from faltung.kernels.copies import lane_sums
from faltung.kernels.epilogue import Output
from faltung.kernels.operands import Operand, block_at
from faltung.kernels.tile import Tile, accumulate, fill_offsets
from faltung.kernels.window import TileInput, first_input
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Box, Nest, Shape, dot
from faltung.system.caches import CACHE_LINE

_ROWS = 8  # as many as have a general register each
_AHEAD = 4096  # bytes; with so little arithmetic, the hardware's prefetcher falls behind


@dataclass(frozen=True)
class Dots:
    """Scratch starts with the table of steps, and has the window at `window` bytes."""

    block: Shape
    source: TileInput
    window: int

    def grid(self, nest: Nest) -> Shape:
        return tuple(map(ceil_div, nest.pixels, self.block))


def dots_kernel(builder: Builder, worker: Worker, nest: Nest, dots: Dots) -> None:
    """The weights are packed as [k][tap][c]."""
    scratch, source = worker.scratch(builder), dots.source
    steps, window = scratch.cast(WORDS), (scratch + dots.window).cast(nest.dtype)
    w, lanes = Operand.bind(builder, worker, nest.w, nest.dtype), window.lanes
    tile = Tile(min(_ROWS, lanes), 1, lanes, depthwise=True)
    summed, size = (*nest.kernel[1:], nest.inputs // lanes), nest.dtype.itemsize
    for task in worker.tasks(builder):
        fill_offsets(builder, steps, summed, (*source.step_strides[1:], lanes))
        box = block_at(unravel(task, dots.grid(nest)), dots.block, nest.pixels)
        part = nest.crop(0, 0, nest.outputs, box)
        if source.staging == "none":
            x = first_input(builder, worker, part)
        else:
            x, everything = window, Box((0, 0, 0, 0), nest.reduction)
            source.stage(builder, worker, part, everything, nest.inputs, window)
        output = Output.bind(builder, worker, part)
        for row in builder.grid(part.pixels[:3]):
            line, pitch = x + dot(row, source.pixel_strides[:3]), source.pixel_strides[3]
            for column, count in builder.vectors(part.pixels[3], lanes):
                places = [i if count is None else minimum(i, count - 1) for i in range(lanes)]
                starts = [line + (column + i) * pitch for i in places]
                if source.staging == "none":
                    for ahead in builder.range(lanes * nest.inputs, step=CACHE_LINE // size):
                        (starts[0] + (_AHEAD // size + ahead)).prefetch()
                for k in builder.range(nest.outputs):
                    totals: list[Vector] = []
                    for first in range(0, lanes, tile.rows):
                        rows = starts[first : first + tile.rows]
                        sums = accumulate(builder, tile, rows, steps, prod(summed), w.at(k))
                        totals += [total.value for total in sums]
                    output.store_row(lane_sums(totals), k, (*row, column), count)
