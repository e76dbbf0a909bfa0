"""Axis order and memory order. Strides count elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from faltung.problem.geometry import Shape


DATA_FORMATS = ("channels_first", "channels_last")
MEMORY_FORMATS = ("contiguous", "channels_last")


@cache
def image_axes(rank: int, batched: bool, data_format: str) -> Shape:
    """Where (N, C, *spatial) stand in an image, without N if it has no batch axis."""
    axes = tuple(range(rank + 1 + batched))
    if data_format == "channels_first":
        return axes
    return (*axes[:batched], axes[-1], *axes[batched:-1])


@cache
def weight_axes(rank: int, data_format: str) -> Shape:
    """Where (K, C/groups, *kernel) stand in the weights."""
    if data_format == "channels_first":
        return tuple(range(rank + 2))
    return (rank + 1, rank, *range(rank))


def pick(values: Sequence[int], axes: Sequence[int]) -> Shape:
    return tuple(map(values.__getitem__, axes))


def place(values: Sequence[int], axes: Sequence[int]) -> Shape:
    """The inverse of `pick`."""
    return tuple(value for _, value in sorted(zip(axes, values, strict=True)))


def as_image(values: Shape, rank: int, data_format: str, batch: int = 0) -> Shape:
    """An image's sizes or strides as (N, C, *spatial), with `batch` where it has no N."""
    batched = len(values) == rank + 2
    ordered = pick(values, image_axes(rank, batched, data_format))
    return ordered if batched else (batch, *ordered)


def as_weights(values: Shape, data_format: str) -> Shape:
    """The weights' sizes or strides as (K, C/groups, *kernel)."""
    return pick(values, weight_axes(len(values) - 2, data_format))


def channels_innermost(axes: Shape, batched: bool) -> Shape:
    """The channels-last memory order of an image whose `image_axes` are given."""
    return (*axes[:batched], *axes[batched + 1 :], axes[batched])


def strides_in_order(shape: Shape, order: Sequence[int]) -> Shape:
    """The strides of a dense array whose axes lie in this order, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def significant(shape: Shape, strides: Sequence[int]) -> Shape:
    """The strides, with zero for each one that is never taken and so may be anything."""
    if 0 in shape:
        return (0,) * len(shape)
    return tuple([stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)])


def may_overlap_itself(shape: Shape, strides: Sequence[int], element: int = 1) -> bool:
    """False if each axis steps over all those inside it, as in any slice or transpose."""
    if 0 in shape:
        return False
    covered = element
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < covered:
            return True
        covered += stride * (size - 1)
    return False


def memory_order(shape: Shape, strides: Shape, axes: Shape, batched: bool) -> Shape:
    """The axes of an image from outermost to innermost, for a result to follow."""
    steps = [abs(stride) for stride in significant(shape, strides)]

    def fits(order: Shape) -> bool:
        taken = [steps[axis] for axis in order if steps[axis]]
        return taken == sorted(taken, reverse=True)

    plain, last = tuple(range(len(shape))), channels_innermost(axes, batched)
    if fits(plain) and fits(last):
        # One channel or one pixel fits both. The unused strides still tell how x was made.
        channel, column = axes[batched], axes[-1]
        if shape[channel] > 1:
            return last if abs(strides[column]) > steps[channel] > 0 else plain
        return last if abs(strides[channel]) == steps[column] > 0 else plain
    for order in (plain, last, axes):
        if fits(order):
            return order
    return tuple(sorted(plain, key=lambda axis: (steps[axis] > 0, -steps[axis])))
