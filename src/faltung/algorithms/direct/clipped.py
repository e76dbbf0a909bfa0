"""Schedules for layers where many taps lie in the padding: wide dilations, and small maps."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from math import prod

from faltung.algorithms.accuracy import MOST_ADDITIONS
from faltung.algorithms.base import Family, Request
from faltung.algorithms.costs import Counts, Work, add, add_traffic, add_weights, copy_kind
from faltung.algorithms.direct.blocking import LONGEST_SUM, TASK_MULTIPLICATIONS
from faltung.algorithms.direct.packed import PanelSchedule
from faltung.algorithms.shapes import even_box, even_chunk, even_part, fma_cycles, thriftiest_tile
from faltung.jit.integers import ceil_div
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.jit.tracing import unbranched
from faltung.kernels.clipped import Clipping, clipped_kernel, reached
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Axis, Nest, Shape
from faltung.system.caches import lay_out, odd_lines

_MOST_USEFUL = 0.9  # the share of products that are not with padding
_FEWEST_INPUTS = 8
_MOST_COUNTED = 512  # taps, so that planning does not take longer with the kernel


def clipped_families(nest: Nest, request: Request) -> list[Family]:
    if not (nest.padded and nest.padding_mode == "zeros"):
        return []
    sums = prod(nest.kernel) * ceil_div(nest.inputs, LONGEST_SUM)
    if nest.inputs < _FEWEST_INPUTS or sums > MOST_ADDITIONS:
        return []
    if request.family not in (None, "clipped"):
        return []
    products = prod(unbranched(real_products, axis) for axis in nest.axes)
    if products > _MOST_USEFUL * prod(nest.pixels) * prod(nest.kernel):
        return []
    tile = thriftiest_tile(nest, request.target)

    def build(tiles: int, panels: int) -> ClippedSchedule | None:
        block = even_box(nest.pixels, tiles * tile.rows)
        chunk = even_chunk(nest.outputs, tile.width, tile.width * panels)
        short = prod(block) * chunk * prod(nest.reduction) <= TASK_MULTIPLICATIONS
        return ClippedSchedule(nest, tile, block, chunk) if short else None

    knobs = {"tiles": (10, 20, 40, 80), "panels": (1, 2, 4, 16)}
    return [Family("clipped", build, knobs, [(20, 4), (10, 16)], fma_cycles(nest, tile, products))]


@lru_cache(maxsize=1024)
def real_products(axis: Axis) -> int:
    """The pairs of an output and a tap that read the image. Of many taps, an estimate."""
    if not axis.padded:
        return axis.outputs * axis.taps
    taps = range(0, axis.taps, ceil_div(axis.taps, _MOST_COUNTED))
    return sum(reached(axis, tap)[1] for tap in taps) * axis.taps // len(taps)


@dataclass(frozen=True)
class ClippedSchedule(PanelSchedule):
    block: Shape
    chunk: int

    @property
    def description(self) -> str:
        return (
            f"{self.tile.rows}x{self.tile.width} tile, {prod(self.block)} pixels by "
            f"{self.chunk} channels, tap by tap within the image"
        )

    @property
    def arithmetic(self) -> Hashable:
        return "clipped"

    @property
    def scratch_bytes(self) -> int:
        return self._layout[1]

    def steps(self, slot: int, offset: int) -> list[Step]:
        clipping = Clipping(
            self.tile, self.block, self.chunk, self._piece, self._pitch, self._layout[0]
        )
        arguments = self.reading_panels(slot, offset), clipping
        return [Step(clipped_kernel, arguments, prod(clipping.grid(self.nest)), self.scratch_bytes)]

    def work(self, target: Target) -> Work:
        nest, tile, size = self.nest, self.tile, self.nest.dtype.itemsize
        grid = tuple(map(ceil_div, nest.pixels, self.block))
        blocks, chunks = nest.groups * prod(grid), ceil_div(nest.outputs, self.chunk)
        panels, pieces = ceil_div(nest.outputs, tile.width), ceil_div(nest.inputs, LONGEST_SUM)
        rows = nest.groups * prod(map(real_products, nest.axes))
        # The taps of all blocks that reach some pixel, each with a ragged last tile.
        visits = nest.groups * prod(
            min(n * a.taps, real_products(a) / side + (n > 1) * a.taps / 2 if n > 1 else a.taps)
            for a, n, side in zip(nest.axes, grid, self.block, strict=True)
        )
        height = max(1, round(rows / max(visits, 1)))
        counts: Counts = {
            "fma_cycle": rows / height * panels * nest.inputs * tile.cycles(height),
            "tile": (rows / tile.rows + visits) * panels * pieces,
            "product": visits * chunks * (pieces + 2),
            "row": visits * chunks * pieces * 3 * prod(self.block[:3]),
            "task": blocks * chunks,
        }
        copied = rows * chunks * ceil_div(nest.inputs, tile.lanes) if self._pitch else 0
        add(counts, copy_kind(nest.x.channel, 0), copied)
        results = nest.groups * prod(nest.pixels) * ceil_div(nest.outputs, tile.lanes)
        add(counts, copy_kind(nest.y.channel, nest.y.axes[3]), 2 * results)
        inputs = prod(self.block) * nest.inputs * size
        touched = prod(self.block) * (self._piece + self.chunk) * size
        add_weights(
            counts,
            target,
            visits * panels * tile.width * nest.inputs * size,
            self.packed_bytes + inputs,
        )
        add_traffic(counts, target, rows * chunks * nest.inputs * size, inputs * prod(nest.kernel))
        add_traffic(counts, target, rows * panels * nest.inputs * size, touched)
        return Work(blocks * chunks, counts, blocks, weight_bytes=self.packed_bytes // nest.groups)

    @property
    def _layout(self) -> tuple[Shape, int]:
        pixels, size = prod(self.block), self.nest.dtype.itemsize
        window, sums = pixels * (self._pitch or 0) * size, pixels * self.chunk * size
        return lay_out(window, sums, 8 * pixels, 8 * pixels)

    @property
    def _piece(self) -> int:
        return even_part(self.nest.inputs, LONGEST_SUM)

    @property
    def _pitch(self) -> int | None:
        nest = self.nest
        is_plain = nest.x.channel == 1 and not (nest.x.dtype or nest.terms or nest.changes_inputs)
        return None if is_plain else odd_lines(self._piece, nest.dtype)
