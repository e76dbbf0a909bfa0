"""A weight gradient in words of two bfloat16. Its sum runs over pixels, so a word is two of them.

A block's window of x is turned into a plane for each channel, flattened with its halo, in which a
tap is an offset. dy is flattened alike, with zeros in the halo. Zero times Inf is NaN, so a patch
that comes out not finite is summed again directly.
"""

from __future__ import annotations

from math import nan, prod

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import Const, ceil_div, minimum
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.kernels.copies import Slices, copy_rows, fill_with_zeros
from faltung.kernels.matrix import Bands, form_bands, multiply_bands
from faltung.kernels.operands import Operand, rounding
from faltung.kernels.panels import interleave
from faltung.kernels.patches import PatchShare
from faltung.kernels.splitting import has_whole_column
from faltung.kernels.tile import Product, Series, Tile, multiply
from faltung.kernels.window import InputRules, Span, TileInput, gather_window
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Box, Nest, Shape, dense_strides, dot

_TERMS = np.dtype(np.uint16)


@dataclass(frozen=True)
class Planes:
    """Of x, in pixels. A channel has `length` for each window: one in all, or one for each tap."""

    window: Shape
    length: int
    channel: int
    taps: Shape  # the distance from one to the next
    apart: bool  # each tap has a window


@dataclass(frozen=True)
class PairScratch:
    """Offsets, in bytes."""

    rows: int
    places: int
    window: int
    planes: int
    panels: int
    bands: int


@dataclass(frozen=True)
class Pairing:
    """`depth`, `panel` and the distances to the low parts of split factors count words."""

    tile: Tile
    block: Shape
    source: TileInput
    planes: Planes
    depth: int
    panel: int
    x_low: int | None
    dy_low: int | None
    scratch: PairScratch

    def sum_share(self, builder: Builder, worker: Worker, share: PatchShare) -> None:
        part, layout, width = share.part, self.scratch, self.tile.width
        rows, places = ((share.scratch + at).cast(WORDS) for at in (layout.rows, layout.places))
        window, planes, panels = (
            (share.scratch + at).cast(part.dtype)
            for at in (layout.window, layout.planes, layout.panels)
        )
        height, bands = prod(part.reduction), self._bands(worker, share)
        self._fill_tables(builder, share, rows, places)
        if bands:
            form_bands(builder, bands, rows, height, False)
        for earlier, box in share.blocks(builder, self.block, part.pixels):
            self._lay_planes(builder, worker, part, box, window, rounding(planes, self.x_low))
            self._pack_gradients(builder, worker, part, box, rounding(panels, self.dy_low))
            x, sums = planes.cast(_TERMS), share.sums
            product = Product(x, rows, Const(1), height, self.depth, panels, sums, places, earlier)
            series = Series(ceil_div(part.outputs, width), 0, self.panel, width, panels)
            if bands:
                multiply_bands(builder, self.tile, product, series, None, bands)
            else:
                multiply(builder, self.tile, product, series, None)
            if self.dy_low is None:
                continue
            for k in builder.range(part.outputs, step=width):
                panel, count = panels + k // width * self.panel, minimum(width, part.outputs - k)
                whole = has_whole_column(builder, panel, self.dy_low, self.depth, count)
                with builder.when(whole != 0):  # which has the patch summed again
                    sums.store(builder.zero(sums.dtype).like(nan))

    def _bands(self, worker: Worker, share: PatchShare) -> Bands | None:
        if worker.matrix_unit is None:
            return None
        x_low, dy_low = (0 if low is None else low for low in (self.x_low, self.dy_low))
        scratch = share.scratch + self.scratch.bands
        return Bands(worker.matrix_unit, scratch, self.planes.channel, 2 * x_low, dy_low)

    def _fill_tables(
        self, builder: Builder, share: PatchShare, rows: Pointer, places: Pointer
    ) -> None:
        """The channels run fastest, since they lie at one stride."""
        row, (channels, *kernel) = builder.variable(0), share.part.reduction
        for *taps, c in builder.grid((*kernel, channels)):
            rows[row.value] = c * self.planes.channel + dot(taps, self.planes.taps)
            places[row.value] = dot((c, *taps), share.strides)
            row.value += 1

    def _lay_planes(
        self, builder: Builder, worker: Worker, part: Nest, box: Box, window: Pointer, to: Pointer
    ) -> None:
        """A block that is cut short is gathered whole, so that nothing stale is multiplied."""
        block = part.within(Box(box.start, self.block))
        planes, kernel = self.planes, part.kernel[1:]
        for tap in builder.grid(kernel if planes.apart else (1, 1, 1)):
            summed = Box((0, *tap), (part.inputs, *((1, 1, 1) if planes.apart else kernel)))
            self.source.stage(builder, worker, block, summed, part.inputs, window)
            target = to + dot(tap, planes.taps)
            _transpose(builder, window, self.source.strides[3], part.inputs, target, planes)

    def _pack_gradients(
        self, builder: Builder, worker: Worker, part: Nest, box: Box, panels: Pointer
    ) -> None:
        width, window = self.tile.width, self.planes.window
        axes = zip(box.start, window, box.extents, strict=True)
        spans = tuple(Span(start, count, Const(1), start + real) for start, count, real in axes)
        dy = Operand.bind(builder, worker, part.w, part.dtype)
        strides, slices = dense_strides(window, width), Slices(Const(width), 2 * self.panel)
        gather_window(builder, dy, spans, part.outputs, InputRules(), panels, strides, slices)
        for k in builder.range(part.outputs, step=width):
            _pair_rows(builder, slices.place(panels, k), prod(window), self.depth, Const(width))


@routine
def _transpose(
    builder: Builder, window: Pointer, pitch: int, channels: int, target: Pointer, planes: Planes
) -> None:
    pixels = prod(planes.window)
    whole = ceil_div(pixels, window.lanes) * window.lanes
    copy_rows(builder, window, (1, pitch), target, planes.channel, (channels, pixels))
    for c in builder.range(channels):
        fill_with_zeros(builder, target + (c * planes.channel + whole), planes.length - whole)


@routine
def _pair_rows(builder: Builder, panel: Pointer, rows: int, depth: int, width: int) -> None:
    fill_with_zeros(builder, panel + rows * width, (2 * depth - rows) * width)
    interleave(builder, panel, depth, width)
