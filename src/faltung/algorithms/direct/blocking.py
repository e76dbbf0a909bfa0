"""Schedules of the direct kernel, which the direct, pointwise and depthwise algorithms share."""

from __future__ import annotations

from collections.abc import Hashable
from math import prod

from faltung.algorithms.accuracy import round_length
from faltung.algorithms.arithmetic import form_of, math_of
from faltung.algorithms.base import Blocks, Schedule
from faltung.algorithms.costs import (
    SCATTERED,
    Counts,
    Work,
    add,
    add_traffic,
    add_weights,
    copy_kind,
)
from faltung.algorithms.shapes import (
    Window,
    lookahead,
    pixel_block,
)
from faltung.jit.integers import ceil_div
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.kernels.denormals import dropping_steps
from faltung.kernels.direct import DirectBlocks, Scratch, direct_kernel
from faltung.kernels.operands import input_zero, specialise_images
from faltung.kernels.panels import (
    Reduction,
    packing_step,
    panels_size,
    panels_view,
    specialise_weights,
)
from faltung.kernels.skipping import Skipping, panels_at_once
from faltung.kernels.streams import Lookahead
from faltung.kernels.tile import Tile
from faltung.kernels.window import Staging
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape
from faltung.problem.values import changed, lazy
from faltung.runtime.records import STACK_SCRATCH
from faltung.system.caches import CACHE_LINE, lay_out

LONGEST_SUM = 288  # terms in one running sum, for accuracy; 32 channels of a 3 x 3 kernel
_STACK_PANEL_BYTES = 8 << 10
TASK_MULTIPLICATIONS = 1 << 29  # a task must end soon, so that an interrupt is seen


