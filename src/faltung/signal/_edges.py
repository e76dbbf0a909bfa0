"""From SciPy's modes and ndimage's boundaries to the operands and the padding of `conv`.

Operands are stacks, (groups, count, *spatial). Each image meets each kernel of its group, so a
result is (groups, images, kernels, *spatial).
"""

from typing import Any, NamedTuple

import numpy as np

from faltung.api.arrays import Array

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
    swapped: bool = False  # whether the images are those of `in2`

    def result_shape(self, x: Array, w: Array) -> tuple[int, ...]:
        axes = zip(x.shape[2:], w.shape[2:], self.padding, strict=True)
        return *x.shape[:2], w.shape[1], *(size + sum(ends) - taps + 1 for size, taps, ends in axes)


def arrange(
    in1: Array, in2: Array, mode: str, padding_mode: str, fill: Array | None
) -> tuple[Array, Array, Edges]:
    """Images and kernels whose cross-correlation is the convolution of `in1` and `in2`."""
    window = [kept_part(*sizes, mode) for sizes in zip(in1.shape[2:], in2.shape[2:], strict=True)]
    if mode == "valid":
        padding_mode, fill = "zeros", None
    # Among zeros the operands commute, and the smaller makes the cheaper kernel.
    swapped = padding_mode == "zeros" and fill is None and in2[0, 0].size > in1[0, 0].size
    if swapped:
        in1, in2 = in2, in1

    axes = zip(window, in1.shape[2:], in2.shape[2:], strict=True)
    ends = [(taps - 1 - start, stop - size) for (start, stop), size, taps in axes]
    # "same" on swapped operands may leave the ends of the image unread.
    x = in1[..., *(slice(max(-begin, 0), min(end, 0) or None) for begin, end in ends)]
    padding = tuple((max(begin, 0), max(end, 0)) for begin, end in ends)
    w, all_axes = np.flip(in2, tuple(range(2, in2.ndim))), ((0, 0), (0, 0), *padding)

    if fill is not None:
        x = _surrounded(x, all_axes, fill)
    elif padding_mode in _NUMPY_MODES and any(
        max(pair) >= size for pair, size in zip(padding, x.shape[2:], strict=True)
    ):
        x = np.pad(x, all_axes, _NUMPY_MODES[padding_mode])
    else:
        return x, w, Edges(padding, padding_mode, swapped)
    return x, w, Edges(((0, 0),) * len(padding))


def kept_part(n: int, k: int, mode: str) -> tuple[int, int]:
    """Where a mode starts and stops in the full convolution of two lengths."""
    if mode == "full":
        return 0, n + k - 1
    return ((k - 1) // 2, (k - 1) // 2 + n) if mode == "same" else (min(n, k) - 1, max(n, k))


def _surrounded(x: Array, padding: tuple[tuple[int, int], ...], fill: Array) -> Array:
    axes = list(zip(x.shape, padding, strict=True))
    padded = np.full([size + sum(ends) for size, ends in axes], fill)
    padded[tuple(slice(begin, begin + size) for size, (begin, _) in axes)] = x
    return padded
