"""Pooling and resizing, as tables of the inputs that each output reads along an axis."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from math import floor, inf, prod
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung._arrays import Array
from faltung.algorithms.sweeps import SHORT, Table, stencil_step
from faltung.graph.node import Inferred, Op
from faltung.graph.placed import Placed
from faltung.graph.sizes import Extent, Extents, are_known
from faltung.problem.dtypes import FLOAT32
from faltung.problem.formula import COPY, Formula
from faltung.problem.geometry import Geometry

if TYPE_CHECKING:
    from faltung.graph.lowering import Site

COORDINATES = (
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "align_corners",
    "asymmetric",
)
ROUNDINGS: dict[str, Any] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


@dataclass(frozen=True, kw_only=True)
class Spatial(Op):
    """It treats each axis of (N, C, *spatial) after the channels on its own.

    `before` is a formula of each input, and `after` of each result.
    """

    before: Formula = COPY
    after: Formula = COPY

    @property
    def selects(self) -> bool:
        return self.combination == "max" and self.before == self.after == COPY

    @property
    @abstractmethod
    def combination(self) -> str:
        """Of the inputs that an output reads: their weighted "sum", or their "max"."""

    @abstractmethod
    def outputs(self, axis: int, size: Any) -> Any:
        """How many there are on a spatial axis, or None if that is not known yet."""

    @abstractmethod
    def table(self, axis: int, size: int, outputs: int) -> Table: ...

    def infer(self, *shapes: Extents) -> Inferred:
        if 0 in shapes[0][2:]:
            raise ValueError(f"x has shape {shapes[0]}, but no spatial axis may be empty")
        return [*shapes[0][:2], *(self.outputs(axis, n) for axis, n in enumerate(shapes[0][2:]))]

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        """Vectors lie along the channels. With few of those, it takes one axis at a time."""
        (x,), axes = inputs, range(2, len(site.shape))
        tables = {axis: self.table(axis - 2, x.shape[axis], site.shape[axis]) for axis in axes}
        op = self
        if x.shape[1] <= SHORT:
            for axis in reversed(axes[1:]):
                x = op._apply(site, {axis: tables.pop(axis)}, x, is_last=False)
                op = replace(self, before=COPY)
        return op._apply(site, tables, x, is_last=True)

    def _apply(self, site: Site, tables: dict[int, Table], x: Placed, is_last: bool) -> Placed:
        """The longest axis without a table is made the innermost, by copies if need be."""
        shape = tuple(site.shape[axis] if axis in tables else n for axis, n in enumerate(x.shape))
        plain = [axis for axis in reversed(range(len(shape))) if axis not in tables]
        inner = 1 if shape[1] > SHORT else max(plain, key=shape.__getitem__)
        order = (*(axis for axis in x.order if axis != inner), inner)
        if x.strides[inner] != 1 and shape[inner] > 1:
            x = site.copy(x, site.temporary(x.shape, order, x.dtype))
        unfinished = site.dtype if self.after == COPY else FLOAT32
        y = result = site.result(order) if is_last else site.temporary(shape, order, unfinished)
        if y.strides[inner] != 1 and shape[inner] > SHORT:
            y = site.temporary(shape, order, y.dtype)
        if prod(shape):
            dtypes, strides = (y.dtype, x.dtype), (y.strides, x.strides)
            formulas = self.before, self.after if is_last else COPY
            step, *read = stencil_step(dtypes, self.combination, formulas, tables, shape, strides)
            site.sweep(step, [y, x, *map(site.constant, read)], max(prod(x.shape), prod(shape)))
        return result if y is result else site.copy(y, result)


@dataclass(frozen=True)
class Pool(Spatial):
    """The window slides as the kernel of a one-channel convolution does."""

    kind: str
    window: Geometry
    ceil_mode: bool
    count_padding: bool = False

    @property
    def combination(self) -> str:
        return "max" if self.kind == "max" else "sum"

    def outputs(self, axis: int, size: Any) -> int | None:
        if not isinstance(size, int):
            return None
        (before, after), step = self._padding(axis, size), self.window.stride[axis]
        room = before + size + after - self.window.spans[axis]
        count = (room + (step - 1) * self.ceil_mode) // step + 1
        if count < 1:
            raise ValueError(
                f"the window spans {self.window.spans}, which does not fit in a size of {size} "
                f"with padding {before, after}"
            )
        return count - (self.ceil_mode and (count - 1) * step >= before + size)

    def table(self, axis: int, size: int, outputs: int) -> Table:
        (before, after), window = self._padding(axis, size), self.window
        taps = np.arange(window.w_shape[2 + axis]) * window.dilation[axis]
        inputs = np.arange(outputs)[:, None] * window.stride[axis] - before + taps
        real = (inputs >= 0) & (inputs < size)
        counted = inputs < size + after if self.count_padding else real
        return _table(inputs, real / np.maximum(counted.sum(axis=1, keepdims=True), 1))

    def _padding(self, axis: int, size: int) -> tuple[int, int]:
        return self.window.padding_for((size,) * len(self.window.stride))[axis]


@dataclass(frozen=True)
class AdaptivePool(Spatial):
    kind: str
    sizes: Extents

    @property
    def combination(self) -> str:
        return "max" if self.kind == "max" else "sum"

    def outputs(self, axis: int, size: Any) -> Extent:
        return _at_least_one(self.sizes[axis])

    def table(self, axis: int, size: int, outputs: int) -> Table:
        edges = np.arange(outputs + 1)[:, None] * size
        first, end = edges[:-1] // outputs, -(-edges[1:] // outputs)
        inputs = first + np.arange((end - first).max())
        return _table(inputs, (inputs < end) / (end - first))


@dataclass(frozen=True)
class Resize(Spatial):
    """Scales, if given, place the outputs; sizes, if given, count them."""

    sizes: Extents | None
    scales: tuple[Any, ...] | None
    mode: str
    coordinates: str
    rounding: str
    cubic_coefficient: float

    @property
    def combination(self) -> str:
        return "max" if self.mode == "nearest" else "sum"  # the maximum of one input is a copy

    def outputs(self, axis: int, size: Any) -> Extent | None:
        scale = self.scales[axis] if self.scales else 1
        if are_known(scale) and not 0 < scale < inf:
            raise ValueError(f"each scale must be positive and finite, got {scale}")
        if self.sizes is not None:
            return _at_least_one(self.sizes[axis])
        return _at_least_one(floor(size * scale)) if are_known(size, scale) else None

    def table(self, axis: int, size: int, outputs: int) -> Table:
        places = self._places(axis, size, outputs)[:, None]
        if self.mode == "nearest":
            inputs, weights = ROUNDINGS[self.rounding](places), np.ones_like(places)
        else:
            inputs = np.floor(places) + ([0, 1] if self.mode == "linear" else [-1, 0, 1, 2])
            d, a = abs(inputs - places), self.cubic_coefficient
            cubic = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2)
            weights = 1 - d if self.mode == "linear" else cubic
        # Unlike `clip`, these keep even the NaN of an absurd scale within the image.
        return _table(np.fmax(np.fmin(inputs, size - 1), 0).astype(np.int64), weights)

    def _places(self, axis: int, size: int, outputs: int) -> Array:
        """Where each output lies in the input. Dividing last keeps whole numbers whole."""
        index = np.arange(outputs, dtype=np.float64)
        old, new = (size, outputs) if self.scales is None else (1, self.scales[axis])
        if self.coordinates == "asymmetric":
            return np.asarray(index * old / new)
        if self.coordinates == "align_corners" or (
            self.coordinates == "pytorch_half_pixel" and outputs == 1
        ):
            return index * (size - 1) / max(outputs - 1, 1)
        shift = (size - outputs * old / new) / 2 * (self.coordinates == "half_pixel_symmetric")
        return np.asarray((index + 0.5) * old / new - 0.5 + shift)


def _at_least_one(size: Extent) -> Extent:
    if isinstance(size, int) and size < 1:
        raise ValueError(f"each size of the result must be at least 1, got {size}")
    return size


def _table(inputs: Array, weights: Array) -> Table:
    """From a row for each output. What has no weight is not read, so its NaN stays in place."""
    read = weights != 0
    return Table(np.concatenate([[0], read.sum(axis=1).cumsum()]), inputs[read], weights[read])
