"""Reading an array at places that are data. No place leads outside the array."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import and_, mul
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.integers import Const, ceil_div, is_known, lift, minimum, select, unravel
from faltung.jit.ir import WORD
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.jit.storage import Storage
from faltung.jit.vectors import Vector, element_type
from faltung.kernels import circular
from faltung.kernels.maps import Sweep
from faltung.problem.dtypes import INT32
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape, dot

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
LONGEST_AXIS = 1 << 30  # of a sampled image, whose indices have 32 bits
_CUBIC = -0.75
_FARTHEST = 2.0**62


def gather_kernel(
    builder: Builder, worker: Worker, sweep: Sweep, extents: Shape, strides: Shape
) -> None:
    """The sweep's operands are x, with strides of 0 on the indexed axes, and their int64 indices.

    A negative index counts from the end, and one that is out of range reads the first element.
    """
    y_step, x_step, *steps = (by[-1] for by in sweep.strides)

    def offset(indices: Sequence[Pointer], column: int) -> int:
        places = []
        for line, step, extent in zip(indices, steps, extents, strict=True):
            index = line.cast(WORDS)[column * step]
            index = select(index < 0, index + extent, index)
            places.append(select((index >= 0) & (index < extent), index, 0))
        return dot(places, strides)

    for task in worker.tasks(builder):
        corners, (*rows, columns) = sweep.corners(builder, worker, task)
        for row in builder.grid(rows):
            lines = [c + dot(row, by[-3:-1]) for c, by in zip(corners, sweep.strides, strict=True)]
            (y, x), indices = map(_bits, lines[:2]), lines[2:]
            if all(is_known(step, 0) for step in steps):
                x += offset(indices, 0)
                for start, count in builder.vectors(columns, y.lanes):
                    vector = (x + start * x_step).load(count, x_step)
                    (y + start * y_step).store(vector, count, y_step)
                continue
            for column in builder.range(columns):
                element = _element(x + (column * x_step + offset(indices, column)))
                builder.code.store(element, (y + column * y_step).value)


def _bits(place: Pointer) -> Pointer:
    if place.itemsize < INT32.itemsize:
        return place.cast(INT32, Storage(f"uint{8 * place.itemsize}"))
    return place.cast(np.dtype(f"i{place.itemsize}"))


def _element(place: Pointer) -> Any:
    return place.code.load(place.value, element_type(np.dtype(f"i{place.itemsize}")))


@dataclass(frozen=True)
class Sampling:
    """y[n, p, c] = x[n, *place(grid[n, p]), c], between pixels. Channels are contiguous.

    The grid's last axis has a coordinate from -1 to 1 for each of `sizes`, in that order. All
    strides start with that of the batch.
    """

    dtype: np.dtype[Any]
    mode: str
    padding: str
    align_corners: bool
    batch: int
    points: int
    block: int
    channels: int
    sizes: Shape
    y_strides: Shape
    x_strides: Shape
    grid_strides: Shape

    @property
    def grid(self) -> Shape:
        return self.batch, ceil_div(self.points, self.block)

    def taps(self, coordinate: Vector, size: Vector) -> list[tuple[Vector, Vector]]:
        """The index and the weight of each pixel that is read along one axis."""
        if self.align_corners:
            place, edge = (coordinate + 1.0) * 0.5 * (size - 1.0), 0.0
        else:
            place, edge = ((coordinate + 1.0) * size - 1.0) * 0.5, -0.5
        place = place.where(~(abs(place) < _FARTHEST), edge)  # as ONNX Runtime has it
        if self.mode == "nearest":
            return [(self._padded(circular.nearest(place), size), place.like(1.0))]
        low = circular.floor(place)
        past = place - low
        weights = [1.0 - past, past]
        if self.mode == "cubic":
            inner = (((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1.0 for d in (past, 1.0 - past))
            first, last = (_CUBIC * past * (1.0 - past) * d for d in weights)
            weights, low = [first, *inner, last], low - 1.0
        return [(self._padded(low + tap, size), weight) for tap, weight in enumerate(weights)]

    def _padded(self, index: Vector, size: Vector) -> Vector:
        if self.padding == "zeros":
            return index.clamped(-1.0, size)
        if self.padding == "reflection":
            period = (size - float(self.align_corners)) * 2.0
            index -= circular.floor(index / period) * period
            index = index.where(~(index < size), period - float(not self.align_corners) - index)
        return index.clamped(0.0, size - 1.0)


def sample_kernel(builder: Builder, worker: Worker, job: Sampling) -> None:
    """Vectors first hold points, whose taps go to the stack, and then channels."""
    zero, whole = builder.zero(job.dtype), np.dtype(f"i{job.dtype.itemsize}")
    lanes, taps, axes = zero.lanes, TAPS[job.mode], range(len(job.sizes))
    indices, weights = (
        [[builder.stack(lanes, dtype) for _ in range(taps)] for _ in axes]
        for dtype in (whole, job.dtype)
    )
    zeros = builder.stack(lanes, job.dtype)
    zeros.store(zero)

    def sample(x: Pointer, y: Pointer, lane: int) -> None:
        along = []  # for each axis and tap: the offset, whether it is inside, and the weight
        for axis, size in zip(axes, job.sizes, strict=True):
            places = [lift(x.code, x.code.sext(_element(i + lane), WORD)) for i in indices[axis]]
            along.append(
                [
                    (i * job.x_strides[1 + axis], (i >= 0) & (i < size), (w + lane).broadcast())
                    for i, w in zip(places, weights[axis], strict=True)
                ]
            )
        reads = []
        for corner in product(*along):
            offsets, tests, factors = zip(*corner, strict=True)
            is_inside = reduce(and_, tests)
            line = builder.pointer(select(is_inside, (x + sum(offsets)).address, zeros.address))
            reads.append((line.cast(job.dtype), select(is_inside, 1, 0), reduce(mul, factors)))
        for start, count in builder.vectors(job.channels, lanes):
            (first, weight), *rest = (((at + start * step).load(count), w) for at, step, w in reads)
            total = first * weight
            for value, weight in rest:
                total = value.fma(weight, total)
            (y + start).store(total, count)

    for task in worker.tasks(builder):
        sample_number, block = unravel(task, job.grid)
        y, x, grid = (
            worker.operand(builder, slot, job.dtype) + sample_number * strides[0]
            for slot, strides in enumerate((job.y_strides, job.x_strides, job.grid_strides), 1)
        )
        _, by_point, by_axis = job.grid_strides
        end = minimum((block + 1) * job.block, job.points)
        for first in builder.range(end, block * job.block, Const(lanes)):
            count = minimum(lanes, end - first)
            for axis, size in zip(axes, job.sizes, strict=True):
                coordinates = (grid + (first * by_point + axis * by_axis)).load(count, by_point)
                for tap, (index, weight) in enumerate(job.taps(coordinates, zero.like(size))):
                    indices[axis][tap].store(index.converted(whole))
                    weights[axis][tap].store(weight)
            for lane in builder.range(count):
                sample(x, y + (first + lane) * job.y_strides[1], lane)
