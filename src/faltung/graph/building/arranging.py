"""Nodes that arrange values anew. Most cost nothing: their result is a view."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

from faltung.graph.building.core import Core, Tensor, checked_axis, checked_extent, checked_extents
from faltung.graph.ops.padding import Pad
from faltung.graph.ops.views import Broadcast, Concat, Reshape, Slice, Transpose
from faltung.graph.sizes import are_known, derive
from faltung.pickles import stored
from faltung.problem.checks import choice, integer, is_sequence
from faltung.problem.dtypes import BYTE_RANGES
from faltung.problem.geometry import PADDING_MODES


class Arranging(Core):
    def reshape(self, x: Any, shape: Sequence[Any], *, name: str | None = None) -> Tensor:
        """The same elements in C order, in this shape. One size may be -1."""
        with self._adding("reshape", name):
            return self._add(Reshape(checked_extents("shape", shape)), x)

    def flatten(self, x: Any, axis: int = 1, *, name: str | None = None) -> Tensor:
        """Join the axes from this one on."""
        with self._adding("flatten", name):
            x = self._tensor(x)
            axis = checked_axis(axis, x.ndim)
            return self.reshape(x, (*x.shape[:axis], prod(x.shape[axis:])))

    def transpose(self, x: Any, axes: Sequence[int], *, name: str | None = None) -> Tensor:
        """Axis i of the result is `axes[i]` of x."""
        with self._adding("transpose", name):
            x = self._tensor(x)
            return self._add(Transpose(tuple(checked_axis(axis, x.ndim) for axis in axes)), x)

    def expand(self, x: Any, shape: Sequence[Any], *, name: str | None = None) -> Tensor:
        """Broadcast x with a shape."""
        with self._adding("expand", name):
            return self._add(Broadcast(checked_extents("shape", shape)), x)

    def slice(
        self,
        x: Any,
        axis: int,
        start: Any = None,
        stop: Any = None,
        step: Any = None,
        *,
        name: str | None = None,
    ) -> Tensor:
        """`start:stop:step` on one axis, as in Python."""
        with self._adding("slice", name):
            x = self._tensor(x)
            start, stop, step = (
                None if n is None else checked_extent("a bound", n) for n in (start, stop, step)
            )
            if step == 0:
                raise ValueError("step must not be 0")
            return self._add(Slice(checked_axis(axis, x.ndim), (start, stop, step)), x)

    def split(
        self, x: Any, sizes: Any, axis: int = 1, *, name: str | None = None
    ) -> tuple[Tensor, ...]:
        """Along an axis, into parts of these sizes, or so many, whose last may be shorter."""
        with self._adding("split", name):
            x = self._tensor(x)
            extent: Any = x.shape[checked_axis(axis, x.ndim)]
            if is_sequence(sizes):
                sizes = checked_extents("sizes", sizes)
                ends = [*accumulate(sizes[:-1], initial=0), derive(_total, extent, sizes)]
            else:
                count = integer("the number of parts", sizes, minimum=1)
                ends = [(extent + count - 1) // count * i for i in range(count + 1)]
            return tuple(self.slice(x, axis, *pair) for pair in pairwise(ends))

    def concat(self, tensors: Sequence[Any], axis: int = 1, *, name: str | None = None) -> Tensor:
        """Join tensors that differ on this axis alone. Their nodes write into the result."""
        with self._adding("concat", name):
            if not is_sequence(tensors) or not len(tensors):
                raise ValueError(f"tensors must be a sequence of at least one, got {tensors!r}")
            parts = [self._tensor(tensor) for tensor in tensors]
            return self._add(Concat(checked_axis(axis, parts[0].ndim)), *parts)

    def pad(
        self,
        x: Any,
        padding: Sequence[Any],
        mode: str = "constant",
        value: float = 0.0,
        *,
        name: str | None = None,
    ) -> Tensor:
        """`padding` has a number, or (begin, end), for each of the last axes.

        `mode` is "constant", or one of a convolution's padding modes.
        """
        with self._adding("pad", name):
            x = self._tensor(x)
            if not is_sequence(padding) or len(padding) > x.ndim:
                raise ValueError(f"padding must list some last axes of {x.shape}, got {padding!r}")
            pairs: Any = [(0, 0)] * (x.ndim - len(padding)) + [
                checked_extents("padding", p, 2) for p in padding
            ]
            if choice("mode", mode, ("constant", *PADDING_MODES)) == "zeros":
                mode, value = "constant", 0.0
            low, high = BYTE_RANGES.get(x.dtype.name, (0, 0))
            if high and value not in range(low, high + 1):
                raise ValueError(f"value must be an integer that {x.dtype} holds, got {value!r}")
            return self._add(Pad(tuple(pairs), mode, float(value)), x)

    def depth_to_space(
        self, x: Any, block: int, mode: str = "CRD", *, name: str | None = None
    ) -> Tensor:
        """(N, C * block**rank, *spatial) to (N, C, *spatial * block).

        "CRD" is PyTorch's pixel shuffle. With "DCR", the place in the block varies slowest.
        """
        with self._adding("depth_to_space", name):
            x, block = self._tensor(x), integer("block", block, minimum=1)
            shape: Any = image_shape(x)
            batch, depth, *sizes = shape
            rank = len(sizes)
            if are_known(depth) and depth % block**rank:
                raise ValueError(f"the channels must be a multiple of {block**rank}, got {depth}")
            channels, blocks = depth // block**rank, [block] * rank
            if choice("mode", mode, ("CRD", "DCR")) == "CRD":
                parts, channel, first = [channels, *blocks], 1, 2
            else:
                parts, channel, first = [*blocks, channels], 1 + rank, 1
            pairs = (axis for i in range(rank) for axis in (2 + rank + i, first + i))
            x = self.transpose(self.reshape(x, (batch, *parts, *sizes)), (0, channel, *pairs))
            return self.reshape(x, (batch, channels, *(size * block for size in sizes)))


@stored("graph.total")
def _total(extent: int, sizes: Sequence[int]) -> int:
    if sum(sizes) != extent or min(sizes, default=-1) < 0:
        raise ValueError(f"sizes must add up to {extent}, got {sizes}")
    return extent


def image_shape(x: Tensor) -> tuple[Any, ...]:
    if not 3 <= x.ndim <= 5:
        raise ValueError(
            f"x must be (N, C, *spatial) with one to three spatial axes, got {x.shape}"
        )
    return x.shape
