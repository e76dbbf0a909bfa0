"""The axes of a filter's arrays as loops, from the outermost in memory to the row."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from faltung.problem.filters import Layout
from faltung.problem.frozen import dataclass
from faltung.problem.geometry import Shape

_FEWEST_LOOPS = 3  # so that signals, images and volumes share their kernels
_MOST_INTERLEAVED = 64
_SHORTEST_ROW = 12


@dataclass(frozen=True)
class Loop:
    """Over an `axis` of the arrays, or with None over some that no pass runs along.

    Sizes and strides count elements, of which a pixel has `unit`.
    """

    axis: int | None
    size: int
    outputs: int
    x_stride: int
    y_stride: int
    unit: int = 1

    def is_continued_by(self, inner: Loop) -> bool:
        strides = inner.x_stride * inner.size, inner.y_stride * inner.size
        return inner.axis is None and (self.x_stride, self.y_stride) == strides


def loops_over(x: Layout, y: Layout, filtered: Collection[int]) -> tuple[Loop, ...]:
    loops = [
        Loop(
            axis if axis in filtered else None,
            x.shape[axis],
            y.shape[axis],
            x.strides[axis] // x.dtype.itemsize,
            y.strides[axis] // y.dtype.itemsize,
        )
        for axis in range(len(y.shape))
        if y.shape[axis] > 1 or axis in filtered
    ]
    loops.sort(key=lambda loop: (loop.outputs > 1, -abs(loop.y_stride)))
    for i in reversed(range(1, len(loops))):
        if loops[i - 1].axis is None and loops[i - 1].is_continued_by(loops[i]):
            loops[i - 1 : i + 1] = [_joined(loops[i - 1], loops[i])]
    loops[:0] = [Loop(None, 1, 1, 0, 0)] * _FEWEST_LOOPS
    outer, row = loops[-2:]
    if row.size <= _MOST_INTERLEAVED and outer.is_continued_by(row):
        loops[-2:] = [replace(_joined(outer, row), unit=row.size)]
    elif row.outputs < _SHORTEST_ROW:
        longer = [i for i, loop in enumerate(loops) if loop.outputs >= _SHORTEST_ROW]
        loops.append(loops.pop(longer[-1] if longer else -1))
    while len(loops) > _FEWEST_LOOPS and loops[0].axis is None and loops[0].size == 1:
        del loops[0]
    return tuple(loops)


def on_loops(distances: Shape, loops: tuple[Loop, ...]) -> Shape:
    """From pixels on the arrays' axes to elements."""
    return tuple(0 if loop.axis is None else distances[loop.axis] * loop.unit for loop in loops)


def _joined(outer: Loop, inner: Loop) -> Loop:
    sizes = outer.size * inner.size, outer.outputs * inner.size
    return Loop(outer.axis, *sizes, inner.x_stride, inner.y_stride)
