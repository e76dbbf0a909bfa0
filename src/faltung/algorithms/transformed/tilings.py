"""Which tiles of a transform suit a nest, for the convolution and for its weight gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice, product
from math import log2, prod, sqrt
from operator import attrgetter, ge

from faltung.algorithms.base import FEW_THREADS, Request
from faltung.algorithms.transformed.fourier import LENGTHS, fourier_filtering
from faltung.algorithms.transformed.noise import error_gain, rounding_variance
from faltung.algorithms.transformed.toom_cook import (
    MOST_POINTS,
    MOST_WHOLE_POINTS,
    Filtering,
    filtering,
    point_count,
    whole_filtering,
)
from faltung.jit.integers import ceil_div
from faltung.jit.tracing import unbranched
from faltung.kernels.transformed.strips import Transforms, gaps_of, strip_extents, tile_grid
from faltung.problem.errors import UnsupportedError
from faltung.problem.nest import Nest, Shape
from faltung.problem.precision import largest_factors, largest_sum
from faltung.problem.values import lazy

FIXED_CYCLES = 30_000.0  # keeps tiny problems direct
NOTES = ("transforms amplify rounding errors; outputs that would suffer are summed again",)
# By item size, in units of roundoff: the contract, less a margin for the estimate.
_ERROR_LIMITS = {4: 8e-6 * 2**24, 8: 8e-13 * 2**53}
MANY_POINTS = 512
_LIKELY_TILES = 3
_MOST_AXIS_POINTS = 100  # a transform is straight-line code
_LONGEST_RATIO = 5  # of a transform to the kernel; beyond it, little is left to save
_FOURIER_TAPS = 4  # in a phase, from which on it can beat Toom and Cook

TapsAndStrides = tuple[tuple[int, int], ...]  # the taps and the stride of each transformed axis


class Tiling:
    """A tile, by its outputs on each axis. Its matrices are derived when they are first needed."""

    def __init__(
        self, size: Shape, kernel: TapsAndStrides, points: int, forms: Callable[..., Filtering]
    ) -> None:
        self.size, self.points, self._kernel, self._forms = size, points, kernel, forms
        self.name = f"F({'x'.join(map(str, size))},{'x'.join(str(taps) for taps, _ in kernel)})"

    @lazy
    def forms(self) -> list[Filtering]:
        return [self._forms(m, *axis) for m, axis in zip(self.size, self._kernel, strict=True)]

    @lazy
    def transforms(self) -> Transforms:
        inputs, weights, outputs = zip(
            *((f.inputs, f.weights, f.outputs) for f in self.forms), strict=True
        )
        if self._divisor > 1:  # a shift drops the high bits, so all of them come last
            outputs = tuple(
                replace(m, coefficients=replace(m.coefficients, divisor=1 if i else self._divisor))
                for i, m in enumerate(outputs)
            )
        return Transforms(inputs, weights, outputs)

    @lazy
    def _divisor(self) -> int:
        return prod(form.outputs.coefficients.divisor for form in self.forms)

    def is_exact(self, nest: Nest) -> bool:
        """Whether any bytes fit int16 once transformed, and their sums the bits that are left."""
        fits = all(
            largest * prod(max(sum(map(abs, row)) for row in m.coefficients.rows) for m in matrices)
            < 1 << 15
            for largest, matrices in zip(
                largest_factors(nest),
                (self.transforms.inputs, self.transforms.weights),
                strict=True,
            )
        )
        return fits and largest_sum(nest) * (self._divisor & -self._divisor) < 1 << 31

    def is_accurate(self, nest: Nest, terms: int) -> bool:
        """Estimate the relative error: that of running sums of so many terms and of the
        transforms, times each axis's gain."""
        if nest.quantized:
            return self.is_exact(nest)
        variance = rounding_variance(terms, len(self.size))
        for form, axis in zip(self.forms, nest.axes[-len(self.size) :], strict=True):
            variance *= error_gain(form, axis, nest.padding_mode == "zeros")
        return sqrt(variance) <= _ERROR_LIMITS[nest.dtype.itemsize]


Menu = Callable[[TapsAndStrides], list[Tiling]]


