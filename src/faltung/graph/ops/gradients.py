"""Operations that only a backward pass has."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np

from faltung.algorithms.shapes import even_part
from faltung.algorithms.sweeps import SHORT, TASK_ELEMENTS
from faltung.api.arrays import Array
from faltung.graph.node import Inferred, Op
from faltung.graph.ops.census import Form, by_pixel, take_census
from faltung.graph.ops.channels import channels_last
from faltung.graph.ops.padding import Pad
from faltung.graph.ops.pointwise import Map, Reduce
from faltung.graph.ops.stencils import WIDTHS, AdaptivePool, Pool, Resize
from faltung.graph.placed import Placed
from faltung.graph.site import Site
from faltung.graph.sizes import Extent, Extents, broadcast
from faltung.jit.integers import ceil_div
from faltung.jit.steps import Step
from faltung.kernels.formulas import specialise_formula
from faltung.kernels.gradients import Blend, BlockTally, Unpooling, blend_kernel, unpooling_kernel
from faltung.pickles import stored
from faltung.problem.formula import COPY, Formula, Term, operand, result
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape

_WEIGHTED = Term("sub", (operand(1), operand(2))), Term("mul", (operand(0), result(0)))
_BLOCK_PIXELS = 256
_WINDOWS_A_BAND = 4  # those at a band's edges are searched twice
_NUMPY_PADDING = {"replicate": "edge", "circular": "wrap"}

Entries = tuple[Array, Array]  # for each output of an axis, the inputs that it reads, and weights


@stored("graph.Tally")
@dataclass(frozen=True)
class Tally(Op):
    """From g, x and a centre: each channel's sum of g, and then each one's of g (x - centre).

    With a `ticket`, g is the result of the `Tallied` that has the same.
    """

    over_batch: bool
    ticket: int | None = None

    def infer(self, *shapes: Extents) -> Inferred:
        batch, channels, *sizes = shapes[1]
        return [1 if self.over_batch else batch, 2 * channels, *[1] * len(sizes)]

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        shape, y = inputs[1].shape, site.result((*range(len(site.shape)),))
        g, x, centre = (each.broadcast(shape) for each in inputs)
        if _has_lanes(shape):
            blocks = site.memo((Tallied, self.ticket), list[Placed]) or [
                _tally(site, COPY, [x, centre, g], None, self.over_batch)
            ]
            totals = site.reshaped(y, (y.shape[0], 1, 2, shape[1]))
            Reduce("sum", (1,)).write(site, blocks, totals)
            return y
        axes = tuple(a for a in range(len(shape)) if a > 1 or (a == 0 and self.over_batch))
        sums, products = (y.sliced(1, range(at, at + shape[1])) for at in (0, shape[1]))
        Reduce("sum", axes).write(site, [g], sums)
        Reduce("sum", axes, _WEIGHTED).write(site, [g, x, centre], products)
        return y


@stored("graph.Tallied")
@dataclass(frozen=True)
class Tallied(Op):
    """A formula, whose pass also sums blocks for a `Tally`. Its x and centre come last."""

    formula: Formula
    ticket: int
    over_batch: bool

    def infer(self, *shapes: Extents) -> Inferred:
        return broadcast(*shapes[:-2])

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        if not _has_lanes(site.shape):
            return Map(self.formula).lower(site, *inputs[:-2])
        *operands, x, centre = (each.broadcast(site.shape) for each in inputs)
        y = site.result(channels_last(site.shape), reusable=range(len(operands)))
        own = y if by_pixel(y) else site.temporary(site.shape, channels_last(site.shape))
        blocks = _tally(site, self.formula, [x, centre, *operands], own, self.over_batch)
        site.memo((Tallied, self.ticket), list[Placed]).append(blocks)
        return y if own is y else site.copy(own, y)


def _has_lanes(shape: Shape) -> bool:
    return shape[1] > SHORT and prod(shape[2:]) > 1 and shape[0] > 0


def _tally(
    site: Site, formula: Formula, images: Sequence[Placed], y: Placed | None, over_batch: bool
) -> Placed:
    """The sums of each block, as (N or 1, blocks, 2, C)."""
    shape = images[0].shape
    rows = [
        by_pixel(x) or by_pixel(site.copy(x, site.temporary(shape, channels_last(shape))))
        for x in (*images, y)
        if x
    ]
    form = Form(partial(BlockTally, specialise_formula(formula), bool(y)), 2, _BLOCK_PIXELS)
    return take_census(site, form, [*filter(None, rows)], over_batch, rows[-1] if y else None)


@stored("graph.Adjoint")
@dataclass(frozen=True)
class Adjoint(Op):
    """The gradient of a linear operation on one spatial axis, which had `size` inputs there."""

    of: Pool | AdaptivePool | Resize | Pad
    axis: int
    size: Extent

    def infer(self, *shapes: Extents) -> Inferred:
        return [self.size if axis == self.axis + 2 else n for axis, n in enumerate(shapes[0])]

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        order, (x,) = channels_last(site.shape), inputs
        y = site.result(order)
        own = y if self._grouped(y) else site.temporary(site.shape, order)
        target = self._grouped(own)
        source = self._grouped(x) or self._grouped(site.copy(x, site.temporary(x.shape, order)))
        assert target
        assert source
        _, size, columns, channels = target.shape
        width = even_part(columns, ceil_div(TASK_ELEMENTS, channels * min(size, SHORT)))
        block = even_part(size, ceil_div(TASK_ELEMENTS, channels * width)), width
        of = Blend(site.dtype, target.shape, block, target.strides[:3], source.strides[:3])
        key = self, source.shape[1], site.dtype
        tables = site.memo(key, lambda: self._tables(site, size, source.shape[1]))
        site.sweep(Step(blend_kernel, (of,), prod(of.grid)), [own, source, *tables], prod(x.shape))
        return y if own is y else site.copy(own, y)

    def _grouped(self, x: Placed) -> Placed | None:
        """As (earlier axes, this one, later ones, C), with contiguous channels."""
        at, last = self.axis + 1, x.transposed(channels_last(x.shape))
        shape = prod(last.shape[:at]), last.shape[at], prod(last.shape[at + 1 : -1]), x.shape[1]
        return last.reshaped(shape) if x.strides[1] == 1 or x.shape[1] == 1 else None

    def _tables(self, site: Site, size: int, outputs: int) -> list[Placed]:
        reads, weights = np.broadcast_arrays(*self._entries(size, outputs))
        readers, taps = np.nonzero(weights)
        reads, weights = reads[readers, taps], weights[readers, taps].astype(site.dtype)
        order = np.argsort(reads, kind="stable")
        starts = np.searchsorted(reads[order], np.arange(size + 1))
        words = (np.ascontiguousarray(each, np.int64) for each in (starts, readers[order]))
        return list(map(site.table, (*words, weights[order])))

    def _entries(self, size: int, outputs: int) -> Entries:
        of, each = self.of, np.arange(outputs)[:, None]
        if isinstance(of, Resize):
            return _interpolated(of, of.places(self.axis, size, outputs)[:, None], size)
        if isinstance(of, Pad):
            mode = _NUMPY_PADDING.get(of.mode, of.mode)
            return np.pad(np.arange(size), of.pairs[self.axis + 2], mode)[:, None], np.ones(1)  # type: ignore[call-overload]
        if isinstance(of, AdaptivePool):
            first, stop = each * size // outputs, -(-(each + 1) * size // outputs)
            reads = first + np.arange((stop - first).max())
            return reads, (reads < stop) / (stop - first)
        window = of.along(self.axis, size, outputs)
        reads = each * window.stride - window.before + np.arange(window.taps) * window.dilation
        inside = (reads >= 0) & (reads < size)
        counted = inside if window.end is None else reads < window.end
        return reads, inside / np.maximum(counted.sum(1, keepdims=True), 1)


def _interpolated(resize: Resize, places: Array, size: int) -> Entries:
    width, a = WIDTHS[resize.mode], resize.cubic_coefficient
    taps = np.floor(places) + np.arange(width) - (width - 1) // 2
    d = abs(taps - places)
    cubic = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2)
    return taps.clip(0, size - 1).astype(np.int64), cubic if width == 4 else 1 - d


@stored("graph.Unpool")
@dataclass(frozen=True)
class Unpool(Op):
    """The gradient of a max pool, from its input and that of its result."""

    of: Pool

    def infer(self, *shapes: Extents) -> Inferred:
        return shapes[0]

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        order, (batch, channels, *sizes) = channels_last(site.shape), site.shape
        x, dy = (
            each if each.strides[1] == 1 else site.copy(each, site.temporary(each.shape, order))
            for each in inputs
        )
        dx = site.result(order)
        own = dx if dx.strides[1] == 1 else site.temporary(site.shape, order)
        windows = tuple(map(self.of.along, range(len(sizes)), sizes, dy.shape[2:]))
        rows = ceil_div(TASK_ELEMENTS, channels * prod(sizes[1:]))
        band = max(rows, _WINDOWS_A_BAND * self.of.window.spans[0])
        strides = tuple((each.strides[0], *each.strides[2:]) for each in (own, x, dy))
        of = Unpooling(site.dtype, windows, dy.shape[2:], channels, band, strides)
        site.sweep(Step(unpooling_kernel, (of,), batch * of.bands), [own, x, dy], prod(x.shape))
        return dx if own is dx else site.copy(own, dx)
