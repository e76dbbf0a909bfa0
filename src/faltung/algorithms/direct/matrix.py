"""The direct kernel on the matrix unit: bytes, bfloat16, and float32 as two bfloat16."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import KW_ONLY
from math import prod

from faltung.algorithms.arithmetic import family_name
from faltung.algorithms.base import Family, Request
from faltung.algorithms.costs import Counts, Work, add, add_traffic, add_weights, matrix_cycles
from faltung.algorithms.direct.blocking import (
    LONGEST_SUM,
    TASK_MULTIPLICATIONS,
    DirectSchedule,
    frugal_schedule,
)
from faltung.algorithms.shapes import even_chunk, pixel_block, plain_tile
from faltung.jit.integers import ceil_div
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.kernels.direct import Banding, DirectBlocks, Unsplit
from faltung.kernels.matrix import WIDTH, bands_bytes, factor_parts, matrix_tile
from faltung.kernels.panels import Reduction, panels_size, panels_view, specialise_weights
from faltung.kernels.splitting import MOST_WORDS, splitting_kernel
from faltung.kernels.tile import Tile
from faltung.kernels.window import Staging
from faltung.problem.frozen import dataclass
from faltung.problem.nest import MATRIX_SIDE, Nest, Shape, View, dot
from faltung.problem.values import changed, lazy
from faltung.runtime.records import STACK_SCRATCH
from faltung.system.caches import lay_out

# Each instruction adds to a sum only once, so it can be longer than the register tile's.
_LONGEST_SUM = min(4 * LONGEST_SUM, MOST_WORDS)
_MOST_PIECES = 256  # adding them up takes what splitting leaves of an output's tolerance
_UNSPLIT_PIXELS, _UNSPLIT_PANELS = 160, 4


@dataclass(frozen=True)
class MatrixSchedule(DirectSchedule):
    @property
    def description(self) -> str:
        return f"on the matrix unit, {super().description}"

    @property
    def arithmetic(self) -> Hashable:
        """The vector units' dot products add the same terms in another order."""
        return super().arithmetic, self.form

    def frugal_steps(self, slot: int, offset: int) -> list[Step]:
        nest, one_tap = self.nest, (self.nest.reduction[0], 1, 1, 1)
        piece = Reduction.cut(one_tap, 2 * MATRIX_SIDE, False, nest.grain).piece
        reduction, block = changed(self.reduction, piece=piece), pixel_block(nest, self.tile, WIDTH)
        frugal = MatrixSchedule(nest, self.tile, block, WIDTH, reduction, "piece", False, False)
        return frugal.steps(slot, offset)

    def arguments(self, slot: int, offset: int) -> tuple[Nest, DirectBlocks]:
        nest, blocks = super().arguments(slot, offset)
        low = panels_size(self.nest, WIDTH)
        return nest, changed(blocks, banding=Banding(self._stride, self._own_layout[0][1], low))

    @property
    def scratch_bytes(self) -> int:
        return self._own_layout[1]

    @lazy
    def _own_layout(self) -> tuple[Shape, int]:
        """The window comes last in the direct kernel's. A band may read on beyond it."""
        size, window = self.nest.dtype.itemsize, self._window
        beyond = (window.source.low or 0) + (MATRIX_SIDE - 1) * self._stride
        beyond *= self.staging != "none"
        return lay_out(self._layout[1] + size * beyond, bands_bytes(prod(self.block)))

    @property
    def _stride(self) -> int:
        """Between the rows of a band."""
        strides = zip(self._window.source.pixel_strides, self.block, strict=True)
        return [MATRIX_SIDE, *(stride for stride, count in strides if count > 1)][-1]

    def _bands(self, box: Shape) -> int:
        """Of a block. A band runs on through as many of its inner axes as is of use."""
        strides, counts = self._window.source.pixel_strides, []
        for axis in range(4):
            inner = zip(strides[axis:], box[axis:], strict=True)
            if all(stride % self._stride == 0 or count == 1 for stride, count in inner):
                length = dot([n - 1 for n in box[axis:]], strides[axis:]) // self._stride + 1
                counts.append(prod(box[:axis]) * ceil_div(length, MATRIX_SIDE))
        return min(counts, default=prod(box))

    def work(self, target: Target) -> Work:
        nest, word = self.nest, self.nest.dtype.itemsize * factor_parts(self.nest.terms)
        blocks = nest.groups * prod(map(ceil_div, nest.pixels, self.block))
        pixels = ceil_div(nest.groups * prod(nest.pixels), blocks)
        chunks, panels = (ceil_div(nest.outputs, n) for n in (self.chunk, WIDTH))
        depth, pieces = prod(nest.reduction), prod(self.reduction.counts)
        bands = self._bands(self.block) * pixels / prod(self.block)
        cycles = matrix_cycles(nest.terms, bands, depth // pieces)
        counts: Counts = {
            "fma_cycle": blocks * panels * pieces * cycles,
            "product": 3 * blocks * chunks * pieces,
            "task": blocks * chunks,
        }
        self._count_stores(counts, target, blocks, pixels)
        weights, inputs = panels * depth * WIDTH * word, pixels * nest.reduction[0] * word
        add_weights(counts, target, blocks * weights, weights + inputs)
        add_traffic(counts, target, blocks * panels * inputs, inputs + weights / chunks)
        staging = self._window.counts(target)
        if self._stages_pieces:
            for name in list(staging):
                add(counts, name, blocks * chunks * pieces * staging.pop(name))
        return Work(blocks * chunks, counts, blocks, staging, weight_bytes=weights)


@dataclass(frozen=True)
class SplitSchedule(MatrixSchedule):
    """Packed weights are the high parts, the low parts, the float32 panels unless the raw weights
    are at hand, and a flag for each panel."""

    _: KW_ONLY
    vector_tile: Tile
    keeps_floats: bool

    @property
    def arithmetic(self) -> Hashable:
        """A factor that must not be split takes its whole task to the vector units."""
        return super().arithmetic, self.block, self.chunk, self.staging

    @property
    def packing(self) -> Hashable:
        return super().packing, self.keeps_floats

    @property
    def packed_bytes(self) -> int:
        return self._flags(0, 0).offset * self.nest.dtype.itemsize + self.steering_bytes

    @property
    def steering_bytes(self) -> int:
        return 8 * prod(self._panel_grid)

    @property
    def scratch_bytes(self) -> int:
        return max(super().scratch_bytes, self._unsplit_bytes)

    def with_packed_weights(self) -> SplitSchedule:
        return changed(self, keeps_floats=True)

    def packing_steps(self, slot: int, offset: int) -> list[Step]:
        nest, grid = self.nest, self._panel_grid
        raw = changed(nest, w=specialise_weights(nest, self.reduction)).weights_only()
        high, low = panels_view(nest, self.reduction, WIDTH, slot, offset), panels_size(nest, WIDTH)
        arguments = raw, high, low, self._flags(slot, offset), grid
        floats = self._unsplit.packing_steps(slot, offset + 2 * low) if self.keeps_floats else []
        return [Step(splitting_kernel, arguments, prod(grid)), *floats]

    def snapshot_steps(self, slot: int, offset: int) -> list[Step]:
        return self._unsplit.snapshot_steps(slot, offset + self._floats_start)

    def frugal_steps(self, slot: int, offset: int) -> list[Step]:
        frugal = frugal_schedule(self._unsplit.nest, self.vector_tile, False, False)
        return frugal.steps(slot, offset + self._floats_start)

    def arguments(self, slot: int, offset: int) -> tuple[Nest, DirectBlocks]:
        nest, blocks = super().arguments(slot, offset)
        plain, direct = self._unsplit.arguments(slot, offset + self._floats_start)
        return nest, changed(blocks, unsplit=Unsplit(plain.w, direct, self._flags(slot, offset)))

    def packing_work(self, target: Target) -> Work:
        return self._unsplit.packing_work(target).times(3)

    @property
    def _unsplit(self) -> DirectSchedule:
        nest, tile = changed(self.nest, terms=None, matrix=False), self.vector_tile
        block = pixel_block(nest, tile, min(_UNSPLIT_PIXELS, prod(self.block)))
        chunk = min(self.chunk, _UNSPLIT_PANELS * WIDTH)
        reduction, raw = Reduction.cut(nest.reduction, LONGEST_SUM, False), not self.keeps_floats
        return DirectSchedule(nest, tile, block, chunk, reduction, "piece", raw, False)

    @lazy
    def _unsplit_bytes(self) -> int:
        return self._unsplit.scratch_bytes

    @property
    def _panel_grid(self) -> Shape:
        return self.nest.groups, ceil_div(self.nest.outputs, WIDTH)

    @property
    def _floats_start(self) -> int:
        return 2 * panels_size(self.nest, WIDTH)

    def _flags(self, slot: int, offset: int) -> View:
        floats = panels_size(self._unsplit.nest, self.vector_tile.width) * self.keeps_floats
        start = offset + self._floats_start + floats
        return View(slot, 2 * self._panel_grid[1], 0, (0, 0, 0, 0), start)


def matrix_family(nest: Nest, request: Request) -> Family:
    """For a nest that is on the matrix unit."""
    lanes, split = request.target.lanes(nest.dtype), nest.terms == "split"
    tile = matrix_tile(lanes, nest.terms)
    reduction = Reduction.cut(nest.reduction, _LONGEST_SUM, False, nest.grain)
    stagings: list[Staging] = ["block"] if reduction.piece == nest.reduction else ["block", "piece"]
    if _can_read_in_place(nest):
        stagings.insert(0, "none")

    # A packed 1 x 1 promises to book nothing, unless the options offer it a workspace or round x.
    promised = request.promises_no_workspace and not request.limits_workspace
    promised &= prod(nest.kernel) == nest.x.channel == 1 and not request.bfloat16

    def build(tiles: int, panels: int, staging: Staging) -> MatrixSchedule | None:
        block = pixel_block(nest, tile, tile.rows * tiles)
        chunk = even_chunk(nest.outputs, WIDTH, WIDTH * panels)
        too_long = prod(block) * chunk * prod(nest.reduction) > TASK_MULTIPLICATIONS
        if too_long or prod(reduction.counts) > _MOST_PIECES:
            return None
        if staging == "none" and block[3] < MATRIX_SIDE:
            return None
        shape = nest, tile, block, chunk, reduction, staging, False
        schedule = MatrixSchedule(*shape)
        if split:
            vectors, floats = plain_tile(request.target, tile), not request.raw_weights
            schedule = SplitSchedule(*shape, vector_tile=vectors, keeps_floats=floats)
        return None if promised and schedule.scratch_bytes > STACK_SCRATCH else schedule

    knobs = {"tiles": (1, 2, 4, 8), "panels": (2, 4, 8, 32), "staging": stagings}
    likely = [(tiles, panels, stagings[0]) for tiles, panels in ((2, 32), (4, 8), (8, 2))]
    return Family(family_name(nest), build, knobs, likely)


def _can_read_in_place(nest: Nest) -> bool:
    """Bands must stay within x, and read nothing but its elements."""
    one_line = prod(nest.pixels[:3]) == prod(nest.kernel) == 1
    return one_line and not nest.needs_gathering and nest.x.channel == 1 and nest.x.axes[3] > 0
