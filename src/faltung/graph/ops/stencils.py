"""Pooling and resizing. A pool keeps nothing for its outputs, and a resize one place for each."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import floor, inf, prod
from operator import getitem
from typing import Any

import numpy as np

from faltung.algorithms.sweeps import SHORT, RowWay, rows_step, stencil_step
from faltung.api.arrays import Array
from faltung.graph.node import Inferred, Op
from faltung.graph.ops.coordinates import ARITHMETICS, Axis
from faltung.graph.placed import Placed
from faltung.graph.site import Site
from faltung.graph.sizes import Extent, Extents, are_known
from faltung.jit.integers import Const, ceil_div
from faltung.jit.tracing import unbranched
from faltung.kernels.stencil import LOWEST_PLACE, AdaptiveWindow, Interpolation, Pooling, PoolWindow
from faltung.kernels.stencil_rows import (
    LINES,
    PICKED_STRIDES,
    POOLED_COLUMNS,
    RESIZED_COLUMNS,
    line_length,
)
from faltung.pickles import stored
from faltung.problem.dtypes import FLOAT32
from faltung.problem.formula import COPY, Formula
from faltung.problem.frozen import dataclass
from faltung.problem.geometry import Geometry
from faltung.problem.nest import Shape

Method = tuple[Pooling | Interpolation, Sequence[Placed]]  # with its tables
WIDTHS = {"nearest": 1, "linear": 2, "cubic": 4}
# For vectors along the rows: the outputs in a row and in a task, and the inputs that int32 counts.
_SHORTEST_ROW, _SHORTEST_RUN, _LONGEST_ROW = 8, 16, 1 << 29
_MOST_SOURCES = 5  # vectors of inputs for one of outputs, which allows shrinking to a quarter


@dataclass(frozen=True, kw_only=True)
class Spatial(Op):
    """It treats each axis of (N, C, *spatial) after the channels on its own.

    `before` is a formula of each input, and `after` of each result.
    """

    before: Formula = COPY
    after: Formula = COPY

    @property
    def selects(self) -> bool:
        return not self.averages and self.before == self.after == COPY

    @property
    @abstractmethod
    def averages(self) -> bool:
        """Or else each output is one of the inputs."""

    @abstractmethod
    def outputs(self, axis: int, size: Any) -> Any:
        """How many there are on a spatial axis, or None if that is not known yet."""

    @abstractmethod
    def method(self, site: Site, sizes: Shape, axes: range) -> Method:
        """For some of the spatial axes. The later ones have been done, from these input sizes."""

    def row_way(self, site: Site, sizes: Shape) -> RowWay | None:
        """None if its vectors cannot lie along the last axis."""
        return None

    def infer(self, *shapes: Extents) -> Inferred:
        if 0 in shapes[0][2:]:
            raise ValueError(f"x has shape {shapes[0]}, but no spatial axis may be empty")
        return [*shapes[0][:2], *(self.outputs(axis, n) for axis, n in enumerate(shapes[0][2:]))]

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        """Vectors lie along the rows, if that spares a large copy or the channels are few.

        Otherwise they lie along the channels. With few of those, it takes one axis at a time.
        """
        (x,), op = inputs, self
        if site.shape[-1] >= _SHORTEST_ROW and 0 not in site.shape:
            is_planar, grows = x.strides[-1] == 1, prod(site.shape) > prod(x.shape)
            has_few, planar = x.shape[1] <= SHORT, tuple(range(len(x.shape)))
            if (has_few or is_planar or grows) and (way := self.row_way(site, x.shape[2:])):
                stays = has_few or (is_planar and not grows)
                y = site.result(planar if stays else (0, *planar[2:], 1))
                if has_few or y.strides[-1] == 1:
                    return self._along_rows(site, way, x, y)
        sizes, left = x.shape[2:], range(len(x.shape) - 2)
        while x.shape[1] <= SHORT and len(left) > 1:
            x = op._apply(site, sizes, left[-1:], x)
            op, left = replace(self, before=COPY), left[:-1]
        return op._apply(site, sizes, left, x)

    def _along_rows(self, site: Site, way: RowWay, x: Placed, result: Placed) -> Placed:
        planar, sizes = tuple(range(len(x.shape))), x.shape[2:]
        if x.strides[-1] != 1 and sizes[-1] > 1:
            x = site.copy(x, site.temporary(x.shape, planar, x.dtype))
        y = result if result.strides[-1] == 1 else site.temporary(site.shape, planar, result.dtype)
        method, tables = self.method(site, sizes, range(len(sizes)))
        formulas, strides = (self.before, self.after), (y.strides, x.strides)
        step = rows_step((y.dtype, x.dtype), method, formulas, y.shape, strides, way)
        site.sweep(step, [y, x, *tables], max(prod(x.shape), prod(y.shape)))
        return result if y is result else site.copy(y, result)

    def _apply(self, site: Site, sizes: Shape, spatial: range, x: Placed) -> Placed:
        """The longest of the other axes is made the innermost, by copies if need be."""
        axes, is_last = [axis + 2 for axis in spatial], spatial.start == 0
        shape = tuple(site.shape[axis] if axis in axes else n for axis, n in enumerate(x.shape))
        plain = [axis for axis in reversed(range(len(shape))) if axis not in axes]
        inner = 1 if shape[1] > SHORT else max(plain, key=shape.__getitem__)
        order = (*(axis for axis in x.order if axis != inner), inner)
        if x.strides[inner] != 1 and shape[inner] > 1:
            x = site.copy(x, site.temporary(x.shape, order, x.dtype))
        unfinished = site.dtype if self.after == COPY else FLOAT32
        y = result = site.result(order) if is_last else site.temporary(shape, order, unfinished)
        if y.strides[inner] != 1 and shape[inner] > SHORT:
            y = site.temporary(shape, order, y.dtype)
        op = self if is_last else replace(self, after=COPY)
        op._launch(site, self.method(site, sizes, spatial), axes, x, y)
        return result if y is result else site.copy(y, result)

    def _launch(self, site: Site, method: Method, axes: list[int], x: Placed, y: Placed) -> None:
        if elements := prod(y.shape):
            dtypes, strides = (y.dtype, x.dtype), (y.strides, x.strides)
            step = stencil_step(
                dtypes, method[0], (self.before, self.after), axes, y.shape, strides
            )
            site.sweep(step, [y, x, *method[1]], max(prod(x.shape), elements))


@dataclass(frozen=True)
class _Pooled(Spatial):
    kind: str

    @property
    def averages(self) -> bool:
        return self.kind != "max"

    @abstractmethod
    def along(self, axis: int, size: int, outputs: int) -> PoolWindow | AdaptiveWindow: ...

    def method(self, site: Site, sizes: Shape, axes: range) -> Method:
        every = tuple(map(self.along, range(len(sizes)), sizes, site.shape[2:]))
        own = every[axes.start : axes.stop]
        if axes.start:
            return Pooling(self.kind, own, owed=prod(axis.taps for axis in own)), ()
        return Pooling(self.kind, own, due=prod(axis.taps for axis in every[axes.stop :])), ()


@stored("graph.Pool")
@dataclass(frozen=True)
class Pool(_Pooled):
    """The window slides as the kernel of a one-channel convolution does.

    ONNX Runtime's may overhang an input that is too small for it. `overhang` then says what an
    average takes the missing part for: "padding" or "nothing".
    """

    window: Geometry
    ceil_mode: bool
    count_padding: bool = False
    overhang: str | None = None

    def outputs(self, axis: int, size: Any) -> int | None:
        if not isinstance(size, int):
            return None
        (before, after), step = self._padding(axis, size), self.window.stride[axis]
        room = before + size + after - self.window.spans[axis]
        rounds_up = self.ceil_mode or (room < 0 and self.overhang is not None)
        count = (room + (step - 1) * rounds_up) // step + 1
        if count < (0 if self.overhang else 1):
            raise ValueError(
                f"the window spans {self.window.spans}, which does not fit in a size of {size} "
                f"with padding {before, after}"
            )
        return count - (self.ceil_mode and (count - 1) * step >= before + size)

    def along(self, axis: int, size: int, outputs: int) -> PoolWindow:
        (before, after), window = self._padding(axis, size), self.window
        end = size + after
        if self.overhang == "padding":
            end = max(end, window.spans[axis] - before)
        sliding = window.w_shape[2 + axis], window.stride[axis], window.dilation[axis], before
        return PoolWindow(size, *sliding, end if self.count_padding else None)

    def row_way(self, site: Site, sizes: Shape) -> RowWay | None:
        window = self.along(len(sizes) - 1, sizes[-1], site.shape[-1])
        columns = (LINES - line_length(window, 0, 1)) // window.stride
        sources = window.stride if window.stride in PICKED_STRIDES else 0
        return RowWay(min(columns, POOLED_COLUMNS), sources) if columns >= _SHORTEST_RUN else None

    def _launch(self, site: Site, method: Method, axes: list[int], x: Placed, y: Placed) -> None:
        """On a signal of few channels, the windows that lie wholly inside it fill the vectors."""
        pooling: Any = method[0]
        if len(x.shape) > 3 or max(x.shape[:2]) > SHORT:
            super()._launch(site, method, axes, x, y)
            return
        (window,), outputs, (span,) = pooling.axes, range(y.shape[2]), self.window.spans
        first = min(ceil_div(window.before, window.stride), len(outputs))
        stop = max(first, (window.size + window.before - span) // window.stride + 1)
        for edge in (outputs[:first], outputs[stop:]):
            moved = replace(window, before=window.before - edge.start * window.stride)
            super()._launch(site, (replace(pooling, axes=(moved,)), ()), axes, x, y.sliced(2, edge))
        starts = range(-window.before, window.size, window.stride)[first:stop]
        rows, inside = x.sliced(2, starts), y.sliced(2, outputs[first:stop])
        rows = rows._replace(shape=(*rows.shape, span), strides=(*rows.strides, x.strides[2]))
        inside = inside._replace(shape=(*inside.shape, 1), strides=(*inside.strides, 0))
        whole = replace(window, size=span, before=0, end=None)
        super()._launch(site, (replace(pooling, axes=(whole,)), ()), [3], rows, inside)

    def _padding(self, axis: int, size: int) -> tuple[int, int]:
        return self.window.padding_for((size,) * len(self.window.stride))[axis]


@stored("graph.AdaptivePool")
@dataclass(frozen=True)
class AdaptivePool(_Pooled):
    sizes: Extents

    def outputs(self, axis: int, size: Any) -> Extent:
        return _at_least_one(self.sizes[axis])

    def along(self, axis: int, size: int, outputs: int) -> AdaptiveWindow:
        return AdaptiveWindow(size, outputs)


@stored("graph.Resize")
@dataclass(frozen=True)
class Resize(Spatial):
    """Scales, if given, place the outputs; sizes, if given, count them."""

    sizes: Extents | None
    scales: tuple[Any, ...] | None
    mode: str
    coordinates: str
    rounding: str
    cubic_coefficient: float
    arithmetic: str = "float64"

    @property
    def averages(self) -> bool:
        return self.mode != "nearest"

    def outputs(self, axis: int, size: Any) -> Extent | None:
        scale = self.scales[axis] if self.scales else 1
        if are_known(scale) and not 0 < scale < inf:
            raise ValueError(f"each scale must be positive and finite, got {scale}")
        if self.sizes is not None:
            return _at_least_one(self.sizes[axis])
        return _at_least_one(floor(size * scale)) if are_known(size, scale) else None

    def places(self, axis: int, size: int, outputs: int) -> Array:
        """Where each output lies in the input: on one of its elements, for "nearest"."""
        scale, rounding = (
            self.scales and self.scales[axis],
            None if self.averages else self.rounding,
        )
        with np.errstate(all="ignore"):
            places = ARITHMETICS[self.arithmetic](
                Axis(size, outputs, scale or None, self.coordinates, rounding)
            )
        # Unlike `clip`, these keep even the NaN of an absurd scale near the image.
        return np.asarray(np.fmax(np.fmin(places, size), LOWEST_PLACE))

    def row_way(self, site: Site, sizes: Shape) -> RowWay | None:
        size, lanes = sizes[-1], site.lanes(FLOAT32)
        if site.dtype == np.float64 or size >= _LONGEST_ROW:
            return None
        if not (reach := unbranched(Resize._reach, self, sizes, site.shape[-1], lanes)):
            return None
        sources, is_narrow = ceil_div(min(reach, size), lanes), size < lanes
        fits = sources <= _MOST_SOURCES and (is_narrow or sources * lanes <= size)
        return RowWay(RESIZED_COLUMNS[WIDTHS[self.mode]], sources, is_narrow) if fits else None

    def method(self, site: Site, sizes: Shape, axes: range) -> Method:
        own, outputs = (tuple(each[axis] for axis in axes) for each in (sizes, site.shape[2:]))
        dtype = site.dtype if site.dtype.kind == "f" else FLOAT32

        def tables() -> list[Placed]:
            made = unbranched(Resize._tables, self, axes, own, outputs, dtype)
            return [site.table(unbranched(getitem, made, which)) for which in range(3)]

        firsts = tuple(accumulate(outputs[:-1], initial=0))
        method = Interpolation(Const(WIDTHS[self.mode]), self.cubic_coefficient, own, firsts)
        return method, site.memo((self, axes, own, outputs, dtype), tables)

    def _reach(self, sizes: Shape, outputs: int, lanes: int) -> int:
        """The most inputs of a row that a vector of outputs spans, or 0 if they go backwards."""
        floors = np.floor(self.places(len(sizes) - 1, sizes[-1], outputs))
        if (np.diff(floors) < 0).any():
            return 0
        lasts, firsts = np.append(floors[lanes - 1 :: lanes], floors[-1]), floors[::lanes]
        return int((lasts[: len(firsts)] - firsts).max()) + WIDTHS[self.mode]

    def _tables(self, axes: range, sizes: Shape, outputs: Shape, dtype: Any) -> list[Array]:
        places = np.concatenate(list(map(self.places, axes, sizes, outputs)))
        floors = np.floor(places)
        fractions = 1 - (1 - (places - floors).astype(dtype))  # so that 1 - t is exact
        words = 2 * (floors.astype(np.int64) - LOWEST_PLACE) + (fractions > 0)
        narrow = words[-outputs[-1] :].astype(np.int32)  # for vectors along the rows
        return [words, fractions if self.averages else np.empty(0), narrow]


def _at_least_one(size: Extent) -> Extent:
    if isinstance(size, int) and size < 1:
        raise ValueError(f"each size of the result must be at least 1, got {size}")
    return size