@dataclass(frozen=True)
class DirectSchedule(Schedule):
    nest: Nest
    tile: Tile
    block: Shape
    chunk: int
    reduction: Reduction
    staging: Staging
    raw_weights: bool
    specialised: bool = True  # otherwise it runs on the most general kernels
    skipping: Skipping | None = None
    pace: float = 1.0  # the time that skipping is expected to leave

    @property
    def description(self) -> str:
        reading = "in place" if self.staging == "none" else f"gathered by {self.staging}"
        return (
            f"{self.tile.rows}x{self.tile.width} tile, {prod(self.block)} pixels by "
            f"{self.chunk} channels, input {reading}{', skipping zeros' * bool(self.skipping)}"
        )

    @property
    def math(self) -> str:  # type: ignore[override]
        return math_of(self.nest.terms)

    @property
    def form(self) -> str | None:  # type: ignore[override]
        return form_of(self.nest.terms, self.nest.matrix)

    @property
    def arithmetic(self) -> Hashable:
        return self.reduction, self.math

    @property
    def reads_packing(self) -> bool:
        return not self.raw_weights

    @property
    def packing(self) -> Hashable:
        return panels_packing(self.nest, self.tile, self.reduction.channel_major)

    @property
    def packed_bytes(self) -> int:
        return panels_size(self.nest, self.tile.width) * self.nest.dtype.itemsize

    @property
    def scratch_bytes(self) -> int:
        return self._layout[1]

    @property
    def finishes(self) -> Blocks | None:
        nest = self.nest
        return Blocks(nest.pixels, self.block, nest.outputs) if nest.groups == 1 else None

    def with_packed_weights(self) -> DirectSchedule:
        return changed(self, raw_weights=False)

    def packing_steps(self, slot: int, offset: int) -> list[Step]:
        order = self.reduction.channel_major
        return [packing_step(self.nest, order, self.tile.width, slot, offset)]

    def snapshot_steps(self, slot: int, offset: int) -> list[Step]:
        size, depth = self.packed_bytes // self.nest.dtype.itemsize, prod(self.nest.reduction)
        return dropping_steps(self.nest, slot, offset, size, depth, self.tile.width)

    def steps(self, slot: int, offset: int) -> list[Step]:
        nest, blocks = self.arguments(slot, offset)
        tasks = prod(blocks.grid(nest))
        return [Step(direct_kernel, (nest, blocks), tasks, self.scratch_bytes, nest.matrix)]

    def frugal_steps(self, slot: int, offset: int) -> list[Step]:
        order = self.reduction.channel_major
        return frugal_schedule(self.nest, self.tile, False, order).steps(slot, offset)

    def arguments(self, slot: int, offset: int) -> tuple[Nest, DirectBlocks]:
        nest, reduction, source = self.nest, self.reduction, self._window.source
        if self.raw_weights:
            w = specialise_weights(nest, reduction)
        else:
            w = panels_view(nest, reduction, self.tile.width, slot, offset)
        dense = reduction.strides(reduction.piece, 1)
        steps = zip(source.step_strides, dense, reduction.piece, strict=True)
        blocks = DirectBlocks(
            self.tile,
            self.block,
            self.chunk,
            reduction,
            source,
            Scratch(*self._layout[0]),
            Lookahead() if self.tile.depthwise else lookahead(nest, self.block),
            contiguous_steps=self.specialised
            and all(count == 1 or stride == wanted for stride, wanted, count in steps),
            raw_weights=self.raw_weights,
            stores_from_registers=self._stores_from_registers,
            round_length=self._round_length,
            skipping=self.skipping,
            ragged=nest.outputs % self.tile.width != 0,
            lone_row=self._is_lone_row,
        )
        return changed(specialise_images(nest), w=w), blocks

    @property
    def _stores_from_registers(self) -> bool:
        return self.specialised and self.nest.y.channel == 1 and not self._round_length

    @property
    def _is_lone_row(self) -> bool:
        is_wide = self.chunk >= panels_at_once(self.tile) * self.tile.width
        return self.specialised and has_lone_row(self.nest, self.tile) and is_wide

    @lazy
    def _round_length(self) -> int | None:
        exact = self.nest.quantized
        return None if exact else round_length(prod(self.reduction.counts))

    @property
    def _stages_pieces(self) -> bool:
        return self.staging in ("piece", "tap")

    @property
    def _runs(self) -> int:
        """The stretches of a dense plane that a block covers."""
        return 1 if self.block[3] == self.nest.pixels[3] else prod(self.block[:3])

    @lazy
    def _window(self) -> Window:
        channels, *taps = self.reduction.piece if self._stages_pieces else self.nest.reduction
        box = (self.tile.inputs_of(self.chunk) if self.tile.depthwise else channels, *taps)
        window = Window.around(self.nest, self.staging, self.block, box, self.tile.lanes)
        return window if self.tile.depthwise or not self.specialised else window.in_planes()

    @lazy
    def _layout(self) -> tuple[Shape, int]:
        size, pixels, depth = self.nest.dtype.itemsize, prod(self.block), prod(self.reduction.piece)
        from_registers, tile, how = self._stores_from_registers, self.tile, self.skipping
        one_sum = from_registers and self.reduction.piece == self.reduction.extents
        return lay_out(
            8 * depth,
            8 * pixels,
            8 * pixels * from_registers,
            8 * pixels * (from_registers and self.nest.residual is not None),
            size * pixels * self.chunk * (not one_sum),
            size * pixels * self.chunk * bool(self._round_length),
            size * depth * self.chunk * self.raw_weights,
            size * how.carried(tile) if how else 0,
            8 * prod(self.reduction.counts) * how.record_words(pixels, depth) if how else 0,
            size * self._window.size,
        )

    def work(self, target: Target) -> Work:
        nest, tile, size = self.nest, self.tile, self.nest.dtype.itemsize
        blocks = nest.groups * prod(map(ceil_div, nest.pixels, self.block))
        pixels = ceil_div(nest.groups * prod(nest.pixels), blocks)
        chunks, panels = (ceil_div(nest.outputs, n) for n in (self.chunk, tile.width))
        depth, pieces = prod(nest.reduction), prod(self.reduction.counts)
        tiles = blocks * panels * ceil_div(pixels, tile.rows)
        step = tile.vectors / 2 if self._is_lone_row else tile.cycles(pixels)
        counts: Counts = {
            "fma_cycle": blocks * panels * depth * step * self.pace,
            "tile": tiles * pieces,
            "product": blocks * chunks * pieces,
            "task": blocks * chunks,
        }
        self._count_stores(counts, target, blocks, pixels)
        if tile.depthwise and chunks > 1:  # each task takes a piece of every pixel, twice
            add(counts, "line", 4 * blocks * chunks * pixels)
            # Pixels that lie a power of two apart use few of a cache's sets.
            pitch, moved = abs(nest.x.axes[3]) * size, 2 * blocks * pixels * nest.outputs * size
            crowding = min(prod(self._window.extents) * (pitch & -pitch), target.l3_bytes) / 4
            add_traffic(counts, target, SCATTERED * moved, crowding)
        elif chunks > 1 and prod(nest.pixels) * nest.outputs * size > target.l3_bytes // 4:
            add(counts, "line", blocks * pixels * nest.outputs * size / CACHE_LINE)  # out of order
        if self.raw_weights:
            kind = weights_kind(nest, self.reduction.channel_major)
            add(counts, kind, blocks * panels * depth * tile.vectors * _packing_passes(nest))
        weights = panels * depth * tile.width * size
        inputs = pixels * size * (self.chunk if tile.depthwise else nest.reduction[0])
        add_weights(counts, target, blocks * weights, weights + inputs)
        # Each panel reads the block's inputs again: all of them for a chunk, a piece for a panel.
        add_traffic(counts, target, blocks * chunks * inputs, inputs + weights / chunks)
        sweep = (inputs + weights / panels) / pieces + pixels * tile.width * size
        add_traffic(counts, target, blocks * panels * inputs + tiles * weights / panels, sweep)

        staging = self._window.counts(target)
        if self._stages_pieces or tile.depthwise:
            times = blocks * chunks * (pieces if self._stages_pieces else 1)
            for name in list(staging):
                add(counts, name, times * staging.pop(name))
        uneven = prod(self.block) / pixels
        return Work(blocks * chunks, counts, blocks, staging, 0.0, weights, uneven)

    def packing_work(self, target: Target) -> Work:
        vectors = panels_size(self.nest, self.tile.width) // self.tile.lanes
        vectors *= _packing_passes(self.nest)
        counts: Counts = {weights_kind(self.nest, self.reduction.channel_major): vectors}
        add_traffic(counts, target, 2 * self.packed_bytes, 2 * self.packed_bytes)
        return Work(self.nest.groups * ceil_div(self.nest.outputs, self.tile.width), counts)

    def _count_stores(self, counts: Counts, target: Target, blocks: int, pixels: int) -> None:
        if self._stores_from_registers:
            return
        nest = self.nest
        results = blocks * pixels * ceil_div(nest.outputs, self.tile.lanes)
        add(counts, copy_kind(nest.y.channel, nest.y.axes[3]), results)
        add(counts, "plane", blocks * nest.outputs * self._runs * (nest.y.channel != 1))
        # Nothing fetches the planes of a large image ahead of their stores.
        stored = results * target.vector_bytes * (nest.y.channel != 1)
        add_traffic(counts, target, 2 * stored, stored)


