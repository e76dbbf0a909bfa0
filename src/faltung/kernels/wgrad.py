"""The weight gradient: dw[k, c, t] = Σ_p dy[k, p] * x[c, p * stride + t * dilation - before].

The register tile's rows are the channels and taps, its depth is a block of pixels, and its panel
is dy. A task owns a patch of dw and one share of the blocks. With several shares, a second step
adds them up in order, so the bits do not depend on the threads.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import (
    Const,
    ceil_div,
    count_bits,
    is_known,
    maximum,
    minimum,
    select,
    unravel,
)
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.kernels.copies import Slices, add_round
from faltung.kernels.epilogue import Output, store_block
from faltung.kernels.operands import Operand
from faltung.kernels.panels import Reduction
from faltung.kernels.patches import Method, Patches, PatchShare, Selection
from faltung.kernels.skipping import Skipping, Verdict, multiply_nonzeros, survey_across
from faltung.kernels.streams import Lookahead
from faltung.kernels.tile import Product, Series, Tile, fill_offsets, multiply, offset_at
from faltung.kernels.transformed.wgrad_guard import Doubt, PatchGuard, judge
from faltung.kernels.window import InputRules, Span, TileInput, first_input, gather_window
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Box, Nest, Shape, Slot, View, dense_strides, dot

_SAMPLED_PIXELS = 48


@dataclass(frozen=True)
class Summing:
    """The direct method. The last six fields are offsets into scratch.

    x is taken in slices of a panel's width, `slice_stride` apart: the tile reads a few channels of
    every pixel, so a gathered slice is one short stream that stays in L1.
    """

    tile: Tile
    block: Shape
    source: TileInput
    slice_stride: int
    lookahead: Lookahead
    skipping: Skipping | None
    rows: int
    steps: int
    panels: int
    window: int
    carried: int
    record: int

    def sum_share(self, builder: Builder, worker: Worker, share: PatchShare) -> None:
        part, width = share.part, self.tile.width
        rows, steps = ((share.scratch + at).cast(WORDS) for at in (self.rows, self.steps))
        panels, window = (
            (share.scratch + at).cast(part.dtype) for at in (self.panels, self.window)
        )
        self._fill_rows(builder, rows, part, share.patches.rows)
        tabled_shape = builder.variable(-1)
        for earlier, box in share.blocks(builder, self.block, part.pixels):
            shape, depth = dot(box.extents, dense_strides(self.block)), prod(box.extents)
            with builder.when(shape != tabled_shape.value):
                tabled_shape.value = shape
                fill_offsets(builder, steps, box.extents, self.source.pixel_strides)
            x = self._inputs(builder, worker, part.within(box), window)
            if only := share.only:
                earlier += select(only.applies, select(share.index == 0, 1, 0), 0)
                with builder.when(only.applies):
                    self._keep_only(builder, only.channels, window, part.inputs)
            self._pack_gradients(builder, worker, part, box, panels)
            height, pitch = prod(part.reduction), share.patches.chunk
            product = Product(x, rows, steps, height, depth, panels, share.sums, pitch, earlier)
            across = self.slice_stride if self.tile.depthwise else 0
            streams = self.lookahead.streams(
                builder, worker, part.within(box), part.w.moved(pixel=box.start)
            )
            series = Series(
                ceil_div(part.outputs, width), across, depth * width, width, panels, streams
            )
            done = self._skip_zeros(builder, product, series, share)
            multiply(builder, self.tile, product, replace(series, first=done), None)

    def _keep_only(self, builder: Builder, chosen: Pointer, window: Pointer, channels: int) -> None:
        width, pitch = self.tile.width, self.source.strides[3]
        for c in builder.range(channels, step=window.lanes):
            is_dropped = (chosen + c).load().equals(0)
            first = window + (c // width * self.slice_stride + c % width)
            for pixel in builder.range(self.slice_stride - pitch + 1, step=pitch):
                (first + pixel).store((first + pixel).load().where(is_dropped, 0))

    def _skip_zeros(self, builder: Builder, of: Product, series: Series, share: PatchShare) -> int:
        """Returns how many panels that has done. A block that is cut short may have gaps."""
        if not (how := self.skipping):
            return 0
        record, done = (share.scratch + self.record).cast(WORDS), builder.variable(0)
        carried, last = (share.scratch + self.carried).cast(of.w.dtype), of.depth - 1
        apart = prod(share.part.kernel) if share.patches.rows.channel_major else Const(1)
        with builder.when(how.stride is None or offset_at(of.steps, last) == last * how.stride):
            survey_across(builder, of, how, record, apart)
            with builder.when(record[0] == Verdict.SPARSE):
                done.value = multiply_nonzeros(
                    builder, self.tile, of, series, None, how, record, carried
                )
        return done.value

    def _fill_rows(self, builder: Builder, table: Pointer, part: Nest, order: Reduction) -> None:
        entry, width = builder.variable(table), self.tile.width
        for index in builder.grid(order.ordered(part.reduction)):
            c, *taps = order.unordered(index)
            within = dot((c % width, *taps), self.source.step_strides)
            entry.value[0] = c // width * self.slice_stride + within
            entry.value += 1

    def _inputs(self, builder: Builder, worker: Worker, block: Nest, window: Pointer) -> Pointer:
        if self.source.staging == "none":
            return first_input(builder, worker, block)
        channels = block.outputs if self.tile.depthwise else block.inputs
        summed = Box((0, 0, 0, 0), block.reduction)
        slices = Slices(Const(self.tile.width), self.slice_stride)
        self.source.stage(builder, worker, block, summed, channels, window, slices)
        return window

    def _pack_gradients(
        self, builder: Builder, worker: Worker, part: Nest, box: Box, panels: Pointer
    ) -> None:
        width, axes = self.tile.width, zip(box.start, box.extents, part.pixels, strict=True)
        spans = tuple(Span(start, count, Const(1), size) for start, count, size in axes)
        dy = Operand.bind(builder, worker, part.w, part.dtype)
        strides = dense_strides(box.extents, width)
        slices = Slices(Const(width), width * prod(box.extents))
        gather_window(builder, dy, spans, part.outputs, InputRules(), panels, strides, slices)


@dataclass(frozen=True)
class PatchRepair:
    """Sums a patch again, directly, where it is not finite or the guard doubts it.

    It alone sums one whose x has less than a `density` of so many percent.
    """

    patches: Patches
    method: Method
    guard: PatchGuard | None
    density: int | None

    def run(
        self, builder: Builder, worker: Worker, share: PatchShare, doubt: int, first: Pointer
    ) -> None:
        """The `first` share's sums are those that were judged."""
        guard, only = self.guard, None
        if guard and guard.by_rows:
            only = Selection(doubt == Doubt.ROWS, guard.doubted(first))
        with builder.when(doubt != Doubt.NONE):
            own = replace(share, patches=self.patches, only=only)
            _sum_in_rounds(builder, worker, self.method, own)


