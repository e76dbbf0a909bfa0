"""A nest's views as kernels see them: bound to addresses, with unit strides known."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.integers import Const, minimum, select
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.storage import Storage
from faltung.jit.vectors import Vector
from faltung.kernels.prologue import BoundPrologue
from faltung.problem.dtypes import BYTES, FLOAT32
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Box, Nest, Shape, Slot, View, dot
from faltung.problem.values import changed


@dataclass(frozen=True)
class Operand:
    start: Pointer
    channel: int
    axes: Shape
    prologue: BoundPrologue | None = None  # which plain loads do not apply

    @classmethod
    def bind(cls, builder: Builder, worker: Worker, view: View, dtype: np.dtype[Any]) -> Operand:
        """It loads and stores vectors of `dtype`."""
        storage = storage_of(view)
        start = worker.operand(builder, view.slot, dtype).cast(dtype, storage)
        of, prologue = view.prologue, None
        if of:
            prologue = BoundPrologue(of, worker.operand(builder, Slot.TABLE, dtype) + of.offset)
        return cls(start + view.offset, view.channel, view.axes, prologue)

    def from_channel(self, first: int) -> Operand:
        prologue = self.prologue and self.prologue.moved(first)
        return Operand(self.at(first), self.channel, self.axes, prologue)

    def reading(
        self, builder: Builder, channel: int, sample: int, read: Callable[[Pointer], Vector]
    ) -> Callable[[Vector], Vector]:
        """What its prologue makes of a vector. `read` loads the numbers that go with the lanes."""
        if not self.prologue:
            return lambda x: x
        return self.prologue.moved(channel, sample).function(builder, read)

    def plane(self, channel: int) -> Operand:
        return changed(self.from_channel(channel), channel=1)

    def at(self, channel: int = 0, pixel: Sequence[int] = (0, 0, 0, 0)) -> Pointer:
        return self.start + (channel * self.channel + dot(pixel, self.axes))


def storage_of(view: View) -> Storage | None:
    return (
        Storage(view.dtype, view.zero, view.flushes, None, view.truncates) if view.dtype else None
    )


def bind_input(builder: Builder, worker: Worker, nest: Nest, x: View) -> Operand:
    """A view of x, which loads the factors of the nest's products.

    A byte less its zero point would fit no byte. It stays as it is or, if it has the wrong
    signedness, moves by 128, and `input_zero` is what then stands for zero.
    """
    if nest.rounds_factors:
        if x.dtype != nest.terms or nest.changes_inputs:
            return Operand.bind(builder, worker, x, nest.dtype)
        x = changed(x, dtype=None)  # its bits are copied
    elif nest.terms in BYTES:
        x = changed(x, zero=None if x.dtype == nest.terms else Const(-128))
    return Operand.bind(builder, worker, x, nest.input_dtype)


def rounding(words: Pointer, low: int | None = None) -> Pointer:
    """Stores floats as the words' terms. Split ones have their low parts so many words on."""
    return words.cast(FLOAT32, Storage("bfloat16", None, True, None if low is None else 2 * low))


def input_zero(nest: Nest) -> int | None:
    """As an unsigned byte, or None where it is known to be 0."""
    if nest.terms not in BYTES:
        return None
    if nest.x.dtype == nest.terms:
        return None if nest.x.zero is None else nest.x.zero & 0xFF
    return 128 if nest.x.zero is None else (nest.x.zero + 128) & 0xFF


def along_channels(view: View) -> View:
    """Specialise on contiguous channels."""
    return changed(view, channel=Const(1)) if view.channel == 1 else view


def along_axis(view: View, axis: int = 3) -> View:
    """Specialise on a contiguous axis."""
    if view.axes[axis] != 1:
        return view
    return changed(view, axes=(*view.axes[:axis], Const(1), *view.axes[axis + 1 :]))


def along_either(view: View) -> View:
    return along_channels(view) if view.channel == 1 else along_axis(view)


def specialise_images(nest: Nest) -> Nest:
    """Mark the unit stride that each image is read or written along.

    Kernels come in three forms: contiguous channels, contiguous rows (transposed in registers),
    and any strides.
    """
    by_rows = nest.y.axes[3] == 1 and (nest.y.channel != 1 or nest.outputs == 1)
    along_output = along_axis if by_rows else along_channels
    return changed(
        nest.with_channel_views(along_channels),
        x=along_either(nest.x),
        y=along_output(nest.y),
        residual=nest.residual and along_output(nest.residual),
    )


def runs(builder: Builder, extents: Shape, strides: Sequence[Shape]) -> Iterator[tuple[Shape, int]]:
    """Cover a box with runs along its last axis: (first index, length).

    An outer axis joins the run for as long as it continues it under all of the `strides`.
    """
    length, outer = extents[-1], list(extents[:-1])
    joined: Any = True
    for axis in reversed(range(len(outer))):
        continues: Any = True
        for steps in strides:
            continues &= steps[axis] == length * steps[-1]
        joined &= continues | (outer[axis] == 1)
        length, outer[axis] = (
            select(joined, length * outer[axis], length),
            select(joined, 1, outer[axis]),
        )
    for index in builder.grid(outer):
        yield (*index, 0), length


def block_at(position: Sequence[int], block: Shape, extents: Shape) -> Box:
    """One block of a grid of them. Those at the far edges are cut short."""
    start = tuple(index * size for index, size in zip(position, block, strict=True))
    sizes = zip(block, extents, start, strict=True)
    return Box(start, tuple(minimum(size, extent - first) for size, extent, first in sizes))
