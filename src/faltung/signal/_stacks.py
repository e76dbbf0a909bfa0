"""Convolution along some axes of two arrays, whose other axes broadcast."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.signal._edges import arrange, kept_part
from faltung.signal._floats import float_sums

_MOST_AXES = 3  # that `conv` slides along


def convolve_along(
    in1: Array, in2: Array, axes: Sequence[int], mode: str, dtype: np.dtype[Any]
) -> Array:
    """On each of the other axes, the two sizes are equal or one is 1."""
    if len(axes) > _MOST_AXES:
        return _with_two_axes_joined(in1, in2, axes, mode, dtype)
    shared = [a for a in range(in1.ndim) if a not in axes and in1.shape[a] == in2.shape[a] > 1]
    # Convolving with a length of 1 is broadcasting, and keeps the order of the axes.
    others = [a for a in range(in1.ndim) if a not in axes and a not in shared]
    sliding = sorted([*axes, *others[::-1][: _MOST_AXES - len(axes)]])
    firsts = [a for a in others if a not in sliding and in2.shape[a] == 1]
    seconds = [a for a in others if a not in sliding and a not in firsts]
    if mode == "same":  # the result has the shape of in1, and so the middle of in2
        in2 = in2[
            tuple(_middle(n) if a in seconds else slice(None) for a, n in enumerate(in2.shape))
        ]
    order = [*shared, *firsts, *seconds, *sliding]

    def stack(array: Array) -> Array:
        groups = prod(array.shape[a] for a in shared)
        return array.transpose(order).reshape(groups, -1, *(array.shape[a] for a in sliding))

    x, w, edges = arrange(stack(in1), stack(in2), mode, "zeros", None)
    y = float_sums(x, w, edges, "auto", dtype)
    outer = [max(in1.shape[a], in2.shape[a]) for a in (*shared, *firsts, *seconds)]
    y = (y.swapaxes(1, 2) if edges.swapped else y).reshape(*outer, *y.shape[3:])
    return np.ascontiguousarray(y.transpose(np.argsort(order)))


def _middle(size: int) -> slice:
    return slice((size - 1) // 2, (size + 1) // 2)


def _with_two_axes_joined(
    in1: Array, in2: Array, axes: Sequence[int], mode: str, dtype: np.dtype[Any]
) -> Array:
    """Rows that are padded to the length of their full convolution can be laid end to end."""
    *rest, outer, inner = sorted(axes)
    first, second = (np.moveaxis(array, (outer, inner), (-2, -1)) for array in (in1, in2))
    rows, length = (n + k - 1 for n, k in zip(first.shape[-2:], second.shape[-2:], strict=True))

    def joined(array: Array) -> Array:
        padding = [(0, 0)] * (array.ndim - 1) + [(0, length - array.shape[-1])]
        return np.pad(array, padding).reshape(*array.shape[:-2], -1)

    y = convolve_along(joined(first), joined(second), [*rest, in1.ndim - 2], "full", dtype)
    y = y[..., : rows * length].reshape(*y.shape[:-1], rows, length)
    y = np.moveaxis(y, (-2, -1), (outer, inner))
    return np.ascontiguousarray(y[cropping(in1.shape, in2.shape, axes, mode)])


def cropping(
    first: Sequence[int], second: Sequence[int], axes: Sequence[int], mode: str
) -> tuple[slice, ...]:
    """What a mode keeps of the full result."""
    return tuple(
        slice(*kept_part(n, k, mode)) if a in axes or n != k else slice(None)
        for a, (n, k) in enumerate(zip(first, second, strict=True))
    )