def alone_kernel(
    builder: Builder,
    worker: Worker,
    nest: Nest,
    patches: Patches,
    method: Method,
    repair: PatchRepair | None,
) -> None:
    """A task is the only share of its patch."""
    scratch = worker.scratch(builder)
    for patch in worker.tasks(builder):
        share = PatchShare(patches.part(nest, patch), patches, 0, scratch.cast(nest.dtype), scratch)
        doubt = builder.variable(int(Doubt.ALL))
        with builder.when(
            _is_dense(builder, worker, share.part, repair.density if repair else None)
        ):
            _sum_in_rounds(builder, worker, method, share)
            if repair:
                doubt.value = _doubt(builder, worker, share, repair)
        if repair:
            repair.run(builder, worker, share, doubt.value, share.sums)
        _store(builder, worker, share)


def shares_kernel(
    builder: Builder,
    worker: Worker,
    nest: Nest,
    patches: Patches,
    method: Method,
    density: int | None,
) -> None:
    count = prod(patches.grid(nest))
    for task in worker.tasks(builder):
        share = _in_workspace(builder, worker, nest, patches, task % count, task // count)
        with builder.when(_is_dense(builder, worker, share.part, density)):
            _sum_in_rounds(builder, worker, method, share)


def repairing_kernel(builder: Builder, worker: Worker, nest: Nest, repair: PatchRepair) -> None:
    """The shares of the patches that wait for it."""
    patches = repair.patches
    count, waiting = prod(patches.grid(nest)), _waiting(builder, worker, nest, patches)
    for task in worker.tasks(builder):
        share = _in_workspace(builder, worker, nest, patches, task % count, task // count)
        first = share.sums + -(share.index * patches.size)
        repair.run(builder, worker, share, waiting[task % count], first)


def combining_kernel(
    builder: Builder,
    worker: Worker,
    nest: Nest,
    patches: Patches,
    repair: PatchRepair | None,
    again: bool,
) -> None:
    """Store each patch, or leave it waiting for its `repair`."""
    waiting = _waiting(builder, worker, nest, patches)
    for patch in worker.tasks(builder):
        with builder.when(not again or waiting[patch] != 0):
            share = _in_workspace(builder, worker, nest, patches, patch, 0)
            shape = prod(share.part.reduction), share.part.outputs
            if repair:
                waiting[patch] = Doubt.ALL
            with builder.when(
                _is_dense(builder, worker, share.part, repair.density if repair else None)
            ):
                _add_shares(builder, share.sums, shape, patches.chunk, patches.shares, patches.size)
                if repair:
                    waiting[patch] = _doubt(builder, worker, share, repair)
            with builder.when(repair is None or waiting[patch] == 0):
                _store(builder, worker, share)


def _sum_in_rounds(builder: Builder, worker: Worker, method: Method, share: PatchShare) -> None:
    patches, rounds = share.patches, share.patches.rounds
    if rounds is None:
        method.sum_share(builder, worker, share)
        return
    finer = replace(patches, shares=patches.shares * rounds)
    sums = share.scratch.cast(share.sums.dtype) + patches.size * is_known(patches.shares, 1)
    for earlier in builder.range(rounds):
        index = share.index * rounds + earlier
        method.sum_share(builder, worker, replace(share, patches=finer, index=index, sums=sums))
        add_round(builder, share.sums, sums, patches.size, earlier)


def _in_workspace(
    builder: Builder, worker: Worker, nest: Nest, patches: Patches, patch: int, index: int
) -> PatchShare:
    sums = worker.operand(builder, Slot.WORKSPACE, nest.dtype)
    sums += (patch * patches.shares + index) * patches.size
    return PatchShare(patches.part(nest, patch), patches, index, sums, worker.scratch(builder))


def _waiting(builder: Builder, worker: Worker, nest: Nest, patches: Patches) -> Pointer:
    """A word for each patch, after all sums."""
    size = prod(patches.grid(nest)) * patches.shares * patches.size
    return (worker.operand(builder, Slot.WORKSPACE, nest.dtype) + size).cast(WORDS)


def _is_dense(builder: Builder, worker: Worker, part: Nest, density: int | None) -> object:
    return density is None or _sampled_density(builder, worker, part) >= density


@routine
def _sampled_density(builder: Builder, worker: Worker, part: Nest) -> int:
    """The percent of x that is not zero, at some pixels from all over it."""
    x, sizes = Operand.bind(builder, worker, part.x, part.dtype), [axis.size for axis in part.axes]
    samples, nonzeros = minimum(_SAMPLED_PIXELS, prod(sizes)), builder.variable(0)
    for i in builder.range(samples):
        pixel = unravel((i * prod(sizes) // samples + i * i) % prod(sizes), sizes)
        for c, count in builder.vectors(part.inputs, x.start.lanes):
            change = x.reading(builder, c, pixel[0], partial(Pointer.load, count=count))
            value = change(x.at(c, pixel).load(count, x.channel))
            nonzeros.value += count_bits((~value.equals(0)).bits())
    return 100 * nonzeros.value // maximum(samples * part.inputs, 1)


def _doubt(builder: Builder, worker: Worker, share: PatchShare, repair: PatchRepair) -> int:
    part, patches, sums = share.part, share.patches, share.sums
    if repair.guard:
        strides, shares = (share.strides[0], share.strides[3]), (patches.shares, patches.size)
        return judge(builder, worker, part, repair.guard, sums, strides, shares)
    checksum = builder.variable(builder.zero(sums.dtype))
    for row in builder.range(prod(part.reduction)):
        for k in builder.range(part.outputs, step=sums.lanes):
            checksum.value += (sums + (row * patches.chunk + k)).load() * 0.0
    return select(checksum.value.is_nan().any(), Doubt.ALL, Doubt.NONE)


def _store(builder: Builder, worker: Worker, share: PatchShare) -> None:
    part, order = share.part, share.patches.rows

    def ordered(view: View) -> View:
        return replace(view, axes=order.ordered(view.axes))

    result = replace(part, y=ordered(part.y), residual=part.residual and ordered(part.residual))
    extents, output = order.ordered(part.reduction), Output.bind(builder, worker, result)
    strides = dense_strides(extents, share.patches.chunk)
    store_block(builder, share.sums, strides, extents, part.outputs, output)


@routine
def _add_shares(
    builder: Builder, sums: Pointer, shape: tuple[int, int], pitch: int, shares: int, distance: int
) -> None:
    """Add the later shares to the first."""
    for row in builder.range(shape[0]):
        for k in builder.range(shape[1], step=sums.lanes):
            place = sums + (row * pitch + k)
            total = builder.variable(place.load())
            for share in builder.range(shares, 1):
                total.value += (place + share * distance).load()
            place.store(total.value)
