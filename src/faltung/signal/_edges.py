"""From SciPy's modes and ndimage's boundaries to the operands and the padding of `conv`."""

from typing import Any, NamedTuple

import numpy as np

from faltung._arrays import Array

MODES = ("full", "same", "valid")
# ndimage's name: that of `conv`
BOUNDARIES = {
    "constant": "zeros",
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "replicate",
    "wrap": "circular",
    "grid-constant": "zeros",
    "grid-mirror": "symmetric",
    "grid-wrap": "circular",
}
# `conv` folds an edge once. NumPy does so any number of times, under these names.
_NUMPY_MODES: dict[str, Any] = {"symmetric": "symmetric", "reflect": "reflect", "circular": "wrap"}


class Edges(NamedTuple):
    padding: tuple[tuple[int, int], ...]
    mode: str = "zeros"

    def result_shape(self, x: Array, w: Array) -> tuple[int, ...]:
        axes = zip(x.shape, w.shape, self.padding, strict=True)
        return tuple(size + sum(ends) - taps + 1 for size, taps, ends in axes)


def arrange(
    in1: Array, in2: Array, mode: str, padding_mode: str, fill: Array | None
) -> tuple[Array, Array, Edges]:
    """An image and a kernel whose cross-correlation is the convolution of `in1` and `in2`."""
    window = _window(in1.shape, in2.shape, mode)
    if mode == "valid":
        padding_mode, fill = "zeros", None
    # Among zeros the operands commute, and the smaller makes the cheaper kernel.
    if padding_mode == "zeros" and fill is None and in2.size > in1.size:
        in1, in2 = in2, in1

    axes = zip(window, in1.shape, in2.shape, strict=True)
    ends = [(taps - 1 - start, stop - size) for (start, stop), size, taps in axes]
    # "same" on swapped operands may leave the ends of the image unread.
    x = in1[tuple(slice(max(-begin, 0), min(end, 0) or None) for begin, end in ends)]
    padding = tuple((max(begin, 0), max(end, 0)) for begin, end in ends)

    if fill is not None:
        x = _surrounded(x, padding, fill)
    elif padding_mode in _NUMPY_MODES and any(
        max(pair) >= size for pair, size in zip(padding, x.shape, strict=True)
    ):
        x = np.pad(x, padding, _NUMPY_MODES[padding_mode])
    else:
        return x, np.flip(in2), Edges(padding, padding_mode)
    return x, np.flip(in2), Edges(((0, 0),) * x.ndim)


def _window(first: tuple[int, ...], second: tuple[int, ...], mode: str) -> list[tuple[int, int]]:
    """The part of the full convolution that `mode` keeps: (start, stop) on each axis."""
    sizes = list(zip(first, second, strict=True))
    if mode == "full":
        return [(0, n + k - 1) for n, k in sizes]
    if mode == "same":
        return [((k - 1) // 2, (k - 1) // 2 + n) for n, k in sizes]
    if any(n < k for n, k in sizes) and any(n > k for n, k in sizes):
        raise ValueError(
            "with mode 'valid', one of in1 and in2 must be at least as large as the other "
            f"on every axis, got shapes {first} and {second}"
        )
    return [(min(n, k) - 1, max(n, k)) for n, k in sizes]


def _surrounded(x: Array, padding: tuple[tuple[int, int], ...], fill: Array) -> Array:
    axes = list(zip(x.shape, padding, strict=True))
    padded = np.full([size + sum(ends) for size, ends in axes], fill)
    padded[tuple(slice(begin, begin + size) for size, (begin, _) in axes)] = x
    return padded