def has_lone_row(nest: Nest, tile: Tile) -> bool:
    is_plain = not (tile.depthwise or tile.squares or nest.matrix) and input_zero(nest) is None
    is_wide = nest.outputs >= 2 * panels_at_once(tile) * tile.width
    return prod(nest.pixels) == 1 and is_plain and is_wide


def _packing_passes(nest: Nest) -> int:
    """Each term is copied, and then they are interleaved."""
    return nest.fold + 1 if nest.terms else 1


def panels_packing(nest: Nest, tile: Tile, channel_major: bool) -> Hashable:
    words = nest.dtype.char, nest.terms, nest.grain
    return "panels", *words, tile.width, tile.depthwise, channel_major


def weights_kind(nest: Nest, channel_major: bool) -> str:
    reduction = Reduction(nest.reduction, nest.reduction, channel_major)
    w = specialise_weights(nest, reduction)
    return copy_kind(w.channel, reduction.ordered(w.axes)[3])


def frugal_schedule(
    nest: Nest, tile: Tile, raw_weights: bool, channel_major: bool
) -> DirectSchedule:
    """A schedule that fits the stack, for any nest. Its sums depend on one sample's geometry."""
    longest = _STACK_PANEL_BYTES // (tile.width * nest.dtype.itemsize)
    sample = nest.with_batch(1)
    while True:
        reduction = Reduction.cut(nest.reduction, longest, channel_major)
        for pixels in (tile.rows * n for n in (12, 6, 3, 1)):
            block = pixel_block(sample, tile, pixels)
            roomy = DirectSchedule(nest, tile, block, tile.width, reduction, "piece", True, False)
            short = pixels * tile.width * prod(nest.reduction) <= TASK_MULTIPLICATIONS
            if roomy.scratch_bytes <= STACK_SCRATCH and (short or pixels == tile.rows):
                return changed(roomy, raw_weights=raw_weights)
        longest = ceil_div(longest, 2)
