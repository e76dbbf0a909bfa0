"""Schedules of the sliding depthwise kernels."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from math import prod

from faltung.algorithms.accuracy import MOST_ADDITIONS
from faltung.algorithms.base import Blocks, Family, Request, Schedule
from faltung.algorithms.costs import Counts, Work, add, add_traffic
from faltung.algorithms.direct.blocking import panels_packing
from faltung.algorithms.direct.clipped import real_products
from faltung.algorithms.shapes import even_chunk, even_part
from faltung.algorithms.wgrad.patches import PatchSchedule, can_share, share_counts
from faltung.algorithms.wgrad.summing import repair_of
from faltung.jit.integers import Const, ceil_div
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.jit.tracing import settled
from faltung.kernels.denormals import dropping_steps
from faltung.kernels.operands import specialise_images
from faltung.kernels.panels import Reduction, packing_step, panels_size, panels_view
from faltung.kernels.sliding import SlidingMethod, Strip, sliding_grid, sliding_kernel
from faltung.kernels.tile import Tile
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape
from faltung.problem.values import lazy
from faltung.system.caches import lay_out

# The sliding kernel is specialised on these, so they bound the number of its forms.
_SLIDING_TAPS, _SLIDING_STRIDE, _STRIP_OUTPUTS = 7, 2, (7, 8)
_MOST_TAPS, _MOST_ROWS = 1600, 1024  # one running sum has them all, and a table the rows
_LONGEST_ROW = 512  # of a task


def can_slide(nest: Nest, target: Target) -> bool:
    row = nest.axes[3]
    whole_vectors, interleaves = (
        nest.outputs % target.lanes(nest.dtype) == 0,
        row.stride == 1 and row.before >= 0,
    )
    return (
        nest.groups == nest.x.channel == (nest.w if nest.kind == "wgrad" else nest.y).channel == 1
        and (nest.kind != "wgrad" or (whole_vectors and row.dilation == 1))
        and nest.padding_mode == "zeros"
        and not nest.input_activation
        and (row.dilation == 1 or interleaves)
        and row.stride <= min(row.taps, _SLIDING_STRIDE)
        and prod(nest.kernel) <= _MOST_TAPS
        and prod(nest.kernel[:3]) <= _MOST_ROWS
        and (row.outputs <= 1 << 16 or _cuts_rows(nest))
    )


def _cuts_rows(nest: Nest) -> bool:
    """Otherwise a task takes whole ones."""
    return nest.kind != "wgrad" and nest.axes[3].dilation == 1


def strip_for(nest: Nest, lanes: int) -> Strip:
    row = nest.axes[3]
    length = settled(ceil_div(row.outputs, row.dilation))
    outputs = min(_STRIP_OUTPUTS, key=lambda n: (-length % n, -n))
    rest = row.taps % _SLIDING_TAPS if row.taps > _SLIDING_TAPS else None
    return Strip(outputs, min(row.taps, _SLIDING_TAPS), row.stride, rest, nest.outputs % lanes != 0)


def _sliding_counts(nest: Nest, chunk: int, target: Target) -> Counts:
    lanes, chunks = target.lanes(nest.dtype), ceil_div(nest.outputs, chunk)
    strip, gap = strip_for(nest, lanes), min(nest.axes[3].dilation, nest.pixels[3])
    strips = prod(nest.pixels[:3]) * gap * ceil_div(nest.pixels[3], strip.outputs * gap)
    vectors, rows = strips * ceil_div(nest.outputs, lanes), prod(nest.kernel[:3])
    real = prod(map(real_products, nest.axes)) / (prod(nest.pixels) * prod(nest.kernel))
    rows *= ceil_div(nest.kernel[3], strip.taps)
    counts: Counts = {
        "fma_cycle": real * vectors * strip.outputs * prod(nest.kernel) / 2,
        "tile": vectors,
        "row": strips * chunks,
        "product": prod(nest.pixels[:3]) * gap * chunks,
    }
    if prologue := nest.x.prologue:
        add(counts, "fma_cycle", real * vectors * strip.inputs * rows * len(prologue.formula) / 2)
    # Each input takes a line. Those of a long kernel, or in few sets, do not stay in L1.
    pitch = abs(nest.x.axes[3]) * gap * nest.itemsize(nest.x)
    columns = min(strip.inputs, ceil_div(nest.axes[3].size, gap))
    crowded = columns * rows * min(pitch & -pitch, 4096) > 2 * target.l1_bytes
    # Whole pages apart, they crowd L2 as well.
    misses = 1.4 if strip.rest is not None else crowded * (1 if pitch % 4096 else 2.5)
    add(counts, "line", real * vectors * columns * rows * misses)
    inputs = real * vectors * strip.inputs * rows * target.vector_bytes
    add_traffic(
        counts,
        target,
        inputs,
        prod(nest.kernel[:3]) * nest.axes[3].size * chunk * nest.dtype.itemsize,
    )
    return counts


def sliding_family(nest: Nest, target: Target) -> Family:
    lanes = target.lanes(nest.dtype)

    def build(rows: int, vectors: int) -> SlidingSchedule:
        strip, width = strip_for(nest, lanes), nest.pixels[3]
        if _cuts_rows(nest):
            width = even_chunk(width, strip.outputs, _LONGEST_ROW)
        block = (1, 1, even_part(nest.pixels[2], rows), width)
        chunk = lanes * even_part(ceil_div(nest.outputs, lanes), vectors)
        return SlidingSchedule(nest, lanes, strip, block, chunk)

    knobs = {"rows": (1, 2, 4, 8), "vectors": (8, 32, 128)}
    likely = [(1, 128), (4, 128), (8, 32)] if nest.kernel[3] <= _SLIDING_TAPS else [(8, 8), (2, 8)]
    return Family("sliding", build, knobs, likely)


@dataclass(frozen=True)
class SlidingSchedule(Schedule):
    nest: Nest
    lanes: int
    strip: Strip
    block: Shape
    chunk: int

    @property
    def description(self) -> str:
        return f"strips of {self.strip.outputs}, {self.block[2]} rows by {self.chunk} channels"

    @property
    def arithmetic(self) -> Hashable:
        return "sliding"

    @property
    def reads_packing(self) -> bool:
        return True

    @property
    def packing(self) -> Hashable:
        return panels_packing(self.nest, Tile(1, 1, self.lanes, depthwise=True), False)

    @property
    def packed_bytes(self) -> int:
        return panels_size(self.nest, self.lanes) * self.nest.dtype.itemsize

    @property
    def finishes(self) -> Blocks | None:
        nest = self.nest
        return Blocks(nest.pixels, self.block, nest.outputs)

    def packing_steps(self, slot: int, offset: int) -> list[Step]:
        return [packing_step(self.nest, False, self.lanes, slot, offset)]

    def snapshot_steps(self, slot: int, offset: int) -> list[Step]:
        size, depth = panels_size(self.nest, self.lanes), prod(self.nest.reduction)
        return dropping_steps(self.nest, slot, offset, size, depth, self.lanes)

    def steps(self, slot: int, offset: int) -> list[Step]:
        order = Reduction(self.nest.reduction, self.nest.reduction, channel_major=False)
        nest = replace(
            specialise_images(self.nest), w=panels_view(self.nest, order, self.lanes, slot, offset)
        )
        if nest.axes[3].dilation == 1:
            nest = replace(nest, axes=(*nest.axes[:3], replace(nest.axes[3], dilation=Const(1))))
        tasks = prod(sliding_grid(nest, self.block, self.chunk))
        return [Step(sliding_kernel, (nest, self.strip, self.block, self.chunk), tasks)]

    def work(self, target: Target) -> Work:
        tasks = prod(sliding_grid(self.nest, self.block, self.chunk))
        return Work(tasks, _sliding_counts(self.nest, self.chunk, target) | {"task": tasks})

    def packing_work(self, target: Target) -> Work:
        panels = ceil_div(self.nest.outputs, self.lanes)
        return Work(panels, {"task": panels, "transpose": panels * prod(self.nest.kernel)})


def sliding_gradients(nest: Nest, request: Request) -> Family:
    lanes, rows = request.target.lanes(nest.dtype), prod(nest.pixels[:3])
    tile = Tile(8, 1, lanes, depthwise=True)

    def build(channels: int, shares: int) -> SlidingGradient | None:
        if not can_share(nest, rows, shares):
            return None
        chunk, block = even_chunk(nest.outputs, lanes, channels), (1, 1, 1, nest.pixels[3])
        schedule = SlidingGradient(nest, tile, nest.reduction, chunk, block, shares)
        return schedule if schedule.additions <= MOST_ADDITIONS else None

    knobs = {"channels": (64, 192, 512), "shares": share_counts(request)}
    return Family("sliding", build, knobs, [(64, 1), (192, 2), (512, 8), (512, 32)])


@dataclass(frozen=True)
class SlidingGradient(PatchSchedule):
    """Its tile serves the repair alone."""

    @property
    def description(self) -> str:
        return (
            f"strips of {self.method.strip.outputs}, {self.shares} shares of {self.chunk} channels"
        )

    @property
    def arithmetic(self) -> Hashable:
        return "sliding", self.shares

    @property
    def blocks(self) -> int:
        return prod(self.nest.pixels[:3])

    @property
    def additions(self) -> int:
        return ceil_div(self.nest.pixels[3], strip_for(self.nest, self.tile.lanes).outputs)

    @property
    def method(self) -> SlidingMethod:
        return SlidingMethod(strip_for(self.nest, self.tile.lanes), self._layout[0][1])

    @lazy
    def direct(self) -> PatchSchedule | None:
        return repair_of(self) if self.nest.pixels[3] % self.method.strip.outputs else None

    @property
    def method_bytes(self) -> int:
        return self._layout[1]

    @property
    def _layout(self) -> tuple[Shape, int]:
        table = 16 * prod(self.nest.kernel[:3])
        return lay_out(self.own_sums_bytes, table)

    def work(self, target: Target) -> Work:
        counts = self.finishing_counts(target)
        for name, count in _sliding_counts(self.nest, self.chunk, target).items():
            add(counts, name, count)
        add(counts, "transform", counts["tile"] * prod(self.nest.kernel))  # sums go through memory
        return self.with_combining(counts, target)
