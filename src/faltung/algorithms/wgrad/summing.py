"""The direct method of the weight gradient, which also repairs the others."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from math import prod
from typing import Any

from faltung.algorithms.base import Family, Request, last_resort
from faltung.algorithms.costs import SCATTERED, Work, add, add_traffic, copy_kind
from faltung.algorithms.shapes import (
    Window,
    even_chunk,
    fma_cycles,
    patch_lookahead,
    pixel_block,
    thriftiest_tile,
)
from faltung.algorithms.skipping import expected_gradient_pace, gradient_skipping
from faltung.algorithms.wgrad.patches import PatchSchedule, can_share, enough_shares, share_counts
from faltung.jit.integers import ceil_div, round_up
from faltung.jit.target import Target
from faltung.kernels.panels import Reduction
from faltung.kernels.skipping import Skipping
from faltung.kernels.tile import Tile
from faltung.kernels.wgrad import (
    Summing,
)
from faltung.kernels.window import Staging
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape
from faltung.problem.values import changed, lazy
from faltung.runtime.records import STACK_SCRATCH
from faltung.system.caches import lay_out, odd_lines

REPAIRED_PIXELS = 64  # in a block
_MOST_ROWS = 1200
_NEAR_IMAGE = 256 << 10  # bytes that stay in L2


@dataclass(frozen=True)
class SummingSchedule(PatchSchedule):
    staging: Staging
    spare: int = 0  # in each share, to match the schedule that it repairs
    skipping: Skipping | None = None
    pace: float = 1.0  # the time that skipping is expected to leave

    @property
    def share_size(self) -> int:
        return super().share_size + self.spare

    @property
    def description(self) -> str:
        reading = "in place" if self.staging == "none" else "gathered"
        return (
            f"{self.tile.rows}x{self.tile.width} tile, {prod(self.piece)} rows by {self.chunk} "
            f"channels, {self.shares} shares in blocks of {prod(self.block)}, input {reading}"
            f"{', skipping zeros' * bool(self.skipping)}"
        )

    @property
    def arithmetic(self) -> Hashable:
        return self.block, self.shares

    @property
    def blocks(self) -> int:
        return prod(map(ceil_div, self.nest.pixels, self.block))

    @property
    def method(self) -> Summing:
        ahead = patch_lookahead(self.nest, self.block, self._channels, self.chunk, _NEAR_IMAGE)
        offsets = self._layout[0][1:]
        return Summing(
            self.tile,
            self.block,
            self._window.source,
            self._slice_stride,
            ahead,
            self.skipping,
            *offsets,
        )

    @property
    def method_bytes(self) -> int:
        return self._layout[1]

    def looking_for_zeros(self, request: Request) -> SummingSchedule:
        patch, has_halo = (self.piece[0], self.chunk), prod(self.nest.kernel) > 1
        pitch = None if has_halo else self._window.source.strides[3]
        how = gradient_skipping(self.nest, request, self.tile, patch, prod(self.block), pitch)
        return changed(self, skipping=how, pace=expected_gradient_pace(request)) if how else self

    @lazy
    def _window(self) -> Window:
        """Of one slice of the channels."""
        box = (min(self._channels, self.tile.width), *self.piece[1:])
        return Window.around(self.nest, self.staging, self.block, box, self.tile.lanes)

    @property
    def _channels(self) -> int:
        return self.chunk if self.tile.depthwise else self.piece[0]

    @property
    def _slices(self) -> int:
        return ceil_div(self._channels, self.tile.width)

    @property
    def _slice_stride(self) -> int:
        if self.staging == "none":
            return self.tile.width
        return odd_lines(self._window.size, self.nest.dtype)

    @lazy
    def _layout(self) -> tuple[Shape, int]:
        size, depth, how = self.nest.dtype.itemsize, prod(self.block), self.skipping
        return lay_out(
            self.own_sums_bytes,
            8 * prod(self.piece),
            8 * depth,
            size * depth * self.chunk,
            size * self._slices * self._slice_stride,
            size * how.carried(self.tile) if how else 0,
            8 * how.record_words(prod(self.piece), depth) if how else 0,
        )

    def work(self, target: Target) -> Work:
        nest, tile, size = self.nest, self.tile, self.nest.dtype.itemsize
        patches, rows = self.tasks // self.shares, prod(self.piece)
        blocks = patches * self.blocks
        pixels, panels = patches * prod(nest.pixels), self.chunk // tile.width
        counts = self.finishing_counts(target)
        add(counts, "fma_cycle", pixels * panels * tile.cycles(rows) * self.pace)
        add(counts, "tile", blocks * panels * ceil_div(rows, tile.rows))
        add(counts, "product", blocks * (2 + panels))
        add(counts, copy_kind(nest.w.channel, nest.w.axes[3]), pixels * panels * tile.vectors)
        add(counts, "row", blocks * panels * 3 * prod(self.block[:3]))
        for name, count in self._window.counts(target).items():
            add(counts, name, blocks * self._slices * count)
        images = size * prod(nest.pixels) * nest.groups * (nest.inputs + nest.outputs)
        is_scattered = self.staging == "none" and patches > nest.groups
        read = self._channels * (SCATTERED if is_scattered else 1) + self.chunk
        add_traffic(counts, target, size * pixels * read, images)
        add_traffic(
            counts, target, 2 * blocks * self.sums_bytes, self.sums_bytes + self.scratch_bytes
        )
        # A tile takes a few numbers from a line of each pixel. In place, the lines crowd few sets.
        pitch = size * abs(self._window.source.pixel_strides[3])
        stream = prod(self.block) * (min(max(64, pitch & -pitch), 256) + tile.width * size)
        lines = pixels * panels * ceil_div(rows, tile.rows)
        crowds_l2 = prod(self.block) * (pitch & -pitch) > target.l2_bytes / 4
        add(counts, "line", lines * min(1.0, stream / target.l1_bytes) * (1 + crowds_l2))
        return self.with_combining(counts, target)


def summing_families(
    nest: Nest, request: Request, depthwise: bool = False, unfold: bool = False
) -> list[Family]:
    tile = thriftiest_tile(nest, request.target, depthwise, rows=min(prod(nest.reduction), 240))
    stagings: list[Staging] = ["block"]
    vectors_fit = nest.x.channel == 1 and not (depthwise and nest.outputs % tile.width)
    # In place, an arithmetic could fit a workspace limit that it does not fit for other strides.
    if vectors_fit and not nest.needs_gathering and not request.deterministic:
        stagings.append("none")
    if unfold:
        stagings = ["tap"]

    def build(
        inputs: int, outputs: int, pixels: int, shares: int, staging: Staging
    ) -> SummingSchedule | None:
        piece = (min(even_chunk(nest.inputs, tile.width, inputs), nest.inputs), *nest.kernel[1:])
        if prod(piece) > _MOST_ROWS:
            piece = Reduction.cut(nest.reduction, _MOST_ROWS // 4, channel_major=True).piece
        chunk, block = (
            even_chunk(nest.outputs, tile.width, outputs),
            pixel_block(nest, tile, pixels),
        )
        if not can_share(nest, prod(map(ceil_div, nest.pixels, block)), shares):
            return None
        schedule = SummingSchedule(nest, tile, piece, chunk, block, shares, staging)
        return schedule.looking_for_zeros(request) if staging == "block" else schedule

    knobs: dict[str, Sequence[Any]] = {
        "inputs": (16, 32, 96, 288),
        "outputs": (16, 64, 128, 192),
        "pixels": (64, 128, 256),
        "shares": share_counts(request),
        "staging": stagings,
    }
    if nest.inputs == nest.outputs == 1 and not (depthwise or request.forced):
        shapes = []  # the depthwise tile does the same without broadcasting
    elif prod(nest.kernel) > 1 and min(nest.inputs, nest.outputs) < tile.width:
        shapes = [(16, 16, 256, "block"), (16, 64, 256 if depthwise else 64, "block")]
    elif prod(nest.kernel) == 1:
        shapes = [
            (288, 128 if nest.inputs > 96 else 192, 128, "block"),
            (288, 16, 128, stagings[-1]),
            (288, 64, 64, stagings[-1]),
            (96, 128, 128, "block"),
            (96, 64, 128, stagings[-1]),
        ]
    else:
        shapes = [(96, 64, 64, "block")]
        if prod(nest.pixels) > 64:  # otherwise the time goes to storing dw, in long runs or short
            shapes += [(32, 128, 64, "block"), (16, 64, 256, "block")]
    # With few inputs, the time goes to reading dy, and a short share of it stays in cache.
    tasks = 256 if nest.inputs < tile.width and not depthwise else 8
    likely = [
        (*sizes, enough_shares(nest, tasks, request.threads, *sizes), "tap" if unfold else staging)
        for *sizes, staging in shapes
    ]
    return [
        Family(
            "patches",
            build,
            knobs,
            likely,
            fma_cycles(nest, tile, prod(nest.pixels) * prod(nest.kernel)),
        ),
        last_resort(partial(frugal_summing, nest, tile)),
    ]


def frugal_summing(nest: Nest, tile: Tile) -> SummingSchedule:
    """A schedule that fits the stack, for any nest."""
    rows, pixels = round_up(96, tile.rows), 128
    while True:
        piece = Reduction.cut(nest.reduction, rows, channel_major=True).piece
        block = pixel_block(nest, tile, pixels)
        schedule = SummingSchedule(nest, tile, piece, tile.width, block, 1, "block")
        if schedule.scratch_bytes <= STACK_SCRATCH:
            return schedule
        # Short blocks make long running sums, so they shrink last.
        rows, pixels = (
            (ceil_div(rows, 2), pixels)
            if 4 * rows > pixels and rows > 1
            else (rows, ceil_div(pixels, 2))
        )


def repair_of(schedule: PatchSchedule, skipping: Skipping | None = None) -> SummingSchedule:
    """The same patches and shares, summed directly."""
    nest, tile, shares = schedule.nest, schedule.tile, schedule.shares
    block = pixel_block(nest, tile, max(1, min(REPAIRED_PIXELS, prod(nest.pixels) // shares)))
    spare = schedule.share_size - prod(schedule.piece) * schedule.chunk
    return SummingSchedule(
        nest, tile, schedule.piece, schedule.chunk, block, shares, "block", spare, skipping
    )
