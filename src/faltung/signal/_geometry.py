"""From SciPy's modes to the engine's terms: a cross-correlation, and where it starts and stops."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from faltung.api.arrays import Array
from faltung.problem.geometry import Shape

MODES = ("full", "same", "valid")
LATE = "same, with an even kernel centred one place later"  # `correlate2d` does so.


class Slide(NamedTuple):
    """y[i] = sum of w[j] x[i - before + j] along `axes`. The other axes of x and w broadcast."""

    axes: Shape
    before: Shape
    shape: Shape  # of y
    edges: str  # a padding mode
    method: str

    def taps(self, w: Array) -> int:
        """Those of one kernel, where w may be a stack of several."""
        return prod([w.shape[axis] for axis in self.axes])

    def padding(self, x: Array, w: Array) -> list[tuple[int, int]]:
        """On each axis of x. It is negative where an end of x is not read."""
        ends = [(0, 0)] * x.ndim
        for axis, begin in zip(self.axes, self.before, strict=True):
            ends[axis] = begin, self.shape[axis] + w.shape[axis] - 1 - x.shape[axis] - begin
        return ends


class Arrangement(NamedTuple):
    swapped: bool  # whether x comes from in2
    x: tuple[slice, ...]
    w: tuple[slice, ...]
    slide: Slide

    def operands(self, in1: Array, in2: Array) -> tuple[Array, Array]:
        return (in2[self.x], in1[self.w]) if self.swapped else (in1[self.x], in2[self.w])


@lru_cache(maxsize=256)
def arrange(
    first: Shape, second: Shape, mode: str, edges: str | None, method: str, paired: Shape = ()
) -> Arrangement:
    """The convolution of two shapes. The `paired` axes are multiplied element by element instead.

    With `edges` None there is nothing around the first operand, so that the two commute.
    """
    sizes = list(enumerate(zip(first, second, strict=True)))
    kept = [(0, n) if axis in paired else kept_part(n, k, mode) for axis, (n, k) in sizes]
    # To convolve with a length of 1 is to broadcast.
    axes = tuple(a for a, (n, k) in sizes if a not in paired and k > 1 and (n > 1 or edges))
    swapped = not edges and prod(second[a] for a in axes) > prod(first[a] for a in axes)
    image, kernel = (second, first) if swapped else (first, second)

    def index(shape: Shape, along: slice) -> tuple[slice, ...]:
        parts = (
            slice(*part) if n > 1 else slice(None) for n, part in zip(shape, kept, strict=True)
        )
        return tuple(along if axis in axes else part for axis, part in enumerate(parts))

    before = tuple(kernel[axis] - 1 - kept[axis][0] for axis in axes)
    shape = tuple(stop - start for start, stop in kept)
    slide = Slide(axes, before, shape, edges or "zeros", method)
    backward = slice(None, None, -1)
    return Arrangement(swapped, index(image, slice(None)), index(kernel, backward), slide)


def kept_part(n: int, k: int, mode: str) -> tuple[int, int]:
    """Where a mode starts and stops in the full convolution of two lengths."""
    if mode == "full":
        return 0, n + k - 1
    if mode == "valid":
        return min(n, k) - 1, max(n, k)
    start = k // 2 if mode == LATE else (k - 1) // 2
    return start, start + n


def surrounded(x: Array, w: Array, slide: Slide, fill: Array) -> tuple[Array, Slide]:
    """A copy of x with its padding, and the slide that then needs none."""
    axes = list(zip(x.shape, slide.padding(x, w), strict=True))
    padded = np.full([size + sum(ends) for size, ends in axes], fill)
    padded[tuple(slice(begin, begin + size) for size, (begin, _) in axes)] = x
    return padded, slide._replace(before=(0,) * len(slide.axes))
