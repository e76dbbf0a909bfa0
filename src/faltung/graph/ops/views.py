"""Operations that move no values, or only copy them."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.node import Inferred, Op
from faltung.graph.placed import Placed
from faltung.graph.site import Site
from faltung.graph.sizes import Extents, agreed, are_known, broadcast
from faltung.pickles import stored
from faltung.problem.derivation import derived
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape


@stored("graph.Reshape")
@dataclass(frozen=True)
class Reshape(Op):
    shape: Extents
    is_view = True

    def infer(self, *shapes: Extents) -> Inferred:
        wanted, given = list(self.shape), list(shapes[0])
        if wanted.count(-1) > 1 or any(isinstance(n, int) and n < -1 for n in wanted):
            raise ValueError(f"shape may have one -1 and no other negative size, got {self.shape}")
        for size in [n for n in wanted if not isinstance(n, int) and n in given]:
            if size in given:
                wanted.remove(size)
                given.remove(size)
        if not are_known(*wanted, *given):
            return [None if n == -1 else n for n in self.shape]
        total, rest = (abs(prod(sizes)) for sizes in (given, wanted))  # type: ignore[arg-type]
        if not (rest and total % rest == 0 if -1 in wanted else total == rest):
            raise ValueError(f"shape {shapes[0]} cannot become {self.shape}")
        return [total // rest if n == -1 else n for n in self.shape]

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        (x,), order = inputs, (*range(len(site.shape)),)
        if view := x.reshaped(site.shape):
            return view
        if x.shape[:2] == site.shape[:2] and abs(x.strides[1]) < x.strides[2]:
            order = (0, *order[2:], 1)  # as after a pixel shuffle of a convolution's result
        y = site.result(order)
        if target := y.reshaped(x.shape):
            site.copy(x, target)
            return y
        return site.reshaped(x, site.shape)

    def fold(self, *arrays: Array) -> Array:
        return derived(np.reshape, arrays[0], self.shape)


@stored("graph.Transpose")
@dataclass(frozen=True)
class Transpose(Op):
    axes: Shape
    is_view = True

    def infer(self, *shapes: Extents) -> Inferred:
        if sorted(self.axes) != list(range(len(shapes[0]))):
            raise ValueError(f"axes must name each axis of shape {shapes[0]} once, got {self.axes}")
        return [shapes[0][axis] for axis in self.axes]

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        return inputs[0].transposed(self.axes)

    def fold(self, *arrays: Array) -> Array:
        return arrays[0].transpose(self.axes)


@stored("graph.Slice")
@dataclass(frozen=True)
class Slice(Op):
    axis: int
    bounds: tuple[Any, Any, Any]
    is_view = True

    def infer(self, *shapes: Extents) -> Inferred:
        shape: list[Any] = list(shapes[0])
        known = are_known(shape[self.axis], self.bounds)
        shape[self.axis] = len(self._taken(shape[self.axis])) if known else None
        return shape

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        return inputs[0].sliced(self.axis, self._taken(inputs[0].shape[self.axis]))

    def fold(self, *arrays: Array) -> Array:
        return arrays[0][(slice(None),) * self.axis + (slice(*self.bounds),)]

    def _taken(self, extent: int) -> range:
        return range(extent)[slice(*self.bounds)]


@stored("graph.Broadcast")
@dataclass(frozen=True)
class Broadcast(Op):
    shape: Extents
    is_view = True

    def infer(self, *shapes: Extents) -> Inferred:
        if any(isinstance(n, int) and n < 0 for n in self.shape):
            raise ValueError(f"shape must have no negative size, got {self.shape}")
        return broadcast(shapes[0], self.shape)

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        return inputs[0].broadcast(site.shape)

    def fold(self, *arrays: Array) -> Array:
        return np.broadcast_to(arrays[0], self.infer(arrays[0].shape))  # type: ignore[arg-type]


@stored("graph.Concat")
@dataclass(frozen=True)
class Concat(Op):
    """The nodes before it are told to write their results where it needs them."""

    axis: int
    selects = True

    def infer(self, *shapes: Extents) -> Inferred:
        if len(set(map(len, shapes))) > 1:
            raise ValueError(
                f"all tensors must have as many axes, got {', '.join(map(str, shapes))}"
            )
        return [
            (sum(column) if are_known(column) else None)
            if axis == self.axis
            else agreed(f"the sizes of axis {axis}", column)
            for axis, column in enumerate(zip(*shapes, strict=True))
        ]

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        whole, start = site.result(max(inputs, key=lambda part: prod(part.shape)).order), 0
        for part in inputs:
            place = whole.sliced(self.axis, range(start, start + part.shape[self.axis]))
            if place != part:
                site.copy(part, place)
            start += part.shape[self.axis]
        return whole

    def fold(self, *arrays: Array) -> Array:
        return derived(np.concatenate, arrays, self.axis)
