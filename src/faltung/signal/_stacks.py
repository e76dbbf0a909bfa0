"""Several kernels at once, among zeros, as the channels and groups of one `conv`."""

from math import prod

import numpy as np

from faltung.api.arrays import Array
from faltung.api.functional import conv
from faltung.signal._geometry import Slide

MOST_AXES = 3  # that `conv` slides along
_THIN = 4


def stacked_sums(x: Array, w: Array, slide: Slide) -> Array:
    """x and w have one dtype, float32 or float64."""
    if len(slide.axes) > MOST_AXES:
        return _with_two_axes_joined(x, w, slide)
    others = [axis for axis in range(x.ndim) if axis not in slide.axes]
    images = [axis for axis in others if w.shape[axis] == 1]
    groups = [axis for axis in others if x.shape[axis] == w.shape[axis] > 1]
    kernels = [axis for axis in others if x.shape[axis] < w.shape[axis]]
    # The FFT needs a long last axis.
    sliding = sorted(slide.axes, key=lambda axis: w.shape[axis] > _THIN)
    order = [*images, *groups, *kernels, *sliding]

    ends = slide.padding(x, w)
    x = x[tuple(slice(max(-begin, 0), min(end, 0) or None) for begin, end in ends)]
    count = prod(x.shape[axis] for axis in groups)
    y: Array = conv(
        x.transpose(order).reshape(-1, count, *(x.shape[axis] for axis in sliding)),
        w.transpose(order).reshape(-1, 1, *(w.shape[axis] for axis in sliding)).copy(),
        padding=[[max(end, 0) for end in ends[axis]] for axis in sliding],
        groups=count,
    )
    y = y.reshape([slide.shape[axis] for axis in order])
    return np.ascontiguousarray(y.transpose(np.argsort(order)))


def _with_two_axes_joined(x: Array, w: Array, slide: Slide) -> Array:
    """Rows that are padded to the length of their full convolution can be laid end to end."""
    *rest, outer, inner = slide.axes
    *rest_before, outer_before, inner_before = slide.before
    x, w = (np.moveaxis(array, (outer, inner), (-2, -1)) for array in (x, w))
    rows, length = slide.shape[outer], x.shape[-1] + w.shape[-1] - 1

    def joined(array: Array) -> Array:
        padding = [(0, 0)] * (array.ndim - 1) + [(0, length - array.shape[-1])]
        return np.pad(array, padding).reshape(*array.shape[:-2], -1)

    others = [size for axis, size in enumerate(slide.shape) if axis not in (outer, inner)]
    flat = slide._replace(
        axes=(*rest, x.ndim - 2),
        before=(*rest_before, outer_before * length + inner_before),
        shape=(*others, rows * length),
    )
    y = stacked_sums(joined(x), joined(w), flat).reshape(*others, rows, length)
    return np.ascontiguousarray(np.moveaxis(y[..., : slide.shape[inner]], (-2, -1), (outer, inner)))
