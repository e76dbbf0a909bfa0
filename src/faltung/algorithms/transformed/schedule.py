"""Schedules that multiply transformed tiles, which Winograd and the FFT share."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from math import prod
from operator import mul

from faltung.algorithms.base import Blocks, Schedule
from faltung.algorithms.costs import (
    SCATTERED,
    Counts,
    Work,
    add,
    add_traffic,
    add_transform_traffic,
    add_weights,
    copy_kind,
)
from faltung.algorithms.direct.blocking import (
    LONGEST_SUM,
    DirectSchedule,
    frugal_schedule,
    weights_kind,
)
from faltung.algorithms.shapes import (
    lookahead,
)
from faltung.algorithms.transformed.guarding import GuardLayout
from faltung.algorithms.transformed.tilings import (
    FIXED_CYCLES,
    NOTES,
    accesses,
    grid_of,
    mixed_tile_penalty,
    strip_buffer,
)
from faltung.jit.integers import Const, ceil_div
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.jit.tracing import unbranched
from faltung.kernels.denormals import dropping_steps
from faltung.kernels.operands import specialise_images
from faltung.kernels.panels import Reduction, panels_size, specialise_weights
from faltung.kernels.streams import Lookahead
from faltung.kernels.tile import Tile
from faltung.kernels.transformed.convolution import StripRepair, TransformedBlocks, winograd_kernel
from faltung.kernels.transformed.strips import (
    WEIGHT_SLICE,
    Transforms,
    along_lines,
    gaps_of,
    is_dense,
)
from faltung.kernels.transformed.weights import Panels, weights_kernel
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape, Slot, View
from faltung.problem.values import lazy
from faltung.system.caches import lay_out, odd_lines

_UNCACHED_CYCLES = 0.15  # for a byte


@dataclass(frozen=True)
class TransformedSchedule(Schedule):
    nest: Nest
    tile: Tile
    transforms: Transforms
    block: Shape
    chunk: int
    slice: int
    piece: int
    channel_major: bool
    raw_weights: bool
    stacked: Nest | None = None  # what is transformed, if not the nest itself
    samples_filters: bool = False  # as `GuardLayout` may, to pack sooner

    @property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.nest.quantized else NOTES

    @lazy
    def repair(self) -> DirectSchedule:
        """It sums a strip's doubtful outputs. A packing has its weights after the transformed."""
        nest, size = along_lines(self.nest, gaps_of(self.nest)), self._strip_outputs
        reduction = Reduction.cut(nest.reduction, LONGEST_SUM, self.channel_major)
        return DirectSchedule(
            nest, self.tile, size, self.slice, reduction, "block", self.raw_weights, False
        )

    @property
    def description(self) -> str:
        phases = " on stacked phases" * (self.stacked is not None)
        return f"{self.transforms.name}{phases}, {prod(self.block)} tiles by {self.chunk} channels"

    @property
    def arithmetic(self) -> Hashable:
        # The last three decide which outputs the guard sends to the direct kernel, and their sums.
        guarding = self.block[3], self.samples_filters, self.channel_major
        return self.transforms.name, self.piece, *guarding

    @property
    def reads_packing(self) -> bool:
        return not self.raw_weights

    @property
    def packing(self) -> Hashable:
        phases = self.stacked and tuple(axis.stride for axis in self.nest.axes)
        return (
            "transformed",
            self.transforms.weights,
            phases,
            self.piece,
            self.repair.packing,
            self.samples_filters,
        )

    @property
    def packed_bytes(self) -> int:
        return self._profile_start * self.nest.dtype.itemsize + self._profile_bytes

    @property
    def steering_bytes(self) -> int:
        return self._guard.summary_bytes if self._guard else 0

    @property
    def shared_bytes(self) -> int:
        return self._profile_bytes * self.raw_weights

    @property
    def scratch_bytes(self) -> int:
        return max(self._layout[1], self._guard.profiling_bytes if self._guard else 0)

    def with_packed_weights(self) -> TransformedSchedule:
        return replace(self, raw_weights=False)

    def packing_steps(self, slot: int, offset: int) -> list[Step]:
        nest, panels = self.nest, self._panels
        start = offset + self._profile_start
        profile = self._guard and self._guard.profile(slot, start)
        arguments = self._raw, panels, self._packed(slot, offset), self._weight_buffer, profile
        tasks = nest.groups * self._group_size // panels.piece_size
        return [
            *self._profiling_steps(slot, start),
            Step(weights_kernel, arguments, tasks, 2 * self._weight_buffer * nest.dtype.itemsize),
            *self.repair.packing_steps(slot, offset + nest.groups * self._group_size),
        ]

    def snapshot_steps(self, slot: int, offset: int) -> list[Step]:
        size, width = self.nest.groups * self._group_size, self.tile.width
        return [
            *dropping_steps(self.nest, slot, offset, size, self._panel_size // width, width),
            *self.repair.snapshot_steps(slot, offset + size),
        ]

    @property
    def finishes(self) -> Blocks | None:
        nest, block = self.nest, tuple(map(mul, self.block, self.transforms.tile))
        is_plain = nest.groups == 1 and is_dense(gaps_of(nest))
        return Blocks(nest.pixels, block, nest.outputs) if is_plain else None

    def steps(self, slot: int, offset: int) -> list[Step]:
        nest, direct = self.repair.arguments(slot, offset + self.nest.groups * self._group_size)
        _, guarding, inputs, sums, weights, *buffers = self._layout[0]
        packed = None if self.raw_weights else self._packed(slot, offset)
        profile = (Slot.WORKSPACE, 0) if self.raw_weights else (slot, offset + self._profile_start)
        gaps, ahead = gaps_of(self.nest), Lookahead()
        if is_dense(gaps):
            ahead = lookahead(self.nest, tuple(map(mul, self.block, self.transforms.tile)))
        else:
            nest = replace(specialise_images(self.nest), w=nest.w)
        tiling = TransformedBlocks(
            panels=self._panels,
            packed=packed,
            gaps=gaps,
            block=self.block,
            chunk=self.chunk,
            slice=self.slice,
            input_plane=self._planes[0],
            sums_plane=self._planes[1],
            lookahead=ahead,
            inputs=inputs,
            sums=sums,
            weights=weights,
            buffers=(buffers[0], buffers[1]),
        )
        repair = self._guard and StripRepair(self._guard.guard(*profile, guarding), direct)
        tasks = prod(tiling.grid(nest))
        return [
            *(self._profiling_steps(*profile) if self.raw_weights else []),
            Step(winograd_kernel, (nest, tiling, repair), tasks, self.scratch_bytes),
        ]

    def frugal_steps(self, slot: int, offset: int) -> list[Step]:
        direct = frugal_schedule(self.nest, self.tile, False, self.channel_major)
        return direct.steps(slot, offset + self.nest.groups * self._group_size)

    @property
    def _dense(self) -> Nest:
        return self.stacked or self.nest

    @lazy
    def _guard(self) -> GuardLayout | None:
        """Sums of integers are exact."""
        if self.nest.quantized:
            return None
        run = self.nest.inputs * self.nest.axes[3].stride if self.stacked else self.nest.inputs
        strips, strip = prod(self.block[:3]), (self._strip, self._strip_outputs)
        return GuardLayout(
            self._dense,
            self.tile,
            self.transforms,
            self.piece,
            run,
            strips,
            *strip,
            self.samples_filters,
        )

    def _profiling_steps(self, slot: int, offset: int) -> list[Step]:
        guard = self._guard
        return guard.profiling_steps(self._raw, self._panels, slot, offset) if guard else []

    @property
    def _profile_start(self) -> int:
        return self.nest.groups * self._group_size + panels_size(self.nest, self.tile.width)

    @property
    def _profile_bytes(self) -> int:
        return self._guard.profile_bytes if self._guard else 0

    @property
    def _raw(self) -> Nest:
        weights = specialise_weights(self.nest, self.repair.reduction)
        return replace(self.nest, w=weights).weights_only()

    @property
    def _strip_outputs(self) -> Shape:
        tile = self.transforms.tile
        return (*tile[:3], self.block[3] * tile[3])

    @property
    def _direct_bytes(self) -> int:
        return panels_size(self.nest, self.tile.width) * self.nest.dtype.itemsize

    @property
    def _panels(self) -> Panels:
        return Panels(
            self.tile,
            self.piece,
            tuple(Const(matrix.width) for matrix in self.transforms.weights),
            self.repair.reduction,
            self.stacked is not None,
            self.transforms,
            self._plane,
        )

    @property
    def _plane(self) -> int:
        return (
            min(self.piece, self._dense.reduction[0]) | 1
        ) * self.tile.width  # odd, to spread over sets

    @property
    def _piece_size(self) -> int:
        return prod(self.transforms.points) * self._plane

    @property
    def _panel_size(self) -> int:
        return ceil_div(self._dense.reduction[0], self.piece) * self._piece_size

    @property
    def _group_size(self) -> int:
        return ceil_div(self.nest.outputs, self.tile.width) * self._panel_size

    def _packed(self, slot: int, offset: int) -> View:
        width = self.tile.width
        return View(slot, self._group_size, self._panel_size // width, (0, 0, 0, 0), offset)

    @property
    def _weight_buffer(self) -> int:
        outer = prod(self.transforms.points[:-1])
        inputs = self.nest.reduction[0] * self.nest.axes[3].stride if self.stacked else WEIGHT_SLICE
        return outer * self._dense.kernel[3] * inputs * self.tile.width

    @property
    def _planes(self) -> tuple[int, int]:
        tiles, dtype = prod(self.block), self.nest.dtype
        return odd_lines(tiles * self.piece, dtype), odd_lines(tiles * self.chunk, dtype)

    @lazy
    def _strip(self) -> Shape:
        return strip_buffer(self.transforms, self._dense, self.block[3])[0]

    @lazy
    def _layout(self) -> tuple[Shape, int]:
        size, points = self.nest.dtype.itemsize, prod(self.transforms.points)
        pixels = strip_buffer(self.transforms, self._dense, self.block[3])[1]
        # The guard reads whole vectors of pixels, and of their channels.
        buffer, guard = (
            unbranched(max, (pixels + self.tile.lanes) * self.slice, self._weight_buffer),
            self._guard,
        )
        input_plane, sums_plane = self._planes
        return lay_out(
            self.repair.scratch_bytes if guard else 0,
            guard.scratch_bytes if guard else 0,
            size * points * input_plane * ceil_div(self._dense.reduction[0], self.piece),
            size * points * sums_plane,
            size * self._piece_size * self.raw_weights,
            size * buffer,
            size * buffer,
        )

    def work(self, target: Target) -> Work:
        nest, tile, transforms = self._dense, self.tile, self.transforms
        size, points = nest.dtype.itemsize, prod(transforms.points)
        grid, gap = grid_of(nest, transforms), nest.axes[3].dilation
        blocks = nest.groups * prod(map(ceil_div, grid, self.block))
        tiles = nest.groups * prod(grid) / blocks
        across = grid[3] / ceil_div(grid[3], self.block[3])
        chunks, panels = (ceil_div(nest.outputs, n) for n in (self.chunk, tile.width))
        pieces, strip = (
            ceil_div(nest.reduction[0], self.piece),
            prod(self._strip) * self.slice * size,
        )
        inputs, sums = (
            points * tiles * channels * size for channels in (nest.reduction[0], self.chunk)
        )
        weights = self._group_size * size
        footprint = inputs + sums + (weights if weights < target.l2_bytes else weights / chunks)

        # The tile's efficiency is that of a whole block.
        rows = prod(self.block)
        products = blocks * panels * points * tiles / rows
        results = blocks * tiles * ceil_div(nest.outputs, tile.lanes)
        counts: Counts = {
            "fma_cycle": products
            * nest.reduction[0]
            * tile.cycles(rows)
            * mixed_tile_penalty(transforms),
            "tile": products * pieces * (ceil_div(rows, tile.rows) + 1),
            "product": blocks * panels * pieces,
            "task": blocks * chunks,
            "transform": results * accesses(transforms.points, transforms.tile[-transforms.rank :]),
            "strip": blocks * tiles / across * chunks * ceil_div(self.chunk, self.slice),
        }
        add(
            counts, copy_kind(nest.y.channel, nest.y.axes[3] * gap), results * prod(transforms.tile)
        )
        add_traffic(
            counts, target, blocks * chunks * inputs, 2 * footprint if pieces > 4 else footprint
        )
        add_traffic(counts, target, blocks * (panels - chunks) * inputs, footprint / pieces + sums)
        add_transform_traffic(counts, target, 2 * blocks * chunks * sums, footprint)
        add_transform_traffic(counts, target, results * points * tile.lanes * size, 2 * strip)
        # Too few tiles share each weight to hide its way from memory.
        starved = weights > 2 * target.l3_bytes and rows <= 12 and pieces <= 4
        add(counts, "stall", starved * _UNCACHED_CYCLES * blocks * weights)
        if pieces > 4 and inputs > 4 * target.l2_bytes:  # both operands come from afar at once
            add(counts, "stall", 0.55 * counts["fma_cycle"])
        if self.raw_weights:
            for name, count in self._weights_counts(target).items():
                add(counts, name, blocks / nest.groups * count)
            self._add_profiling(counts)
        else:
            add_weights(counts, target, blocks * weights, weights + inputs)

        vectors = tiles * ceil_div(nest.reduction[0], tile.lanes)
        window = (*self._strip[:-1], self._strip[-1] / self.block[3])
        strips = tiles / across * ceil_div(nest.reduction[0], self.slice)
        per_block: Counts = {
            "transform": vectors * accesses(window, transforms.points),
            copy_kind(nest.x.channel, nest.x.axes[3] * gap): vectors * prod(window),
            "strip": strips,
            "row": strips * prod(self._strip[:-1]) * 3,
        }
        if self._guard:
            add(per_block, "transform", tiles * self._guard.accesses_a_tile)
        add_transform_traffic(per_block, target, SCATTERED * inputs, footprint)
        add_transform_traffic(per_block, target, 2 * inputs, 2 * strip)
        return Work(blocks * chunks, counts, blocks, per_block, FIXED_CYCLES, weights, rows / tiles)

    def packing_work(self, target: Target) -> Work:
        counts = self._weights_counts(target)
        add_traffic(counts, target, 2 * self.packed_bytes, self.packed_bytes)
        add(
            counts,
            weights_kind(self.nest, self.channel_major),
            self._direct_bytes / target.vector_bytes,
        )
        add_traffic(counts, target, 2 * self._direct_bytes, 2 * self._direct_bytes)
        self._add_profiling(counts)
        return Work(self.nest.groups * self._group_size // self._piece_size, counts)

    def _add_profiling(self, counts: Counts) -> None:
        if self._guard:
            vectors = self._guard.profiled_vectors
            add(counts, weights_kind(self.nest, self.channel_major), vectors)
            add(counts, "copy", 2 * vectors)

    def _weights_counts(self, target: Target) -> Counts:
        nest, tile = self._dense, self.tile
        kernels = (
            nest.groups * ceil_div(nest.outputs, tile.width) * tile.vectors * nest.reduction[0]
        )
        taps = nest.kernel[-self.transforms.rank :]
        counts: Counts = {
            weights_kind(nest, self.channel_major): kernels * prod(taps),
            "transform": kernels * accesses(taps, self.transforms.points),
            "strip": kernels / tile.vectors / WEIGHT_SLICE,
        }
        add_traffic(counts, target, self._direct_bytes, self._direct_bytes)
        return counts