def accurate_tilings(
    nest: Nest, menu: Menu, terms: int, request: Request
) -> Iterator[tuple[Tiling, bool]]:
    """With whether each is promising. Those with the least to multiply and to load come first."""
    if any(axis.dilation > 1 and axis.stride > 1 for axis in nest.axes):
        raise UnsupportedError("an axis is both strided and dilated")
    if any(axis.dilation > axis.outputs for axis in nest.axes):  # most lines would be empty
        raise UnsupportedError("an axis has a dilation that is wider than its outputs")
    if all(axis.taps <= axis.stride for axis in nest.axes):
        raise UnsupportedError("neighbouring outputs share no inputs")
    axes = nest.axes[next(i for i, axis in enumerate(nest.axes) if axis.taps > 1) :]
    offered = menu(tuple((axis.taps, axis.stride) for axis in axes))
    lines, pixels = prod(gaps_of(nest)), [ceil_div(axis.outputs, axis.dilation) for axis in axes]

    def effort(tiling: Tiling) -> int:
        loading = 8 if tiling.points > MANY_POINTS else 3  # of the weights, in tiles' worth
        return tiling.points * (lines * prod(map(ceil_div, pixels, tiling.size)) + loading)

    if menu is fourier_menu:  # once a tile covers the image, a longer one only adds work
        covers = [all(map(ge, tiling.size, pixels)) for tiling in offered]
        offered = offered[: covers.index(True) + 1] if any(covers) else offered
    wanted = (tiling for tiling in offered if request.family in (None, tiling.name))
    ordered, likely = sorted(wanted, key=effort), _LIKELY_TILES
    if request.threads > FEW_THREADS:  # the smallest makes the most tasks
        smallest = min(offered, key=attrgetter("points"))
        ordered.sort(key=lambda tiling: tiling is not smallest)
        likely += 1
    ranked = (tiling for tiling in ordered if unbranched(tiling.is_accurate, nest, terms))
    for place, tiling in enumerate(ranked if request.thorough else islice(ranked, likely)):
        yield tiling, place < likely


@lru_cache(maxsize=256)
def winograd_menu(kernel: TapsAndStrides, whole: bool = False) -> list[Tiling]:
    """Odd tiles come on all axes or none: each mixture is one more kernel for varying sizes."""

    def sizes(outputs: Iterable[int]) -> Iterator[Shape]:
        return product(*(outputs if taps > stride else [1] for taps, stride in kernel))

    tilings, most = [], 4 * MOST_POINTS
    # Each tap takes a point, and counting them takes time.
    short = all(taps <= most and stride <= MOST_POINTS for taps, stride in kernel)
    longest, forms = (MOST_WHOLE_POINTS, whole_filtering) if whole else (MOST_POINTS, filtering)
    even, odd = (range(first, longest - 1, 2) for first in (2, 3))
    for size in (*sizes(even), *(size for m in odd for size in sizes([m]))) if short else ():
        points = [point_count(m, *axis, longest) for m, axis in zip(size, kernel, strict=True)]
        if max(points) <= most:
            tilings.append(Tiling(size, kernel, prod(points), forms))
    if not tilings:
        raise UnsupportedError("the kernel or the stride is too long for its transforms")
    return tilings


@lru_cache(maxsize=256)
def fourier_menu(kernel: TapsAndStrides) -> list[Tiling]:
    """One length on all axes with long kernels. The others take Winograd's F(4, r)."""
    phases = [ceil_div(*axis) for axis in kernel]
    longest = max(phases)
    tilings = []
    lengths = [n for n in LENGTHS if n <= max(_LONGEST_RATIO * longest, LENGTHS[0])]
    for length in lengths if max(stride for _, stride in kernel) <= MOST_POINTS else ():
        size, points = [], []
        for axis, taps in zip(kernel, phases, strict=True):
            fourier = taps >= min(longest, _FOURIER_TAPS)
            size.append(length - taps + 1 if fourier else 4 if taps > 1 else 1)
            points.append(
                (length * 3 // 2 - 1) * axis[1] if fourier else point_count(size[-1], *axis)
            )
        if 4 * (length - longest + 1) >= length and max(points) <= _MOST_AXIS_POINTS:
            tilings.append(Tiling(tuple(size), kernel, prod(points), _either_filtering))
    if not tilings:
        raise UnsupportedError("the kernel or the stride is too long for its transforms")
    return tilings


def _either_filtering(outputs: int, taps: int, stride: int) -> Filtering:
    fourier = outputs + ceil_div(taps, stride) - 1 in LENGTHS
    return (fourier_filtering if fourier else filtering)(outputs, taps, stride)


def grid_of(nest: Nest, transforms: Transforms) -> Shape:
    return tile_grid(nest.pixels, transforms.tile, gaps_of(nest))


def strip_buffer(transforms: Transforms, nest: Nest, tiles: int) -> tuple[Shape, int]:
    """The window that a strip of tiles reads, and the most pixels that its transforms hold."""
    window = strip_extents(transforms.inputs, transforms.tile[3] * nest.axes[3].stride, tiles)
    rows = prod(max(matrix.width, matrix.height) for matrix in transforms.inputs[:-1])
    return window, rows * window[-1] + 1  # a gather may write one vector too far


def mixed_tile_penalty(transforms: Transforms) -> float:
    """Each mixed tile is one more kernel and packing for a layer whose image size varies."""
    return 1.02 if len(set(transforms.tile) - {1}) > 1 else 1.0


def accesses(before: tuple[float, ...], after: tuple[float, ...]) -> float:
    """The vectors that are loaded and stored while a tile changes shape, an axis at a time.

    A long transform has more arithmetic to each, and spills.
    """
    stages = [prod(after[:done]) * prod(before[done:]) for done in range(len(before) + 1)]
    return (2 * sum(stages) - stages[0] - stages[-1]) * max(1.0, log2(max(*before, *after)) / 3.5)
