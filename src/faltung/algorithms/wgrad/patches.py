"""Schedules of the weight gradient: how dw and the pixels are cut up, and the direct method."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

from faltung.algorithms.accuracy import round_length
from faltung.algorithms.base import LARGEST_WORKSPACE, Family, Request, Schedule, last_resort
from faltung.algorithms.costs import Counts, Work, add, add_traffic, copy_kind
from faltung.algorithms.shapes import (
    Window,
    even_chunk,
    fma_cycles,
    patch_lookahead,
    pixel_block,
    thriftiest_tile,
)
from faltung.jit.integers import Const, ceil_div, round_up
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.kernels.operands import along_either
from faltung.kernels.panels import Reduction, is_channel_major, specialise_weights
from faltung.kernels.tile import Tile
from faltung.kernels.transformed.wgrad_guard import PatchGuard
from faltung.kernels.wgrad import (
    Method,
    Patches,
    PatchRepair,
    Summing,
    alone_kernel,
    combining_kernel,
    shares_kernel,
)
from faltung.kernels.window import Staging
from faltung.problem.nest import Nest, Shape
from faltung.problem.values import changed, lazy
from faltung.runtime.records import STACK_SCRATCH
from faltung.system.caches import lay_out, odd_lines

SHARES = (1, 2, 8, 32)  # of the pixels; not by the threads, on which no sum may depend
_REPAIRED_PIXELS = 64  # in a block
_MOST_ROWS = 1200
_BLOCKS_A_SHARE = 3
_NEAR_IMAGE = 256 << 10  # bytes that stay in L2


@dataclass(frozen=True)
class PatchSchedule(Schedule):
    """What both methods share. `piece` is the channels and taps of a patch."""

    nest: Nest
    tile: Tile
    piece: Shape
    chunk: int
    block: Shape
    shares: int

    @property
    @abstractmethod
    def method(self) -> Method: ...

    @property
    def guard(self) -> PatchGuard | None:
        return None

    @property
    def may_need_repair(self) -> bool:
        return False

    @lazy
    def direct(self) -> SummingSchedule | None:
        """The repair: the same patches and shares, summed directly."""
        if not self.may_need_repair:
            return None
        nest, tile = self.nest, self.tile
        block = pixel_block(
            nest, tile, max(1, min(_REPAIRED_PIXELS, prod(nest.pixels) // self.shares))
        )
        spare = self.share_size - prod(self.piece) * self.chunk
        return SummingSchedule(
            nest, tile, self.piece, self.chunk, block, self.shares, "block", spare
        )

    @property
    @abstractmethod
    def method_bytes(self) -> int: ...

    @property
    def scratch_bytes(self) -> int:
        return max(self.method_bytes, self.direct.method_bytes if self.direct else 0)

    @lazy
    def patches(self) -> Patches:
        rows = Reduction(self.nest.reduction, self.piece, is_channel_major(self._dw_as_weights))
        shares = Const(1) if self.shares == 1 else self.shares
        return Patches(rows, self.chunk, shares, self.tile.depthwise, self.share_size, self.rounds)

    @property
    @abstractmethod
    def blocks(self) -> int:
        """Of all shares."""

    @property
    def additions(self) -> int:
        """To each total, for a block."""
        return 1

    @lazy
    def rounds(self) -> int | None:
        blocks = ceil_div(self.blocks, self.shares)
        length = round_length(blocks * self.additions)
        return length and min(self.blocks // self.shares, ceil_div(blocks * self.additions, length))

    @property
    def own_sums_bytes(self) -> int:
        """At the start of the scratch."""
        return self.sums_bytes * ((self.shares == 1) + bool(self.rounds))

    @property
    def share_size(self) -> int:
        return prod(self.piece) * self.chunk

    @property
    def sums_bytes(self) -> int:
        return self.share_size * self.nest.dtype.itemsize

    @lazy
    def tasks(self) -> int:
        return self.shares * prod(self.patches.grid(self.nest))

    @property
    def shared_bytes(self) -> int:
        return self.tasks * (self.sums_bytes + 8) if self.shares > 1 else 0

    def steps(self, slot: int, offset: int) -> list[Step]:
        dw = specialise_weights(self._dw_as_weights, self.patches.rows)
        nest = changed(self.nest, x=along_either(self.nest.x), w=along_either(self.nest.w), y=dw)
        direct, patches, scratch = self.direct, self.patches, self.scratch_bytes
        repair = PatchRepair(direct.patches, direct.method, self.guard) if direct else None
        if self.shares == 1:
            return [Step(alone_kernel, (nest, patches, self.method, repair), self.tasks, scratch)]
        count = self.tasks // self.shares
        steps = [
            Step(shares_kernel, (nest, patches, self.method, False), self.tasks, scratch),
            Step(combining_kernel, (nest, patches, repair, False), count),
        ]
        if repair:
            steps += [
                Step(
                    shares_kernel, (nest, repair.patches, repair.method, True), self.tasks, scratch
                ),
                Step(combining_kernel, (nest, patches, None, True), count),
            ]
        return steps

    def finishing_counts(self, target: Target) -> Counts:
        vectors = self.tasks * self.sums_bytes / target.vector_bytes
        counts: Counts = {"task": self.tasks, "transpose": vectors / self.shares}
        add(counts, "share", vectors * (self.shares > 1))
        add_traffic(counts, target, 3 * self.shared_bytes, self.shared_bytes)
        return counts

    @property
    def _dw_as_weights(self) -> Nest:
        return changed(self.nest, w=self.nest.y)


def enough_shares(
    nest: Nest, tasks: int, threads: int, inputs: int, outputs: int, pixels: int
) -> int:
    """The fewest that give each thread some tasks, on patches and blocks of these sizes."""
    patches = nest.groups * ceil_div(nest.inputs, inputs) * ceil_div(nest.outputs, outputs)
    blocks = ceil_div(prod(nest.pixels), pixels)
    enough = 1
    for shares in SHARES:
        # Idle threads are worth any cut; evening out their loads only one into long shares.
        idle = enough * patches < threads
        uneven = enough * patches < tasks * threads
        if can_share(nest, blocks if idle else uneven * blocks // _BLOCKS_A_SHARE, shares):
            enough = shares
    return enough


def can_share(nest: Nest, blocks: int, shares: int) -> bool:
    weights = nest.groups * nest.outputs * prod(nest.reduction) * nest.dtype.itemsize
    return shares == 1 or (shares <= blocks and shares * weights <= LARGEST_WORKSPACE)


@dataclass(frozen=True)
class SummingSchedule(PatchSchedule):
    staging: Staging
    spare: int = 0  # in each share, to match the schedule that it repairs

    @property
    def share_size(self) -> int:
        return super().share_size + self.spare

    @property
    def description(self) -> str:
        reading = "in place" if self.staging == "none" else "gathered"
        return (
            f"{self.tile.rows}x{self.tile.width} tile, {prod(self.piece)} rows by {self.chunk} "
            f"channels, {self.shares} shares in blocks of {prod(self.block)}, input {reading}"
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
            self.tile, self.block, self._window.source, self._slice_stride, ahead, *offsets
        )

    @property
    def method_bytes(self) -> int:
        return self._layout[1]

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
        size, depth = self.nest.dtype.itemsize, prod(self.block)
        return lay_out(
            self.own_sums_bytes,
            8 * prod(self.piece),
            8 * depth,
            size * depth * self.chunk,
            size * self._slices * self._slice_stride,
        )

    def work(self, target: Target) -> Work:
        nest, tile, size = self.nest, self.tile, self.nest.dtype.itemsize
        patches, rows = self.tasks // self.shares, prod(self.piece)
        blocks = patches * self.blocks
        pixels, panels = patches * prod(nest.pixels), self.chunk // tile.width
        counts = self.finishing_counts(target)
        add(counts, "fma_cycle", pixels * panels * tile.cycles(rows))
        add(counts, "tile", blocks * panels * ceil_div(rows, tile.rows))
        add(counts, "product", blocks * (2 + panels))
        add(counts, copy_kind(nest.w.channel, nest.w.axes[3]), pixels * panels * tile.vectors)
        add(counts, "row", blocks * panels * 3 * prod(self.block[:3]))
        for name, count in self._window.counts(target).items():
            add(counts, name, blocks * self._slices * count)
        images = size * prod(nest.pixels) * nest.groups * (nest.inputs + nest.outputs)
        add_traffic(counts, target, size * pixels * (self._channels + self.chunk), images)
        add_traffic(
            counts, target, 2 * blocks * self.sums_bytes, self.sums_bytes + self.scratch_bytes
        )
        # A tile takes a few numbers from a line of each pixel. In place, the lines crowd few sets.
        pitch = size * abs(self._window.source.pixel_strides[3])
        stream = prod(self.block) * (min(max(64, pitch & -pitch), 256) + tile.width * size)
        lines = pixels * panels * ceil_div(rows, tile.rows)
        crowds_l2 = prod(self.block) * (pitch & -pitch) > target.l2_bytes / 4
        add(counts, "line", lines * min(1.0, stream / target.l1_bytes) * (1 + crowds_l2))
        return Work(self.tasks, counts)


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
        return SummingSchedule(nest, tile, piece, chunk, block, shares, staging)

    knobs: dict[str, Sequence[Any]] = {
        "inputs": (16, 32, 96, 288),
        "outputs": (16, 64, 128, 192),
        "pixels": (64, 128, 256),
        "shares": SHARES,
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
