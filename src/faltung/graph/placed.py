"""Where tensors lie: strided views of buffers, and the buffers' places in one arena."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from faltung.api.arrays import Array, address, element_strides
from faltung.jit.integers import round_up
from faltung.problem.nest import Shape, dense_strides
from faltung.system.caches import CACHE_LINE

# What an address is relative to. The call's inputs and then its outputs come after these.
ABSOLUTE, ARENA, FIRST_ARGUMENT = 0, 1, 2


@dataclass(eq=False)
class Buffer:
    """In the arena, it lives from the `first` launch that touches it to the `last`."""

    base: int
    start: int = 0
    size: int = 0
    first: int | None = None
    last: int = 0
    owner: object = None  # keeps a constant's memory


class Placed(NamedTuple):
    """The offset and the strides count elements."""

    buffer: Buffer
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, constant: Array) -> Placed:
        buffer = Buffer(ABSOLUTE, address(constant), owner=constant)
        return cls(buffer, constant.dtype, constant.shape, element_strides(constant))

    @property
    def order(self) -> Shape:
        """Its axes from outermost in memory to innermost."""
        steps = [abs(s) if n > 1 else 0 for n, s in zip(self.shape, self.strides, strict=True)]
        return tuple(sorted(range(len(steps)), key=lambda axis: (steps[axis] > 0, -steps[axis])))

    @property
    def nbytes(self) -> int:
        """Of its distinct elements."""
        extents = (n if s else min(n, 1) for n, s in zip(self.shape, self.strides, strict=True))
        return prod(extents) * self.dtype.itemsize

    @property
    def flushes(self) -> bool:
        """Whether the CPU may round into it. That drops denormals, as the products to come will."""
        return self.buffer.base == ARENA and self.dtype.name == "bfloat16"

    def transposed(self, axes: Sequence[int]) -> Placed:
        shape, strides = (tuple(values[a] for a in axes) for values in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def sliced(self, axis: int, taken: range) -> Placed:
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + taken.start * strides[axis] * bool(taken)
        shape[axis], strides[axis] = (
            len(taken),
            strides[axis] * (taken.step if len(taken) > 1 else 1),
        )
        return Placed(self.buffer, self.dtype, tuple(shape), tuple(strides), offset)

    def broadcast(self, shape: Shape) -> Placed:
        own = (0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + (*own,))

    def reshaped(self, shape: Shape) -> Placed | None:
        """None if no strides can give these elements that shape."""
        if prod(shape) <= 1:
            return self._replace(shape=shape, strides=dense_strides(shape)[: len(shape)])
        old = [(n, s) for n, s in zip(self.shape, self.strides, strict=True) if n > 1]
        strides, left, step = [], 1, 1  # `left` is what remains of the run of old axes in hand
        for extent in reversed(shape):
            while left % extent:
                size, stride = old.pop()
                if left > 1 and stride != step * left:
                    return None
                left, step = left * size, step if left > 1 else stride
            strides.append(step)
            left, step = left // extent, step * extent
        return self._replace(shape=shape, strides=tuple(reversed(strides)))


def lay_out_arena(buffers: Iterable[Buffer]) -> int:
    """Give each buffer the lowest place that is free throughout its life. Returns the size."""
    live: list[Buffer] = []
    total = 0
    for buffer in sorted((b for b in buffers if b.first is not None), key=lambda b: b.first or 0):
        live = [other for other in live if other.last >= (buffer.first or 0)]
        buffer.start = position = 0
        for other in live:
            if other.start - buffer.start >= buffer.size:
                break
            buffer.start, position = round_up(other.start + other.size, CACHE_LINE), position + 1
        live.insert(position, buffer)
        total = max(total, buffer.start + buffer.size)
    return round_up(total, CACHE_LINE)
